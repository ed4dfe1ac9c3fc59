"""Block-scaled fp8, as Qwen publishes its models: fp8 values, and a scale for each block of 128 by 128 of them."""

from dataclasses import dataclass, replace
from math import prod

import torch

from ..mapping import Files
from ..tensors import FLOATS, TensorRef
from .format import Format, Layer, RowScale, Scratch, Tile, refusal
from .look_up import in_float32
from .plain import decode_floats

_EXPONENTS = ("U8", "safetensors F8_E8M0")  # such a scale is 2 ** (byte - 127)


def _block_length(length: int, count: int) -> int | None:
    """Return the power of two that cuts a length into this many blocks, of which the last may be shorter."""
    if count == 1:
        return length
    return next((1 << n for n in range(length.bit_length()) if -(-length // (1 << n)) == count), None)


def _grid_beside(layer: Layer) -> TensorRef | None:
    """Return the scales. Despite its name, transformers' `weight_scale_inv` is a factor, as llm-compressor's is."""
    if "weight_scale_inv" in layer.beside:
        return layer.beside["weight_scale_inv"]
    grid, shape = layer.beside.get("weight_scale"), layer.stored.shape
    if grid is None or layer.stored.dtype != "F8_E4M3" or grid.dtype not in FLOATS:
        return None
    is_a_grid = len(grid.shape) == len(shape) == 2 and grid.shape not in ((1, 1), (shape[0], 1))
    return grid if is_a_grid else None


@dataclass(frozen=True)
class BlockFp8(Format):
    grid: TensorRef  # [blocks down, blocks across]
    block: tuple[int, int]

    companions = ("weight_scale_inv", "weight_scale")
    stock_reads = False

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        stored, grid = layer.stored, _grid_beside(layer)
        if grid is None or layer.note:
            return None
        counts = (1, 1) if prod(grid.shape) == 1 else grid.shape
        has_dtypes = stored.dtype in ("F8_E4M3", "F8_E5M2") and grid.dtype in (*FLOATS, *_EXPONENTS)
        if has_dtypes and len(stored.shape) == len(counts) == 2:
            height, width = map(_block_length, stored.shape, counts)
            if height and width:
                dtype = "U8" if grid.dtype in _EXPONENTS else grid.dtype
                return cls(stored, replace(grid, dtype=dtype, shape=counts), (height, width))
        raise refusal(layer.label, f"{stored.dtype} with {grid.dtype} scales of shape {list(grid.shape)}")

    @property
    def name(self) -> str:
        return f"block-scaled {self.stored.dtype}"

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return (self.grid,)

    def read(self, files: Files, start: int, stop: int) -> Tile:
        height, across = self.block[0], self.grid.shape[1]
        first, last = start // height, (stop - 1) // height
        scales = self.grid.floats(files, first * across, (last + 1) * across).view(-1, across)
        if self.grid.dtype == "U8":
            scales = (scales - 127).exp2()
        return Tile(self.stored.rows(files, start, stop), (scales[torch.arange(start, stop) // height - first],))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        scales = tile.scales[0]
        with in_float32(out, scales.shape[1] * self.block[1], scratch) as exact:
            factor = decode_floats(FLOATS[self.stored.dtype], tile.values, exact[:, : out.shape[1]], scratch)
            exact.view(*scales.shape, -1).mul_(scales[..., None])
        return factor
