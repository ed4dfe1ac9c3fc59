"""Access to the bytes of weight files, for the length of one encode or conversion."""

import ctypes
import mmap
import signal
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import FinalError
from . import gaps
from .identity import Stamp, opened

_POPULATE_READ = 22  # of madvise, since Linux 5.14
_MOST_MAPPED = 256 << 20  # bytes that were read and are still in the process; they stay in the system's cache
_STRETCH = 8 << 20  # bytes of a mapping that the system is asked about at once
_SMALLEST_READ_AHEAD, _READ_AHEAD = 1 << 18, 512 << 20  # bytes; the second is more than a block
_SMALLEST_REUSED, _MOST_SPARE = 1 << 18, 4  # bytes of a buffer that is worth keeping, and how many are

# Touching a mapping whose file was shortened, or cannot be read, kills the process. On Linux a read lease makes a
# writer wait and shows us that it does, and pages can be asked for before they are touched. Elsewhere files are read.
if sys.platform == "linux":
    import fcntl

    def _protect(file: FileIO, cleanup: ExitStack) -> bool:
        def release() -> None:
            with suppress(OSError):  # the kernel has already taken it away
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default; the usual SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            return False
        cleanup.callback(release)
        return True

    def _still_protected(file: FileIO) -> bool:
        return fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK

else:

    def _protect(file: FileIO, cleanup: ExitStack) -> bool:
        return False

    def _still_protected(file: FileIO) -> bool:
        return False


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


