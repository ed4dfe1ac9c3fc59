"""A blend: each weight moves a part of the way to the same weight of another encoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from ..engine.hashing import digest
from ..engine.linear import Weights
from ..engine.runtime import Runtime
from ..errors import TriptychError
from ..model_management import Numerics
from .edits import Edits, content_digest

if TYPE_CHECKING:
    from .encoder import Encoder

_OPTIONAL = "text_projection.weight"  # many fine-tunes of CLIP-L lack it
_SIZES = {
    "depth": "blocks",
    "width": "channels",
    "vocab": "tokens in its vocabulary",
    "positions": "positions",
    "ffn": "channels in its feed-forward layers",
    "heads": "attention heads",
    "activation": "as its activation",
}


def _difference(encoder: "Encoder", other: "Encoder") -> str | None:
    """Return the first way in which the two models differ, if any."""
    first, second = encoder.complete.architecture, other.complete.architecture
    one, another = encoder.checkpoint.bundle.label, other.checkpoint.bundle.label
    if first.kind != second.kind or (first.width != second.width and encoder.name != other.name):
        return f"{one} is {encoder.name} and {another} is {other.name}"
    for size, unit in _SIZES.items():
        if getattr(first, size) != getattr(second, size):
            return f"{one} has {getattr(first, size)} {unit} and {another} has {getattr(second, size)}"
    for name in {**first.parameters, **second.parameters}:
        if name in first.parameters and name in second.parameters:
            if first.shape(name) != second.shape(name):
                return f"{name} is {list(first.shape(name))} in {one} and {list(second.shape(name))} in {another}"
        elif name != _OPTIONAL:
            return f"only {one if name in first.parameters else another} has {name}"
    return None


def check_alike(encoder: "Encoder", other: "Encoder") -> None:
    if difference := _difference(encoder, other):
        raise TriptychError(f"These cannot be blended: {difference}. Blend two versions of one model.")
    if any(weight.format.input_scale is not None for weight in encoder.checkpoint.weights.values()):
        raise TriptychError(
            f"{encoder.checkpoint.bundle.label} is quantised with scales on its inputs (AWQ), which do not suit "
            "another file's weights. Make it the second encoder of the blend, or use another version of it."
        )


@dataclass(frozen=True, eq=False)
class Blend:
    other: "Encoder"
    amount: float
    # How the other's weights are read in one call, as `resolved` sets them:
    numerics: Numerics = Numerics()
    edits: Edits | None = None

    @property
    def description(self) -> str:
        return f"{self.amount:.0%} of {self.other.checkpoint.bundle.label}"

    def resolved(self, runtime: Runtime, storage_rule: str) -> "Blend":
        edits = self.other.patches(runtime, storage_rule)
        numerics = self.other.resolve(runtime, storage_rule)[1]
        return replace(self, numerics=numerics, edits=edits and replace(edits, rounds=False))

    @property
    def identity(self) -> object:
        edits = self.edits and self.edits.identity
        return self.other.complete.identity, str(self.numerics.storage), edits, self.amount

    def content_digest(self, before: str) -> str:
        return digest(before, self.other.checkpoint.content_digest(), content_digest(self.other.edits), self.amount)

    def __contains__(self, name: str) -> bool:
        return name in self.other.complete.weights

    def _mixed(self, name: str, ours: torch.Tensor, read: Callable[[Weights], torch.Tensor]) -> torch.Tensor:
        source = self.other.complete.weight_set
        with source.files() as files:
            weights = Weights(source, files, self.numerics, self.edits)
            theirs = read(weights)
        if name in source.tables and weights.in_fp8(name):  # a cast to fp8 made NaN of T5's largest values
            theirs.nan_to_num_()
        # The steps of ComfyUI's merge. Any others would round many weights of 16 bits the other way.
        return ours.mul_(1 - self.amount).add_(theirs.to(ours.device).mul_(self.amount))

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return self._mixed(name, weight, lambda weights: weights.tensor(name))

    def apply_to_rows(self, name: str, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return self._mixed(name, values, lambda weights: weights.rows(name, rows))
