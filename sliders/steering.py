"""Sliders at stats: vectors added to blocks' outputs."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from ..configs.known_models import model_name
from ..encoders.architecture import Architecture
from ..encoders.batch import Batch
from ..errors import TriptychError, finite
from ..walking import real_path
from . import files
from .files import Directions


def _read_for(path: Path, architecture: Architecture) -> Directions:
    directions = files.read(path)
    widths = {len(direction) for direction in directions.values()}
    if widths != {architecture.width} or max(directions) >= architecture.depth:
        raise TriptychError(
            f"{path.name} was made for another model: it has width {max(widths)} and reaches block {max(directions)}, "
            f"but {model_name(architecture)} has width {architecture.width} and blocks 0 to {architecture.depth - 1}. "
            "Use it on the encoder that it was made from, or make a new one."
        )
    return directions


def _summed(first: Directions, second: Directions, weight: float) -> Directions:
    total = {n: first.get(n, 0) + weight * second.get(n, 0) for n in sorted({*first, *second})}
    return {n: vector for n, vector in total.items() if isinstance(vector, torch.Tensor) and vector.any()}


@dataclass(frozen=True, eq=False)
class Steering:
    normed: Directions = field(default_factory=dict)  # added first; then the activations' norm is restored
    plain: Directions = field(default_factory=dict)
    debiased: frozenset[Path] = frozenset()  # a set's correction applies once, however many of its sliders do

    def __bool__(self) -> bool:
        return bool(self.normed or self.plain)

    def with_sliders(
        self, source: Path, weight: float, keep_norm: bool, select: str | None, architecture: Architecture
    ) -> "Steering":
        """With one more slider: a file, or those that `select` names in a folder."""
        weight, steering = finite(weight, "The slider's weight"), self
        if select is None and not os.path.isdir(source):
            chosen = [(source, 1.0)]
        else:
            chosen = files.select(source, select or "", architecture.width)
        for path, strength in chosen:
            steering = steering._plus(path, weight * strength, keep_norm, architecture)
        return steering

    def _plus(self, path: Path, weight: float, keep_norm: bool, architecture: Architecture) -> "Steering":
        total = _summed(self.normed if keep_norm else self.plain, _read_for(path, architecture), weight)
        debias, debiased = files.debias_of(path), self.debiased
        if debias is not None and real_path(debias) not in debiased:
            total, debiased = _summed(total, _read_for(debias, architecture), 1.0), debiased | {real_path(debias)}
        return Steering(total, self.plain, debiased) if keep_norm else Steering(self.normed, total, debiased)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((list(self.normed), list(self.plain))).encode())
        for vector in (*self.normed.values(), *self.plain.values()):
            digest.update(vector.numpy().data)
        return digest.hexdigest()

    def mixes_rows(self, n: int) -> bool:
        return n in self.normed

    def apply(self, n: int, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        if n in self.normed:
            moved = x + self.normed[n].to(x.device)
            for span, mask in zip(batch.spans, batch.masks, strict=True):
                seen = 1.0 if mask is None else mask[:, None]
                before, after = (torch.linalg.vector_norm(rows[span] * seen, dim=1).norm() for rows in (x, moved))
                moved[span] *= torch.where(after > 0, before / after, 1.0)
            x = moved
        return x + self.plain[n].to(x.device) if n in self.plain else x
