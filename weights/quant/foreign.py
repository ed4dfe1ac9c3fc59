"""Other programs' quantisations, which we do not decode, by the tensors that give them away."""

import re
from collections.abc import Iterable

# In a weight's place, so that the weight would only seem to be missing. By the end of a key.
_INSTEAD = {
    "AWQ or GPTQ": r"qweight|qzeros",
    "optimum-quanto": r"weight\._(data|scale|shift)(\._data)?",
    "compressed-tensors": r"weight_packed",
    "HQQ": r"W_q",
    "torchao": r"_weight_qdata|weight:qdata",
    "ExLlama": r"q_weight|trellis",
    "AQLM": r"codebooks",
    "mxfp4": r"(gate_up|down)_proj_blocks",
}
# Beside a weight, by the rest of a key. They count only where no format of ours understands them.
_BESIDE = {
    "weight_scale_2": "ModelOpt's nvfp4, with no note for ComfyUI",
    "weight_zero_point": "integer weights with zero points",
    "biases": "MLX",
    "svd_up": "SDNQ",
    "zero_point": "SDNQ",
}
_MARKS = re.compile(r"\.(?:" + "|".join(f"(?P<_{n}>{mark})" for n, mark in enumerate(_INSTEAD.values())) + ")$")


def in_place_of_weights(keys: Iterable[str]) -> str | None:
    found = next(filter(None, map(_MARKS.search, keys)), None)
    if found is None:
        return None
    return next(name for n, name in enumerate(_INSTEAD) if found[f"_{n}"])


def weight_key(key: str) -> str:
    """The key of the weight that this tensor stands in for, or else its own."""
    return _MARKS.sub(".weight", key)


def beside_a_weight(names: Iterable[str]) -> str | None:
    return next((_BESIDE[name] for name in names if name in _BESIDE), None)
