"""Llama and the models that share its block: Qwen2, Qwen3, and the text models of Qwen2.5-VL and Qwen3-VL."""

from collections.abc import Collection

import torch

from ..architecture import Architecture, Parameter, linear
from .decoder import GGUF_MARKS, Decoder, DecoderFamily
from .family import Config
from .layouts import Layout, Rule, flax_names, interleaved_halves, renamed, same_names

_BLOCK = "model.layers.{n}."

PARAMETERS = (
    Parameter("model.embed_tokens.weight", "table", ("vocab", "width")),
    Parameter(_BLOCK + "input_layernorm.weight", "rms", ("width",)),
    *linear(_BLOCK + "self_attn.q_proj", "inner", "width"),
    *linear(_BLOCK + "self_attn.k_proj", "kv_inner", "width"),
    *linear(_BLOCK + "self_attn.v_proj", "kv_inner", "width"),
    Parameter(_BLOCK + "self_attn.q_proj.bias", "bias", ("inner",), "qkv_bias"),
    Parameter(_BLOCK + "self_attn.k_proj.bias", "bias", ("kv_inner",), "qkv_bias"),
    Parameter(_BLOCK + "self_attn.v_proj.bias", "bias", ("kv_inner",), "qkv_bias"),
    Parameter(_BLOCK + "self_attn.q_norm.weight", "rms", ("head_size",), "qk_norm"),
    Parameter(_BLOCK + "self_attn.k_norm.weight", "rms", ("head_size",), "qk_norm"),
    *linear(_BLOCK + "self_attn.o_proj", "width", "inner"),
    Parameter(_BLOCK + "post_attention_layernorm.weight", "rms", ("width",)),
    *linear(_BLOCK + "mlp.gate_proj", "ffn", "width"),
    *linear(_BLOCK + "mlp.up_proj", "ffn", "width"),
    *linear(_BLOCK + "mlp.down_proj", "width", "ffn"),
    Parameter("model.norm.weight", "rms", ("width",)),
)


def _interleaved_halves(architecture: Architecture, rows: int) -> list[int]:
    return interleaved_halves(rows, architecture.head_size)


_GGUF_QWEN = (
    *renamed("model.", "", {"embed_tokens": "token_embd", "norm": "output_norm"}),
    *renamed(_BLOCK, "blk.{n}.", {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}),
    *renamed(_BLOCK + "self_attn.", "blk.{n}.attn_", {"q_proj": "q", "k_proj": "k", "v_proj": "v"}),
    *renamed(_BLOCK + "self_attn.", "blk.{n}.attn_", {"o_proj": "output", "q_norm": "q_norm", "k_norm": "k_norm"}),
    *renamed(_BLOCK + "mlp.", "blk.{n}.ffn_", {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}),
)
_GGUF_LLAMA = (
    *(
        Rule(f"{_BLOCK}self_attn.{x}_proj.{leaf}", f"blk.{{n}}.attn_{x}.{leaf}", order=_interleaved_halves)
        for x in "qk"
        for leaf in ("weight", "bias")
    ),
    *_GGUF_QWEN,
)
_MARKS = ("layers.0.self_attn.o_proj.weight", "layers.0.post_attention_layernorm.weight")
LAYOUTS = (
    Layout("Flax", ("layers.0.self_attn.o_proj.kernel",), flax_names(PARAMETERS, "model.")),
    Layout("Hugging Face", _MARKS, same_names(PARAMETERS, "model.")),
    Layout("GGUF", GGUF_MARKS, _GGUF_LLAMA, ("llama",)),
    Layout("GGUF", GGUF_MARKS, _GGUF_QWEN, ("qwen2", "qwen3", "qwen2vl", "qwen3vl")),
)
_FIXED_SETTINGS = {"partial_rotary_factor": 1, "is_causal": True, "use_bidirectional_attention": False}
_QWEN3_VL_TYPES = ("qwen3_vl", "qwen3_vl_text")


class LlamaModel(Decoder):
    final_norm = "model.norm"

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        stem = _BLOCK.format(n=n)
        normed = self.norm(x, stem + "input_layernorm")
        q, k, v = (self.heads(self.linear(normed, f"{stem}self_attn.{name}_proj")) for name in "qkv")
        if "qk_norm" in self.architecture.flags:
            q, k = self.norm(q, stem + "self_attn.q_norm"), self.norm(k, stem + "self_attn.k_norm")
        x = x + self.linear(self.attend(n, q, k, v), stem + "self_attn.o_proj")
        normed = self.norm(x, stem + "post_attention_layernorm")
        inner = self.activation(self.linear(normed, stem + "mlp.gate_proj"))
        inner *= self.linear(normed, stem + "mlp.up_proj")
        return x + self.linear(inner, stem + "mlp.down_proj")


class LlamaFamily(DecoderFamily):
    name = "llama"
    model = LlamaModel
    titles = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_vl_text": "Qwen3-VL"}
    kind_by_flag = {"deepstack": "qwen3_vl_text", "qk_norm": "qwen3", "qkv_bias": "qwen2"}
    parameters = PARAMETERS
    layouts = LAYOUTS
    model_types = (
        *("llama", "qwen2", "qwen3"),
        *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text", *_QWEN3_VL_TYPES),
    )
    default_eps = 1e-6
    gguf_epsilon = "attention.layer_norm_rms_epsilon"

    def default_activation(self, measured: Architecture) -> str:
        return "silu"

    def stated_flags(self, keys: Collection[str], config: Config) -> set[str]:
        """Qwen3-VL's text model has Qwen3's tensors and another rope. Only its vision tower has DeepStack."""
        stated = config.get("model_type") in _QWEN3_VL_TYPES or config.get("gguf_architecture") == "qwen3vl"
        return {"deepstack"} if stated or any("deepstack" in key for key in keys) else set()

    def settle(self, architecture: Architecture, config: Config) -> Architecture:
        rope = config.get("rope_parameters") or {}
        for key, usual in _FIXED_SETTINGS.items():
            if (stated := {**config, **rope}.get(key)) not in (None, usual):
                raise ValueError(f"{key} = {stated}")
        settled = super().settle(architecture, config)
        if (stated := config.get("num_key_value_heads")) not in (None, settled.kv_heads):
            raise ValueError(f"num_key_value_heads = {stated}, where the weights have {settled.kv_heads}")
        return settled

    def key_width(self, architecture: Architecture) -> float:
        return architecture.kv_inner

    def gguf_name(self, architecture: Architecture) -> str:
        return "qwen3vl" if "deepstack" in architecture.flags else architecture.kind

    def to_config(self, architecture: Architecture) -> Config:
        return {
            **super().to_config(architecture),
            "intermediate_size": architecture.ffn,
            "hidden_act": architecture.activation,
            "rms_norm_eps": architecture.eps,
            "head_dim": architecture.head_size,
            "num_key_value_heads": architecture.kv_heads,
        }


LLAMA = LlamaFamily()
