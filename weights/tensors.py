"""Where a tensor lies in a file, and how its rows are fetched, still in their stored form."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path

import torch

from .mapping import Files

# Dtypes go by safetensors' names, and GGUF's for its quantised types.
FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
DTYPES = {
    **FLOATS,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorRef:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    extents: tuple[tuple[int, int], ...]  # (offset, size); Flax cuts large arrays into several
    strides: tuple[int, ...] | None = None  # only where a pickle's tensor is not contiguous
    loaded: torch.Tensor | None = field(default=None, compare=False)  # its bytes, where the file cannot be mapped

    @cached_property
    def size(self) -> int:
        return sum(size for _, size in self.extents)

    def bytes(self, files: Files, start: int = 0, stop: int | None = None) -> torch.Tensor:
        stop = self.size if stop is None else stop
        if self.loaded is not None:
            return self.loaded[start:stop]
        pieces = []
        for offset, size in self.extents:
            if start < size and stop > 0:
                pieces.append(files.read(self.path, offset + max(start, 0), min(stop, size) - max(start, 0)))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat([torch.empty(0, dtype=torch.uint8), *pieces])

    def rows(self, files: Files, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """A matrix of these rows; a vector or a scalar is one row. fp8 and GGUF's blocks come as bytes."""
        count = prod(self.shape[:-1])
        stop = count if stop is None else stop
        if self.strides is not None:
            return self._typed(self.bytes(files)).as_strided(self.shape, self.strides).reshape(count, -1)[start:stop]
        row = self.size // count
        return self._typed(self.bytes(files, start * row, stop * row)).view(stop - start, -1)

    def _typed(self, data: torch.Tensor) -> torch.Tensor:
        dtype = DTYPES.get(self.dtype, torch.uint8)
        if dtype.itemsize == 1:
            return data
        return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)

    def floats(self, files: Files, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """The elements of a small, plain tensor as a flat float32 copy."""
        dtype = DTYPES[self.dtype]
        if self.strides is not None:
            values = self.rows(files).flatten()[start:stop]
        else:
            end = None if stop is None else stop * dtype.itemsize
            values = self._typed(self.bytes(files, start * dtype.itemsize, end))
        return values.view(dtype).to(torch.float32, copy=True)

    def read(self, files: Files) -> torch.Tensor:
        """A copy of the whole tensor, in its own dtype and shape."""
        if not self.size:
            return torch.empty(self.shape, dtype=DTYPES[self.dtype])
        return self.rows(files).clone().view(DTYPES[self.dtype]).reshape(self.shape)
