"""A language model's GGUF under stock's names, with the changes that llama.cpp's converter made undone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import TriptychError, quoted
from ...weights.bundle import Bundle
from ...weights.quant.derived import Derived
from ...weights.quant.extended import Extended
from ...weights.weight import Weight
from ..models.layouts import interleaved_halves
from .linear_attention import LinearAttention

_OUTSIDE_BLOCKS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LLAMA_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_QWEN35_BLOCK = {**_LLAMA_BLOCK, "post_attention_norm": "post_attention_layernorm"}
_GEMMA_BLOCK = {
    **_LLAMA_BLOCK,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_BLOCK = {
    **_GEMMA_BLOCK,
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
}
_KEY = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<module>\w+)\.(?P<leaf>weight|bias)")
_IN_BLOCK = re.compile(r"blk\.(?P<block>\d+)\.(?P<name>.+)")
_ROPE_TABLE = "rope_freqs.weight"  # stock has its own rope
_SPARE_ROWS = 1024  # a vocabulary is rounded up by less than this


@dataclass(frozen=True)
class _Dialect:
    block: Mapping[str, str]
    interleaved: bool = False  # the halves of each query and key head
    norms_plus_one: bool = False  # the model adds 1 to its norms' weights, and the converter has done so already
    table_rows: int = 0  # the converter may cut off the rows that no token uses
    has_linear_attention: bool = False


DIALECTS = {
    **dict.fromkeys(("llama", "mistral3"), _Dialect(_LLAMA_BLOCK, interleaved=True)),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3", "qwen3vl"), _Dialect(_LLAMA_BLOCK)),
    "qwen35": _Dialect(_QWEN35_BLOCK, norms_plus_one=True, has_linear_attention=True),
    "gemma2": _Dialect(_GEMMA_BLOCK, norms_plus_one=True),
    "gemma3": _Dialect(_GEMMA_BLOCK, norms_plus_one=True, table_rows=262_208),
    "gemma4": _Dialect(_GEMMA4_BLOCK),
}


def architecture_of(bundle: Bundle) -> str | None:
    """That of a GGUF with llama.cpp's names for a language model."""
    name = bundle.metadata.get("general.architecture")
    return name if isinstance(name, str) and "blk.0.attn_norm.weight" in bundle.tensors else None


def minus_one(weight: Weight) -> Weight:
    return Weight(Derived.of([weight.format], weight.shape, lambda values: values - 1))


def _head_size(bundle: Bundle, architecture: str) -> int:
    heads = bundle.metadata.get(f"{architecture}.attention.head_count")
    queries = bundle.tensors.get("blk.0.attn_q.weight")
    rows = queries.shape[0] if queries is not None and queries.shape else 0
    if type(heads) is not int or not 0 < heads <= rows or rows % (2 * heads):
        raise TriptychError(f"{bundle.label} states no number of heads that fits its weights. Use another GGUF.")
    return rows // heads


def _stock_name(bundle: Bundle, key: str, dialect: _Dialect) -> str:
    found = _KEY.fullmatch(key)
    module = found and (_OUTSIDE_BLOCKS if found["block"] is None else dialect.block).get(found["module"])
    if found is None or module is None:
        raise TriptychError(
            f"{bundle.label} has a part for which ComfyUI's models have no place, and would be wrong without it "
            f"({quoted(key)}). Use a safetensors version of the model."
        )
    block = "" if found["block"] is None else f"model.layers.{found['block']}."
    return block + module + ("" if module == "layer_scalar" else f".{found['leaf']}")


def _linear_attention(bundle: Bundle, architecture: str) -> tuple[dict[str, Weight], set[str]]:
    """Its weights, and the keys that are thereby dealt with. The blocks that only draft tokens count among those."""
    attention = LinearAttention.stated_in(bundle.metadata, architecture)
    if attention is None:
        raise TriptychError(f"{bundle.label} does not state the sizes of its attention. Use another GGUF.")
    places = [found for key in bundle.tensors if (found := _IN_BLOCK.fullmatch(key))]
    drafting = {place["block"] for place in places if place["name"].startswith("nextn.")}
    weights, done = {}, {place[0] for place in places if place["block"] in drafting}
    for place in places:
        if place[0] not in done and bundle.tensors[place[0]].shape:
            (weight := bundle.weight(place[0])).check(bundle.label, place[0])
            for name, part in (attention.weights(place["name"], weight) or {}).items():
                weights[f"model.layers.{place['block']}.linear_attn.{name}"] = part
                done.add(place[0])
    return weights, done


def decoder_weights(bundle: Bundle, architecture: str) -> dict[str, Weight]:
    if architecture not in DIALECTS:
        raise TriptychError(
            f"{bundle.label} has the GGUF architecture {quoted(architecture)}, which this loader does not read. "
            "Use a safetensors version of the model."
        )
    dialect = DIALECTS[architecture]
    weights, done = _linear_attention(bundle, architecture) if dialect.has_linear_attention else ({}, set())
    head_size = _head_size(bundle, architecture) if dialect.interleaved else 0
    for key in bundle.tensors:
        if key == _ROPE_TABLE or key in done:
            continue
        name, weight = _stock_name(bundle, key, dialect), bundle.weight(key)
        weight.check(bundle.label, key)
        rows = weight.shape[0] if weight.shape else 0
        if dialect.interleaved and (".q_proj." in name or ".k_proj." in name):
            weight = weight.rearranged(order=interleaved_halves(rows, head_size))
        elif dialect.norms_plus_one and name.endswith("norm.weight"):
            weight = minus_one(weight)
        elif key == "token_embd.weight" and 0 < dialect.table_rows - rows < _SPARE_ROWS:
            weight = Weight(Extended.of(weight.format, dialect.table_rows))
        weights[name] = weight
    return weights
