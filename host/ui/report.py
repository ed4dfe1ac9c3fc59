"""Reports a call of a CLIP on its node, and keeps the totals that Settings shows."""

from dataclasses import dataclass

from ...engine.stats import CallStats
from ...notices import guarded
from ..compat import running_context
from . import messages


@dataclass
class Totals:
    """What the nodes' calls have come to since ComfyUI started."""

    calls: int = 0
    hits: int = 0
    seconds_saved: float = 0.0


TOTALS = Totals()


def report_call(model: str, stats: CallStats) -> None:
    """Show what a call took. `model` is its name for users. A prefetched call has no node, and is not counted."""
    if running_context() is None or not (stats.hits or stats.passes):
        return
    TOTALS.calls += 1
    if not stats.passes:
        TOTALS.hits += 1
        TOTALS.seconds_saved += max(sum(stats.hits.values()) - stats.seconds, 0)
    with guarded("reporting a call"):
        messages.show_call(model, stats)
