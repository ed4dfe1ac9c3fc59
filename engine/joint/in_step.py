"""Several passes over one model in step, with their rows joined at each product. So each tile is fetched once.

It needs no knowledge of the model. The running pass stays in its thread, and computes everyone's products.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, TypeVar

import torch

from ...errors import is_interrupt
from ...model_management import CPU
from ...weights.weight_set import WeightSet
from ..cache import CACHE, Entries
from ..linear import Weights
from .follower import Follower
from .queued import Offer, QueuedPass
from .time_limit import TimeLimit, history_of

Result = TypeVar("Result")
_BLOCK = re.compile(r"(?P<stack>.*?\.|)(?P<number>\d+)\.")


@dataclass(frozen=True, eq=False)
class _Request:
    name: str
    rows: int
    x: torch.Tensor | None = None  # for `matmul`
    options: tuple[Any, ...] = ()
    use: Callable[[Callable[[], torch.Tensor]], Any] | None = None  # for `with_whole`

    @property
    def kind(self) -> tuple[object, ...]:
        return self.name, self.options, self.use is None


class _WeightsInStep(Weights):
    """The pass's weights, as one of its members sees them."""

    def __init__(self, weights: Weights, ask: Callable[[_Request], Any]) -> None:
        vars(self).update(vars(weights), watched={})
        self._ask = ask

    def matmul(self, x: torch.Tensor, name: str, some: range | None = None, patched: bool = True) -> torch.Tensor:
        return self._ask(_Request(name, prod(x.shape[:-1]), x, (some, patched)))

    def with_whole(self, name: str, rows: int, use: Callable[[Callable[[], torch.Tensor]], Result]) -> Result:
        return self._ask(_Request(name, rows, use=use))


def _order_of_weights(source: WeightSet) -> dict[str, tuple[int, int]]:
    """Who waits for whom: smaller stacks of blocks come first, as a vision tower does before its language model."""
    blocks = {name: _BLOCK.match(name) for name in source.weights}
    sizes = Counter[str]()
    for name, block in blocks.items():
        if block:
            sizes[block["stack"]] += prod(source.weights[name].shape)
    return {name: (sizes[block["stack"]], int(block["number"])) if block else (0, 0) for name, block in blocks.items()}


