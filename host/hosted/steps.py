"""One pass of stock's own method, on the highest step that works: with shortcuts, streamed, or held by stock."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management as management
import torch

from ...engine import selfcheck
from ...engine.linear import Weights
from ...engine.placement import planned_memory
from ...engine.runner import Runner
from ...engine.tally import note_pass
from ...engine.values import Total, all_finite, map_leaves, map_tensors, tensors_in
from ...errors import FinalError, NotFiniteError, TriptychError, clip_skip_advice
from ...model_management import is_out_of_ram, release_freed_memory
from ...notices import gathering, notify
from ..replacing import replaced
from ..running import host_runtime
from .call import ENCODE, Call
from .floor import cause_of, is_final
from .request import Request
from .snapshot import Change, Snapshot, repeated, undo
from .weights.choice import Choice
from .weights.skeleton import Skeleton
from .weights.streaming import Generating, Pass

_FOR_KEYS_AND_VALUES = 1 << 30
_WITH_UNUSED_POOLED = ("SD1ClipModel", "SD2ClipModel")  # their diffusion models never read it
_UNUSED_PROJECTIONS = tuple(f"clip_{size}.transformer.text_projection.weight" for size in "lh")
_SKIPPABLE = re.compile(r"(?P<blocks>clip_[lh]\.transformer\.text_model\.encoder\.layers)\.(?P<block>\d+)\.")


@dataclass(frozen=True)
class _Unchecked:
    """Hides a result from the runner's NaN check: missing weights read as NaN, in outputs that stock discards."""

    value: Any


class _PlanAgain(Exception):
    """Ends a streamed pass that turns out to be stock's to run."""


@contextmanager
def injected(patcher: Any) -> Iterator[None]:
    """With a bypass LoRA's wrappers around the skeleton's layers, if the patcher has one."""
    with ExitStack() as stack:
        if patcher.injections and not patcher.is_injected:
            stack.callback(patcher.eject_model)
            patcher.inject_model()
        yield


