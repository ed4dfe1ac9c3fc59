"""The formats of bitsandbytes: nf4 and fp4, with or without double quantisation, and LLM.int8."""

import json
from dataclasses import dataclass, replace
from math import gcd, prod

import torch

from ...errors import TriptychError, quoted
from ..mapping import Files
from ..tensors import FLOATS, TensorRef
from .format import Format, Layer, RowScale, RowScaledFormat, Scratch, Tile, refusal
from .look_up import codes_of_each_byte, in_float32, look_up

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_RESULT_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _faulty(layer: Layer, what: str) -> TriptychError:
    return TriptychError(
        f"{layer.label} has {quoted(layer.stem, 90)} quantised by bitsandbytes, but {what}. "
        "Use another version of the model."
    )


def _vector(layer: Layer, name: str, length: int, *dtypes: str) -> TensorRef:
    found = layer.beside.get(name)
    if found is None:
        raise _faulty(layer, f"lacks its {name}")
    if found.dtype not in dtypes or prod(found.shape) != length:
        raise _faulty(layer, f"its {name}, {found.dtype} of shape {list(found.shape)}, does not fit it")
    return found


def _size(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(value)
    return value


@dataclass(frozen=True)
class _NestedScales:
    """Double quantisation: each scale is a byte that picks one of 256 levels, and blocks of those have a scale."""

    levels: TensorRef
    scales: TensorRef
    block: int
    offset: float

    def decode(self, codes: torch.Tensor, first: int, files: Files) -> torch.Tensor:
        """Return the scales that these codes stand for. `first` is the first one's place among all of the weight's."""
        blocks = torch.arange(first, first + len(codes)) // self.block
        scales = self.scales.floats(files, int(blocks[0]), int(blocks[-1]) + 1)
        return self.levels.floats(files)[codes.long()] * scales[blocks - blocks[0]] + self.offset


@dataclass(frozen=True)
class Bnb4bit(Format):
    """Two codes in a byte, which pick from 16 levels. Blocks with one scale run on from one row into the next."""

    kind: str
    levels: TensorRef
    block_scales: TensorRef
    block: int
    nested: _NestedScales | None
    result_dtype: torch.dtype  # bitsandbytes rounds the decoded weight to the dtype that it was made from

    companions = ("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", *_STATES)
    stock_reads = False

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if not any(name in layer.beside for name in cls.companions):
            return None
        state_name = next((name for name in _STATES if name in layer.beside), None)
        if state_name is None:
            raise _faulty(layer, "lacks its quant_state")
        try:
            state = json.loads(layer.bytes_of(layer.beside[state_name]) or "")
            (rows, columns), block = map(_size, state["shape"]), _size(state["blocksize"])
            result_dtype, blocks, nested = _RESULT_DTYPES[state["dtype"]], -(-rows * columns // block), None
            if "nested_blocksize" in state:
                nested_block = _size(state["nested_blocksize"])
                levels = _vector(layer, "weight.nested_quant_map", 256, *FLOATS)
                scales = _vector(layer, "weight.nested_absmax", -(-blocks // nested_block), *FLOATS)
                nested = _NestedScales(levels, scales, nested_block, float(state["nested_offset"]))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise _faulty(layer, "its quant_state cannot be read") from error
        if columns % 2:
            raise refusal(layer.label, "bitsandbytes 4-bit with rows of odd length")
        if 2 * layer.stored.size != rows * columns or layer.stored.strides:
            raise _faulty(layer, f"its {layer.stored.size} bytes are not a matrix of {[rows, columns]}")
        packed = replace(layer.stored, dtype="U8", shape=(rows, columns // 2))  # a file may label the bytes as floats
        levels = _vector(layer, "weight.quant_map", 16, *FLOATS)
        block_scales = _vector(layer, "weight.absmax", blocks, *(("U8",) if nested else FLOATS))
        return cls(packed, _STATES[state_name], levels, block_scales, block, nested, result_dtype)

    @property
    def name(self) -> str:
        return f"bitsandbytes {self.kind}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0], 2 * self.stored.shape[1]

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return self.block_scales, self.levels, *((self.nested.levels, self.nested.scales) if self.nested else ())

    def read(self, files: Files, start: int, stop: int) -> Tile:
        """Each row gets its own scales, one for each run of values that never crosses the edge of a block."""
        columns = self.shape[1]
        first, last = start * columns // self.block, (stop * columns - 1) // self.block
        scales = self.block_scales.floats(files, first, last + 1)
        if self.nested is not None:
            scales = self.nested.decode(scales, first, files)
        if columns % self.block:
            runs = torch.arange(start * columns, stop * columns, gcd(columns, self.block))
            scales = scales[runs // self.block - first]
        return Tile(self.stored.rows(files, start, stop), (scales.view(stop - start, -1), self.levels.floats(files)))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        scales, levels = tile.scales
        with in_float32(out, self.shape[1], scratch) as exact:
            look_up(tile.values, levels[codes_of_each_byte(out.device, (4, 0))], exact, scratch)
            exact.view(*scales.shape, -1).mul_(scales[..., None])
            if self.result_dtype != torch.float32:
                exact.copy_(scratch.get("rounded", self.result_dtype, *exact.shape).copy_(exact))
        return None


@dataclass(frozen=True)
class BnbInt8(RowScaledFormat):
    """Each row is scaled so that its largest value, which `SCB` holds, is 127."""

    name = "bitsandbytes int8"
    companions = ("SCB", "weight_format")
    stock_reads = False

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if not any(name in layer.beside for name in cls.companions):
            return None
        stored, order = layer.stored, layer.beside.get("weight_format")
        if stored.dtype != "I8" or len(stored.shape) != 2 or not stored.size:
            raise _faulty(layer, f"its weight is {stored.dtype} of shape {list(stored.shape)}")
        if order is not None and layer.bytes_of(order) != b"\0":
            raise refusal(layer.label, "bitsandbytes int8 in the order of one kind of GPU")
        return cls(stored, _vector(layer, "SCB", stored.shape[0], *FLOATS))

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        out.copy_(tile.values.view(torch.int8))
        return tile.scales[0] / 127
