"""ConvRot W4A4: rotated rows as two 4-bit integers in a byte, and a scale for each row."""

from dataclasses import dataclass

import torch

from .format import Format, Layer, RowScale, RowScaledFormat, Scratch, Tile
from .look_up import look_up, table_of
from .rotated import Rotated, rotation_size

_LEVELS = (*range(8), *range(-8, 0))


@dataclass(frozen=True)
class W4a4(Rotated, RowScaledFormat):
    name = "convrot_w4a4"
    companions = ("weight_scale",)
    decodes_to_int8 = True

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name:
            return None
        stored = layer.matrix("I8", "U8")
        return cls(stored, layer.row_scale("weight_scale"), rotation=rotation_size(layer, 2 * stored.shape[-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-1], 2 * self.stored.shape[-1])

    def decode_as_stored(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        look_up(tile.values, table_of(_LEVELS, (0, 4), out.device), out, scratch)
        return tile.scales[0]
