"""What every storage format offers: it detects itself, gives its logical shape, and reads and decodes tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import torch

from ...errors import TriptychError, quoted
from ..mapping import Files
from ..tensors import FLOATS, TensorRef

# What decoded rows must still be multiplied by: one number, or a column with one number for each row.
RowScale = float | torch.Tensor | None


class Scratch:
    """Buffers that are reused from tile to tile. Fresh memory costs a page fault for every 4 KB."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self._last: dict[tuple[str, torch.dtype], torch.Tensor] = {}  # the next tile mostly has the same shape

    def get(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        if (last := self._last.get((name, dtype))) is not None and last.shape == shape:
            return last
        size = prod(shape)
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=self.device)
        last = self._last[name, dtype] = buffer[:size].view(shape)
        return last


@dataclass(frozen=True)
class Tile:
    """Some rows of a weight, still in their stored form."""

    values: torch.Tensor
    scales: tuple[torch.Tensor, ...] = ()  # a matrix has one row for each of them; a vector serves them all

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice | list[int]) -> "Tile":
        return Tile(self.values[rows], tuple(scale[rows] if scale.ndim > 1 else scale for scale in self.scales))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(scale.nbytes for scale in self.scales)

    @staticmethod
    def join(tiles: Sequence["Tile"]) -> "Tile":
        scales = zip(*(tile.scales for tile in tiles), strict=True)
        joined = tuple(torch.cat(parts) if parts[0].ndim > 1 else parts[0] for parts in scales)
        return Tile(torch.cat([tile.values for tile in tiles]), joined)


@dataclass(frozen=True)
class Layer:
    """All that a file says about one tensor. A format is detected from this."""

    label: str  # the file's name, for messages
    stem: str  # the key without `.weight`
    stored: TensorRef
    beside: Mapping[str, TensorRef]  # the other tensors under the stem, by the rest of their keys
    note: Mapping[str, Any]  # ComfyUI's description of the layer's quantisation, or nothing
    bytes_of: Callable[[TensorRef], bytes | None] = lambda stored: None  # reads a small tensor that holds settings

    def setting(self, name: str, default: Any = None) -> Any:
        """One of the note's settings, which some tools put under `params`."""
        nested = self.note.get("params")
        return self.note.get(name, nested.get(name, default) if isinstance(nested, dict) else default)

    def faulty(self, what: str) -> TriptychError:
        return TriptychError(
            f"{self.label} has {quoted(self.stem, 90)} quantised as {quoted(self.note.get('format'))}, but {what}. "
            "The tool that made the file did not write it as ComfyUI reads it: use another version of the model."
        )

    def matrix(self, *dtypes: str) -> TensorRef:
        """The weight, if it is a matrix or a stack of them in one of these dtypes."""
        stored = self.stored
        if stored.dtype not in dtypes or len(stored.shape) not in (2, 3) or not stored.size:
            raise self.faulty(f"its weight is {stored.dtype} of shape {list(stored.shape)}")
        return stored

    def needed(self, name: str) -> TensorRef:
        if name not in self.beside:
            raise self.faulty(f"lacks its {name}")
        return self.beside[name]

    def row_scale(self, name: str) -> TensorRef:
        """A scale for the whole tensor, for each matrix of a stack, or for each row."""
        scale, rows = self.needed(name), self.stored.shape[:-1]
        shapes = (rows, (*rows, 1), rows[:-1], (*rows[:-1], 1, 1))
        if scale.dtype not in FLOATS or not scale.size or not (prod(scale.shape) == 1 or scale.shape in shapes):
            raise refusal(self.label, f"{self.stored.dtype} with {scale.dtype} scales of shape {list(scale.shape)}")
        return scale


def refusal(label: str, what: object) -> TriptychError:
    return TriptychError(
        f"Use an fp16, bf16 or GGUF version of the model, or one that was quantised for ComfyUI. {label} is quantised "
        f"as {quoted(what)}, which Triptych does not decode."
    )


def read_row_scales(scale: TensorRef, files: Files, row_count: int, start: int, stop: int) -> torch.Tensor:
    """A float32 column, from a tensor that `Layer.row_scale` accepted."""
    rows_each = row_count // prod(scale.shape)
    first = start // rows_each
    values = scale.floats(files, first, (stop - 1) // rows_each + 1)
    if rows_each == 1 or len(values) == 1:
        return values[:, None].expand(stop - start, 1)
    return values[torch.arange(start, stop) // rows_each - first, None]


@dataclass(frozen=True)
class Format(ABC):
    """One tensor of a file, with the way to turn it into floats."""

    stored: TensorRef
    companions: ClassVar[tuple[str, ...]] = ()  # the tensors beside the weight that the format understands
    reads_whole: ClassVar[bool] = False  # reading a few rows costs as much as reading all
    stock_reads: ClassVar[bool] = True  # false where ComfyUI would fail on a file, or leave its scales out
    rounds_lookups: ClassVar[bool] = False  # ComfyUI rounds the decoded rows of such a table to the model's dtype
    is_stored_as_int8: ClassVar[bool] = False  # a tile's bytes are the values, with a scale for each row
    is_rotated: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def detect(cls, layer: Layer) -> "Format | None":
        """None if the layer is in another format. It raises if the layer is in this one, and is faulty."""

    @property
    def name(self) -> str:
        return self.stored.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after decoding. A format that packs several values into an element overrides this."""
        return self.stored.shape

    @property
    def plain_dtype(self) -> torch.dtype | None:
        """The dtype of a tensor that is not quantised."""
        return None

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        """The other tensors that decoding reads."""
        return ()

    @property
    def decodes_on_device(self) -> bool:
        """False if `decode` needs the CPU. The engine then decodes a tile there, and sends the floats."""
        return True

    @property
    def decodes_to_int8(self) -> bool:
        """Whether `decode` gives only whole numbers of 8 bits, after `for_matmul`."""
        return self.is_stored_as_int8

    @property
    def input_scale(self) -> TensorRef | None:
        """A factor for each column, which belongs to the layer's input and which decoding folds into the weight."""
        return None

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple["Format", torch.Tensor]:
        """A format for the same tiles, and another input, whose product is the same and costs less. `tile` is any."""
        return self, x

    def fitted(self, shape: tuple[int, ...]) -> "Format":
        """Without its padding, if this format pads a tensor of that shape to this one's."""
        return self

    def read(self, files: Files, start: int, stop: int) -> Tile:
        return Tile(self.stored.rows(files, start, stop))

    @abstractmethod
    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        """Fill `out`, on the tile's device. Block scales are applied here; a scale of whole rows is returned."""


@dataclass(frozen=True)
class RowScaledFormat(Format):
    """A format whose one scale is a tensor that `Layer.row_scale` accepted."""

    scale: TensorRef

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return (self.scale,)

    def read(self, files: Files, start: int, stop: int) -> Tile:
        scales = read_row_scales(self.scale, files, prod(self.shape[:-1]), start, stop)
        return Tile(self.stored.rows(files, start, stop), (scales,))
