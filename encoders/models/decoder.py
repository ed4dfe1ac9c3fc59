"""What decoder-only language models share: rotary positions, and causal attention that can go on from a prefix."""

import math
import re
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch

from ...configs.known_models import model_name, recognise
from ...errors import TriptychError
from ..architecture import Architecture
from ..batch import Outputs, TokenSequence
from .config_json import first_of
from .family import Config, Family
from .layers import Model, attention
from .rope import CONTEXT, rope_factors, rope_scaling

GGUF_MARKS = ("token_embd.weight", "blk.0.attn_norm.weight")
_IN_BLOCK = re.compile(r"(layers|h|blk)\.\d+\.")


class Decoder(Model):
    @cached_property
    def _pasts(self) -> dict[TokenSequence, list[torch.Tensor]]:
        """For each shared prefix, its keys and values in the blocks so far."""
        return {job: [] for job in self.batch.jobs if job.shared}

    @cached_property
    def _angles(self) -> tuple[torch.Tensor, torch.Tensor]:
        architecture = self.architecture
        pairs = torch.arange(0, architecture.head_size, 2, dtype=torch.float32)
        speeds = 1.0 / architecture.rope_theta ** (pairs / architecture.head_size)
        if architecture.rope_factors and self.spec.rope_scaling:
            speeds /= torch.tensor(architecture.rope_factors, dtype=torch.float32)
        angles = torch.tensor(self.batch.positions)[:, None] * speeds
        return angles.cos().to(self.weights.device), angles.sin().to(self.weights.device)

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        (cos, sin), (first, second) = self._angles, x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, n: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Block n's [heads, rows, size], not yet rotated -> [rows, heads * size]"""
        q, k, mixed = self._rotate(q), self._rotate(k), []
        for job, span, mask in zip(self.batch.jobs, self.batch.spans, self.batch.masks, strict=True):
            both = torch.stack([k[:, span], v[:, span]])
            if job.shared:
                self._pasts[job].append(both)
            if job.past is not None:
                past = self._pasts[job.past][n] if isinstance(job.past, TokenSequence) else job.past[n].to(both.device)
                both = torch.cat([past, both], 2)
                mask = None if mask is None else torch.cat([mask.new_ones(job.offset), mask])
            mixed.append(attention(q[:, span], both[0], both[1], mask, first=job.offset))
        return torch.cat(mixed)

    def other_outputs(self, job: TokenSequence) -> Outputs:
        return {"past": torch.stack(self._pasts[job])} if job.shared else {}


class DecoderFamily(Family):
    @abstractmethod
    def key_width(self, architecture: Architecture) -> float:
        """The width of all key heads together, as the shapes show it."""

    def part(self, architecture: Architecture) -> str:
        return "llm"

    def stray_key(self, keys: Collection[str]) -> str | None:
        """Many language models share these names. Running one without its own tensors would be silently wrong."""
        return next((key for key in keys if _IN_BLOCK.match(key) and not key.endswith("inv_freq")), None)

    def complete_config(self, measured: Architecture, config: Config, label: str) -> Config:
        """A decoder with no config must have the shapes of a known model."""
        if first_of(config, "num_attention_heads", "n_head") is not None:
            return config
        known = recognise(measured)
        if known is None or known.ffn != measured.ffn:
            raise TriptychError(
                f"{label} is a {model_name(measured)} whose head count and rope settings cannot be told from its "
                "shapes. Put it in a folder with the model's config.json."
            )
        return {**known.config, **config}

    def settle(self, architecture: Architecture, config: Config) -> Architecture:
        heads, size = architecture.heads, architecture.head_size
        kv_heads, rest = divmod(self.key_width(architecture), size)
        if kv_heads < 1 or rest or heads % kv_heads or size % 2:
            raise ValueError(f"{heads} attention heads with these key and value sizes")
        rope = first_of(config, "rope_parameters", "rope_scaling", default={})
        theta = float(first_of({**config, **rope}, "rope_theta", default=10000.0))
        if not 1 < theta < math.inf:
            raise ValueError(f"rope theta {theta}")
        factors = tuple(map(float, config.get("rope_factors", ()))) or rope_factors(rope, theta, size)
        if len(factors) not in (0, size // 2):
            raise ValueError("its rope factors")
        return replace(architecture, kv_heads=int(kv_heads), rope_theta=theta, rope_factors=factors)

    def to_config(self, architecture: Architecture) -> Config:
        config = {
            "model_type": architecture.kind,
            "vocab_size": architecture.vocab,
            "hidden_size": architecture.width,
            "num_hidden_layers": architecture.depth,
            "num_attention_heads": architecture.heads,
            "max_position_embeddings": CONTEXT,
            "rope_theta": architecture.rope_theta,
        }
        if architecture.rope_factors:
            config["rope_scaling"] = rope_scaling(architecture.rope_factors, architecture.rope_theta)
        return config
