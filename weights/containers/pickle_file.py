"""PyTorch's pickles, through its weights-only loader, which runs no code from the file."""

import io
import os
import pickle
import struct
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...errors import TriptychError, check_pickles_are_safe
from ..tensors import DTYPE_NAMES, TensorRef
from .contents import MAX_HEADER, MAX_NESTING, MAX_TENSORS, Contents, cut_off, damaged, past_limit
from .stand_ins import inert_classes

_SAMPLED_HEAD = 1 << 16


class _Bounded(io.BufferedReader):
    """A damaged length must not be allocated before it is found to be wrong."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, os.fstat(self.fileno()).st_size))


def _load(path: Path, mapped: bool) -> dict[str, torch.Tensor]:
    check_pickles_are_safe(path.name, torch.__version__)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with _Bounded(io.FileIO(path)) as file, inert_classes():
                root = torch.load(str(path) if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise TriptychError(
            f"Get the model as safetensors. {path.name} is a pickle that is damaged or holds more than weights, and "
            "opening it could run code."
        ) from error
    except EOFError as error:
        raise cut_off(path, None, path.stat().st_size) from error
    if isinstance(root, dict) and isinstance(root.get("state_dict"), dict):
        root = root["state_dict"]
    tensors = {}
    for count, (name, value) in enumerate(_walk(path, "", root, 0)):
        if count > 2 * MAX_TENSORS:
            raise past_limit(path, "tensors", MAX_TENSORS)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype in DTYPE_NAMES:
            tensors[name] = value.detach()
    return tensors


def _walk(path: Path, name: str, node: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise past_limit(path, "levels of nesting", MAX_NESTING)
    yield name, node
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _walk(path, f"{name}.{key}" if name else str(key), child, depth + 1)


def _records(path: Path, file: BinaryIO, size: int) -> dict[int, int]:
    """The offset and size of each storage in the archive."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:  # its directory is at the very end
        raise cut_off(path, None, size) from error
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise TriptychError(f"Get the model as safetensors. {path.name} is a TorchScript program, not plain weights.")
    if "data.pkl" not in entries or any(entry.compress_type for entry in entries.values()):
        raise TriptychError(f"Unpack the file first. {path.name} is a zip archive, not a model file.")
    if entries["data.pkl"].file_size > MAX_HEADER:
        raise past_limit(path, "bytes of header", MAX_HEADER)
    if len(entries) > MAX_TENSORS:
        raise past_limit(path, "tensors", MAX_TENSORS)
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise TriptychError(f"{path.name} was saved on a big-endian machine. Get the model as safetensors.")
    archive.read(entries["data.pkl"])  # checks its CRC
    records = {}
    for name, entry in entries.items():
        if name.startswith("data/"):
            file.seek(entry.header_offset + 26)
            records[entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))] = entry.file_size
    return records


def _span(tensor: torch.Tensor) -> int:
    """How many bytes lie between a tensor's first element and the end of its last."""
    last = sum((dim - 1) * stride for dim, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _describe(path: Path, tensor: torch.Tensor, offset: int, keep: bool) -> TensorRef:
    shape, strides = tuple(tensor.shape), None if tensor.is_contiguous() else tensor.stride()
    span = _span(tensor)
    loaded = tensor.as_strided((span // tensor.itemsize,), (1,)).view(torch.uint8) if keep else None
    return TensorRef(path, DTYPE_NAMES[tensor.dtype], shape, ((offset, span),), strides, loaded)


def _real(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Leave out empty tensors, and those that claim more elements than they store."""
    return {name: tensor for name, tensor in tensors.items() if 0 < tensor.nbytes <= _span(tensor)}


def read_zip(path: Path, file: BinaryIO, size: int) -> Contents:
    records = _records(path, file, size)
    if path.suffix == ".safetensors":  # torch would believe the name
        return _whole(path, size)
    tensors = _real(_load(path, mapped=True))
    # torch does not say where a tensor lies in the file, but its address in torch's short-lived mapping does.
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors.values()}
    lowest = min(storages, default=0)
    bases = [
        lowest - offset
        for offset in records
        if all(records.get(address - lowest + offset) == length for address, length in storages.items())
    ]
    if tensors and len(bases) != 1:
        if not bases:
            raise damaged(path, "its tensors do not match its directory")
        return _whole(path, size)  # unnamed storages of the same sizes leave the position open
    stored = {name: _describe(path, tensor, tensor.data_ptr() - bases[0], False) for name, tensor in tensors.items()}
    return Contents("pickle", stored, min(size, _SAMPLED_HEAD))


def _whole(path: Path, size: int) -> Contents:
    stored = {name: _describe(path, tensor, 0, True) for name, tensor in _real(_load(path, mapped=False)).items()}
    notice = (
        f"{path.name} is a pickle that must be held in memory whole. "
        "Triptych Save Encoder or `triptych convert` makes it a quicker file."
    )
    return Contents("pickle", stored, min(size, _SAMPLED_HEAD), notices=(notice,))


def read_legacy(path: Path, file: BinaryIO, size: int) -> Contents:
    try:
        return _whole(path, size)
    except RuntimeError as error:
        if "unexpected EOF" in str(error):
            raise cut_off(path, None, size) from error
        raise
