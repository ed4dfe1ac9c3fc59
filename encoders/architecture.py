"""What an encoder is: its family, its sizes and its settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .models.family import Family

TRUNCATED = "truncated"  # the flag of a model whose file lacks its last blocks


@dataclass(frozen=True)
class Parameter:
    name: str  # Hugging Face's; {n} stands for the block
    role: str  # matrix [out, in], table (of embeddings), gain (of a LayerNorm), rms (of an RMS norm), bias
    dims: tuple[str, ...]  # fields of Architecture
    when: str | None = None  # a flag of Architecture, which the parameter's presence in a file turns on


def linear(stem: str, out: str, into: str, bias: bool = False, when: str | None = None) -> list[Parameter]:
    weight = Parameter(f"{stem}.weight", "matrix", (out, into), when)
    return [weight, Parameter(f"{stem}.bias", "bias", (out,), when)] if bias else [weight]


def layer_norm(stem: str, when: str | None = None) -> list[Parameter]:
    return [Parameter(f"{stem}.weight", "gain", ("width",), when), Parameter(f"{stem}.bias", "bias", ("width",), when)]


@dataclass(frozen=True)
class Architecture:
    family: "Family"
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
    output: int = 0  # the width after a projection that every row goes through, as in DistillT5
    # Settled by a config file, GGUF metadata or the table of known models:
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    activation: str = ""
    eps: float = 0.0
    max_distance: int = 128
    rope_theta: float = 0.0
    rope_factors: tuple[float, ...] = ()  # each rotary frequency is divided by its factor

    @property
    def kind(self) -> str:
        """The family's name, or that of a variant which a flag shows."""
        variants = self.family.kind_by_flag
        return next((variants[flag] for flag in variants if flag in self.flags), self.family.name)

    @property
    def title(self) -> str:
        return self.family.titles[self.kind]

    @property
    def part(self) -> str:
        """The socket that takes it: clip_l, clip_g, t5 or llm."""
        return self.family.part(self)

    @property
    def output_width(self) -> int:
        return self.output or self.width

    @property
    def embeddings(self) -> str:
        return self.family.parameters[0].name

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Every tensor that this model has, by name."""
        return {
            parameter.name.format(n=n): parameter
            for parameter in self.family.parameters
            if parameter.when is None or parameter.when in self.flags
            for n in range(self.depth if "{n}" in parameter.name else 1)
        }

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, dim) for dim in self.parameters[name].dims)
