"""The ways to multiply one input by the tiles of a weight. kernel_choice.py says which of them runs."""

from typing import ClassVar

import torch

from ..weights.quant.format import Scratch
from . import cpu_matmul

_WRITE_TO_OUT = ("cuda", "xpu", "meta")  # the meta device stands in for those where kernels are counted


class Kernel:
    """Computes x @ weight.T in float32, from one tile of the weight after another."""

    name: ClassVar[str]  # of the arithmetic, for reports and cache keys
    dtype: ClassVar[torch.dtype]  # in which it multiplies a tile
    decodes_to: ClassVar[torch.dtype] = torch.float32  # a CPU converts fp16 to bf16 four times as fast by way of this
    tolerance: ClassVar[float] = 1e-5  # for an input that it need not round

    def __init__(self, x: torch.Tensor, height: int, scratch: Scratch) -> None:
        """`x` is a float32 matrix, and `height` is the number of the weight's rows."""
        self._scratch, self._done = scratch, 0
        self._x = self.prepared(x.contiguous())
        self.result = torch.empty(x.shape[0], height, dtype=torch.float32, device=x.device)

    @staticmethod
    def tile_elements(rows: int, row_length: int) -> int:
        """Return the size of tile that suits it on a CPU, for this many rows of input."""
        return 1 << 22

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        """Return the input in the form that `product` takes."""
        return x.to(self.dtype)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        """Fill the float32 `out`, which has a column for each row of the matrix."""
        out.copy_(torch.mm(self._x, matrix.T))

    def multiply(self, matrix: torch.Tensor) -> torch.Tensor:
        """Multiply the next tile. Return its part of the result, transposed, so that the tile's row scales fit it."""
        if matrix.dtype != self.dtype:
            matrix = self._scratch.get("operand", self.dtype, *matrix.shape).copy_(matrix)
        start, self._done = self._done, self._done + matrix.shape[0]
        out = self.result[:, start : self._done]
        self.product(matrix, out)
        return out.T


class Float32OnDevice(Kernel):
    name, dtype = "float32", torch.float32

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        if out.device.type in _WRITE_TO_OUT:
            torch.mm(self._x, matrix.T, out=out)
        else:  # Apple's GPUs write nothing to an `out=` with an offset
            super().product(matrix, out)


class BFloat16OnDevice(Kernel):
    name, dtype, decodes_to = "bf16", torch.bfloat16, torch.bfloat16


class Float32(Kernel):
    name, dtype = "float32", torch.float32

    @staticmethod
    def tile_elements(rows: int, row_length: int) -> int:
        return cpu_matmul.tile_elements(rows, row_length)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        cpu_matmul.multiply(self._x, matrix, out)


class BFloat16(Kernel):
    name, dtype, tolerance = "bf16", torch.bfloat16, 1e-2

    @staticmethod
    def tile_elements(rows: int, row_length: int) -> int:
        return cpu_matmul.tile_elements(rows, row_length)  # it decodes by way of the same float32 buffer


class Int8ByBFloat16(Kernel):
    """Widens the weight inside the product, which spares a step of generation a pass over it."""

    name, dtype, tolerance = "int8 by bf16", torch.int8, 1e-2

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.bfloat16)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        if not matrix.is_contiguous() or (matrix.data_ptr() % 16 and cpu_matmul.has_avx512()):  # it would crash
            matrix = self._scratch.get("operand", self.dtype, *matrix.shape).copy_(matrix)
        out.copy_(torch._weight_int8pack_mm(self._x, matrix, self._x.new_ones(matrix.shape[0])))


class Int8(Kernel):
    """Rounds each row of the input to int8. That costs little only where a rotation has spread its largest values."""

    name, dtype = "int8 by int8", torch.int8

    def step(self, x: torch.Tensor) -> torch.Tensor:
        """Return what one unit of each row stands for, as a column."""
        return x.abs().amax(1, keepdim=True) / 127

    def in_steps(self, x: torch.Tensor) -> torch.Tensor:
        """Return the rows in their units. A row with NaN or infinity has such a step, and so has its result."""
        self._steps = self.step(x).clamp_(min=torch.finfo(torch.float32).tiny)
        return x / self._steps

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        return self.in_steps(x).round_().to(torch.int8)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        torch.mul(torch._int_mm(self._x, matrix.T), self._steps, out=out)


class Int8InSlices(Int8):
    """As exact as float32: the input is the sum of three int8 slices, each 254 times finer than the one before."""

    name = "float32"

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        rest, slices = self.in_steps(x), []
        for _ in range(3):
            slices.append(rest.round())
            rest = (rest - slices[-1]) * 254
        return torch.stack(slices).to(torch.int8)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        first, second, third = (torch._int_mm(rows, matrix.T) for rows in self._x)
        torch.mul(first + (second + third.float() / 254) / 254, self._steps, out=out)


class Int8WithoutVnni(Int8):
    """Through oneDNN. With AVX2 alone it adds neighbouring products in 16 bits, so two inputs share one range."""

    def step(self, x: torch.Tensor) -> torch.Tensor:
        sizes = x.abs()
        return (sizes[:, ::2] + sizes[:, 1::2]).amax(1, keepdim=True) / 126

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        self._zero_points = x.new_zeros(x.shape[0], dtype=torch.int64)
        return torch.ops.onednn.qlinear_prepack(super().prepared(x), None)

    def product(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        operands = matrix, 1.0, 0, self._x, self._steps[:, 0], self._zero_points, None
        out.copy_(torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, torch.float32, "none", [], "").T)
