"""Passes that will soon be asked for. They are noted in place of being run, and offered to a pass that does run."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ..cache import Entries
from ..linear import Weights


class Missed(BaseException):
    """A call that may only use the cache needs a pass. It is no Exception, so that no fallback takes it for a fault."""


@dataclass(eq=False)
class QueuedPass:
    model: Any  # the Runner
    setting: Hashable  # passes of one model with an equal setting multiply by the same values on the same device
    keys: frozenset[str]  # of the cache entries that it gives
    run: Callable[[Weights], Entries] | None  # None where the host holds the weights
    rows: int
    elements: int  # of the matrices that it may multiply by
    device: torch.device
    generates: bool = False
    state_bytes: int = 0  # its keys and values
    is_loaded: bool = False  # whether weights that the host holds are on the device now
    job: str = ""  # its entries are kept until this job has run
    prompt: object = None  # the same for all passes of one prompt
    is_done: bool = False

    @property
    def planned_rows(self) -> int:
        """For a guess at its time where the weights are held. There, a short prompt takes as long as this many."""
        return max(self.rows, 256)

    def suits(self, other: "QueuedPass") -> bool:
        return self.model is other.model and (self.setting, self.generates) == (other.setting, other.generates)


@dataclass
class Offer:
    passes: list[QueuedPass]  # the most urgent first
    began: float  # the clock when the running call began
    delay: float  # seconds of it that were for the others
    announce: Callable[[list[QueuedPass]], None]  # is told which are under way, whenever that changes
    taken: list[QueuedPass] = field(default_factory=list)


_noted: ContextVar[list[QueuedPass] | None] = ContextVar("triptych_noted", default=None)
_offer: ContextVar[Offer | None] = ContextVar("triptych_offer", default=None)


@contextmanager
def cache_only() -> Iterator[list[QueuedPass]]:
    """Inside, no pass runs. Yields the list of those that would have."""
    noted: list[QueuedPass] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def noted_passes() -> list[QueuedPass] | None:
    """The list of `cache_only` to add a pass to before raising Missed, or None if passes may run."""
    return _noted.get()


@contextmanager
def offering(offer: Offer) -> Iterator[None]:
    token = _offer.set(offer)
    try:
        yield
    finally:
        _offer.reset(token)


def take(model: object, setting: Hashable) -> tuple[Offer | None, list[QueuedPass]]:
    """The offer, and those of its passes that suit this one. Each is given out once."""
    offer = _offer.get()
    if offer is None:
        return None, []
    suiting = [one for one in offer.passes if one.model is model and one.setting == setting and one not in offer.taken]
    offer.taken += suiting
    return offer, suiting
