"""What one call cost: the passes that it ran and the cache entries that it used."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from ..model_management import CPU


@dataclass
class CallStats:
    passes: int = 0
    hits: dict[str, float] = field(default_factory=dict)  # by key, the seconds that the entry took to compute
    prefetched: int = 0  # entries that were computed for this very call, during an earlier one. They are no hits
    generated: int = 0  # tokens of text
    reused_prefix: int = 0  # tokens of generation's prompt that came from the prefix cache
    seconds: float = 0.0
    device: torch.device = CPU  # of the last pass
    weights: str = "streamed"  # who held them in the last pass: streamed, resident or stock
    arithmetic: set[str] = field(default_factory=set)  # the names of the kernels that ran
    usage: list[str] = field(default_factory=list)  # a line on each encoder, where our own classes ran
    notices: list[str] = field(default_factory=list)

    @property
    def has_result(self) -> bool:
        return bool(self.passes or self.hits or self.prefetched)

    @property
    def is_hit(self) -> bool:
        return bool(self.hits) and not self.passes and not self.prefetched

    @property
    def named_arithmetic(self) -> str:
        return f"{' and '.join(sorted(self.arithmetic))} arithmetic"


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


def count_prefetched() -> None:
    for stats in _open.get():
        stats.prefetched += 1


def note_reused_prefix(tokens: int) -> None:
    for stats in _open.get():
        stats.reused_prefix = tokens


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
