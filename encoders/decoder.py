"""Decoder-only language models with rotary positions: Llama, Qwen2, Qwen2.5-VL's text model, Qwen3 and Falcon."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ..configs.architectures import Architecture
from .batch import Batch, Job, Tap
from .layers import Model, attention
from .weights import Weights


@dataclass(frozen=True)
class Form:
    """The names and the wiring of one family's block."""

    block: str
    final_norm: str
    norms: tuple[str, str]  # before attention, before the MLP
    qkv: tuple[str, ...]  # three matrices, or one whose rows go by key head: its queries, its key, its value
    out: str
    mlp: tuple[str, ...]  # the activated matrix, any that it gates, the one back down
    parallel: bool  # attention and MLP both read the block's input


_LLAMA = Form(
    "model.layers.{n}.",
    "model.norm",
    ("input_layernorm", "post_attention_layernorm"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    parallel=False,
)


def _falcon(*norms: str) -> Form:
    qkv, mlp = ("self_attention.query_key_value",), ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
    return Form("transformer.h.{n}.", "transformer.ln_f", (norms[0], norms[-1]), qkv, "self_attention.dense", mlp, True)


_FORMS = {"one_norm": _falcon("input_layernorm"), "two_norms": _falcon("ln_attn", "ln_mlp")}


class Decoder(Model):
    def __init__(self, architecture: Architecture, weights: Weights, batch: Batch, tap: Tap) -> None:
        super().__init__(architecture, weights, batch, tap)
        self.form = next((_FORMS[flag] for flag in architecture.flags if flag in _FORMS), _LLAMA)
        self.final_norm = self.form.final_norm
        self.pasts: dict[Job, list[torch.Tensor]] = {job: [] for job in batch.jobs if job.shared}

    @cached_property
    def angles(self) -> tuple[torch.Tensor, torch.Tensor]:
        architecture = self.architecture
        speeds = 1.0 / architecture.rope_theta ** (torch.arange(0, architecture.head_size, 2) / architecture.head_size)
        if architecture.rope_factors and self.tap.rope_scaling:
            speeds /= torch.tensor(architecture.rope_factors)
        angles = torch.tensor(self.batch.positions)[:, None] * speeds
        return angles.cos().to(self.weights.device), angles.sin().to(self.weights.device)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        (cos, sin), (first, second) = self.angles, x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def project(self, stem: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        outputs = [self.heads(self.linear(x, stem + name)) for name in self.form.qkv]
        if len(outputs) == 1:
            groups = outputs[0].unflatten(0, (self.architecture.kv_heads, -1))
            outputs = [groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]]
        q, k, v = outputs
        if "qk_norm" in self.architecture.flags:
            q, k = self.norm(q, stem + "self_attn.q_norm"), self.norm(k, stem + "self_attn.k_norm")
        return self.rotate(q), self.rotate(k), v

    def attend(self, n: int, stem: str, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(stem, x)
        mixed = []
        for job, span, mask in zip(self.batch.jobs, self.batch.spans, self.batch.masks, strict=True):
            both = torch.stack([k[:, span], v[:, span]])
            if job.shared:
                self.pasts[job].append(both)
            if job.past is not None:
                past = self.pasts[job.past][n] if isinstance(job.past, Job) else job.past[n].to(both.device)
                both = torch.cat([past, both], 2)
                mask = None if mask is None else torch.cat([mask.new_ones(job.offset), mask])
            mixed.append(attention(q[:, span], both[0], both[1], mask, first=job.offset))
        return self.linear(torch.cat(mixed), stem + self.form.out)

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        form, stem = self.form, self.form.block.format(n=n)
        attended = x + self.attend(n, stem, self.norm(x, stem + form.norms[0]))
        normed = self.norm(x if form.parallel else attended, stem + form.norms[1])
        inner = self.activation(self.linear(normed, stem + form.mlp[0]))
        for name in form.mlp[1:-1]:
            inner *= self.linear(normed, stem + name)
        return attended + self.linear(inner, stem + form.mlp[-1])
