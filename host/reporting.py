"""The line on an encode node that says what its call took, and the totals that Settings shows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..engine.tally import tallying
from . import messages
from .ahead.encoding import is_looking


@dataclass
class Totals:
    """Since ComfyUI started."""

    calls: int = 0
    hits: int = 0
    seconds_saved: float = 0.0


TOTALS = Totals()


@contextmanager
def reported(model: str) -> Iterator[None]:
    """Around a CLIP's public method. `model` is its name for users."""
    began = time.perf_counter()
    with tallying() as tally:
        yield
    if tally is None or is_looking() or not (tally.hits or tally.passes):
        return
    seconds = time.perf_counter() - began
    TOTALS.calls += 1
    if not tally.passes:
        TOTALS.hits += 1
        TOTALS.seconds_saved += max(sum(tally.hits.values()) - seconds, 0)
    with suppress(Exception):  # the line is never worth a run
        messages.show_call(messages.Call(model, seconds, tally.passes[-1] if tally.passes else None))
