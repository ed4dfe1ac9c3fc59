"""When a prompt misses the cache, encode with it those that the same encoder will soon be asked for.

Their results only go into the cache, under the keys that their own jobs will make. So a wrong guess costs only time.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management as management
import comfy.utils

from ...engine.cache import CACHE
from ...engine.joint import queued
from ...engine.joint.queued import Missed, Offer, QueuedPass
from ...engine.joint.time_limit import allowed_delay, history_of
from ...engine.placement import planned_memory
from ...errors import is_interrupt
from ...model_management import CPU
from ...notices import gathering, log
from .. import graphs, messages, options
from ..graphs import Job
from ..memory import HostMemory
from ..replacing import replaced
from .upcoming import Upcoming

Call = Callable[[], Any]
_EVICTION = 2.0  # seconds; a low guess at pushing the diffusion model off the GPU and bringing it back
_look: ContextVar["_Look | None"] = ContextVar("triptych_look", default=None)
_is_calling: ContextVar[bool] = ContextVar("triptych_is_calling", default=False)
# For a model whose weights ComfyUI has brought in for this job: the job, and the seconds of delay that are left.
_credit: WeakKeyDictionary[object, tuple[str, float]] = WeakKeyDictionary()


class _Enough(BaseException):
    """Ends a look ahead."""


def is_looking() -> bool:
    """Whether the code that is running is a queued node's, and not the running node's."""
    return _look.get() is not None


def _from_the_cache(call: Call) -> tuple[list[Any], list[QueuedPass]]:
    """The call's result in a list, or an empty one and the passes that it needs."""
    with queued.cache_only() as passes:
        try:
            return [call()], []
        except Missed:
            return [], passes
        except Exception as error:  # it comes again when the call is made in earnest
            if is_interrupt(error):
                raise
            log.debug("Triptych: a call could not be answered from the cache.", exc_info=True)
            return [], []


def _summary(passes: list[QueuedPass], running: Job, verbs: tuple[str, str]) -> str:
    """Such as "Also encoded 7 queued prompts"."""
    parts = []
    for verb, noun, generates in ((verbs[0], "prompt", False), (verbs[1], "text", True)):
        for kind, is_ours in (("other", True), ("queued", False)):
            count = len({p.prompt for p in passes if (p.generates, p.job == running.id) == (generates, is_ours)})
            plural, place = "" if count == 1 else "s", " of this workflow" if is_ours else ""
            parts += [f"{verb} {count} {kind} {noun}{plural}{place}"] if count else []
    return f"Also {' and '.join(parts)}" if parts else ""


class _Look:
    """One look at the upcoming nodes, for passes like the running call's own."""

    def __init__(self, upcoming: Upcoming, own: list[QueuedPass], seconds: float) -> None:
        self.found: list[QueuedPass] = []
        self._upcoming, self._own, self._job = upcoming, own, upcoming.running
        self._deadline, self._context = time.perf_counter() + seconds, messages.running_context()

    def announce(self, passes: list[QueuedPass]) -> None:
        text = _summary(passes, self._upcoming.running, ("encoding", "generating"))
        messages.show_progress_text(self._context, text)

    def _check_time(self, *ignored: Any, **also_ignored: Any) -> None:
        management.throw_exception_if_processing_interrupted()
        if time.perf_counter() > self._deadline:
            raise _Enough

    def _before_each(self, job: Job) -> None:
        self._job = job
        self._check_time()

    def run(self) -> None:
        def look() -> None:
            _look.set(self)
            with gathering(logged=False):
                self._upcoming.run(self._before_each)

        try:
            # Generation moves a progress bar for each token, which is where one that takes too long is ended.
            with suppress(_Enough), replaced(comfy.utils, "PROGRESS_BAR_HOOK", self._check_time):
                Context().run(look)
        except Exception as error:
            if is_interrupt(error):
                raise
            log.info("Triptych: the queue could not be looked at.", exc_info=True)

    def answer(self, call: Call) -> Any:
        """A queued node's call."""
        self._check_time()
        results, passes = _from_the_cache(call)
        prompt = object()
        for one in passes:
            one.job, one.prompt = self._job.id, prompt
        return results[0] if results else self._on_a_miss(call, passes)

    def _on_a_miss(self, call: Call, passes: list[QueuedPass]) -> Any:
        raise NotImplementedError


