"""CLIP and T5 keep no state between their layers and their root, so each sequence's output can be cached alone."""

from collections.abc import Callable, Collection
from typing import Any

import comfy.clip_model
import comfy.model_management as management
import comfy.text_encoders.t5
import torch
from comfy.sd1_clip import SDClipModel

from ....engine.cache import CACHE
from ....engine.values import all_finite, map_tensors, tensors_in
from ..identity import content_key

_TRANSFORMERS = (comfy.clip_model.CLIPTextModel, comfy.text_encoders.t5.T5)


def runs_stocks_forward(module: torch.nn.Module) -> bool:
    """Whether this is one encoder of a model, with the forward pass that most of them share."""
    shared = ("encode", "forward", "process_tokens")
    return all(getattr(type(module), name, None) is getattr(SDClipModel, name) for name in shared)


def paths_in(root: torch.nn.Module) -> list[str]:
    encoders = [(path, module) for path, module in root.named_modules() if path and runs_stocks_forward(module)]
    return [path for path, module in encoders if type(module.transformer) in _TRANSFORMERS]


def are_all_of(root: torch.nn.Module, paths: Collection[str]) -> bool:
    """Whether the root has no weights but these encoders'."""
    return bool(paths) and all(key.startswith(tuple(f"{path}." for path in paths)) for key in root.state_dict())


def _rows(output: Any, index: int) -> Any:
    return map_tensors(output, lambda tensor: tensor[index : index + 1])


def _joined(outputs: list[Any]) -> Any:
    columns = iter(zip(*map(tensors_in, outputs), strict=True))
    device = management.intermediate_device()
    return map_tensors(outputs[0], lambda _: torch.cat([tensor.to(device) for tensor in next(columns)]))


def encode_cached(
    scope: str, sequences: list[list[Any]], compute: Callable[[list[list[Any]]], tuple[Any, bool]]
) -> Any:
    """`compute` gives the output of a batch, and whether that may be cached."""
    keys = [content_key(scope, sequence) for sequence in sequences]
    if None in keys:
        return compute(sequences)[0]
    by_key = dict(zip(map(str, keys), sequences, strict=True))
    known = {key: output for key in by_key if (output := CACHE.get(key)) is not None}
    if wanted := [key for key in by_key if key not in known]:
        batch, cacheable = compute([by_key[key] for key in wanted])
        fresh = {key: _rows(batch, index) for index, key in enumerate(wanted)}
        if cacheable and all_finite(batch[0]):
            CACHE.put(fresh)
        known |= fresh
    return _joined([known[str(key)] for key in keys])
