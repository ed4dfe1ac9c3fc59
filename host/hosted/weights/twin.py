"""The twin: stock's own CLIP for the same files, from its own loader. ComfyUI holds its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management as management
import torch

from ....engine.values import map_tensors
from ....errors import TriptychError
from ....model_management import CPU
from ....weights.weight_set import WeightSet
from ...binding import not_dynamic
from ..files.encoder_file import EncoderFile
from ..request import Request
from ..snapshot import Change, repeated
from .missing import Missing
from .skeleton import Skeleton

# What nodes set on a patcher, and a clone takes over.
_PATCHES = ("patches", "weight_wrapper_patches", "hook_patches", "model_options")


def why_no_twin(request: Request, skeleton: Skeleton) -> str | None:
    """What keeps ComfyUI from holding these weights, as far as that shows before it has tried."""
    if request.precision != "auto":
        return f"ComfyUI has no precision {request.precision}"
    for stored in skeleton.origins.values():
        if stored.weight.format.plain_dtype is None and not request.stock_reads_the_files:
            return f"ComfyUI cannot read the {stored.weight.format.name} weights of {stored.file.label}"
    return None


def _all_read(file: EncoderFile) -> dict[str, torch.Tensor]:
    return {**{name: file.read(weight) for name, weight in file.weights.items()}, **file.small_tensors()}


def _as_missing(missing: Missing, key: str, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    return map_tensors(output, lambda tensor: missing.nan(key, tensor.shape, tensor.device).to(tensor.dtype))


class Twin:
    def __init__(self, request: Request, skeleton: Skeleton, moved_to: torch.device | None, dynamic: bool) -> None:
        options = {} if moved_to is None else {"load_device": moved_to, "offload_device": CPU}
        with ExitStack() as stack:
            if not request.stock_reads_the_files:
                stack.enter_context(request.reading(_all_read))
            self._plain = request.load(options, **({} if dynamic else not_dynamic(request.load_clip)))
        self.clip, self.root = self._plain, self._plain.cond_stage_model  # the clone that was used last
        self._held = skeleton.streaming.held
        self._needed = 0  # the bytes that were on the device after the last pass
        self._refuse_misreading(skeleton)
        self._unchecked: WeightSet | None = skeleton.streaming.source
        missing = skeleton.streaming.missing
        for key in missing.shapes:
            self.root.get_submodule(key.rpartition(".")[0]).register_forward_hook(partial(_as_missing, missing, key))

    def _refuse_misreading(self, skeleton: Skeleton) -> None:
        """Raise if a quantised weight was loaded as plain numbers. Stock does so in a CLIP, and 0.3.64 in most."""
        for key, stored in skeleton.origins.items():
            if stored.weight.format.plain_dtype is None:
                layer = self.root.get_submodule(key.rpartition(".")[0])
                is_plain = type(layer.weight) is torch.nn.Parameter and layer.weight.shape == stored.weight.shape
                if is_plain and not any("scale" in name for name, _ in layer.named_parameters()):
                    raise TriptychError(f"ComfyUI would ignore the scales of {stored.file.label}")

    @property
    def is_dynamic(self) -> bool:
        return hasattr(self.clip.patcher, "is_dynamic") and self.clip.patcher.is_dynamic()

    @property
    def is_loaded(self) -> bool:
        """Whether nothing has left the device since the last pass. Under dynamic VRAM, only what was used is there."""
        patcher = self.clip.patcher
        return 0 < self._needed <= patcher.loaded_size() and patcher.current_loaded_device() == patcher.load_device

    def _follow(self, ours: Any) -> None:
        if self.clip is self._plain or self.clip.patcher.patches_uuid != ours.patches_uuid:
            self.clip = self._plain.clone()
        patcher = self.clip.patcher
        for name in _PATCHES:
            setattr(patcher, name, dict(getattr(ours, name)))
        patcher.patches_uuid, patcher.forced_hooks = ours.patches_uuid, ours.forced_hooks

    def _writes(self) -> list[Change]:
        """What other packs have written into the skeleton's parameters."""
        places = [(key.rpartition("."), values) for key, values in self._held.items()]
        as_parameter = partial(torch.nn.Parameter, requires_grad=False)
        return [Change(path, "_parameters", name, None, as_parameter(v.clone())) for (path, _, name), v in places]

    @contextmanager
    def like(self, patcher: Any, changes: Sequence[Change]) -> Iterator[Any]:
        """Yield stock's CLIP, with the patches of our patcher and with these changes to its model."""
        self._follow(patcher)
        self.root.reset_clip_options()
        changes, own = [*changes, *self._writes()], self.clip.patcher
        with ExitStack() as stack:
            if any(change.holder in ("_parameters", "_modules") for change in changes):
                self._unload()  # so that the new parts are placed and patched with the rest
                stack.callback(self._unload)
            stack.enter_context(repeated(changes, self.root))
            if patcher.forced_hooks is not None or patcher.current_hooks is not None:
                stack.callback(own.unpatch_hooks)
            pins = getattr(self.root, "dynamic_pins", {}).get(own.load_device, {})
            if pins.get("current_prompt") is False:  # ComfyUI takes pinned RAM from such a model first
                own.set_in_use_by_current_prompt(True)
                stack.callback(own.set_in_use_by_current_prompt, False)
            yield self.clip
            self._needed = own.loaded_size()
        if self._unchecked is not None:  # only now, when the system has the file's pages
            self._unchecked.look_for_gaps()
            self._unchecked = None

    def load(self, hooks: Any, tokens: Any) -> None:
        """Put the weights on the device, as stock's public methods do. Call it inside `like`."""
        if tokens is not None and hasattr(self.root, "memory_estimation_function"):
            self.clip.load_model(tokens)
        else:
            self.clip.load_model()
        if hooks is not None or self.clip.patcher.current_hooks is not None:
            self.clip.patcher.patch_hooks(hooks)

    def _unload(self) -> None:
        for index, loaded in reversed(list(enumerate(management.current_loaded_models))):
            if loaded.model is not None and loaded.model.model is self.root:
                management.current_loaded_models.pop(index).model_unload()
