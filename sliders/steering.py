"""Sliders at work: vectors that are added to the outputs of an encoder's blocks."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from ..encoders.batch import Batch
from ..errors import TriptychError, finite
from ..walking import real_path
from . import files
from .files import Directions


@dataclass(frozen=True)
class Blocks:
    """What a slider must fit."""

    name: str  # of the encoder
    width: int
    depth: int


@dataclass(frozen=True, eq=False)
class Slider:
    """A slider's vectors. They stay as they are, whatever becomes of its file."""

    path: Path
    directions: Directions

    @classmethod
    def read(cls, path: Path) -> "Slider":
        return cls(path, files.read(path))

    @property
    def name(self) -> str:
        return self.path.name

    def fits(self, blocks: Blocks) -> bool:
        widths = {len(direction) for direction in self.directions.values()}
        return widths == {blocks.width} and max(self.directions) < blocks.depth

    def misfit(self, *encoders: Blocks) -> TriptychError:
        width = max(len(direction) for direction in self.directions.values())
        sizes = "; ".join(f"{one.name} has width {one.width} and blocks 0 to {one.depth - 1}" for one in encoders)
        return TriptychError(
            f"{self.name} was made for another model: it has width {width} and reaches block {max(self.directions)}, "
            f"but {sizes}. Use it on the encoder that it was made from, or make a new one."
        )


def chosen_sliders(
    source: str | os.PathLike[str] | Slider, weight: float, select: str | None, *widths: int
) -> list[tuple[Slider, float]]:
    """Return a file's slider, or those that `select` names in a folder, each with its weight."""
    weight = finite(weight, "The slider's weight")
    if isinstance(source, Slider):
        return [(source, weight)]
    if select is None and not os.path.isdir(source):
        return [(Slider.read(Path(source)), weight)]
    return [(Slider.read(path), weight * own) for path, own in files.select(Path(source), select or "", widths)]


def _summed(first: Directions, second: Directions, weight: float) -> Directions:
    total = {n: first.get(n, 0) + weight * second.get(n, 0) for n in sorted({*first, *second})}
    return {n: vector for n, vector in total.items() if isinstance(vector, torch.Tensor) and vector.any()}


def _norm(x: torch.Tensor, visible: torch.Tensor | None) -> torch.Tensor:
    rows = torch.linalg.vector_norm(x if visible is None else x * visible[..., None], dim=-1, keepdim=True)
    return torch.linalg.vector_norm(rows, dim=-2, keepdim=True)


@dataclass(frozen=True, eq=False)
class Steering:
    """The sum of an encoder's sliders."""

    normed: Directions = field(default_factory=dict)  # added first; then the activations' norm is restored
    plain: Directions = field(default_factory=dict)
    debiased: frozenset[Path] = frozenset()  # a set's correction applies once, however many of its sliders do

    def __bool__(self) -> bool:
        return bool(self.normed or self.plain)

    def with_sliders(
        self,
        source: str | os.PathLike[str] | Slider,
        weight: float,
        keep_norm: bool,
        select: str | None,
        blocks: Blocks,
    ) -> "Steering":
        """With one more slider: a file, or those that `select` names in a folder."""
        steering = self
        for slider, strength in chosen_sliders(source, weight, select, blocks.width):
            steering = steering._plus(slider, strength, keep_norm, blocks)
            if (debias := files.debias_of(slider.path)) and real_path(debias) not in steering.debiased:
                steering = steering._plus(Slider.read(debias), 1.0, keep_norm, blocks)
                steering = Steering(steering.normed, steering.plain, steering.debiased | {real_path(debias)})
        return steering

    def _plus(self, slider: Slider, weight: float, keep_norm: bool, blocks: Blocks) -> "Steering":
        if not slider.fits(blocks):
            raise slider.misfit(blocks)
        total = _summed(self.normed if keep_norm else self.plain, slider.directions, weight)
        return Steering(total, self.plain, self.debiased) if keep_norm else Steering(self.normed, total, self.debiased)

    def blended(self, other: "Steering", amount: float) -> "Steering":
        pairs = (self.normed, other.normed), (self.plain, other.plain)
        normed, plain = (_summed(_summed({}, ours, 1 - amount), theirs, amount) for ours, theirs in pairs)
        return Steering(normed, plain, self.debiased | other.debiased)

    def to(self, device: torch.device) -> "Steering":
        normed, plain = ({n: vector.to(device) for n, vector in one.items()} for one in (self.normed, self.plain))
        return Steering(normed, plain, self.debiased)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((list(self.normed), list(self.plain))).encode())
        for vector in (*self.normed.values(), *self.plain.values()):
            digest.update(vector.numpy().data)
        return digest.hexdigest()

    def mixes_rows(self, n: int) -> bool:
        return n in self.normed

    def moved(self, n: int, x: torch.Tensor, visible: torch.Tensor | None, keep_norm: bool = True) -> torch.Tensor:
        """Return block n's output, [..., rows, width], steered. `visible` marks the rows that no mask hides."""
        if n in self.normed:
            before, x = x, x + self.normed[n].to(x.device)
            if keep_norm:
                after = _norm(x, visible)
                x *= torch.where(after > 0, _norm(before, visible) / after, 1.0)
        return x + self.plain[n].to(x.device) if n in self.plain else x

    def apply(self, n: int, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Do the same for sequences that lie end to end."""
        if n not in self.normed:
            return self.moved(n, x, None)
        moved = torch.empty_like(x)
        for span, mask in zip(batch.spans, batch.masks, strict=True):
            moved[span] = self.moved(n, x[span], mask)
        return moved
