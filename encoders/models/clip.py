"""CLIP's text model (Radford et al. 2021): learned positions, pre-norm blocks, causal attention."""

from dataclasses import replace

import torch

from ...configs.known_models import recognise
from ...tokenizers.shipped import clip_vocabulary
from ...tokenizers.vocabulary import Vocabulary
from ..architecture import TRUNCATED, Architecture, Parameter, layer_norm, linear
from .family import Config, Family
from .layers import Model, attention
from .layouts import Layout, Rule, flax_names, renamed, same_names

_BLOCK = "text_model.encoder.layers.{n}."
_TOKENS = "text_model.embeddings.token_embedding.weight"
_STOCK_DEPTHS = {"CLIP-L": 12, "CLIP-G": 32}
_POSITIONS = "text_model.embeddings.position_embedding.weight"

PARAMETERS = (
    Parameter(_TOKENS, "table", ("vocab", "width")),
    Parameter(_POSITIONS, "table", ("positions", "width")),
    *layer_norm(_BLOCK + "layer_norm1"),
    *linear(_BLOCK + "self_attn.q_proj", "width", "width", bias=True),
    *linear(_BLOCK + "self_attn.k_proj", "width", "width", bias=True),
    *linear(_BLOCK + "self_attn.v_proj", "width", "width", bias=True),
    *linear(_BLOCK + "self_attn.out_proj", "width", "width", bias=True),
    *layer_norm(_BLOCK + "layer_norm2"),
    *linear(_BLOCK + "mlp.fc1", "ffn", "width", bias=True),
    *linear(_BLOCK + "mlp.fc2", "width", "ffn", bias=True),
    *layer_norm("text_model.final_layer_norm"),
    *linear("text_projection", "projection", "width", when="projected"),
)

_RESBLOCK = "transformer.resblocks.{n}."
_BARE_PROJECTION = Rule("text_projection.weight", "text_projection", transposed=True)
_OPEN_CLIP = (
    Rule(_TOKENS, "token_embedding.weight"),
    # Long-CLIP's own release keeps the positions from 20 on in a second table.
    Rule(_POSITIONS, "positional_embedding", tail=(20, "positional_embedding_res")),
    *(
        Rule(f"{_BLOCK}self_attn.{x}_proj.{leaf}", f"{_RESBLOCK}attn.in_proj_{leaf}", third=third)
        for third, x in enumerate("qkv")
        for leaf in ("weight", "bias")
    ),
    *renamed(_BLOCK, _RESBLOCK, {"layer_norm1": "ln_1", "layer_norm2": "ln_2", "self_attn.out_proj": "attn.out_proj"}),
    *renamed(_BLOCK, _RESBLOCK, {"mlp.fc1": "mlp.c_fc", "mlp.fc2": "mlp.c_proj"}),
    _BARE_PROJECTION,
    *renamed("", "", {"text_model.final_layer_norm": "ln_final", "text_projection": "text_projection"}),
)
# stable-diffusion.cpp gives both forms of the projection one name, and leaves their values as they were.
_CPP_PROJECTION = Rule("text_projection.weight", "text_model.text_projection")
_CPP_DOUBT = ("if it was converted from a single-file checkpoint", "if it was converted from a diffusers folder")
_HUGGING_FACE = (
    replace(_BARE_PROJECTION, under=""),  # in an encoder's own file ComfyUI prefers it to text_projection.weight
    *same_names(PARAMETERS),
    _BARE_PROJECTION,
    replace(_CPP_PROJECTION, under=r"text_encoders\..*"),
    replace(_CPP_PROJECTION, under=r"(cond_stage_model|conditioner)\..*", transposed=True, doubt=_CPP_DOUBT),
)
_NO_PREFIX = (*same_names(PARAMETERS, "text_model."), _BARE_PROJECTION)
_MARKS = ("embeddings.token_embedding.weight", "encoder.layers.0.layer_norm1.weight")
LAYOUTS = (
    Layout("Flax", ("text_model.embeddings.token_embedding.embedding",), flax_names(PARAMETERS)),
    Layout("Hugging Face", tuple(f"text_model.{mark}" for mark in _MARKS), _HUGGING_FACE),
    Layout("Hugging Face, no prefix", _MARKS, _NO_PREFIX, wins_under="cond_stage_model."),
    Layout("OpenCLIP", ("transformer.resblocks.0.ln_1.weight", "ln_final.weight"), _OPEN_CLIP, wins_under=""),
)


