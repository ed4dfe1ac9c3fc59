"""int8 with one scale for the tensor or for each row, with or without ConvRot's rotation."""

from dataclasses import dataclass
from typing import Any

import torch

from ...model_management import CPU
from .format import Format, Layer, RowScale, RowScaledFormat, Scratch, Tile
from .kitchen import KitchenFormat, check_layer, rotation_size

_rotations: dict[tuple[int, torch.device], torch.Tensor] = {}  # what decoding makes of an identity matrix


@dataclass(frozen=True)
class Int8(RowScaledFormat):
    """A cast and a scale, for which no library is needed."""

    name = "int8"
    companions = ("weight_scale",)
    rounds_lookups = True

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != "int8_tensorwise":
            return None
        if layer.setting("convrot"):
            stored = check_layer(layer, "I8")
            return RotatedInt8(stored, layer.row_scale("weight_scale"), rotation_size(layer, stored.shape[-1]))
        if layer.stored.dtype != "I8":
            raise layer.faulty(f"its weight is {layer.stored.dtype}")
        return cls(layer.stored, layer.row_scale("weight_scale"))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        out.copy_(tile.values.view(torch.int8))
        return tile.scales[0]


@dataclass(frozen=True)
class RotatedInt8(KitchenFormat, Int8):
    rotation: int

    name = "int8 convrot"
    decoder = "dequantize_int8_simple"

    def for_product(self, columns: torch.Tensor) -> tuple[Format, torch.Tensor]:
        """Rotating the weight would cost as much as a product with `rotation` columns, so the input is rotated."""
        size, device = self.rotation, columns.device
        if (size, device) not in _rotations:
            ones = torch.ones(size, 1, dtype=torch.float32)
            identity = Tile(torch.eye(size, dtype=torch.uint8), (ones,))
            self.decode(identity, matrix := torch.empty(size, size, dtype=torch.float32), Scratch(CPU))
            _rotations[size, device] = matrix.to(device)
        rotated = _rotations[size, device] @ columns.float().reshape(-1, size, columns.shape[1])
        return Int8(self.stored, self.scale), rotated.view(columns.shape).to(columns.dtype)

    def dequantize(self, kitchen: Any, tile: Tile) -> torch.Tensor:
        layout, values = kitchen.tensor.TensorWiseINT8Layout, tile.values.view(torch.int8)
        params = layout.Params(
            scale=tile.scales[0],
            orig_dtype=torch.float32,
            orig_shape=tuple(values.shape),
            convrot=True,
            convrot_groupsize=self.rotation,
        )
        return layout.dequantize(values, params)
