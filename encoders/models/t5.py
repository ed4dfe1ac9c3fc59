"""The encoder of T5 v1.0 and v1.1, mT5 and UMT5 (Raffel et al. 2020): RMS norms and a relative position bias.

DistillT5 (Wang et al. 2025) is a small T5 that stands in for T5-XXL, by a projection of its output to that width.
"""

import math
from dataclasses import replace
from functools import cached_property

import torch

from ...configs.known_models import KNOWN
from ...tokenizers.shipped import T5Pieces, t5_vocabulary
from ...tokenizers.vocabulary import SentencePiece, Vocabulary
from ..architecture import Architecture, Parameter, linear
from .family import Config, Family
from .layers import Model, attention
from .layouts import Layout, Rule, flax_names, renamed, same_names

_BLOCK = "encoder.block.{n}.layer."
_BIAS = _BLOCK + "0.SelfAttention.relative_attention_bias.weight"
_T5_PIECES = 32000
_WIDEN, _MIX = "final_projection.0", "final_projection.3"  # a ReLU and a dropout lie between them

PARAMETERS = (
    Parameter("shared.weight", "table", ("vocab", "width")),
    Parameter(_BIAS.format(n=0), "table", ("buckets", "heads")),
    Parameter(_BIAS, "table", ("buckets", "heads"), "bias_per_block"),
    Parameter(_BLOCK + "0.layer_norm.weight", "rms", ("width",)),
    *linear(_BLOCK + "0.SelfAttention.q", "inner", "width"),
    *linear(_BLOCK + "0.SelfAttention.k", "inner", "width"),
    *linear(_BLOCK + "0.SelfAttention.v", "inner", "width"),
    *linear(_BLOCK + "0.SelfAttention.o", "width", "inner"),
    Parameter(_BLOCK + "1.layer_norm.weight", "rms", ("width",)),
    *linear(_BLOCK + "1.DenseReluDense.wi", "ffn", "width", when="ungated"),
    *linear(_BLOCK + "1.DenseReluDense.wi_0", "ffn", "width", when="gated"),
    *linear(_BLOCK + "1.DenseReluDense.wi_1", "ffn", "width", when="gated"),
    *linear(_BLOCK + "1.DenseReluDense.wo", "width", "ffn"),
    Parameter("encoder.final_layer_norm.weight", "rms", ("width",)),
    *linear(_WIDEN, "output", "width", when="final_projection"),
    *linear(_MIX, "output", "output", when="final_projection"),
)
_PROJECTION = tuple(Rule(f"{stem}.weight", f"{stem}.weight", outer=True) for stem in (_WIDEN, _MIX))

