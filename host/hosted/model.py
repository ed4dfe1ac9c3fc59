"""A hosted model: stock's own classes, whose calls all go one way: guard, key, cache, and else a pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import torch

from ...engine.cache import CACHE, Entries
from ...engine.hashing import NoIdentity, digest
from ...engine.joint.queued import Missed, QueuedPass, noted_passes
from ...engine.values import map_tensors
from ...errors import is_interrupt
from ...model_management import exact_arithmetic, release_freed_memory
from ...notices import notify
from ..patches import patches_for
from . import code, settings
from .call import ENCODE, Call, Stats
from .floor import cause_of, is_final
from .following import queued_pass
from .naming import model_name, purpose
from .request import Request
from .settings import Entrance
from .shortcuts import sequences
from .snapshot import Change, undo
from .steps import Steps
from .weights.skeleton import Skeleton

_WAYS = {
    "streamed": "Weights are read from the file as they are needed",
    "stock": "Weights are held by ComfyUI",
    "auto": "Weights are held by ComfyUI when there is room, and otherwise read from the file",
}


def _numerics(device: torch.device) -> tuple[object, ...]:
    """What decides the arithmetic on this device, of all that `exact_arithmetic` leaves as it is."""
    dtypes = management.text_encoder_dtype(device), management.should_use_bf16(device), torch.get_default_dtype()
    return device.type, *dtypes, getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", None)


class HostedModel:
    def __init__(self, request: Request, skeleton: Skeleton, device: torch.device) -> None:
        self.request, self.skeleton, self.root, self.streaming = request, skeleton, skeleton.root, skeleton.streaming
        self.device = device
        self.bound: Any = None  # the patcher that was bound last
        self.public: dict[str, Callable[[Any], Any]] = {}  # by the root's method: repeats the running public call
        self.stats = Stats()
        self._in_call = False
        self._unplanned = 0  # counts the passes whose result may not be cached
        self._notes: list[Change] = []  # what the model left on itself in its last call
        self._stateless = sequences.paths_in(self.root)
        self._is_all_stateless = sequences.are_all_of(self.root, self._stateless)
        # They are set on the instances, so the classes stay stock's for whoever asks.
        for path, module in self.root.named_modules():
            if path and hasattr(module, "process_tokens"):  # packs call an encoder of the model directly
                module.encode = Entrance(self._enter, path, "encode")
        for method in (ENCODE, "generate"):
            if hasattr(self.root, method):
                setattr(self.root, method, Entrance(self._enter, "", method))
        self.name = model_name(request, self.root)
        self.steps = Steps(request, skeleton, device, self.name)

    def describe(self, tokenizer: object) -> list[str]:
        """The loader's report, with its notices. Stock often ignores the type, so this says what it really built."""
        notify(*self.skeleton.notices, *(notice for file in self.request.files for notice in file.notices()))
        lines = [self.name + purpose(self.request, tokenizer)]
        for file in dict.fromkeys(stored.file for stored in self.skeleton.origins.values()):
            own = [stored.weight for stored in self.skeleton.origins.values() if stored.file is file]
            formats = Counter[str]()
            for weight in own:
                formats[weight.format.name] += weight.stored.size
            lines.append(f"{file.label}, {formats.most_common(1)[0][0]}")
        way = "streamed" if self.request.weights == "auto" and self.device.type == "cpu" else self.request.weights
        return [*lines, f"Runs on {self.device}. {_WAYS['stock' if self.skeleton.unstreamable else way]}"]

    def _scope(self, path: str, patcher: Any) -> str:
        """A key for all that this module's result depends on, but for its input."""
        request, edits = self.request, self.streaming.edits
        if path and edits.patches is not None:  # a LoRA on one encoder leaves the others' entries valid
            edits = replace(edits, patches=patches_for(f"{path}.", edits.patches.ordinary, edits.patches.hooks))
        if patcher.injections or (patches := edits.digest) is None:
            raise NoIdentity("it is merged with another model, or has a bypass LoRA or a like patch")
        model = settings.describe(self.root.get_submodule(path), bool(edits), unused=ENCODE)
        holders = request.weights, self.steps.choice.obstacle is None, self.steps.choice.probes.are_on
        options = request.precision, holders, _numerics(patcher.load_device)
        return digest(code.HOST_CODE, request.identity, options, path, patches, model)

    @contextmanager
    def _guarded(self, patcher: Any) -> Iterator[None]:
        """Around a call from outside. It starts from the model as nodes have set it, with no notes of the last."""
        if self._in_call:
            yield
            return
        self.request.verify()
        undo(self._notes, self.root)
        self._notes, self._in_call = [], True
        try:
            self.streaming.missing.read.clear()
            self.streaming.let_go()
            with exact_arithmetic(patcher.load_device):
                yield
        finally:
            self._in_call = False

    def _enter(self, path: str, method: str, *args: Any, **kwargs: Any) -> Any:
        """In the place of the root's encode and generate, and of each encoder's own encode."""
        tokens = args[0] if args else kwargs.pop(next(iter(kwargs)))
        call = Call(path, method, tokens, args[1:], kwargs, self.bound, self.stats, self.public.get(method))
        if self.steps.running is not None:
            return call.run_on(self.steps.running, tokens)
        with self._guarded(call.patcher):
            result = self._cached(call)
        return map_tensors(result, lambda tensor: tensor.to(management.intermediate_device()))

    def _cached(self, call: Call) -> Any:
        """The root's result is cached whole, since some models keep state between their encoder and their root."""
        try:
            call = replace(call, scope=self._scope(call.path, call.patcher))
            key = digest(call.scope, call.method, call.tokens, call.args, call.kwargs)
        except Exception as error:
            if is_final(error):
                raise
            reason = str(error) if isinstance(error, NoIdentity) else cause_of(error)
            if noted_passes() is not None:
                raise Missed from None
            if not self._passes_on(call):
                notify(f"{self.request.label} is not cached: {reason}.")
            return self._computed(call)[0]
        is_by_sequence = call.path in self._stateless and not call.args and not call.kwargs
        if (noted := noted_passes()) is not None:
            return self._only_from_the_cache(call, key, is_by_sequence, noted)
        if is_by_sequence:
            return sequences.encode_cached(call, self._computed)
        return CACHE.fetch(None if call.path else key, lambda: self._computed(call))

    def _only_from_the_cache(self, call: Call, key: str, is_by_sequence: bool, noted: list[QueuedPass]) -> Any:
        """Note the passes that the call needs, and raise Missed if there are any."""

        def note(call: Call, keys: list[str], entries: Callable[[Any], Entries]) -> None:
            noted.append(queued_pass(self.steps, self.streaming, call, keys, entries))

        def for_some(call: Call) -> tuple[Any, bool]:
            keys = sequences.keys_of(call)
            note(call, keys, partial(sequences.entries, keys))
            raise Missed

        def for_the_root() -> tuple[Any, bool]:
            if not self._passes_on(call):
                note(call, [key], lambda result: {key: result})
                raise Missed
            try:
                result, may_keep = self._computed(call)
            except Exception as error:  # the root may not take to the stand-ins
                if not noted or is_interrupt(error):
                    raise
            if noted:
                raise Missed
            return result, may_keep

        if not call.path:
            return CACHE.fetch(key, for_the_root)
        if not is_by_sequence:
            raise Missed
        try:
            return sequences.encode_cached(call, for_some)
        except Missed:  # the root goes on, so that its other encoders' passes are noted too
            return sequences.stand_in(self.root.get_submodule(call.path), call)

    def _passes_on(self, call: Call) -> bool:
        """Whether the call only joins the outputs of encoders, each of which comes through `_enter` itself."""
        return call.method == ENCODE and self._is_all_stateless

    def _computed(self, call: Call) -> tuple[Any, bool]:
        """The result, and whether it may be cached."""
        before, random_state, unplanned = self.steps.as_built.changes(), torch.get_rng_state(), self._unplanned
        if self._passes_on(call):
            result, as_planned = call.run_on(self.root, call.tokens), True
            self.steps.check(result, {}, generated=False, final=True)
        else:
            result, as_planned = self.steps.run(call, before)
        if not as_planned or not torch.equal(random_state, torch.get_rng_state()):
            self._unplanned += 1
        notes = self.steps.as_built.changes_since(before) if call.scope else []  # a pack's code may need its own
        self._notes += notes
        if not call.path:
            release_freed_memory()
        root_needs_notes = bool(call.path and notes)
        return result, self._unplanned == unplanned and not root_needs_notes
