"""One row's file. It starts with a stamp that says what it was made from, and it has a checksum."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

RowLabel = dict[str, str]
_LARGEST_HEADER = 1 << 22
# A trainer that rewrites one of these files keeps its metadata, but not this beginning.
_SAFETENSORS_MARK = b'{"__metadata__":{"triptych":'
_NPZ_MEMBER = "triptych.npy"
_ZIP_NAME_AT = 30  # bytes
# What the readers of JSON, zip, numpy and safetensors raise for a damaged file.
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, safetensors.SafetensorError)


def _layout_checksum(header: Mapping[str, Any]) -> str:
    """Of the tensors' names, dtypes and shapes. Rows from before version 1.1 have none."""
    layout = {name: entry for name, entry in header.items() if name != "__metadata__"}
    return str(zlib.crc32(json.dumps(layout, sort_keys=True).encode()))


def as_safetensors(tensors: Mapping[str, torch.Tensor], stamp: RowLabel) -> bytes:
    """The header is written again since the library orders metadata at random, and equal rows should be equal files."""
    header, data = _split(safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    metadata = {"triptych": "row", **stamp, "crc32": str(zlib.crc32(data)), "layout_crc32": _layout_checksum(header)}
    text = json.dumps({"__metadata__": metadata, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, data])


def as_npz(tensors: Mapping[str, torch.Tensor], stamp: RowLabel) -> bytes:
    """As numpy.savez, with the stamp as a first array. A zip file has checksums of its own."""
    arrays = {_NPZ_MEMBER: np.frombuffer(json.dumps(stamp).encode(), np.uint8)}
    arrays |= {f"{name}.npy": tensor.contiguous().numpy() for name, tensor in tensors.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w") as member:  # with a fixed date
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def _split(content: bytes) -> tuple[dict[str, Any], memoryview]:
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), memoryview(content)[end:]


def _header(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER))


def _metadata(path: Path) -> RowLabel | None:
    """None if the file has no safetensors header."""
    try:
        return dict(json.loads(_header(path)).get("__metadata__") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None


def is_ours(path: Path, own_folder: bool) -> bool:
    """Whether a job wrote it, and may replace it. `own_folder` says that no other program writes such files there."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(64)
    if not any(start):  # what a power cut leaves
        return True
    if start[8:].startswith(_SAFETENSORS_MARK) or start[_ZIP_NAME_AT:].startswith(_NPZ_MEMBER.encode()):
        return True
    if not own_folder:
        return False
    return _metadata(path) is None or b'"prompt_sha256"' in _header(path)  # damaged, or of format 1


def _stored_stamp(path: Path) -> object:
    if not path.name.endswith(".npz"):
        return _metadata(path)
    with zipfile.ZipFile(path) as archive, archive.open(_NPZ_MEMBER) as member:
        return json.loads(np.load(member).tobytes())


def _is_list_of_texts(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def read_stamp(path: Path) -> RowLabel:
    """Empty if any of it is damaged."""
    try:
        stamp = _stored_stamp(path)
        if not isinstance(stamp, dict) or not _is_list_of_texts(list(stamp.values())):
            return {}
        return stamp if _is_list_of_texts(json.loads(stamp.get("notices", "[]"))) else {}
    except _DAMAGE:
        return {}


def checked_tensors(content: bytes) -> tuple[dict[str, torch.Tensor], RowLabel] | None:
    """None if the safetensors file is damaged. One of format 1 has no checksum, so only its size is checked."""
    try:
        header, data = _split(content)
        stamp = header["__metadata__"]
        has_checksum = "triptych" in stamp or "crc32" in stamp
        if has_checksum and stamp["crc32"] != str(zlib.crc32(data)):
            return None
        if "layout_crc32" in stamp and stamp["layout_crc32"] != _layout_checksum(header):
            return None
        return safetensors.torch.load(content), stamp
    except _DAMAGE:
        return None


def is_whole(path: Path) -> bool:
    if not path.name.endswith(".npz"):
        return checked_tensors(path.read_bytes()) is not None
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except _DAMAGE:
        return False
