"""What an encoder is: its sizes, and the parameters that each family has, under Hugging Face's names."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Parameter:
    name: str  # {n} stands for the block
    role: str  # matrix [out, in], table (of embeddings), gain (of a LayerNorm), rms (of an RMS norm), bias
    dims: tuple[str, ...]  # fields of Architecture
    when: str | None = None  # a flag of Architecture, which the parameter's presence in a file turns on


def _linear(stem: str, out: str, into: str, bias: bool = False, when: str | None = None) -> list[Parameter]:
    weight = Parameter(f"{stem}.weight", "matrix", (out, into), when)
    return [weight, Parameter(f"{stem}.bias", "bias", (out,), when)] if bias else [weight]


def _layer_norm(stem: str, when: str | None = None) -> list[Parameter]:
    return [Parameter(f"{stem}.weight", "gain", ("width",), when), Parameter(f"{stem}.bias", "bias", ("width",), when)]


_CLIP, _T5 = "text_model.encoder.layers.{n}", "encoder.block.{n}.layer"
_LLAMA, _FALCON = "model.layers.{n}", "transformer.h.{n}"
T5_BIAS = _T5 + ".0.SelfAttention.relative_attention_bias.weight"

# Each family's list starts with its token embeddings.
PARAMETERS: dict[str, list[Parameter]] = {
    "clip": [
        Parameter("text_model.embeddings.token_embedding.weight", "table", ("vocab", "width")),
        Parameter("text_model.embeddings.position_embedding.weight", "table", ("positions", "width")),
        *_layer_norm(f"{_CLIP}.layer_norm1"),
        *(p for x in ("q", "k", "v", "out") for p in _linear(f"{_CLIP}.self_attn.{x}_proj", "width", "width", True)),
        *_layer_norm(f"{_CLIP}.layer_norm2"),
        *_linear(f"{_CLIP}.mlp.fc1", "ffn", "width", bias=True),
        *_linear(f"{_CLIP}.mlp.fc2", "width", "ffn", bias=True),
        *_layer_norm("text_model.final_layer_norm"),
        *_linear("text_projection", "projection", "width", when="projected"),
    ],
    "t5": [
        Parameter("shared.weight", "table", ("vocab", "width")),
        Parameter(T5_BIAS.format(n=0), "table", ("buckets", "heads")),
        Parameter(T5_BIAS, "table", ("buckets", "heads"), "bias_per_block"),
        Parameter(f"{_T5}.0.layer_norm.weight", "rms", ("width",)),
        *(p for x in "qkv" for p in _linear(f"{_T5}.0.SelfAttention.{x}", "inner", "width")),
        *_linear(f"{_T5}.0.SelfAttention.o", "width", "inner"),
        Parameter(f"{_T5}.1.layer_norm.weight", "rms", ("width",)),
        *_linear(f"{_T5}.1.DenseReluDense.wi", "ffn", "width", when="ungated"),
        *_linear(f"{_T5}.1.DenseReluDense.wi_0", "ffn", "width", when="gated"),
        *_linear(f"{_T5}.1.DenseReluDense.wi_1", "ffn", "width", when="gated"),
        *_linear(f"{_T5}.1.DenseReluDense.wo", "width", "ffn"),
        Parameter("encoder.final_layer_norm.weight", "rms", ("width",)),
    ],
    "llama": [
        Parameter("model.embed_tokens.weight", "table", ("vocab", "width")),
        Parameter(f"{_LLAMA}.input_layernorm.weight", "rms", ("width",)),
        *_linear(f"{_LLAMA}.self_attn.q_proj", "inner", "width"),
        *(p for x in "kv" for p in _linear(f"{_LLAMA}.self_attn.{x}_proj", "kv_inner", "width")),
        Parameter(f"{_LLAMA}.self_attn.q_proj.bias", "bias", ("inner",), "qkv_bias"),
        *(Parameter(f"{_LLAMA}.self_attn.{x}_proj.bias", "bias", ("kv_inner",), "qkv_bias") for x in "kv"),
        *(Parameter(f"{_LLAMA}.self_attn.{x}_norm.weight", "rms", ("head_size",), "qk_norm") for x in "qk"),
        *_linear(f"{_LLAMA}.self_attn.o_proj", "width", "inner"),
        Parameter(f"{_LLAMA}.post_attention_layernorm.weight", "rms", ("width",)),
        *(p for x in ("gate", "up") for p in _linear(f"{_LLAMA}.mlp.{x}_proj", "ffn", "width")),
        *_linear(f"{_LLAMA}.mlp.down_proj", "width", "ffn"),
        Parameter("model.norm.weight", "rms", ("width",)),
    ],
    "falcon": [
        Parameter("transformer.word_embeddings.weight", "table", ("vocab", "width")),
        *_layer_norm(f"{_FALCON}.input_layernorm", "one_norm"),
        *_layer_norm(f"{_FALCON}.ln_attn", "two_norms"),
        *_layer_norm(f"{_FALCON}.ln_mlp", "two_norms"),
        *_linear(f"{_FALCON}.self_attention.query_key_value", "fused", "width"),
        *_linear(f"{_FALCON}.self_attention.dense", "width", "width"),
        *_linear(f"{_FALCON}.mlp.dense_h_to_4h", "ffn", "width"),
        *_linear(f"{_FALCON}.mlp.dense_4h_to_h", "width", "ffn"),
        *_layer_norm("transformer.ln_f"),
    ],
}

# A family needs exactly one flag of its pair; a file that shows neither lacks the tensors of the first.
EITHER = {"t5": ("gated", "ungated"), "falcon": ("one_norm", "two_norms")}


@dataclass(frozen=True)
class Architecture:
    family: str
    depth: int
    flags: tuple[str, ...] = ()
    # Shown by the tensors' shapes, where the family has them:
    width: int = 0
    ffn: int = 0
    vocab: int = 0
    inner: int = 0  # all query heads
    kv_inner: int = 0  # all key heads
    fused: int = 0  # queries, keys and values in one matrix
    positions: int = 0
    projection: int = 0
    buckets: int = 0
    # Settled by a config file, GGUF metadata or the table of known models:
    heads: int = 0
    head_size: int = 0
    activation: str = ""
    eps: float = 0.0
    max_distance: int = 128
    rope_theta: float = 0.0
    rope_factors: tuple[float, ...] = ()  # each rotary frequency is divided by its factor

    @property
    def kind(self) -> str:
        """The family, told apart further where the tensors' names allow it."""
        marks = {"bias_per_block": "umt5", "qk_norm": "qwen3", "qkv_bias": "qwen2"}
        return next((kind for flag, kind in marks.items() if flag in self.flags), self.family)

    @property
    def part(self) -> str:
        if self.family == "clip":
            return "clip_g" if self.width == 1280 else "clip_l"
        return "t5" if self.family == "t5" else "llm"

    @property
    def kv_heads(self) -> int:
        return ((self.fused - self.width) // 2 if self.fused else self.kv_inner) // self.head_size

    @property
    def embeddings(self) -> str:
        return PARAMETERS[self.family][0].name

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Every tensor that this model has, by name."""
        return {
            parameter.name.format(n=n): parameter
            for parameter in PARAMETERS[self.family]
            if parameter.when is None or parameter.when in self.flags
            for n in range(self.depth if "{n}" in parameter.name else 1)
        }

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, dim) for dim in self.parameters[name].dims)
