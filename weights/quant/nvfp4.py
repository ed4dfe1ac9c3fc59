"""nvfp4: two 4-bit floats in a byte, an fp8 scale for each 16 of them, and one float for the tensor."""

from dataclasses import dataclass, replace
from math import prod

import torch

from ..mapping import Files
from ..tensors import FLOATS, TensorRef
from .block_scaled import BlockScaled
from .format import Format, Layer, RowScale, Scratch, Tile, read_row_scales
from .look_up import in_float32, look_up, table_of
from .plain import decode_floats

_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True)
class Nvfp4(BlockScaled):
    tensor_scale: TensorRef
    smoothing: TensorRef | None  # AWQ's factors for the layer's input

    name = "nvfp4"
    companions = ("weight_scale", "weight_scale_2", "pre_quant_scale")
    block = 16
    values_per_byte = 2

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name:
            return None
        stored = layer.matrix("U8")
        block_scales, shape = cls.measure(layer)
        smoothing = layer.beside.get("pre_quant_scale")
        if smoothing is not None:
            columns = prod(smoothing.shape)
            if smoothing.dtype not in FLOATS or not 0 <= shape[-1] - columns < cls.block:
                raise layer.faulty(f"its pre_quant_scale of shape {list(smoothing.shape)} does not fit it")
        return cls(stored, block_scales, shape, layer.row_scale("weight_scale_2"), smoothing)

    @property
    def input_scale(self) -> TensorRef | None:
        return self.smoothing

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return (self.block_scales, self.tensor_scale) + ((self.smoothing,) if self.smoothing else ())

    def read(self, files: Files, start: int, stop: int) -> Tile:
        scales = [
            self.read_block_scales(files, start, stop),
            read_row_scales(self.tensor_scale, files, prod(self.stored.shape[:-1]), start, stop),
        ]
        if self.smoothing is not None:
            scales.append(self.smoothing.floats(files))
        return Tile(self.stored.rows(files, start, stop), tuple(scales))

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple[Format, torch.Tensor]:
        if self.smoothing is None or len(tile.scales[2]) != x.shape[1]:  # in the second case, it still has its padding
            return self, x
        return replace(self, smoothing=None), x * tile.scales[2]

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        scales = scratch.get("block scales", torch.float32, *tile.scales[0].shape)
        factor = decode_floats(torch.float8_e4m3fn, tile.scales[0], scales, scratch)
        with in_float32(out, 2 * tile.values.shape[1], scratch) as exact:
            look_up(tile.values, table_of(_LEVELS, (4, 0), out.device), exact, scratch)
            exact.view(*scales.shape, -1).mul_(scales[..., None])
            if self.smoothing is not None:
                exact[:, : len(tile.scales[2])].mul_(tile.scales[2])
        return tile.scales[1] if factor is None else tile.scales[1] * factor
