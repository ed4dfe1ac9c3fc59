"""A weight: a stored tensor in its format, seen in the order in which a model wants its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import torch

from ..errors import FinalError, TriptychError
from ..model_management import copy_to
from .mapping import Files
from .quant.derived import Derived
from .quant.detection import Unreadable
from .quant.format import Format, Scratch, Tile, refusal
from .tensors import TensorRef


@dataclass(frozen=True)
class Weight:
    format: Format
    transposed: bool = False
    order: Sequence[int] | None = None  # which stored rows, in which order; in a vector, which elements
    tail: tuple[int, TensorRef] | None = None  # from this row on, the rows are those of another tensor

    @property
    def stored(self) -> TensorRef:
        return self.format.stored

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = self.format.shape[::-1] if self.transposed else self.format.shape
        return shape if self.order is None else (len(self.order), *shape[1:])

    @cached_property
    def row_count(self) -> int:
        """How many rows it has. A vector and a scalar are one."""
        return prod(self.shape[:-1])

    @cached_property
    def row_length(self) -> int:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def stored_size(self) -> int:
        """The bytes that its tensor has in the file, with its scales."""
        return sum(one.size for one in (self.stored, *self.format.scales))

    def check(self, label: str, name: str) -> None:
        """Raise unless this decodes to a model's floats."""
        if isinstance(self.format, Unreadable):
            raise TriptychError(self.format.error)
        plain = self.format.plain_dtype
        if plain is not None and not plain.is_floating_point:
            raise FinalError(str(refusal(label, self.stored.dtype)))  # ComfyUI would take the integers for weights
        if self.tail is not None and (plain is None or self.tail[1].dtype != self.stored.dtype):
            raise TriptychError(f"{label} has the two halves of {name} in different formats. Use another file.")

    def rearranged(self, transposed: bool = False, order: Sequence[int] | None = None) -> "Weight":
        """The weight transposed or reordered. Quantised elements cannot be moved, so they are then decoded first."""
        moves_elements = transposed or (order is not None and len(self.shape) == 1)
        quantised = self.format.plain_dtype is None and not isinstance(self.format, Unreadable)
        format = Derived.of([self.format], self.format.shape) if moves_elements and quantised else self.format
        return replace(self, format=format, transposed=transposed or self.transposed, order=order)

    def fitted(self, shape: Sequence[int]) -> "Weight":
        """The weight without its padding. Some formats do not record the true shape, which only the model knows."""
        return replace(self, format=self.format.fitted(tuple(shape)))

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple["Weight", torch.Tensor]:
        """A weight that decodes the same tiles, and another input, with the same product at less cost."""
        format, x = self.format.for_matmul(x, tile)
        return self if format is self.format else replace(self, format=format), x

    def patched(self, whole: torch.Tensor, files: Files, patch: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`patch` of the decoded weight. In ComfyUI a LoRA sees the scaled input too, so it goes under that scale."""
        if self.format.input_scale is None:
            return patch(whole)
        scale = copy_to(whole.device, self.format.input_scale.floats(files))
        return patch(whole.div_(scale.masked_fill(scale == 0, 1))).mul_(scale)

    def some_rows(self, rows: range) -> "Weight":
        """A matrix of these consecutive rows."""
        return replace(self, order=rows if self.order is None else self.order[rows.start : rows.stop])

    @cached_property
    def _first_stored_row(self) -> int | None:
        """Where its rows begin in the stored tensor, if any range of them can be read straight from the file."""
        if self.transposed or self.tail or self.stored.strides or self.format.reads_whole:
            return None
        if isinstance(self.order, range) and self.order.step == 1 and len(self.shape) == 2:
            return self.order.start
        return None if self.order else 0

    def _whole(self, files: Files) -> Tile:
        whole = self.format.read(files, 0, prod(self.format.shape[:-1]))
        if self.tail is not None:
            first, other = self.tail
            whole = Tile(torch.cat([whole.values[:first], other.rows(files, first)]), whole.scales)
        if self.transposed:
            whole = Tile(whole.values.T)
        if self.order is None:
            return whole
        if len(self.shape) == 1:
            return Tile(whole.values[:, list(self.order)], whole.scales)
        return whole[list(self.order)]

    def tiles(self, files: Files, elements: int, whole: Tile | None = None) -> Iterator[Tile]:
        """All rows in turn, in tiles of about this many elements. `whole` is all of them, if they were read before."""
        if 0 in self.shape:
            return
        step = max(16, elements // self.row_length // 16 * 16)
        first = self._first_stored_row or 0
        if whole is None and self._first_stored_row is None:
            whole = self._whole(files)
        if whole is not None and step >= self.row_count:
            yield whole
            return
        for start in range(0, self.row_count, step):
            stop = min(start + step, self.row_count)
            yield self.format.read(files, first + start, first + stop) if whole is None else whole[start:stop]

    def gather(self, files: Files, ids: Sequence[int]) -> Tile:
        if (first := self._first_stored_row) is None:
            return self._whole(files)[list(ids)]
        return Tile.join([self.format.read(files, first + row, first + row + 1) for row in ids])

    def decode(
        self,
        tile: Tile,
        out: torch.Tensor,
        scratch: Scratch,
        product: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The tile's values, in `out`. This is the one place where the scales of rows are applied.

        With `product`, the result is `product(out)`, which must have one row for each row of the tile. The scales are
        then applied to that, because it is far smaller.
        """
        scale = self.format.decode(tile, out, scratch)
        result = out if product is None else product(out)
        return result if scale is None else result.mul_(scale)

    def floats(self, tile: Tile, scratch: Scratch) -> torch.Tensor:
        """The tile as a new float32 matrix."""
        out = torch.empty(len(tile), self.row_length, dtype=torch.float32, device=tile.values.device)
        return self.decode(tile, out, scratch)
