"""GGUF. The library's reader takes seconds over a vocabulary, so the header is walked here and lists wait."""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...errors import TriptychError, quoted
from ..tensors import TensorRef
from .contents import (
    MAX_HEADER,
    MAX_NESTING,
    MAX_TENSORS,
    Contents,
    PendingTensor,
    check_extents,
    checked_shape,
    cut_off,
    damaged,
    past_limit,
)

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class Strings:
    """A list of strings, decoded when it is asked for."""

    data: bytes

    def tolist(self) -> list[str]:
        items, at = [], 0
        while at < len(self.data):
            end = at + 8 + _LENGTH(self.data, at)[0]
            items.append(self.data[at + 8 : end].decode("utf-8", "replace"))
            at = end
        return items


class _Header:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path, self.file, self.size = path, file, size
        self.data = bytearray()
        self.at = 0

    def reach(self, end: int) -> None:
        if end > MAX_HEADER:
            raise past_limit(self.path, "bytes of header", MAX_HEADER)
        if end > len(self.data):
            self.data += self.file.read(end - len(self.data) + (1 << 18))
        if end > len(self.data):
            raise cut_off(self.path, end, self.size, exact=False)

    def take(self, count: int) -> bytes:
        self.reach(self.at + count)
        self.at += count
        return bytes(self.data[self.at - count : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.take(self.number("Q")).decode("utf-8", "replace")
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        if depth == MAX_NESTING:
            raise past_limit(self.path, "levels of nesting", MAX_NESTING)
        kind, count = self.number("I"), self.number("Q")
        if kind in _SCALARS:
            dtype = np.dtype("<" + _SCALARS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        self.reach(self.at + 8 * count)
        if kind != _STRING:
            return [self.value(kind, depth + 1) for _ in range(count)]
        end, data = self.at, self.data
        for _ in range(count):
            if end + 8 > len(data):
                self.reach(end + 8)
            end += 8 + _LENGTH(data, end)[0]
        return Strings(self.take(end - self.at))


def _original_shape(stated: object, shape: tuple[int, ...], block: int) -> tuple[int, ...]:
    """ComfyUI-GGUF's converter folds some tensors, and notes their shapes. Its rows must still be whole blocks."""
    sizes = tuple(stated.tolist()) if isinstance(stated, np.ndarray) and stated.dtype.kind in "iu" else ()
    return sizes if sizes and min(sizes) > 0 and prod(sizes) == prod(shape) and sizes[-1] % block == 0 else shape


def read(path: Path, file: BinaryIO, size: int) -> Contents:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    header = _Header(path, file, size)
    header.take(4)
    if (version := header.number("I")) not in (2, 3):
        raise TriptychError(f"{path.name} is GGUF version {version}; only little-endian versions 2 and 3 are read.")
    count, entries = header.number("Q"), header.number("Q")
    if max(count, entries) > MAX_TENSORS:
        raise past_limit(path, "tensors or metadata entries", MAX_TENSORS)
    metadata = {header.value(_STRING): header.value(header.number("I")) for _ in range(entries)}
    listed = []
    for _ in range(count):
        name = header.value(_STRING)
        dims = np.frombuffer(header.take(8 * header.number("I")), "<u8")[::-1].tolist()
        listed.append((name, checked_shape(path, name, dims), header.number("I"), header.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, "its alignment is impossible")
    start = header.at + -header.at % alignment
    tensors = {}
    for name, shape, code, offset in listed:
        if code not in GGML_QUANT_SIZES:
            raise TriptychError(f"{path.name} uses GGUF type {code}, which is unknown here. Update the gguf package.")
        kind = GGMLQuantizationType(code)
        block, block_size = GGML_QUANT_SIZES[kind]
        if (shape[-1] if shape else 1) % block or offset % alignment or name in tensors:
            raise damaged(path, f"the entry of tensor {quoted(name)} is impossible")
        shape = _original_shape(metadata.get(ORIGINAL_SHAPE + name), shape, block)
        tensors[name] = TensorRef(path, kind.name, shape, ((start + offset, prod(shape) // block * block_size),))
    check_extents(path, tensors.values(), size)
    return Contents("gguf", tensors, header.at, metadata)


def write(path: Path, tensors: list[PendingTensor], metadata: dict[str, Any]) -> None:
    """The library writes the header. Metadata values are text, bytes, lists, or numbers with a numpy type."""
    from gguf import GGMLQuantizationType, GGUFWriter

    metadata = dict(metadata)
    writer = GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = value.dtype.name if isinstance(value, np.generic) else "string" if isinstance(value, str) else "array"
        getattr(writer, f"add_{kind}")(key, value.item() if isinstance(value, np.generic) else value)
    for tensor in tensors:
        dtype = GGMLQuantizationType[tensor.dtype]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, dtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with open(path, "ab") as file:
        file.write(bytes(-file.tell() % writer.data_alignment))
        for tensor in tensors:
            file.writelines(tensor.pieces())
            file.write(bytes(-tensor.size % writer.data_alignment))