class ClipModel(Model):
    final_norm = "text_model.final_layer_norm"

    def embed(self) -> torch.Tensor:
        return super().embed() + self.weights.rows(_POSITIONS, self.batch.positions)

    @property
    def _pooled_rows(self) -> list[int]:
        return [span.start + job.pool for job, span in zip(self.batch.jobs, self.batch.spans, strict=True)]

    def _block(self, n: int, x: torch.Tensor, pooled_only: bool) -> torch.Tensor:
        stem, batch = _BLOCK.format(n=n), self.batch
        normed = self.norm(x, stem + "layer_norm1")
        k, v = (self.heads(self.linear(normed, f"{stem}self_attn.{name}_proj")) for name in "kv")
        if pooled_only:
            x, normed = x[self._pooled_rows], normed[self._pooled_rows]
        q = self.heads(self.linear(normed, stem + "self_attn.q_proj"))
        mixed = []
        for index, (job, span, mask) in enumerate(zip(batch.jobs, batch.spans, batch.masks, strict=True)):
            queries, first = (slice(index, index + 1), job.pool) if pooled_only else (span, 0)
            mixed.append(attention(q[:, queries], k[:, span], v[:, span], mask, first))
        x = x + self.linear(torch.cat(mixed), stem + "self_attn.out_proj")
        inner = self.activation(self.linear(self.norm(x, stem + "layer_norm2"), stem + "mlp.fc1"))
        return x + self.linear(inner, stem + "mlp.fc2")

    def _is_spared(self, n: int) -> bool:
        """Whether block n would serve only a pooled vector that the target can do without, and that cannot be had."""
        if self.spec.pooled != "optional" or TRUNCATED not in self.architecture.flags:
            return False
        return n >= (self.spec.blocks or 0)

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        if self._is_spared(n):
            return x
        return self._block(n, x, pooled_only=False)

    def pooled_block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        """All rows give keys and values, and only each sequence's pooled row goes on."""
        if self._is_spared(n):
            return torch.zeros_like(x[self._pooled_rows])
        rows = self._block(n, x, pooled_only=True)
        if self.spec.pooled == "optional":  # merges often have NaN in a last block that clip skip never runs
            return rows.where(rows.square().sum(1, keepdim=True).isfinite(), 0)
        return rows

    def pool(self, x: torch.Tensor, narrowed: bool) -> torch.Tensor:
        pooled = self.norm(x if narrowed else x[self._pooled_rows], self.final_norm)
        if narrowed and self.spec.pooled == "optional":
            return pooled.where(x.any(1, keepdim=True), 0)
        return self.linear(pooled, "text_projection") if self.spec.pooled == "projected" else pooled


class ClipFamily(Family):
    name = "clip"
    model = ClipModel
    titles = {"clip": "CLIP"}
    parameters = PARAMETERS
    layouts = LAYOUTS
    model_types = ("clip_text_model", "clip")
    default_eps = 1e-5
    last_state_is_normed = False
    stock_applies_scales = False

    def part(self, architecture: Architecture) -> str:
        return "clip_g" if architecture.width == 1280 else "clip_l"

    def default_activation(self, measured: Architecture) -> str:
        return "quick_gelu" if measured.width < 1024 else "gelu"

    def full_depth(self, measured: Architecture) -> int:
        known = recognise(measured)
        depth = _STOCK_DEPTHS.get(known.name, 0) if known else 0
        return depth if depth * 3 // 4 <= measured.depth < depth else measured.depth

    def optional_tensors(self, measured: Architecture) -> list[str]:
        if "projected" in measured.flags:
            return []
        return ["text_projection.weight (needed only where the target takes a projected pooled vector)"]

    def to_config(self, architecture: Architecture) -> Config:
        return {
            "model_type": "clip_text_model",
            "vocab_size": architecture.vocab,
            "hidden_size": architecture.width,
            "num_hidden_layers": architecture.depth,
            "num_attention_heads": architecture.heads,
            "intermediate_size": architecture.ffn,
            "hidden_act": architecture.activation,
            "layer_norm_eps": architecture.eps,
            "max_position_embeddings": architecture.positions,
            "projection_dim": architecture.projection or architecture.width,
        }

    def fixed_vocabulary(self, architecture: Architecture) -> Vocabulary | None:
        return clip_vocabulary() if architecture.vocab == 49408 else None

    def vocabulary_is_implied(self, architecture: Architecture, vocabulary: Vocabulary, container: str) -> bool:
        return vocabulary is self.fixed_vocabulary(architecture)


CLIP = ClipFamily()
