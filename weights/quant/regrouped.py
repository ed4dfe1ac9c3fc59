"""A matrix whose file keeps the heads among its columns in another order than the model."""

from dataclasses import dataclass

import torch

from ..mapping import Files
from .format import Format, Layer, RowScale, Scratch, Tile


@dataclass(frozen=True)
class Regrouped(Format):
    """The model has each group's heads side by side. The file has every group's first, then every group's second."""

    source: Format
    groups: int
    heads_each: int

    @classmethod
    def detect(cls, layer: Layer) -> None:
        """Only a key map knows the order."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def decodes_on_device(self) -> bool:
        return self.source.decodes_on_device

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple[Format, torch.Tensor]:
        """Reorder the input, which is far smaller."""
        as_stored = x.unflatten(1, (self.groups, self.heads_each, -1)).transpose(1, 2).flatten(1)
        return self.source.for_matmul(as_stored, tile)

    def read(self, files: Files, start: int, stop: int) -> Tile:
        return self.source.read(files, start, stop)

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        stored = scratch.get("regrouped", out.dtype, *out.shape)
        scale = self.source.decode(tile, stored, scratch)
        by_group = stored.unflatten(1, (self.heads_each, self.groups, -1)).transpose(1, 2)
        out.unflatten(1, by_group.shape[1:]).copy_(by_group)
        return scale
