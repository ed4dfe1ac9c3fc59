"""Stock's own CLIP for the same files, from stock's own loader. ComfyUI holds its weights, and it is the fallback."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ...engine.stats import count_pass
from ...engine.values import map_tensors
from ...errors import TriptychError, is_final
from ...model_management import CPU
from ...notices import cause_of
from .. import compat
from ..clip.binding import adopted, not_dynamic
from ..clip.protocols import Clip, Patcher
from .call import Call
from .fallback import ignores_scales
from .files.encoder_file import EncoderFile
from .request import LoadRequest
from .snapshot import Change, applied
from .streaming.missing import Missing
from .streaming.skeleton import Skeleton
from .strengths import scaled

_SET_BY_NODES = ("patches", "weight_wrapper_patches", "hook_patches", "model_options")  # on a patcher


@contextmanager
def injected(patcher: Patcher) -> Iterator[None]:
    """Put a bypass LoRA's wrappers around the skeleton's layers, if the patcher has one."""
    with ExitStack() as stack:
        if patcher.injections and not patcher.is_injected:
            stack.callback(patcher.eject_model)
            patcher.inject_model()
        yield


def _known_obstacle(request: LoadRequest, skeleton: Skeleton) -> str | None:
    """Return what keeps ComfyUI from holding these weights, as far as that shows before it has tried."""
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


class StockClip:
    """Loads stock's CLIP when it is first needed."""

    def __init__(self, request: LoadRequest, skeleton: Skeleton, device: torch.device) -> None:
        self._request, self._skeleton, self._device = request, skeleton, device
        self.obstacle = _known_obstacle(request, skeleton)
        # By the device, and whether it may use dynamic VRAM: the CLIP as it was loaded, and the clone used last.
        self._loaded: dict[tuple[torch.device, bool], tuple[Clip, Clip]] = {}
        if skeleton.unstreamable and self.obstacle:
            raise TriptychError(
                f"{request.label} can neither be streamed ({skeleton.unstreamable}) nor be held by ComfyUI "
                f"({self.obstacle}). Use ComfyUI's own loader, or another version of the file."
            )

    @property
    def patchers(self) -> list[Patcher]:
        return [clone.patcher for _, clone in self._loaded.values()]

    def release(self) -> None:
        self._loaded.clear()

    def _load(self, device: torch.device, dynamic: bool) -> Clip:
        request, missing = self._request, self._skeleton.streaming.missing
        self._skeleton.streaming.source.look_for_gaps()  # it also raises for a file that is away, which may return
        options = {} if device == self._device else {"load_device": device, "offload_device": CPU}
        try:
            with compat.watching_loads() as loads, ExitStack() as stack:
                if not request.stock_reads_the_files:
                    stack.enter_context(request.reading(_all_read))
                clip = request.load(options, **({} if dynamic else not_dynamic(request.load_clip)))
            if any(ignores_scales(*one) for one in loads):  # stock does so in a CLIP, and 0.3.64 in most models
                raise TriptychError(f"ComfyUI would ignore the scales of {request.label}")
        except Exception as error:
            if not is_final(error) and not self._skeleton.unstreamable:
                self.obstacle = cause_of(error)
            raise
        for key in missing.shapes:
            layer = clip.cond_stage_model.get_submodule(key.rpartition(".")[0])
            layer.register_forward_hook(partial(_as_missing, missing, key))
        return clip

    def _clone_like(self, ours: Patcher) -> Clip:
        """Return a clone of stock's CLIP that has our patcher's patches. Stock's dynamic patcher takes no hooks."""
        has_hooks = ours.forced_hooks is not None or ours.current_hooks is not None
        place = ours.load_device, not (has_hooks and compat.has_dynamic_vram())
        plain, clone = self._loaded.get(place) or (self._load(*place), None)
        if clone is None or clone.patcher.patches_uuid != ours.patches_uuid:
            clone = plain.clone()
        self._loaded[place] = plain, clone
        for name in _SET_BY_NODES:
            setattr(clone.patcher, name, dict(getattr(ours, name)))
        clone.patcher.patches_uuid, clone.patcher.forced_hooks = ours.patches_uuid, ours.forced_hooks
        return clone

    def run(self, call: Call, changes: Sequence[Change], use: Callable[[Clip], Any]) -> Any:
        """Call `use` with stock's CLIP, which meanwhile has all that nodes have done to ours."""
        if self.obstacle:
            raise TriptychError(self.obstacle)
        loaded_before = sum(patcher.loaded_size() for patcher in self.patchers)
        clone = self._clone_like(call.patcher)
        clip, root = adopted(type(clone), clone), clone.cond_stage_model
        if call.clip is not None:  # its clip skip, its tokenizer and the like
            vars(clip).update((n, v) for n, v in vars(call.clip).items() if n != "patcher" and not callable(v))
        root.reset_clip_options()
        with ExitStack() as stack:
            if any(change.replaces_weights for change in changes):
                compat.unload(root)  # so that the pack's parts are placed and patched with the rest
                stack.callback(compat.unload, root)
                call.has_loaded = False
            if call.patcher.forced_hooks is not None or call.patcher.current_hooks is not None:
                stack.callback(clip.patcher.unpatch_hooks)
            with (
                applied(changes, root),
                scaled(root, call.strengths),
                compat.in_use_by_this_run(clip.patcher),
                compat.replaced(call, "running", root),
            ):
                result = use(clip)
            is_larger = sum(patcher.loaded_size() for patcher in self.patchers) > loaded_before
        call.has_moved_weights |= is_larger and clip.patcher.load_device != CPU
        count_pass(clip.patcher.load_device, "stock")
        return result

    def load_weights(self, call: Call, clip: Clip, tokens: Any) -> None:
        """Put the weights on the device, as stock's public methods do. Like them, do it once for all the encoders."""
        if not call.has_loaded:
            takes_tokens = tokens is not None and hasattr(clip.cond_stage_model, "memory_estimation_function")
            clip.load_model(*([tokens] if takes_tokens else []))
            call.has_loaded = True
        if call.patcher.current_hooks is not None or clip.patcher.current_hooks is not None:
            clip.patcher.patch_hooks(call.patcher.current_hooks)