@contextmanager
def buffers_on(root: torch.nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.device != device:
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.to(device)
        yield


def run_module(top: torch.nn.Module, device: torch.device, call: Call, shortened: bool) -> Any:
    """Make the call on this module, which is the called one or a copy of it."""
    for module in top.modules():
        if "execution_device" in vars(module):
            vars(module)["execution_device"] = device
    tokens = map_leaves(call.tokens, lambda leaf: leaf)  # Gemma 4 empties the dicts among its tokens
    with ExitStack() as stack:
        if shortened and call.scope and device == call.device and selfcheck.is_sound(device):
            from .shortcuts.applying import shortcuts  # here, so that a failed import costs only the shortcuts

            tokens = stack.enter_context(shortcuts(call.scope, top, tokens, call.generates))
        return call.run_as(top, tokens)


class Steps:
    def __init__(self, request: Request, skeleton: Skeleton, device: torch.device, name: str) -> None:
        self._label, self.root, self._streaming = request.label, skeleton.root, skeleton.streaming
        self.runner = Runner(self._streaming.source, name)
        self.choice = Choice(request, skeleton, device)
        self.as_built = Snapshot(self.root)
        self.running: torch.nn.Module | None = None  # the root that a pass is running on
        self._generates = False  # the music models generate inside their encode

    def check(self, result: Any, stages: dict[str, Total], generated: bool, final: bool) -> None:
        """Raise for NaN. Generation picks a token from NaN as from numbers, so there no missing weight may be read."""
        if type(self.root).__name__ in _WITH_UNUSED_POOLED and isinstance(result, tuple):
            result = result[0]
        missing, finite = self._streaming.missing, all(all_finite(tensor) for tensor in tensors_in(result))
        suspects = [
            key for key in missing.read or missing.shapes if not (self._may_skip and key in _UNUSED_PROJECTIONS)
        ]
        if (generated and missing.read) or (not finite and suspects and (missing.read or not stages)):
            raise missing.error()
        try:
            if generated or not finite:
                self.runner.check_finite(stages, result, bool(self._streaming.edits))
        except NotFiniteError as error:
            if (found := _SKIPPABLE.match(error.stage)) and int(found["block"]) and self._may_skip:
                depth = len(self.root.get_submodule(found["blocks"]))
                raise FinalError(clip_skip_advice(self._label, int(found["block"]), depth)) from None
            raise (FinalError if final else TriptychError)(str(error)) from None

    @property
    def _may_skip(self) -> bool:
        """Whether a clip skip would leave damaged blocks wholly out, and the file is what damaged them."""
        return type(self.root).__name__ in (*_WITH_UNUSED_POOLED, "SDXLClipModel") and not self._streaming.edits

    def _on(self, root: torch.nn.Module, device: torch.device, call: Call, shortened: bool) -> Any:
        """Run the call on the skeleton's root or on the twin's."""
        with replaced(self, "running", root):
            return run_module(root.get_submodule(call.path), device, call, shortened)

    def setting(self, call: Call) -> tuple[object, ...]:
        """What streamed passes must have in common to run in step."""
        return call.path, call.method, call.device, self._streaming.edits.digest

    def _room(self, free: int, call: Call) -> int:
        """What a pass may keep for generation. The rest is for its working set, and its keys and values."""
        if call.device.type == "cpu":
            return free // 2
        return max(free - planned_memory(self._streaming.source, call.rows, None) - _FOR_KEYS_AND_VALUES, 0)

    def _streamed(self, call: Call, watchful: bool, shortened: bool) -> Any:
        """Run on the skeleton. A `watchful` pass is given up if it generates; a `shortened` one may keep weights."""
        runtime, streaming = host_runtime(), self._streaming

        def before_product() -> None:
            management.throw_exception_if_processing_interrupted()
            if self.choice.wants_quantised_products(call.generates):
                raise _PlanAgain

        def one_pass(weights: Weights) -> _Unchecked:
            room = self._room(runtime.memory.free(weights.device), call) if shortened else 0
            # Generation moves ComfyUI's bar itself, by the token.
            tick = (lambda done, total: None) if call.generates or self._generates else runtime.tick
            current = Pass(weights, before_product, tick, room, watchful)
            if call.generates:
                current.expect_generation()
            with streaming.during(current), buffers_on(self.root, streaming.device), injected(call.patcher):
                result = self._on(self.root, weights.device, call, shortened)
            # Of an encoder inside the model, the root may discard all but the hidden states.
            self.check(result[0] if call.path else result, current.totals, call.generates, final=call.generates)
            return _Unchecked(result)

        edits, setting = streaming.edits or None, self.setting(call) if shortened and call.scope else None
        result, device = self.runner.run(
            one_pass, call.device, streaming.numerics, runtime, call.rows, edits, setting=setting
        )
        call.stats.device, call.stats.weights = device, "streamed"
        return result.value

    def _held_by_stock(self, call: Call, shortened: bool) -> Any:
        """Run on the twin: inside its own public method, if ours led here, since that may prepare anything."""
        twin, results = self.choice.twin(call.patcher), list[Any]()

        def run(*args: Any, **kwargs: Any) -> Any:
            with repeated([change for change in changes if change.is_a_setting], twin.root):
                result = self._on(twin.root, device, call, shortened)
            results.append(map_tensors(result, torch.Tensor.clone))  # the public method may go on to change it
            return result

        with injected(call.patcher), twin.like(call.patcher, changes := self.as_built.changes()) as clip:
            device = clip.patcher.load_device
            if call.public is not None:
                with replaced(twin.root, call.method, run):
                    call.public(clip)
            if not results:
                twin.load(call.patcher.current_hooks, None if call.path else call.tokens)
                run()
        call.stats.device, call.stats.weights = device, "stock"
        note_pass(device, "held by ComfyUI")
        # A streamed pass can name the clip skip that leaves a damaged block out.
        self.check(results[0][0] if call.path else results[0], {}, call.generates, final=not self._may_skip)
        return results[0]

    def _is_rewired(self, call: Call, changes: list[Change]) -> bool:
        """Whether another node has given the called module other layers, parameters, methods or hooks."""
        inside = [change for change in changes if change.path.startswith(call.path) and not change.is_a_setting]
        changed = any(change.place != (call.path, "", ENCODE) for change in inside)
        return bool(changed or call.patcher.injections or self._streaming.held or self._streaming.edits.wrappers)

    def _plan(self, call: Call, before: list[Change], only_stock: bool) -> list[partial[Any]]:
        """The holders of the weights to try, in their order."""
        choice, generating = self.choice, call.generates or self._generates
        stock, streamed = partial(self._held_by_stock, call), partial(self._streamed, call)
        if choice.only_stock_can(call.generates, only_stock):
            return [stock]
        if choice.prefers_stock(call, generating, self._is_rewired(call, before)):
            return [stock, partial(streamed, False)]
        watchful = not generating and choice.holds_for_generation(call.device)
        return [partial(streamed, watchful), *([] if choice.obstacle else [stock])]

    def first_holder(self, call: Call) -> str | None:
        """Which way `run` would try first, stock or streamed. None if another node has changed the model's layers."""
        before = self.as_built.changes()
        if self._is_rewired(call, before):
            return None
        with gathering(logged=False):
            first = self._plan(call, before, only_stock=False)[0]
        return "stock" if first.func == self._held_by_stock else "streamed"

    def run(self, call: Call, before: list[Change]) -> tuple[Any, bool]:
        """The result, and whether it came about as its key says. `before` are the model's changes since its build."""
        began = time.perf_counter()
        try:
            return self._first_that_works(call, before, only_stock=False)
        finally:
            call.stats.passes += 1
            call.stats.seconds += time.perf_counter() - began

    def _first_that_works(self, call: Call, before: list[Change], only_stock: bool) -> tuple[Any, bool]:
        plan, failures = self._plan(call, before, only_stock), list[Exception]()
        for holder, shortened in ((holder, shortened) for holder in plan for shortened in (True, False)):
            try:
                result = holder(shortened)
            except Exception as error:
                undo(self.as_built.changes_since(before), self.root)
                if is_final(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the failed pass's tensors
                release_freed_memory()
                if isinstance(error, (Generating, _PlanAgain)):
                    self._generates = self._generates or isinstance(error, Generating)
                    return self._first_that_works(call, before, only_stock=isinstance(error, _PlanAgain))
                failures.append(error)
                continue
            if failures:
                lower = "held by ComfyUI" if call.stats.weights == "stock" else "streamed"
                lower = "run without its shortcuts" if holder is plan[0] else lower
                notify(f"{self._label} was {lower}, after a quicker way failed: {cause_of(failures[0])}.")
            is_sound = call.stats.weights == "streamed" or selfcheck.is_sound(call.device)
            return result, holder is plan[0] and call.stats.device == call.device and is_sound
        if is_out_of_ram(failures[-1]):
            raise FinalError(f"There is not enough free RAM to run {self._label}. Close other programs, and try again.")
        raise failures[0]
