"""ConvRot W4A4: rotated rows as two 4-bit integers in a byte, and a scale for each row."""

from dataclasses import dataclass
from typing import Any

import torch

from .format import Format, Layer, RowScaledFormat, Tile
from .kitchen import KitchenFormat, check_layer, rotation_size


@dataclass(frozen=True)
class W4a4(KitchenFormat, RowScaledFormat):
    rotation: int

    name = "convrot_w4a4"
    companions = ("weight_scale",)
    decoder = "dequantize_convrot_w4a4_weight"

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name:
            return None
        stored = check_layer(layer, "I8", "U8")
        return cls(stored, layer.row_scale("weight_scale"), rotation_size(layer, 2 * stored.shape[-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-1], 2 * self.stored.shape[-1])

    def dequantize(self, kitchen: Any, tile: Tile) -> torch.Tensor:
        return kitchen.dequantize_convrot_w4a4_weight(
            tile.values.view(torch.int8), tile.scales[0].flatten(), self.rotation, output_dtype=torch.float32
        )
