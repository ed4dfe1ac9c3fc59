"""Falcon-7B and -40B: one fused QKV matrix, and attention and MLP side by side on the block's input."""

import torch

from ..architecture import Architecture, Parameter, layer_norm, linear
from .decoder import GGUF_MARKS, Decoder, DecoderFamily
from .family import Config
from .layouts import Layout, Rule, flax_names, renamed, same_names

_BLOCK = "transformer.h.{n}."

PARAMETERS = (
    Parameter("transformer.word_embeddings.weight", "table", ("vocab", "width")),
    *layer_norm(_BLOCK + "input_layernorm", "one_norm"),
    *layer_norm(_BLOCK + "ln_attn", "two_norms"),
    *layer_norm(_BLOCK + "ln_mlp", "two_norms"),
    # Its rows go by key head: that head's queries, its key, its value.
    *linear(_BLOCK + "self_attention.query_key_value", "fused", "width"),
    *linear(_BLOCK + "self_attention.dense", "width", "width"),
    *linear(_BLOCK + "mlp.dense_h_to_4h", "ffn", "width"),
    *linear(_BLOCK + "mlp.dense_4h_to_h", "width", "ffn"),
    *layer_norm("transformer.ln_f"),
)


def _queries_keys_values(architecture: Architecture, rows: int) -> list[int]:
    """llama.cpp keeps all queries, then all keys, then all values."""
    heads, groups, size = architecture.heads, architecture.kv_heads, architecture.head_size
    queries_per_group = heads // groups
    by_group: list[int] = []
    for group in range(groups):
        by_group += range(group * queries_per_group, (group + 1) * queries_per_group)
        by_group += [heads + group, heads + groups + group]
    return [head * size + i for head in by_group for i in range(size)]


_GGUF = (
    *renamed("transformer.", "", {"word_embeddings": "token_embd", "ln_f": "output_norm"}),
    Rule(_BLOCK + "self_attention.query_key_value.weight", "blk.{n}.attn_qkv.weight", order=_queries_keys_values),
    *renamed(_BLOCK, "blk.{n}.", {"input_layernorm": "attn_norm"}, unless="blk.0.attn_norm_2.weight"),
    *renamed(_BLOCK, "blk.{n}.", {"ln_mlp": "attn_norm", "ln_attn": "attn_norm_2"}),
    *renamed(_BLOCK, "blk.{n}.", {"self_attention.dense": "attn_output"}),
    *renamed(_BLOCK + "mlp.", "blk.{n}.", {"dense_h_to_4h": "ffn_up", "dense_4h_to_h": "ffn_down"}),
)
_MARKS = ("h.0.self_attention.query_key_value.weight", "h.0.mlp.dense_4h_to_h.weight")
LAYOUTS = (
    Layout("Flax", ("h.0.self_attention.query_key_value.kernel",), flax_names(PARAMETERS, "transformer.")),
    Layout("Hugging Face", _MARKS, same_names(PARAMETERS, "transformer.")),
    Layout("GGUF", GGUF_MARKS, _GGUF, ("falcon",)),
)


class FalconModel(Decoder):
    final_norm = "transformer.ln_f"

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        stem = _BLOCK.format(n=n)
        if "two_norms" in self.architecture.flags:
            for_attention, for_mlp = self.norm(x, stem + "ln_attn"), self.norm(x, stem + "ln_mlp")
        else:
            for_attention = for_mlp = self.norm(x, stem + "input_layernorm")
        fused = self.heads(self.linear(for_attention, stem + "self_attention.query_key_value"))
        groups = fused.unflatten(0, (self.architecture.kv_heads, -1))
        mixed = self.attend(n, groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1])
        x = x + self.linear(mixed, stem + "self_attention.dense")
        inner = self.activation(self.linear(for_mlp, stem + "mlp.dense_h_to_4h"))
        return x + self.linear(inner, stem + "mlp.dense_4h_to_h")


class FalconFamily(DecoderFamily):
    name = "falcon"
    model = FalconModel
    titles = {"falcon": "Falcon"}
    parameters = PARAMETERS
    one_of = ("one_norm", "two_norms")
    layouts = LAYOUTS
    model_types = ("falcon", "RefinedWeb", "RefinedWebModel")
    default_eps = 1e-5

    def default_activation(self, measured: Architecture) -> str:
        return "gelu"

    def key_width(self, architecture: Architecture) -> float:
        return (architecture.fused - architecture.width) / 2

    def to_config(self, architecture: Architecture) -> Config:
        two_norms = "two_norms" in architecture.flags
        grouped = architecture.kv_heads not in (1, architecture.heads)  # the old form has one key head, or all
        return {
            **super().to_config(architecture),
            "ffn_hidden_size": architecture.ffn,
            "activation": architecture.activation,
            "layer_norm_epsilon": architecture.eps,
            "num_kv_heads": architecture.kv_heads,
            "multi_query": two_norms or grouped or architecture.kv_heads == 1,
            "new_decoder_architecture": two_norms or grouped,
            "num_ln_in_parallel_attn": 2 if two_norms else 1,
        }


FALCON = FalconFamily()
