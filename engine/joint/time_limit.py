"""How many queued passes can go along, so that they delay the running one by at most twice its own time.

A product's time is taken to be a fixed part, for reading and decoding the weight, and a part for each row. The fixed
part is measured in rows, by timing a few products twice: with the running pass's rows alone, and with everyone's.
"""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from weakref import WeakKeyDictionary

from .queued import Offer

DELAY = 2  # times the running pass's own time
UNNOTICED = 0.25  # seconds of delay that are allowed however quick the running pass is
MOST_PASSES = 31
_FIRST_PASSES_ON_A_CPU = 5
_EARLY_MARGIN = 0.8  # passes that are given up early cost the least
_LEAST_SAVING = 0.1  # of a pass's time
_STEP_ROWS = 16
_ALL_FIXED, _USUAL_FIXED, _USUAL_FIXED_ON_A_CPU = 1e6, 512, 64  # rows
_FASTEST_READ = 2.5e9  # elements a second


def allowed_delay(own_seconds: float) -> float:
    return max(DELAY * own_seconds, UNNOTICED)


@dataclass
class History:
    """What earlier joint passes of a model have shown."""

    passes: int | None = None  # how many to try next
    own_seconds: float = 0.0
    # By whether the rows are as few as in a step of generation, which other kernels multiply.
    fixed_rows: dict[bool, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=9)))

    def passes_to_try(self, on_cpu: bool) -> int:
        return self.passes or (_FIRST_PASSES_ON_A_CPU if on_cpu else MOST_PASSES)

    def cost_of_a_pass(self, on_cpu: bool) -> float:
        """The fixed part, in rows. It is never taken for less than is usual."""
        return max(median(self.fixed_rows[False] or [0]), _USUAL_FIXED_ON_A_CPU if on_cpu else _USUAL_FIXED)

    def expected_seconds(self, elements: int) -> float:
        """A low guess at the next pass's own time."""
        return self.own_seconds or elements / _FASTEST_READ


_histories: WeakKeyDictionary[object, History] = WeakKeyDictionary()


def history_of(model: object) -> History:
    return _histories.setdefault(model, History())


@dataclass
class Progress:
    """Of one queued pass, while it has been in step with the running one."""

    seconds: float = 0.0  # without its longest step
    longest_step: float = 0.0
    elements: int = 0
    rows: int = 0  # of its latest product

    def add_step(self, seconds: float) -> None:
        """The longest is left out of the pace. It may hold a pause, such as a garbage collection or a kernel's load."""
        self.seconds += min(seconds, self.longest_step)
        self.longest_step = max(seconds, self.longest_step)


class TimeLimit:
    def __init__(self, offer: Offer, history: History, elements: int, generates: bool) -> None:
        self._offer, self._history, self._total, self._generates = offer, history, elements, generates
        self._own_at_first_product = 0.0
        self._done, self._products, self._fixed = 0, 0, _ALL_FIXED
        self.is_over = False  # whether the running pass has its result

    @property
    def own(self) -> float:
        """The seconds that the running call would have taken so far, alone."""
        return time.perf_counter() - self._offer.began - self._offer.delay

    def add_delay(self, seconds: float) -> None:
        self._offer.delay += seconds

    def wants_timing(self, own_rows: int) -> bool:
        return len(self._history.fixed_rows[own_rows <= _STEP_ROWS]) < 3 or self._products % 50 == 1

    def note_timing(self, own_rows: int, other_rows: int, alone: float, together: float) -> None:
        fixed = other_rows * alone / (together - alone) - own_rows if together > alone else _ALL_FIXED
        self._history.fixed_rows[own_rows <= _STEP_ROWS].append(max(fixed, 0.0))

    def note_product(self, elements: int, own_rows: int, others: Sequence[Progress], seconds: float) -> None:
        """Share out the time of a product that the running pass took part in."""
        self._fixed = median(self._history.fixed_rows[own_rows <= _STEP_ROWS] or [_ALL_FIXED])
        per_row = seconds / (self._fixed + own_rows + sum(other.rows for other in others))
        for other in others:
            other.add_step(per_row * other.rows)
            other.elements += elements
            self.add_delay(per_row * other.rows)
        if not self._products:
            self._own_at_first_product = self.own - per_row * (self._fixed + own_rows)
        self._done += elements
        self._products += 1

    def _still_to_come(self, seconds: float, elements: int) -> float:
        """At the rate so far. Generation is taken to go on for as long again."""
        if self.is_over or not elements:
            return 0.0
        return seconds * max(self._total / elements - 1, 1 if self._generates else 0)

    def how_many_fit(self, others: Sequence[Progress]) -> int:
        """How many of these passes, from the first on, may go on."""
        own = self.own
        own += self._still_to_come(own - self._own_at_first_product, self._done)
        if not self._done and not self.is_over:
            own = max(own, self._history.expected_seconds(self._total))
        left = allowed_delay(own) * (_EARLY_MARGIN if 3 * self._done < self._total else 1) - self._offer.delay
        for count, other in enumerate(others):
            needed = self._still_to_come(other.seconds, other.elements) if self._products > 1 else 0
            saves_little = self._products > 2 and self._fixed < _LEAST_SAVING * other.rows and not self._generates
            left -= needed
            if left < 0 or (saves_little and needed > UNNOTICED):
                return count
        return len(others)

    def close(self, tried: int, given_up: int) -> None:
        """Note for the next pass how this one went."""
        self._history.own_seconds = self.own
        more = max(2 * tried, self._history.passes or _FIRST_PASSES_ON_A_CPU)
        self._history.passes = min(tried - given_up + 1 if given_up else more, MOST_PASSES)