class JointPass:
    def __init__(self, source: WeightSet, offer: Offer, passes: Sequence[QueuedPass], tick: Callable[[], None]) -> None:
        self._source, self._offer, self._passes, self._tick = source, offer, passes, tick
        self._order = _order_of_weights(source)
        first = passes[0]
        self._limit = TimeLimit(offer, history_of(first.model), first.elements, first.generates)
        self._followers: dict[Follower, QueuedPass] = {}
        self._unstarted: list[Follower] = []
        self._given_up, self._began = 0, time.perf_counter()

    def run(self, weights: Weights, function: Callable[[Weights], Result]) -> Result:
        """The running pass's result. The followers that the time allows have theirs afterwards."""
        self._weights, own = weights, _WeightsInStep(weights, self._own_product)
        own.watched = weights.watched
        cost = history_of(self._passes[0].model).cost_of_a_pass(weights.device == CPU)
        self._followers = {Follower(partial(self._follow, one), weights.device, cost): one for one in self._passes}
        self._unstarted = list(self._followers)
        self._offer.announce(list(self._passes))
        try:
            result = function(own)
            self._limit.is_over = True
            while self._waiting():
                self._serve(None)
        finally:
            for follower in self._waiting():
                follower.give_up()
        self._limit.close(len(self._passes), self._given_up)
        return result

    def keep_results(self) -> None:
        """Put the followers' results into the cache. Call it once the files have closed unchanged."""
        each = (time.perf_counter() - self._began) / (len(self._followers) + 1)
        for follower, one in self._followers.items():
            if follower.result is not None:
                with CACHE.promising(one.job):
                    CACHE.put(follower.result, each)
                one.is_done = True

    def _follow(self, one: QueuedPass, follower: Follower) -> Entries:
        assert one.run is not None
        return one.run(_WeightsInStep(self._weights, follower.wait_for))

    def _waiting(self) -> list[Follower]:
        return [follower for follower in self._followers if follower.request is not None]

    def _give_up(self, followers: Sequence[Follower]) -> None:
        for follower in followers:
            follower.give_up()
        if followers:
            self._given_up += len(followers)
            self._offer.announce([self._followers[follower] for follower in self._waiting()])

    def _go_on(self, follower: Follower, answer: Any = None) -> float:
        began = time.perf_counter()
        follower.go_on(answer)
        self._limit.add_delay(seconds := time.perf_counter() - began)
        return seconds

    def _own_product(self, request: _Request) -> Any:
        while self._unstarted and self._limit.how_many_fit([self._unstarted[0].progress]):
            self._go_on(self._unstarted.pop(0))
        self._given_up += len(self._unstarted)
        self._unstarted = []
        while not (answers := self._serve(request)):
            pass
        return answers[0]

    def _compute(self, requests: Sequence[_Request]) -> list[Any]:
        first, weights = requests[0], self._weights
        if first.use is not None:
            fetch = cache(partial(weights.tensor, first.name))
            return [request.use(fetch) for request in requests if request.use]
        xs = [request.x for request in requests if request.x is not None]
        if len(xs) == 1:
            return [weights.matmul(xs[0], first.name, *first.options)]
        out = weights.matmul(torch.cat([x.reshape(-1, x.shape[-1]).float() for x in xs]), first.name, *first.options)
        parts = out.split([request.rows for request in requests])
        return [part.reshape(*x.shape[:-1], out.shape[1]) for part, x in zip(parts, xs, strict=True)]

    def _timed(self, requests: Sequence[_Request], exactly: bool) -> tuple[list[Any], float]:
        """The answers and their seconds. A GPU works behind us, so there `exactly` waits for it."""
        device = self._weights.device
        wait = exactly and device != CPU and getattr(getattr(torch, device.type, None), "synchronize", None)
        if wait:
            wait()
        began = time.perf_counter()
        answers = self._compute(requests)
        if wait:
            wait()
        return answers, time.perf_counter() - began

    def _with_own(self, own: _Request, joining: Sequence[Follower]) -> list[Any]:
        """The answers for the running pass and then for these followers."""
        limit, requests = self._limit, [own, *(follower.request for follower in joining)]
        is_timed = bool(joining) and limit.wants_timing(own.rows)
        alone = self._timed([own], exactly=True)[1] if is_timed else 0.0
        answers, seconds = self._timed(requests, exactly=is_timed)
        if is_timed:
            limit.note_timing(own.rows, sum(request.rows for request in requests[1:]), alone, seconds)
            limit.add_delay(min(alone, seconds))
        for follower in joining:
            follower.progress.rows = follower.request.rows
        elements = prod(self._source.weights[own.name].shape)
        limit.note_product(elements, own.rows, [follower.progress for follower in joining], seconds)
        return answers

    def _serve(self, own: _Request | None) -> list[Any]:
        """Compute the earliest product that anyone waits for. If that is `own`, the list holds its answer."""
        self._tick()
        waiting = self._waiting()
        self._give_up(waiting[self._limit.how_many_fit([follower.progress for follower in waiting]) :])
        waiting = self._waiting()
        if not waiting:
            return [] if own is None else self._compute([own])
        requests = [*([own] if own else []), *(follower.request for follower in waiting)]
        kind = min(requests, key=lambda request: self._order[request.name]).kind
        joining = [follower for follower in waiting if follower.request.kind == kind]
        is_own = own is not None and own.kind == kind
        try:
            if own is not None and is_own:
                own_answer, *answers = self._with_own(own, joining)
            else:
                answers, seconds = self._timed([follower.request for follower in joining], exactly=False)
                self._limit.add_delay(seconds)
        except Exception as error:  # if it is the running pass's fault too, that meets it again alone
            if is_interrupt(error):
                raise
            self._give_up(joining or waiting)
            return []
        for follower, answer in zip(joining, answers, strict=True):
            seconds = self._go_on(follower, answer)
            if is_own:
                follower.progress.add_step(seconds)
        return [own_answer] if is_own else []
