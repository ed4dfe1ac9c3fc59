"""Recognise a file by its content and read its list of tensors."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from ...errors import TriptychError, missing_package, quoted
from ..gaps import Matrix
from ..identity import SAMPLES, Stamp, opened, status
from . import gguf_file, msgpack_file, pickle_file, safetensors_file
from .contents import Contents, cut_off, damaged, ends_in_zeros

ReadHeader = Callable[[Path, BinaryIO, int], Contents]
_TAIL = 256
_OTHER_FILES = {
    "Unpack it first. {} is an archive.": (b"7z\xbc\xaf", b"Rar!", b"\x1f\x8b\x08", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
    "Choose a text encoder's file. {} is a picture, not a model.": (b"\x89PNG", b"\xff\xd8\xff", b"RIFF"),
    "Get the model as safetensors. {} is a TensorFlow file, which Triptych does not read.": (b"\x89HDF",),
    "Get the model as GGUF or safetensors. {} is in a format older than GGUF.": (b"lmgg", b"fmgg", b"tjgg"),
}


@dataclass(frozen=True, eq=False)
class Container:
    contents: Contents
    stamp: Stamp


_in_use: WeakValueDictionary[Path, Container] = WeakValueDictionary()


def _reader(path: Path, head: bytes, size: int) -> ReadHeader:
    def not_a_model(what: str) -> TriptychError:
        return TriptychError(f"Download the model again, with the site's download button. {path.name} is {what}.")

    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise not_a_model("empty (0 bytes)")
    if head.startswith(b"GGUF"):
        return gguf_file.read
    if head.startswith(b"PK\x03\x04"):
        return pickle_file.read_zip
    if head[8:9] == b"{" and head[7] == 0:
        return safetensors_file.read
    if text.startswith(b"version https://git-lfs"):
        raise not_a_model("a Git LFS pointer, not the model itself")
    for message, marks in _OTHER_FILES.items():
        if head.startswith(marks):
            raise TriptychError(message.format(path.name))
    if text.startswith(b"<"):
        raise not_a_model("a web page, not a model")
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return pickle_file.read_legacy
    if size < 9:
        raise cut_off(path, 9, size, exact=False)
    if head[0] in msgpack_file.MAP_MARKS:
        return msgpack_file.read
    if not any(head):
        raise not_a_model("filled with zeros, like a download that did not finish")
    what = "not a safetensors, PyTorch, GGUF or Flax file"
    if size <= len(head) and head.isascii():  # a site's error message, saved under the model's name
        raise not_a_model(f"{what}, but the text {quoted(head.decode())}")
    raise TriptychError(f"Choose the model's file in another format. {path.name} is {what}.")


def _lacks_its_end(read: ReadHeader, file: BinaryIO, size: int) -> bool:
    """Whether zeros at the end are why a file could not be read. Only these containers keep structure there."""
    if read not in (pickle_file.read_zip, msgpack_file.read) or size < _TAIL:
        return False
    file.seek(size - _TAIL)
    return not any(file.read(_TAIL))


def _matrices(contents: Contents) -> list[Matrix]:
    """The tensors that lie in the file row after row, in its order."""
    matrices = [
        Matrix(stored.extents[0][0], stored.size, stored.size // prod(stored.shape[:-1]))
        for stored in contents.tensors.values()
        if len(stored.shape) > 1 and stored.size and len(stored.extents) == 1
        if stored.loaded is None and stored.strides is None
    ]
    return sorted(matrices, key=lambda matrix: matrix.offset)


def open_container(path: Path) -> Container:
    known = _in_use.get(path)
    if known is not None and known.stamp.holds():
        return known
    with opened(path) as raw:
        seen = status(raw)
        size, file = seen[0], io.BufferedReader(raw)
        read = _reader(path, file.read(256), size)
        file.seek(0)
        try:
            contents = read(path, file, size)
        except ImportError as error:
            raise missing_package(error) from error
        except Exception as error:  # json, zipfile, msgpack and torch each have their own ways to meet bad bytes
            if _lacks_its_end(read, file, size):
                raise ends_in_zeros(path) from error
            if isinstance(error, TriptychError):
                raise
            raise damaged(path, "its list of tensors cannot be read") from error
    tensors = contents.tensors.values()
    if any(stored.loaded is not None for stored in tensors):
        middles = list(range(0, size, size // SAMPLES + 1))
    else:
        middles = [offset + length // 2 for stored in tensors for offset, length in stored.extents]
    stamp = Stamp.take(path, seen, contents.header_size, middles, _matrices(contents))
    container = _in_use[path] = Container(contents, stamp)
    return container
