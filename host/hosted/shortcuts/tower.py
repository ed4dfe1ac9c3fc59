"""Run a vision tower once for each image."""

from typing import Any

import torch

from ....engine.cache import CACHE
from ....engine.hashing import digest
from ....engine.values import all_finite, map_tensors, tensors_in
from ..snapshot import Snapshot

_TOWERS = {
    "comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer",
    "comfy.text_encoders.qwen35.Qwen35VisionModel",
    "comfy.text_encoders.qwen3vl.Qwen3VLVisionModel",
    "comfy.text_encoders.gemma4.Gemma4VisionEncoder",
    "comfy.clip_model.CLIPVision",
}


def is_known(module: torch.nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__qualname__}" in _TOWERS


def once(scope: str, generates: bool, tower: torch.nn.Module, pixels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the tower's `forward`. Its output is kept only if the run left nothing on the model."""

    def compute() -> tuple[Any, bool]:
        before = Snapshot(tower, with_tensors=False)
        result = type(tower).forward(tower, pixels, *args, **kwargs)
        return result, not before.changes() and all(all_finite(tensor) for tensor in tensors_in(result))

    key = digest("tower", scope, pixels, args, kwargs)
    return map_tensors(CACHE.fetch(key, compute), lambda tensor: tensor.to(pixels.device))
