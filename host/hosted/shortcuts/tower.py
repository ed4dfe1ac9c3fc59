"""Run a vision tower once for each image."""

from typing import Any

import torch

from ....engine.cache import CACHE
from ....engine.values import all_finite, map_tensors, tensors_in
from ..identity import content_key
from .agreement import agrees

_TOWERS = {
    "comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer",
    "comfy.text_encoders.qwen35.Qwen35VisionModel",
    "comfy.text_encoders.qwen3vl.Qwen3VLVisionModel",
    "comfy.clip_model.CLIPVision",
}


def is_known(module: torch.nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__qualname__}" in _TOWERS


def _state(tower: torch.nn.Module) -> list[tuple[str, int]]:
    return [(name, id(value)) for module in tower.modules() for name, value in vars(module).items()]


def once(scope: str, tower: torch.nn.Module, pixels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """In place of the tower's `forward`. Its first run is the check: it must leave nothing on the model."""
    key = content_key("tower", scope, pixels, args, kwargs)
    if key and (known := CACHE.get(key)) is not None:
        return map_tensors(known, lambda tensor: tensor.to(pixels.device))
    before = _state(tower)
    result = type(tower).forward(tower, pixels, *args, **kwargs)
    stateless = agrees(type(tower), lambda: _state(tower) == before)
    if key and stateless and all(all_finite(tensor) for tensor in tensors_in(result)):
        CACHE.put({key: result})
    return result
