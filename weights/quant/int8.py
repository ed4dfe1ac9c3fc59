"""ComfyUI's `int8_tensorwise`: a scale for the tensor or for each row, with or without ConvRot."""

from dataclasses import dataclass

import torch

from .format import Format, Layer, RowScale, RowScaledFormat, Scratch, Tile
from .rotated import Rotated, rotation_size


@dataclass(frozen=True)
class Int8(RowScaledFormat):
    name = "int8"
    companions = ("weight_scale",)
    rounds_lookups = is_stored_as_int8 = True

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != "int8_tensorwise":
            return None
        if layer.setting("convrot"):
            stored = layer.matrix("I8")
            return RotatedInt8(stored, layer.row_scale("weight_scale"), rotation=rotation_size(layer, stored.shape[-1]))
        if layer.stored.dtype != "I8":
            raise layer.faulty(f"its weight is {layer.stored.dtype}")
        return cls(layer.stored, layer.row_scale("weight_scale"))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        out.copy_(tile.values.view(torch.int8))
        return tile.scales[0]


@dataclass(frozen=True)
class RotatedInt8(Rotated, Int8):
    name = "int8 convrot"

    def decode_as_stored(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        return Int8.decode(self, tile, out, scratch)
