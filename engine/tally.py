"""What one call took from the cache, and which passes it ran, for whoever wants to tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Tally:
    hits: dict[str, float] = field(default_factory=dict)  # by key, the seconds that the entry took to compute
    passes: list[str] = field(default_factory=list)  # for each, its device and who held the weights


_current: ContextVar[Tally | None] = ContextVar("triptych_tally", default=None)


@contextmanager
def tallying() -> Iterator[Tally | None]:
    """Yields None inside another such block, which counts for both."""
    if _current.get() is not None:
        yield None
        return
    token = _current.set(tally := Tally())
    try:
        yield tally
    finally:
        _current.reset(token)


def note_hit(key: str, seconds: float) -> None:
    if (tally := _current.get()) is not None:
        tally.hits[key] = seconds


def note_pass(device: object, holder: str) -> None:
    if (tally := _current.get()) is not None:
        tally.passes.append(f"on {device}, weights {holder}")
