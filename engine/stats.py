"""What one call cost: the passes that it ran and the cache entries that it used."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from ..model_management import CPU

_HOLDERS = {"streamed": "streamed from the file", "resident": "held by Triptych", "stock": "held by ComfyUI"}


@dataclass
class CallStats:
    passes: int = 0
    hits: dict[str, float] = field(default_factory=dict)  # by key, the seconds that the entry took to compute
    seconds: float = 0.0
    device: torch.device = CPU  # of the last pass
    weights: str = "streamed"  # who held them in the last pass: a key of _HOLDERS
    arithmetic: set[str] = field(default_factory=set)  # the names of the kernels that ran
    usage: list[str] = field(default_factory=list)  # a line on each encoder, where our own classes ran
    notices: list[str] = field(default_factory=list)

    @property
    def products(self) -> str:
        return f"{' and '.join(sorted(self.arithmetic))} products"

    def __str__(self) -> str:
        return (
            f"{self.seconds:.2f} s on {self.device}, weights {_HOLDERS[self.weights]}" if self.passes else "cache hit"
        )


_open: ContextVar[tuple[CallStats, ...]] = ContextVar("triptych_stats", default=())


@contextmanager
def measuring() -> Iterator[CallStats]:
    """Count what happens inside the block. Blocks may be nested, and the outer one counts everything."""
    stats, began = CallStats(), time.perf_counter()
    token = _open.set((*_open.get(), stats))
    try:
        yield stats
    finally:
        _open.reset(token)
        stats.seconds = time.perf_counter() - began


def count_hit(key: str, seconds: float) -> None:
    for stats in _open.get():
        stats.hits[key] = seconds


def count_pass(device: torch.device, weights: str) -> None:
    for stats in _open.get():
        stats.passes += 1
        stats.device, stats.weights = device, weights


def note_arithmetic(names: set[str]) -> None:
    for stats in _open.get():
        stats.arithmetic |= names


def note_result(usage: list[str], notices: list[str]) -> None:
    for stats in _open.get():
        stats.usage += usage
        stats.notices += notices