# A block's modules: our name, that in Wan's own release, and GGUF's.
_MODULES = (
    ("0.layer_norm", "norm1", "attn_norm"),
    ("0.SelfAttention.q", "attn.q", "attn_q"),
    ("0.SelfAttention.k", "attn.k", "attn_k"),
    ("0.SelfAttention.v", "attn.v", "attn_v"),
    ("0.SelfAttention.o", "attn.o", "attn_o"),
    ("0.SelfAttention.relative_attention_bias", "pos_embedding.embedding", "attn_rel_b"),
    ("1.layer_norm", "norm2", "ffn_norm"),
    ("1.DenseReluDense.wi_0", "ffn.gate.0", "ffn_gate"),
    ("1.DenseReluDense.wi_1", "ffn.fc1", "ffn_up"),
    ("1.DenseReluDense.wo", "ffn.fc2", "ffn_down"),
)
_WAN = (
    *renamed("", "", {"shared": "token_embedding", "encoder.final_layer_norm": "norm"}),
    *renamed(_BLOCK, "blocks.{n}.", {ours: wan for ours, wan, _ in _MODULES}),
)
_GGUF = (
    *renamed("", "", {"shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm"}),
    *renamed(_BLOCK, "enc.blk.{n}.", {"1.DenseReluDense.wi": "ffn_up"}, unless="enc.blk.0.ffn_gate.weight"),
    *renamed(_BLOCK, "enc.blk.{n}.", {ours: gguf for ours, _, gguf in _MODULES}),
    *_PROJECTION,
)
_MARKS = ("encoder.block.0.layer.0.SelfAttention.k.weight", "encoder.block.0.layer.1.DenseReluDense.wo.weight")
_NO_PREFIX = (Rule("shared.weight", "embed_tokens.weight"), *same_names(PARAMETERS, "encoder."))
LAYOUTS = (
    Layout("Flax", ("encoder.block.0.layer.0.SelfAttention.k.kernel",), flax_names(PARAMETERS)),
    Layout("Hugging Face", _MARKS, (*_PROJECTION, *same_names(PARAMETERS))),
    Layout("Hugging Face, no prefix", tuple(mark.removeprefix("encoder.") for mark in _MARKS), _NO_PREFIX),
    Layout("Wan", ("blocks.0.pos_embedding.embedding.weight", "blocks.0.ffn.gate.0.weight"), _WAN),
    Layout("GGUF", ("token_embd.weight", "enc.blk.0.attn_k.weight"), _GGUF, ("t5encoder", "t5")),
)


class T5Model(Model):
    final_norm = "encoder.final_layer_norm"

    def embed(self) -> torch.Tensor:
        x = super().embed()
        # As in ComfyUI: a cast to fp8 turns the largest embedding values into NaN.
        return x.nan_to_num_() if self.weights.in_fp8(self.architecture.embeddings) else x

    def norm(self, x: torch.Tensor, stem: str) -> torch.Tensor:
        """A projection goes with the final norm, so that any layer which gets that norm has the output's width."""
        x = super().norm(x, stem)
        if stem == self.final_norm and self.architecture.output:
            return self.linear(self.linear(x, _WIDEN).relu(), _MIX)
        return x

    @cached_property
    def buckets(self) -> torch.Tensor:
        """The bucket of each distance from query to key, from 1 - longest to longest - 1."""
        longest = max(len(job.tokens) for job in self.batch.jobs)
        relative = torch.arange(1 - longest, longest)
        half = self.architecture.buckets // 2
        exact, distance = half // 2, relative.abs()
        growth = torch.log(distance.clamp(min=1).float() / exact) / math.log(self.architecture.max_distance / exact)
        far = (exact + (growth * (half - exact)).long()).clamp(max=half - 1)
        return ((relative > 0) * half + torch.where(distance < exact, distance, far)).to(self.weights.device)

    def bias_by_distance(self, n: int) -> torch.Tensor:
        """Return block n's own bias, as [heads, distances]."""
        return self.weights.tensor(_BIAS.format(n=n))[self.buckets].T.contiguous()

    @cached_property
    def shared_bias(self) -> torch.Tensor:
        return self.bias_by_distance(0)

    def attend(self, n: int, x: torch.Tensor) -> torch.Tensor:
        stem = f"encoder.block.{n}.layer.0"
        by_distance = self.bias_by_distance(n) if "bias_per_block" in self.architecture.flags else self.shared_bias
        zero = len(self.buckets) // 2

        def bias(start: int, stop: int, keys: int) -> torch.Tensor:
            # Each query's row is a window on by_distance, one step to the left of the row before. `flip` chooses
            # its own strides, and fused attention on a GPU wants a last stride of 1.
            return by_distance.unfold(1, keys, 1)[:, zero - stop + 1 : zero - start + 1].flip(1).contiguous()

        normed = self.norm(x, f"{stem}.layer_norm")
        q, k, v = (self.heads(self.linear(normed, f"{stem}.SelfAttention.{name}")) for name in "qkv")
        mixed = [
            attention(q[:, span], k[:, span], v[:, span], mask, bias=bias, scale=1.0)
            for span, mask in zip(self.batch.spans, self.batch.masks, strict=True)
        ]
        return self.linear(torch.cat(mixed), f"{stem}.SelfAttention.o")

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attend(n, x)
        stem = f"encoder.block.{n}.layer.1"
        normed = self.norm(x, f"{stem}.layer_norm")
        gated = "gated" in self.architecture.flags
        inner = self.activation(self.linear(normed, f"{stem}.DenseReluDense.{'wi_0' if gated else 'wi'}"))
        if gated:
            inner *= self.linear(normed, f"{stem}.DenseReluDense.wi_1")
        return x + self.linear(inner, f"{stem}.DenseReluDense.wo")


