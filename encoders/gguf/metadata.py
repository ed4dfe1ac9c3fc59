"""What llama.cpp and transformers must be told about a model in a GGUF file, and what they cannot be told."""

from typing import Any

import numpy as np

from ..architecture import Architecture
from ..models.rope import CONTEXT

ROPE_TENSOR = "rope_freqs.weight"
_TAKES_ROPE_TENSOR = ("llama",)
_ONE_KEY_HEAD_IN_TRANSFORMERS = ("falcon",)
_ROPE_SECTIONS = {"qwen3vl": (24, 20, 20, 0)}  # of 64 frequencies: those for time, height and width
_MAX_DISTANCE = 128
_T5_CONTEXT = 512
# transformers takes every T5 GGUF to be gated and to use ReLU, and no metadata changes that. By kind and activation:
_TRANSFORMERS_ARGUMENTS = {("t5", "gelu_new"): 'dense_act_fn="gelu_new"', ("t5", "relu"): "is_gated_act=False"}


def _is_linear(architecture: Architecture) -> bool:
    return len(set(architecture.rope_factors)) == 1


def _file_type(dtype: str) -> int:
    from gguf import LlamaFileType

    names = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16"}
    return getattr(LlamaFileType, names.get(dtype, f"MOSTLY_{dtype.upper()}"), LlamaFileType.GUESSED)


def to_gguf(architecture: Architecture, dtype: str = "auto") -> dict[str, Any]:
    name = architecture.family.gguf_name(architecture)
    rotary = bool(architecture.rope_theta)
    sizes = {
        "vocab_size": architecture.vocab,
        "context_length": CONTEXT if rotary else architecture.positions or _T5_CONTEXT,
        "block_count": architecture.depth,
        "embedding_length": architecture.width,
        "feed_forward_length": architecture.ffn,
        "attention.head_count": architecture.heads,
        "attention.head_count_kv": architecture.kv_heads,
        "attention.key_length": architecture.head_size,
        "attention.value_length": architecture.head_size,
        "attention.relative_buckets_count": architecture.buckets,
        "rope.dimension_count": architecture.head_size if rotary else 0,
    }
    entries: dict[str, Any] = {key: np.uint32(value) for key, value in sizes.items() if value}
    # For a T5, llama.cpp reads the first and transformers the second.
    for key in (architecture.family.gguf_epsilon, "attention.layer_norm_epsilon"):
        entries[key] = np.float32(architecture.eps)
    if not architecture.family.causal:  # llama.cpp would otherwise hide later tokens, even in a T5 encoder
        entries["attention.causal"] = np.bool_(False)
    if rotary:
        entries["rope.freq_base"] = np.float32(architecture.rope_theta)
    if _is_linear(architecture):
        entries |= {"rope.scaling.type": "linear", "rope.scaling.factor": np.float32(architecture.rope_factors[0])}
    if name in _ROPE_SECTIONS:
        entries["rope.dimension_sections"] = [share * architecture.head_size // 128 for share in _ROPE_SECTIONS[name]]
    return {
        "general.architecture": name,
        "general.name": architecture.title,  # by which transformers tells a UMT5 from a T5
        "general.file_type": np.uint32(_file_type(dtype)),
        "general.quantization_version": np.uint32(2),
        **{f"{name}.{key}": value for key, value in entries.items()},
    }


def rope_tensor(architecture: Architecture) -> np.ndarray | None:
    takes_it = architecture.family.gguf_name(architecture) in _TAKES_ROPE_TENSOR
    if not takes_it or not architecture.rope_factors or _is_linear(architecture):
        return None
    return np.array(architecture.rope_factors, "<f4")


def caveats(architecture: Architecture) -> list[str]:
    """Where another program would open the file and give other numbers."""
    name = architecture.family.gguf_name(architecture)
    if not any(name in layout.gguf for layout in architecture.family.layouts):
        return [f"llama.cpp, transformers and ComfyUI-GGUF do not run a {architecture.title} in GGUF. Triptych does."]
    if architecture.output:
        return ["llama.cpp, transformers and ComfyUI-GGUF have no place for this model's projection. Triptych runs it."]
    unstated = []
    if architecture.activation != architecture.family.default_activation(architecture):
        unstated.append(f"activation ({architecture.activation})")
    if architecture.max_distance != _MAX_DISTANCE:
        unstated.append(f"relative_attention_max_distance ({architecture.max_distance})")
    if architecture.rope_factors and not _is_linear(architecture) and name not in _TAKES_ROPE_TENSOR:
        unstated.append("rope scaling")
    if unstated:
        return [
            f"GGUF has no place for this model's {' or '.join(unstated)}, so programs other than Triptych will give "
            "other numbers. For them, convert to safetensors."
        ]
    if architecture.rope_factors:
        return ["transformers ignores the rope scaling of a GGUF file. For transformers, convert to safetensors."]
    if name in _ONE_KEY_HEAD_IN_TRANSFORMERS and architecture.kv_heads > 1:
        return [f"transformers cannot run this form of {architecture.title} from GGUF. For it, convert to safetensors."]
    if argument := _TRANSFORMERS_ARGUMENTS.get((architecture.kind, architecture.activation)):
        return [f"To open this file in transformers, pass {argument}, which it cannot learn from any GGUF."]
    return []
