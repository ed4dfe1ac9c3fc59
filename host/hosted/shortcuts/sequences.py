"""CLIP and T5 keep no state between their layers and their root, so each sequence's output can be cached alone."""

from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any

import comfy.clip_model
import comfy.text_encoders.t5
import torch
from comfy.sd1_clip import SDClipModel

from ....engine.cache import CACHE
from ....engine.hashing import digest
from ....engine.values import map_tensors, tensors_in

_TRANSFORMERS = (comfy.clip_model.CLIPTextModel, comfy.text_encoders.t5.T5)


def runs_stocks_forward(module: torch.nn.Module) -> bool:
    """Return whether this is one encoder of a model, with the forward pass that most of them share."""
    shared = ("encode", "forward", "process_tokens")
    return all(getattr(type(module), name, None) is getattr(SDClipModel, name) for name in shared)


def paths_in(root: torch.nn.Module) -> list[str]:
    encoders = [(path, module) for path, module in root.named_modules() if path and runs_stocks_forward(module)]
    return [path for path, module in encoders if type(module.transformer) in _TRANSFORMERS]


def are_all_of(root: torch.nn.Module, paths: Collection[str]) -> bool:
    """Return whether the root has no weights but these encoders'."""
    return bool(paths) and all(key.startswith(tuple(f"{path}." for path in paths)) for key in root.state_dict())


def _joined(outputs: list[Any]) -> Any:
    columns = iter(zip(*map(tensors_in, outputs), strict=True))
    return map_tensors(outputs[0], lambda _: torch.cat([tensor.cpu() for tensor in next(columns)]))


def encode_cached(model_key: str, sequences: list[Any], compute: Callable[[list[Any]], tuple[Any, bool]]) -> Any:
    """Return the output for a batch. `compute` gets the sequences that are not cached, as `Cache.fetch_all` says."""
    keys = [digest(model_key, sequence) for sequence in sequences]
    by_key = dict(zip(keys, sequences, strict=True))

    def compute_the_rest(known: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        wanted = [key for key in by_key if key not in known]
        batch, may_cache = compute([by_key[key] for key in wanted])
        return {key: map_tensors(batch, itemgetter(slice(row, row + 1))) for row, key in enumerate(wanted)}, may_cache

    outputs = CACHE.fetch_all(by_key, compute_the_rest)
    return _joined([outputs[key] for key in keys])