class T5Family(Family):
    name = "t5"
    model = T5Model
    titles = {"t5": "T5", "umt5": "UMT5"}
    kind_by_flag = {"bias_per_block": "umt5"}
    parameters = PARAMETERS
    one_of = ("gated", "ungated")
    layouts = LAYOUTS
    model_types = ("t5", "mt5", "umt5")
    default_eps = 1e-6
    gguf_epsilon = "attention.layer_norm_rms_epsilon"
    causal = False
    vocabulary_files = ("spiece.model", "tokenizer.json", "vocab.json")
    vocabulary_tensor = "spiece_model"

    def part(self, architecture: Architecture) -> str:
        return "t5"

    def default_activation(self, measured: Architecture) -> str:
        return "gelu_new" if "gated" in measured.flags else "relu"

    def settle(self, architecture: Architecture, config: Config) -> Architecture:
        max_distance = int(config.get("relative_attention_max_distance", 128))
        if not 4 <= architecture.buckets < 4 * max_distance < 1 << 30:
            raise ValueError("its relative positions")
        return replace(architecture, max_distance=max_distance)

    def gguf_name(self, architecture: Architecture) -> str:
        return "t5encoder"

    def to_config(self, architecture: Architecture) -> Config:
        projection = architecture.activation
        if "gated" in architecture.flags:
            projection = "gated-" + projection.removesuffix("_new")
        widths = {"project_in_dim": architecture.width, "project_out_dim": architecture.output}
        return {
            "model_type": architecture.kind,
            "vocab_size": architecture.vocab,
            "d_model": architecture.width,
            "d_ff": architecture.ffn,
            "d_kv": architecture.head_size,
            "num_heads": architecture.heads,
            "num_layers": architecture.depth,
            "feed_forward_proj": projection,
            "dense_act_fn": architecture.activation,
            "layer_norm_epsilon": architecture.eps,
            "relative_attention_num_buckets": architecture.buckets,
            "relative_attention_max_distance": architecture.max_distance,
            **(widths if architecture.output else {}),
        }

    def fixed_vocabulary(self, architecture: Architecture) -> Vocabulary | None:
        return t5_vocabulary() if KNOWN["T5-XXL"].admits(architecture) else None

    def usual_vocabulary(self, architecture: Architecture) -> Vocabulary | None:
        return t5_vocabulary() if architecture.kind == "t5" and architecture.vocab in (32100, 32128) else None

    def vocabulary_maker(self, architecture: Architecture) -> str | None:
        if architecture.vocab <= 250_000:
            return None
        return "google/umt5-xxl" if architecture.kind == "umt5" else "google/mt5-xl"

    def adapt_vocabulary(self, architecture: Architecture, vocabulary: Vocabulary) -> Vocabulary:
        if architecture.kind == "t5" and isinstance(vocabulary, SentencePiece) and vocabulary.size == _T5_PIECES:
            return T5Pieces(vocabulary.model)
        return vocabulary

    def vocabulary_is_implied(self, architecture: Architecture, vocabulary: Vocabulary, container: str) -> bool:
        if container == "gguf" or architecture.kind != "t5":
            return False
        return vocabulary.serialised() == t5_vocabulary().serialised()


T5 = T5Family()
