"""Which quantisation a weight has: both generations of scaled fp8 are applied, and any unknown one is refused."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from ..errors import TriptychError, quoted
from .decoding import can_decode
from .discovery import Found
from .mapping import Files
from .tensors import FLOATS, Stored, Weight

_FP8_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_SCALES = ("scale_weight", "weight_scale")
# Input scales serve fp8 products; ours are float32.
COMPANIONS = (*_SCALES, "scale_input", "input_scale", "comfy_quant")
_FOREIGN = {
    "weight_scale_inv": "block-scaled fp8",
    "weight_scale_2": "nvfp4",
    "weight_zero_point": "integer weights with zero points",
    "qweight": "GPTQ or AWQ",
    "SCB": "bitsandbytes int8",
    "absmax": "bitsandbytes 4-bit",
}


def _refusal(label: str, what: object) -> TriptychError:
    return TriptychError(
        f"{label} is quantised as {quoted(what)}, which Triptych does not decode. "
        "Use an fp16, bf16, fp8, scaled fp8 or GGUF version of the model."
    )


def _json(label: str, text: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise TriptychError(
            f"{label} is damaged: its note on quantisation cannot be read. Download it again."
        ) from error


def _declared(label: str, note: Stored | None, listed: Any, files: Files) -> str | None:
    if note is not None:
        listed = _json(label, note.bytes(files, 0, min(note.size, 1 << 16)).numpy().tobytes())
    if listed is None:
        return None
    name = str(listed.get("format") if isinstance(listed, dict) else listed)
    if name not in _FP8_FORMATS:
        raise _refusal(label, name)
    return _FP8_FORMATS[name]


def with_scales(
    found: Found, tensors: Mapping[str, Stored], metadata: Mapping[str, Any], files: Files, label: str
) -> dict[str, Weight]:
    layers = _json(label, metadata.get("_quantization_metadata", "{}")).get("layers")
    beside: dict[str, dict[str, Stored]] = defaultdict(dict)
    stems = {rule.key.rpartition(".")[0] for rule in found.rules.values()}
    for key, stored in tensors.items():
        stem, _, leaf = key.rpartition(".")
        if leaf in _FOREIGN and key.startswith(found.prefix) and (stem in stems or leaf in ("qweight", "absmax")):
            raise _refusal(label, _FOREIGN[leaf])
        beside[stem][leaf] = stored
    weights = {}
    for name, weight in found.weights.items():
        stem, _, leaf = found.rules[name].key.rpartition(".")
        if leaf == "weight":
            listed = layers.get(stem) if isinstance(layers, dict) else None
            declared = _declared(label, beside[stem].get("comfy_quant"), listed, files)
            scale = next((beside[stem][leaf] for leaf in _SCALES if leaf in beside[stem]), None)
            if declared and scale is None:
                raise TriptychError(f"{label} lacks the scale of {quoted(stem)}. Download it again.")
            if declared and weight.stored.dtype == "U8":
                weight = replace(weight, stored=replace(weight.stored, dtype=declared))
            if scale and (scale.dtype not in FLOATS or scale.shape not in _scale_shapes(scale, weight.stored)):
                raise _refusal(label, f"{weight.stored.dtype} with {scale.dtype} scales of shape {list(scale.shape)}")
            weight = replace(weight, scale=scale)
        if not can_decode(weight.stored):
            raise _refusal(label, weight.stored.dtype)
        weights[name] = weight
    return weights


def _scale_shapes(scale: Stored, weight: Stored) -> tuple[tuple[int, ...], ...]:
    """One factor, or one for each row."""
    rows = prod(weight.shape[:-1])
    return (1,) * len(scale.shape), (rows,), (rows, 1)
