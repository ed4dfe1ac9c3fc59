"""What nvfp4 and mxfp8 share: padding to whole blocks, and one byte of scale for each, in cuBLAS's tiled order."""

from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

import torch

from ..mapping import Files
from ..tensors import TensorRef
from .format import Format, Layer

_BAND = 128  # rows whose scales lie together
_SCALE_BYTES = ("U8", "F8_E4M3", "safetensors F8_E8M0")


def _rounded_up(number: int, step: int) -> int:
    return number + -number % step


@dataclass(frozen=True)
class BlockScaled(Format):
    block_scales: TensorRef
    true_shape: tuple[int, ...]  # the padded one, until `fitted` is told better

    block: ClassVar[int]
    values_per_byte: ClassVar[int]

    @classmethod
    def measure(cls, layer: Layer) -> tuple[TensorRef, tuple[int, ...]]:
        """The block scales, and the padded shape."""
        *stack, rows, row_bytes = layer.stored.shape
        columns, scales = row_bytes * cls.values_per_byte, layer.needed("weight_scale")
        size = prod(stack) * _rounded_up(rows, _BAND) * _rounded_up(columns // cls.block, 4)
        if columns % cls.block or scales.dtype not in _SCALE_BYTES or scales.size != size or scales.strides:
            raise layer.faulty(f"its weight_scale, {scales.dtype} of shape {list(scales.shape)}, does not fit it")
        return replace(scales, dtype="U8", shape=(size,)), (*stack, rows, columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.true_shape

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return (self.block_scales,)

    def fitted(self, shape: tuple[int, ...]) -> Format:
        padded = tuple(_rounded_up(size, self.block) for size in shape)
        return replace(self, true_shape=shape) if len(shape) == 2 and padded == self.true_shape else self

    def read_block_scales(self, files: Files, start: int, stop: int) -> torch.Tensor:
        """[rows, blocks] bytes in plain order, so that a tile can be cut at any row."""
        rows, row_bytes = self.stored.shape[-2:]
        blocks = row_bytes * self.values_per_byte // self.block
        width, pieces = _rounded_up(blocks, 4), []
        while start < stop:
            matrix, row = divmod(start, rows)
            count, skipped = min(stop - start, rows - row), row % _BAND
            first = matrix * _rounded_up(rows, _BAND) + row - skipped
            bands = self.block_scales.bytes(files, first * width, (first + _rounded_up(skipped + count, _BAND)) * width)
            # [band, four blocks, row of 32, quarter of the band], in elements that hold the four blocks' scales
            words = (bands.clone() if bands.storage_offset() % 4 else bands).view(torch.int32)
            plain = words.view(-1, width // 4, 32, 4).permute(0, 3, 2, 1).flatten().view(torch.uint8).view(-1, width)
            pieces.append(plain[skipped : skipped + count, :blocks])
            start += count
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
