"""Key maps: where each kind of file keeps the parameters of configs/architectures.py, for reading and writing."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..configs.architectures import PARAMETERS, Architecture


@dataclass(frozen=True)
class Rule:
    name: str  # ours; {n} stands for the block
    key: str  # the file's
    transposed: bool = False
    third: int | None = None  # of a fused QKV
    order: str | None = None  # see row_order
    tail: tuple[int, str] | None = None  # from this row on, the rows of this key, where the file has it
    unless: str | None = None  # a key that tells a variant to which the rule does not apply


@dataclass(frozen=True)
class Layout:
    name: str
    family: str
    marks: tuple[str, ...]  # any of these keys, after any prefix, shows the layout
    rules: tuple[Rule, ...]  # of several for one parameter, the first whose key exists; writers take the first
    gguf: tuple[str, ...] = ()  # values of general.architecture


def _same(family: str, drop: str = "") -> tuple[Rule, ...]:
    return tuple(Rule(parameter.name, parameter.name.removeprefix(drop)) for parameter in PARAMETERS[family])


def _flax(family: str, drop: str = "") -> tuple[Rule, ...]:
    leaves = {"matrix": "kernel", "table": "embedding", "gain": "scale", "rms": "weight", "bias": "bias"}
    return tuple(
        Rule(p.name, f"{p.name.removeprefix(drop).rpartition('.')[0]}.{leaves[p.role]}", p.role == "matrix")
        for p in PARAMETERS[family]
    )


def _modules(ours: str, theirs: str, stems: dict[str, str], unless: str | None = None) -> Iterable[Rule]:
    """Renamed modules, whose weight and bias keep those names."""
    for stem, key in stems.items():
        for leaf in (".weight", ".bias"):
            yield Rule(ours + stem + leaf, theirs + key + leaf, unless=unless)


_CLIP, _RESBLOCK = "text_model.encoder.layers.{n}.", "transformer.resblocks.{n}."
_BARE_PROJECTION = Rule("text_projection.weight", "text_projection", transposed=True)
_CLIP_MARKS = ("embeddings.token_embedding.weight", "encoder.layers.0.layer_norm1.weight")
_OPEN_CLIP = (
    Rule("text_model.embeddings.token_embedding.weight", "token_embedding.weight"),
    # Long-CLIP's own release keeps the positions from 20 on in a second table.
    Rule(
        "text_model.embeddings.position_embedding.weight", "positional_embedding", tail=(20, "positional_embedding_res")
    ),
    *(
        Rule(f"{_CLIP}self_attn.{x}_proj.{leaf}", f"{_RESBLOCK}attn.in_proj_{leaf}", third=third)
        for third, x in enumerate("qkv")
        for leaf in ("weight", "bias")
    ),
    *_modules(_CLIP, _RESBLOCK, {"layer_norm1": "ln_1", "layer_norm2": "ln_2", "self_attn.out_proj": "attn.out_proj"}),
    *_modules(_CLIP, _RESBLOCK, {"mlp.fc1": "mlp.c_fc", "mlp.fc2": "mlp.c_proj"}),
    *_modules("", "", {"text_model.final_layer_norm": "ln_final", "text_projection": "text_projection"}),
    _BARE_PROJECTION,
)

_T5 = "encoder.block.{n}.layer."
_T5_STEMS = (
    *(f"0.SelfAttention.{x}" for x in ("q", "k", "v", "o", "relative_attention_bias")),
    *("0.layer_norm", "1.layer_norm"),
    *(f"1.DenseReluDense.{x}" for x in ("wi_0", "wi_1", "wo")),
)
_WAN_STEMS = "attn.q attn.k attn.v attn.o pos_embedding.embedding norm1 norm2 ffn.gate.0 ffn.fc1 ffn.fc2"
_GGUF_T5_STEMS = "attn_q attn_k attn_v attn_o attn_rel_b attn_norm ffn_norm ffn_gate ffn_up ffn_down"
_WAN = (
    *_modules("", "", {"shared": "token_embedding", "encoder.final_layer_norm": "norm"}),
    *_modules(_T5, "blocks.{n}.", dict(zip(_T5_STEMS, _WAN_STEMS.split(), strict=True))),
)
_GGUF_T5 = (
    *_modules("", "", {"shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm"}),
    *_modules(_T5, "enc.blk.{n}.", {"1.DenseReluDense.wi": "ffn_up"}, unless="enc.blk.0.ffn_gate.weight"),
    *_modules(_T5, "enc.blk.{n}.", dict(zip(_T5_STEMS, _GGUF_T5_STEMS.split(), strict=True))),
)

_LLAMA = "model.layers.{n}."
_GGUF_QWEN = (
    *_modules("model.", "", {"embed_tokens": "token_embd", "norm": "output_norm"}),
    *_modules(_LLAMA, "blk.{n}.", {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}),
    *_modules(_LLAMA + "self_attn.", "blk.{n}.attn_", {"q_proj": "q", "k_proj": "k", "v_proj": "v"}),
    *_modules(_LLAMA + "self_attn.", "blk.{n}.attn_", {"o_proj": "output", "q_norm": "q_norm", "k_norm": "k_norm"}),
    *_modules(_LLAMA + "mlp.", "blk.{n}.ffn_", {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}),
)
_GGUF_LLAMA = (
    *(
        Rule(f"{_LLAMA}self_attn.{x}_proj.{leaf}", f"blk.{{n}}.attn_{x}.{leaf}", order="rotary")
        for x in "qk"
        for leaf in ("weight", "bias")
    ),
    *_GGUF_QWEN,
)

_FALCON = "transformer.h.{n}."
_GGUF_FALCON = (
    *_modules("transformer.", "", {"word_embeddings": "token_embd", "ln_f": "output_norm"}),
    Rule(_FALCON + "self_attention.query_key_value.weight", "blk.{n}.attn_qkv.weight", order="grouped"),
    *_modules(_FALCON, "blk.{n}.", {"input_layernorm": "attn_norm"}, unless="blk.0.attn_norm_2.weight"),
    *_modules(_FALCON, "blk.{n}.", {"ln_mlp": "attn_norm", "ln_attn": "attn_norm_2"}),
    *_modules(_FALCON, "blk.{n}.", {"self_attention.dense": "attn_output"}),
    *_modules(_FALCON + "mlp.", "blk.{n}.", {"dense_h_to_4h": "ffn_up", "dense_4h_to_h": "ffn_down"}),
)

_T5_MARKS = ("encoder.block.0.layer.0.SelfAttention.k.weight", "encoder.block.0.layer.1.DenseReluDense.wo.weight")
_LLAMA_MARKS = ("layers.0.self_attn.o_proj.weight", "layers.0.post_attention_layernorm.weight")
_FALCON_MARKS = ("h.0.self_attention.query_key_value.weight", "h.0.mlp.dense_4h_to_h.weight")
_GGUF_MARKS = ("token_embd.weight", "blk.0.attn_norm.weight")
_TIED = Rule("shared.weight", "encoder.embed_tokens.weight")

# Order matters where marks overlap: a tensor belongs to the first layout that claims it.
LAYOUTS = (
    Layout("Flax", "clip", ("text_model.embeddings.token_embedding.embedding",), _flax("clip")),
    Layout("Flax", "t5", ("encoder.block.0.layer.0.SelfAttention.k.kernel",), _flax("t5")),
    Layout("Flax", "llama", ("layers.0.self_attn.o_proj.kernel",), _flax("llama", "model.")),
    Layout("Flax", "falcon", ("h.0.self_attention.query_key_value.kernel",), _flax("falcon", "transformer.")),
    Layout("Hugging Face", "clip", tuple(f"text_model.{m}" for m in _CLIP_MARKS), (*_same("clip"), _BARE_PROJECTION)),
    Layout("Hugging Face, no prefix", "clip", _CLIP_MARKS, (*_same("clip", "text_model."), _BARE_PROJECTION)),
    Layout("OpenCLIP", "clip", ("transformer.resblocks.0.ln_1.weight", "ln_final.weight"), _OPEN_CLIP),
    Layout("Hugging Face", "t5", _T5_MARKS, (*_same("t5"), _TIED)),
    Layout("Wan", "t5", ("blocks.0.pos_embedding.embedding.weight", "blocks.0.ffn.gate.0.weight"), _WAN),
    Layout("Hugging Face", "llama", _LLAMA_MARKS, _same("llama", "model.")),
    Layout("Hugging Face", "falcon", _FALCON_MARKS, _same("falcon", "transformer.")),
    Layout("GGUF", "t5", ("token_embd.weight", "enc.blk.0.attn_k.weight"), _GGUF_T5, ("t5encoder", "t5")),
    Layout("GGUF", "llama", _GGUF_MARKS, _GGUF_LLAMA, ("llama",)),
    Layout("GGUF", "llama", _GGUF_MARKS, _GGUF_QWEN, ("qwen2", "qwen3", "qwen2vl")),
    Layout("GGUF", "falcon", _GGUF_MARKS, _GGUF_FALCON, ("falcon",)),
)


def written_rules(architecture: Architecture, container: str, gguf_name: str) -> dict[str, Rule]:
    """The rule by which each parameter is written. GGUF has no names for CLIP, which keeps ours."""
    family = architecture.family
    rules = _flax(family) if container == "msgpack" else _same(family)
    if container == "gguf":
        rules = next((layout.rules for layout in LAYOUTS if gguf_name in layout.gguf), rules)
    blocks = range(architecture.depth)
    return {
        name: Rule(name, rule.key.format(n=n), rule.transposed, order=rule.order)
        for rule in reversed(rules)
        for n in blocks
        if (name := rule.name.format(n=n)) in architecture.parameters
    }


def row_order(order: str, architecture: Architecture, rows: int) -> list[int]:
    """For each of our rows, the row of the file that holds it."""
    size = architecture.head_size
    if order == "rotary":  # llama.cpp interleaves the two halves of each head
        return [head + 2 * i + half for head in range(0, rows, size) for half in (0, 1) for i in range(size // 2)]
    # grouped: llama.cpp keeps all queries, all keys, all values; ours go by key head
    heads, groups = architecture.heads, architecture.kv_heads
    each = heads // groups
    by_group = [h for g in range(groups) for h in (*range(g * each, (g + 1) * each), heads + g, heads + groups + g)]
    return [head * size + i for head in by_group for i in range(size)]
