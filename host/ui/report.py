"""Puts what a node's calls of a CLIP cost into words, and keeps the totals that Settings shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...engine.stats import CallStats

HOLDERS = {"streamed": "streamed from the file", "resident": "held by Triptych", "stock": "held by ComfyUI"}
UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Call:
    model: str  # its name for users
    stats: CallStats


@dataclass
class Totals:
    """What the nodes' calls have come to since ComfyUI started."""

    calls: int = 0
    hits: int = 0
    seconds_saved: float = 0.0

    def count(self, stats: CallStats) -> None:
        self.calls += 1
        if stats.is_hit:
            self.hits += 1
            self.seconds_saved += max(sum(stats.hits.values()) - stats.seconds, 0)


TOTALS = Totals()


def _duration(calls: Sequence[Call]) -> str:
    seconds = sum(call.stats.seconds for call in calls)
    decimals = 2 if seconds < 0.095 else 1 if seconds < 9.95 else 0
    return f"{seconds:.{decimals}f} s"


def _rate(calls: Sequence[Call]) -> str:
    """Return the tokens generated a second. The time includes the reading of the prompt."""
    rate = sum(call.stats.generated for call in calls) / sum(call.stats.seconds for call in calls)
    return f"{rate:.2g}" if rate < 10 else f"{rate:.0f}"


def _models(calls: Sequence[Call]) -> str:
    return " + ".join(dict.fromkeys(call.model for call in calls))


def badge(calls: Sequence[Call]) -> str:
    if generations := [call for call in calls if call.stats.generated]:
        return f"{_rate(generations)} tokens/s"
    if any(call.stats.passes for call in calls):
        return _duration(calls)
    return "cached" if all(call.stats.is_hit for call in calls) else "encoded earlier"


def _outcome(calls: Sequence[Call]) -> str:
    computed, hits = [call.stats for call in calls if call.stats.passes], sum(call.stats.is_hit for call in calls)
    if not computed:
        return "cache hit" if hits == len(calls) else "encoded with an earlier prompt, while the encoder was on the GPU"
    text = f"computed in {_duration(calls)} on {computed[-1].device}, weights {HOLDERS[computed[-1].weights]}"
    if computed[-1].arithmetic:
        text += f", {computed[-1].named_arithmetic}"
    return f"{text}; {hits} of {len(calls)} from the cache" if hits else text


def lines(calls: Sequence[Call]) -> list[str]:
    found = [f"{_models(calls)}: {_outcome(calls)}"]
    if generations := [call for call in calls if call.stats.generated]:
        count, reused = sum(call.stats.generated for call in generations), generations[-1].stats.reused_prefix
        found.append(f"Wrote {count} token{'' if count == 1 else 's'}, at {_rate(generations)} tokens a second")
        found.append(f"System prompt: the first {reused} tokens were reused" if reused else "System prompt: not reused")
    return found


def unchanged_lines(calls: Sequence[Call]) -> list[str]:
    """Return the lines for a node whose earlier result ComfyUI has reused."""
    return [f"{_models(calls)}: nothing has changed since it last ran"]