@dataclass(frozen=True, eq=False)
class _Mapping:
    data: torch.Tensor

    def _pages(self, offset: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        start = offset - offset % mmap.PAGESIZE
        return ctypes.c_void_p(self.data.data_ptr() + start), ctypes.c_size_t(
            min(offset + size, len(self.data)) - start
        )

    def in_cache(self, offset: int, size: int) -> bool:
        address, length = self._pages(offset, size)
        flags = ctypes.create_string_buffer(-(-length.value // mmap.PAGESIZE))  # one byte for each page
        return not _libc().mincore(address, length, flags) and 0 not in flags.raw

    def advise(self, offset: int, size: int, advice: int) -> bool:
        """Whether it worked. Unlike mmap's own method, this lets other threads run while it waits for the disk."""
        return not _libc().madvise(*self._pages(offset, size), advice)

    def fetch(self, offset: int, size: int) -> None:
        """Bring these bytes into the system's cache, but not into this process's memory."""
        if not self.in_cache(offset, size):
            self.advise(offset, size, _POPULATE_READ)
            self.advise(offset, size, mmap.MADV_DONTNEED)


def _map(file: FileIO) -> _Mapping | None:
    try:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        mapping = _Mapping(torch.frombuffer(memory, dtype=torch.uint8))
    return mapping if mapping.advise(0, 1, _POPULATE_READ) else None


def _unreadable(path: Path, cause: object) -> FinalError:
    return FinalError(f"{path} could not be read ({cause}). Check that its drive is connected, and try again.")


class Files:
    """A context manager. What `read` returns must not be written to, or kept after the block."""

    def __init__(self, stamps: Iterable[Stamp], mapped: bool = True) -> None:
        self._stamps = {stamp.path: stamp for stamp in stamps}
        self._mapped = mapped
        self._open: dict[Path, tuple[FileIO, _Mapping | None]] = {}
        self._cleanup = ExitStack()
        self.keeps_pages = False  # for a pass that reads everything again and again
        self._touched: dict[tuple[_Mapping, int], bool] = {}  # for each stretch, whether it was in the cache
        self._reader: ThreadPoolExecutor | None = None
        self._requested: set[tuple[_Mapping, int]] = set()  # the stretches that it has been given
        self.allocate: Callable[[int], Any] = partial(np.empty, dtype=np.uint8)  # gives the memory for large reads
        self._spare: deque[Any] = deque(maxlen=_MOST_SPARE)

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            changed = [path for path, (file, _) in self._open.items() if not self._stamps[path].fits(file)]
            self._open.clear()
            self._touched.clear()
            self._requested.clear()
            self._spare.clear()
        if changed and kind is None:
            raise self._stamps[changed[0]].changed()

    def _opened(self, path: Path) -> tuple[FileIO, _Mapping | None]:
        if path not in self._open:
            file = self._cleanup.enter_context(opened(path))
            protected = self._mapped and _protect(file, self._cleanup)
            if not self._stamps[path].fits(file):
                raise self._stamps[path].changed()
            self._open[path] = file, _map(file) if protected else None
        file, mapping = self._open[path]
        if mapping is not None and not _still_protected(file):
            raise self._stamps[path].changed()
        return file, mapping

    def check_unwritten(self) -> None:
        """Raise if someone waits to write to a mapped file. Call it before using what was read long ago."""
        for path in self._open:
            self._opened(path)

    def _read_ahead(self, mapping: _Mapping, offset: int) -> None:
        """Have the disk fetch what follows while this weight is multiplied. A file in RAM never starts the thread."""
        if self._reader is None:
            self._reader = ThreadPoolExecutor(1, "triptych-read-ahead")
            self._cleanup.callback(self._reader.shutdown, cancel_futures=True)
        mapping.advise(0, len(mapping.data), mmap.MADV_HUGEPAGE)  # else it is read in pieces too small for a disk
        for start in range(offset - offset % _STRETCH, min(offset + _READ_AHEAD, len(mapping.data)), _STRETCH):
            if (mapping, start) not in self._requested:
                self._requested.add((mapping, start))
                self._reader.submit(mapping.fetch, start, _STRETCH)

    def _from_mapping(self, path: Path, mapping: _Mapping, offset: int, size: int) -> torch.Tensor:
        if len(self._touched) * _STRETCH > _MOST_MAPPED and not self.keeps_pages:
            for earlier in {earlier for earlier, _ in self._touched}:
                earlier.advise(0, len(earlier.data), mmap.MADV_DONTNEED)  # each call stops the other cores
            self._touched.clear()
        is_in_cache = True
        for start in range(offset - offset % _STRETCH, offset + size, _STRETCH):
            if (mapping, start) not in self._touched:
                self._touched[mapping, start] = mapping.in_cache(start, _STRETCH)
            is_in_cache = is_in_cache and self._touched[mapping, start]
        if size >= _SMALLEST_READ_AHEAD and (self._reader is not None or not is_in_cache):
            self._read_ahead(mapping, offset + size)
        if not is_in_cache and not mapping.advise(offset, size, _POPULATE_READ):
            raise _unreadable(path, "an input/output error")
        return mapping.data[offset : offset + size]

    def _buffer(self, size: int) -> Any:
        """Memory that is used again once its tensor has gone. Fresh memory costs a page fault for every 4 KB."""
        if size < _SMALLEST_REUSED:
            return np.empty(size, np.uint8)
        fitting = [index for index, spare in enumerate(self._spare) if len(spare) >= size]
        whole = self._spare[fitting[0]] if fitting else self.allocate(size)
        if fitting:
            del self._spare[fitting[0]]
        part = whole[:size]
        weakref.finalize(part, self._spare.append, whole)
        return part

    def read(self, path: Path, offset: int, size: int) -> torch.Tensor:
        """These bytes. It raises if they lie in a gap of an unfinished download."""
        data, whole = self._read(path, offset, size), self._stamps[path].gaps.whole
        if size >= gaps.SMALLEST_READ and (offset, size) not in whole:
            if places := gaps.suspects(data.numpy()):
                self.examine(path, [offset + place for place in places])
            if size >= gaps.SMALLEST_NOTED:
                whole.add((offset, size))
        return data

    def examine(self, path: Path, places: Sequence[int]) -> None:
        """Raise if one of these places in the file lies in a gap."""
        with opened(path) as file:  # anew, so that no other thread moves its position

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            self._stamps[path].gaps.examine(read, places)

    def _read(self, path: Path, offset: int, size: int) -> torch.Tensor:
        file, mapping = self._opened(path)
        if mapping is not None:
            return self._from_mapping(path, mapping, offset, size)
        data = self._buffer(size)
        rest = data.data
        try:
            file.seek(offset)
            while rest and (count := file.readinto(rest)):
                rest = rest[count:]
        except OSError as error:
            raise _unreadable(path, error.strerror or error) from error
        if rest:
            raise self._stamps[path].changed()
        return torch.from_numpy(data) if size else torch.empty(0, dtype=torch.uint8)
