"""mxfp8: fp8 values, and a power of two for each 32 of them."""

from dataclasses import dataclass

import torch

from ..mapping import Files
from .block_scaled import BlockScaled
from .format import Format, Layer, RowScale, Scratch, Tile
from .look_up import in_float32
from .plain import decode_floats


@dataclass(frozen=True)
class Mxfp8(BlockScaled):
    name = "mxfp8"
    companions = ("weight_scale",)
    block = 32
    values_per_byte = 1

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name:
            return None
        return cls(layer.matrix("F8_E4M3"), *cls.measure(layer))

    def read(self, files: Files, start: int, stop: int) -> Tile:
        return Tile(self.stored.rows(files, start, stop), (self.read_block_scales(files, start, stop),))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        exponents = scratch.get("block scales", torch.int32, *tile.scales[0].shape).copy_(tile.scales[0])
        scales = exponents.mul_(1 << 23).view(torch.float32)
        with in_float32(out, tile.values.shape[1], scratch) as exact:
            factor = decode_floats(torch.float8_e4m3fn, tile.values, exact, scratch)
            exact.view(*scales.shape, -1).mul_(scales[..., None])
        return factor