class _Collecting(_Look):
    """Where weights are streamed: collects passes to run in step with the running one."""

    def _on_a_miss(self, call: Call, passes: list[QueuedPass]) -> Any:
        known = {key for one in (*self._own, *self.found) for key in one.keys}
        self.found += [one for one in passes if one.keys - known and any(map(one.suits, self._own))]
        largest = max(self._own, key=lambda one: one.elements)
        if len({one.prompt for one in self.found}) >= history_of(largest.model).passes_to_try(largest.device == CPU):
            raise _Enough
        raise Missed


class _Computing(_Look):
    """Where ComfyUI holds the weights: makes the calls one after another, while the weights are there."""

    seconds_for_a_row = 0.0

    def _on_a_miss(self, call: Call, passes: list[QueuedPass]) -> Any:
        if not passes or any(one.run is not None or one.model is not self._own[0].model for one in passes):
            raise Missed
        began, rows = time.perf_counter(), sum(one.planned_rows for one in passes if not one.generates)
        if began + rows * self.seconds_for_a_row > self._deadline or not CACHE.has_room_for_promises:
            raise _Enough
        self.announce([*self.found, *passes])
        with CACHE.promising(self._job.id):
            result = call()
        if rows:
            self.seconds_for_a_row = (time.perf_counter() - began) / rows
        for one in passes:
            one.is_done = True
        self.found += passes
        return result


def _from_this_thread_only(hook: Any) -> Any:
    """ComfyUI's progress hook, deaf to the bars of the followers."""
    thread = threading.current_thread()
    return hook and (lambda *args, **kwargs: hook(*args, **kwargs) if threading.current_thread() is thread else None)


def _evicts(one: QueuedPass) -> bool:
    return one.device != CPU and HostMemory().free(one.device) < planned_memory(one.model.source, one.rows, None)


def _in_step(call: Call, upcoming: Upcoming, own: list[QueuedPass], began: float) -> tuple[Any, _Look]:
    expected = sum(history_of(one.model).expected_seconds(one.elements) for one in own)
    if any(map(_evicts, own)):
        expected = max(expected, _EVICTION)
    look = _Collecting(upcoming, own, allowed_delay(expected) / 2)
    look.run()
    offer = Offer(look.found, began, time.perf_counter() - began, look.announce)
    hook = _from_this_thread_only(comfy.utils.PROGRESS_BAR_HOOK)
    with queued.offering(offer), replaced(comfy.utils, "PROGRESS_BAR_HOOK", hook):
        return call(), look


def _one_after_another(call: Call, upcoming: Upcoming, own: list[QueuedPass], began: float) -> tuple[Any, _Look | None]:
    model, job = own[0].model, upcoming.running.id
    credited, left = _credit.get(model, ("", 0.0))
    if own[0].is_loaded and credited != job:  # the weights stay between jobs, so nothing would be saved
        return call(), None
    result = call()
    seconds = (done := time.perf_counter()) - began
    left = allowed_delay(seconds) + (left if credited == job else 0)
    look = _Computing(upcoming, own, left)
    if not own[0].generates:
        look.seconds_for_a_row = seconds / sum(one.planned_rows for one in own)
    look.run()
    _credit[model] = job, left - (time.perf_counter() - done)
    return result, look


def _upcoming(clip: Any) -> Upcoming | None:
    try:
        running, waiting = graphs.jobs()
        return None if running is None or not options.ENCODE_AHEAD.is_on() else Upcoming(running, waiting, clip)
    except Exception:
        log.info("Triptych: this ComfyUI's queue is of a new kind.", exc_info=True)
        return None


def _with_the_queue(clip: Any, call: Call) -> Any:
    upcoming, began = _upcoming(clip), time.perf_counter()
    if not upcoming or not CACHE.has_room_for_promises:
        return call()
    results, own = _from_the_cache(call)
    if results or not own:
        return results[0] if results else call()
    result, look = (_one_after_another if own[0].run is None else _in_step)(call, upcoming, own, began)
    if look is not None:
        clip.patcher.bind()  # in the place of a queued node's clone
        look.announce([])
        if summary := _summary([one for one in look.found if one.is_done], upcoming.running, ("encoded", "generated")):
            messages.show_report([summary])
    return result


def make(clip: Any, call: Call) -> Any:
    """Make a call of one of the CLIP's public methods. For a queued node it raises Missed, if it has no result yet."""
    if _is_calling.get():  # one public method calls another
        return call()
    patcher, look = clip.patcher, _look.get()
    is_plain = patcher.forced_hooks is None and patcher.object_patches.keys() <= {"manual_cast_dtype"}
    token = _is_calling.set(True)
    try:
        if look is None:
            return _with_the_queue(clip, call) if is_plain else call()
        if not is_plain:
            raise Missed
        return look.answer(call)
    finally:
        _is_calling.reset(token)
