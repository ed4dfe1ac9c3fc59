"""The same model with its weights held by ComfyUI, as its own loader would. It is built when a pass first needs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.sd
import torch

from ....engine.values import map_tensors
from ..request import Request
from .skeleton import Skeleton, build_with_stock
from .streaming import Missing


def why_not_stock(request: Request, skeleton: Skeleton) -> str | None:
    """What keeps ComfyUI from holding these weights, as far as that shows before it has tried."""
    if request.precision != "auto":
        return f"ComfyUI has no precision {request.precision}"
    if all(state.stock_path for state in request.states):
        return None
    for key, weight in skeleton.streaming.source.weights.items():
        if weight.format.plain_dtype is None:
            return f"ComfyUI cannot read the {weight.format.name} weights of {skeleton.origins[key].label}"
    return None


def _load(request: Request) -> Any:
    paths = [state.stock_path for state in request.states]
    if all(paths):
        return comfy.sd.load_clip(
            list(map(str, paths)), request.embedding_folders, request.clip_type, request.stock_options
        )
    tensors = [{key: state.read(weight) for key, weight in state.weights.items()} for state in request.states]
    return build_with_stock(request, tensors, request.stock_options)


def _as_missing(missing: Missing, key: str, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    return map_tensors(output, lambda tensor: missing.nan(key, tensor.shape, tensor.device).to(tensor.dtype))


class StockWeights:
    def __init__(self, request: Request, skeleton: Skeleton) -> None:
        self._clip = _load(request)
        self._patched: Any = None
        self.root: torch.nn.Module = self._clip.cond_stage_model
        self.misread = self._misread(skeleton)
        missing = skeleton.streaming.missing
        for key in missing.shapes:
            self.root.get_submodule(key.rpartition(".")[0]).register_forward_hook(partial(_as_missing, missing, key))

    def _misread(self, skeleton: Skeleton) -> str | None:
        """Stock ignores the scales of a CLIP, and 0.3.64 those of any newer format."""
        for key, weight in skeleton.streaming.source.weights.items():
            if weight.format.plain_dtype is None and not skeleton.unstreamable:
                layer = self.root.get_submodule(key.rpartition(".")[0])
                if type(layer.weight) is torch.nn.Parameter and getattr(layer, "scale_weight", None) is None:
                    return f"ComfyUI would ignore the scales of {skeleton.origins[key].label}"
        return None

    def is_on(self, device: torch.device) -> bool:
        patcher = (self._patched or self._clip).patcher
        return bool(patcher.current_loaded_device() == device and patcher.loaded_size() >= patcher.model_size())

    @property
    def device(self) -> torch.device:
        return self._clip.patcher.load_device

    def load(self, bound: Any, tokens: Any) -> None:
        """Put the weights on the device, with the patches and hooks of the patcher that is bound to the skeleton."""
        if self._patched is None or self._patched.patcher.patches_uuid != bound.patches_uuid:
            self._patched = self._clip.clone()
        patcher = self._patched.patcher
        patcher.patches, patcher.patches_uuid = dict(bound.patches), bound.patches_uuid
        patcher.hook_patches, patcher.forced_hooks = dict(bound.hook_patches), None
        if tokens is not None and hasattr(self.root, "memory_estimation_function"):
            self._patched.load_model(tokens)
        else:
            self._patched.load_model()
        if bound.current_hooks is not None:
            patcher.patch_hooks(bound.current_hooks)

    @contextmanager
    def set_like(self, settings: dict[tuple[str, str], Any]) -> Iterator[None]:
        """With the settings that nodes have changed on the skeleton."""
        places = [(self.root.get_submodule(path), name, value) for (path, name), value in settings.items()]
        before = [(module, name, getattr(module, name, None)) for module, name, _ in places]
        try:
            for module, name, value in places:
                setattr(module, name, value)
            yield
        finally:
            for module, name, value in before:
                setattr(module, name, value)
            if self._patched is not None:
                self._patched.patcher.unpatch_hooks()
