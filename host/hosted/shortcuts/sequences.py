"""CLIP and T5 keep no state between their layers and their root, so each sequence's output can be cached alone."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import comfy.clip_model
import comfy.model_management as management
import comfy.text_encoders.t5
import torch
from comfy.sd1_clip import SDClipModel

from ....engine.cache import CACHE
from ....engine.hashing import digest
from ....engine.values import map_tensors, tensors_in
from ..call import Call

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


def keys_of(call: Call) -> list[str]:
    return [digest(call.scope, sequence) for sequence in call.tokens]


def _rows(output: Any, index: int) -> Any:
    return map_tensors(output, lambda tensor: tensor[index : index + 1])


def entries(keys: list[str], batch: Any) -> dict[str, Any]:
    """The output for a batch, as one entry for each of its sequences."""
    return {key: _rows(batch, index) for index, key in enumerate(keys)}


def stand_in(encoder: Any, call: Call) -> Any:
    """Zeros in the shape of the encoder's output."""
    width = encoder.transformer.get_input_embeddings().weight.shape[1]
    hidden = torch.zeros(len(call.tokens), len(call.tokens[0]), width)
    masks = [{"attention_mask": torch.ones(hidden.shape[:2])}] if encoder.return_attention_masks else []
    return hidden, hidden[:, 0], *masks


def _joined(outputs: list[Any]) -> Any:
    columns = iter(zip(*map(tensors_in, outputs), strict=True))
    device = management.intermediate_device()
    return map_tensors(outputs[0], lambda _: torch.cat([tensor.to(device) for tensor in next(columns)]))


def encode_cached(call: Call, compute: Callable[[Call], tuple[Any, bool]]) -> Any:
    """The output for the call's batch. `compute` gets it with the unknown sequences, and says whether to keep it."""
    keys = keys_of(call)
    by_key = dict(zip(keys, call.tokens, strict=True))

    def compute_the_rest(known: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        wanted = [key for key in by_key if key not in known]
        batch, may_keep = compute(replace(call, tokens=[by_key[key] for key in wanted]))
        return entries(wanted, batch), may_keep

    outputs = CACHE.fetch_all(by_key, compute_the_rest)
    return _joined([outputs[key] for key in keys])
