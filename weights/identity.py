"""A file's one identity, used by the cache, by ComfyUI's IS_CHANGED and around each encode.

A new ctime alone usually means chmod, a hard link or a tag, so it stops nothing. It is also the only sign of an edit
that kept the size and mtime and missed the samples, so nothing that was made from the file before it is reused.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from ..errors import FinalError, TriptychError
from .gaps import GapCheck, Matrix

SAMPLES, SAMPLE_BYTES = 128, 32  # few enough for a cold hard disk


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
    except FileNotFoundError as error:
        raise TriptychError(f"Put the file back, or choose another. {path} is not there.") from error
    except OSError as error:
        raise TriptychError(f"{path} could not be read: {error.strerror or error}.") from error


def status(file: FileIO) -> tuple[int, ...]:
    """Size, times and file id. On Windows ctime is the time of creation, which says nothing."""
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns, stat.st_ino, 0 if os.name == "nt" else stat.st_ctime_ns


def _digest(file: FileIO, spots: Sequence[tuple[int, int]]) -> str:
    digest = hashlib.sha256()
    for offset, size in spots:
        file.seek(offset)
        digest.update(file.read(size))
    return digest.hexdigest()


@dataclass(frozen=True)
class Stamp:
    """Fine-tunes share headers and sizes, and copies can keep mtimes, so the tensors are sampled too."""

    path: Path
    status: tuple[int, ...]
    spots: tuple[tuple[int, int], ...]
    digest: str
    gaps: GapCheck = field(compare=False, repr=False)

    @classmethod
    def take(
        cls, path: Path, seen: tuple[int, ...], header_size: int, middles: Sequence[int], matrices: Sequence[Matrix]
    ) -> "Stamp":
        """`seen` is the status from before the header was read, and `middles` are offsets inside the tensors."""
        step = -(-len(middles) // SAMPLES) or 1
        spots = ((0, header_size), *((offset, SAMPLE_BYTES) for offset in sorted(middles)[::step]))
        with opened(path) as file:
            stamp = cls(path, seen, spots, _digest(file, spots), GapCheck(path, seen[0], matrices))
            if not stamp.fits(file):
                raise stamp.changed()
        return stamp

    def fits(self, file: FileIO) -> bool:
        """Whether the open file has the same size, mtime and file id."""
        return status(file)[:3] == self.status[:3]

    def holds(self) -> bool:
        """Whether nothing at all has happened to the file, so that what was read from it may be reused."""
        with opened(self.path) as file:
            return status(file) == self.status and _digest(file, self.spots) == self.digest

    def verify(self) -> None:
        """Raise if the content is seen to have changed."""
        with opened(self.path) as file:
            if not self.fits(file) or _digest(file, self.spots) != self.digest:
                raise self.changed()

    def key(self) -> tuple[object, ...]:
        """For cache keys; ask anew each time. It has the file's status both at loading and now."""
        with opened(self.path) as file:
            return self.status, self.digest, status(file)

    def changed(self) -> FinalError:
        return FinalError(
            f"Load it again (in ComfyUI, run the workflow again). {self.path.name} changed on disk after it was loaded."
        )
