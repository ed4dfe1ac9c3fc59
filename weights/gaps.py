"""A parallel downloader that was stopped leaves stretches of zeros inside a file. They are noticed as it is read.

Zeros that belong there are whole rows, whole tensors, blocks or the same columns of every row. A gap begins anywhere.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..errors import FinalError, readable_size

STRIDE = 1 << 14  # bytes from one look to the next, and the length of the shortest gap
SMALLEST_READ = 1 << 10  # in bytes; shorter reads are not looked at
SMALLEST_NOTED = 1 << 18  # in bytes; shorter reads, such as the rows of tokens, are looked at each time
_PROBE = 512  # bytes
_OWN_ZEROS = 32  # bytes; the values beside a row of zeros may have so many zero bytes themselves
_BLOCK = 32  # bytes; a pruned block is a multiple of this wide
_NEAR_ROWS = 32
_SPARSE = 0.3  # the share of zeros from which a row counts as pruned

Read = Callable[[int, int], bytes]  # of an offset and a size


@dataclass(frozen=True)
class Matrix:
    offset: int
    size: int
    row_size: int


def suspects(data: np.ndarray) -> Sequence[int]:
    """Places in these bytes at which eight zeros lie, of those that are looked at."""
    first = min(STRIDE, len(data)) // 2
    words = np.ndarray((len(data) - first - 8) // STRIDE + 1, np.int64, data, first, (STRIDE,))
    if np.count_nonzero(words) == len(words):
        return ()
    return (np.flatnonzero(words == 0) * STRIDE + first).tolist()


def _is_zero(data: bytes) -> bool:
    return data.count(0) == len(data)


def _zeros_from(read: Read, place: int, room: int, backwards: bool) -> int:
    """How far zeros reach from a place, up to `room` bytes. Doubling and then halving keeps it quick on gigabytes."""

    def ends_within(distance: int) -> bool:
        size = min(_PROBE, distance)
        return not _is_zero(read(place - distance if backwards else place + distance - size, size))

    near, far = 0, min(_PROBE, room)
    while far < room and not ends_within(far):
        near, far = far, min(2 * far, room)
    return near + bisect_left(range(near + 1, far + 1), True, key=ends_within)


def _is_a_blocks_edge(read: Read, matrix: Matrix, edge: int, is_start: bool) -> bool:
    """Whether the zeros at this edge are a pruned block: it is aligned in its row, and others lie near it."""
    column = (edge - matrix.offset) % matrix.row_size
    if min(column % _BLOCK, -column % _BLOCK) > 3:  # the last value may have zero bytes of its own
        return False
    # The first row of a block has the same edge in the row after it, and the last in the row before it.
    step = matrix.row_size if is_start else -matrix.row_size
    if matrix.offset + _BLOCK <= edge + step <= matrix.offset + matrix.size - _BLOCK:
        before, after = read(edge + step - _BLOCK, _BLOCK - 4), read(edge + step + 4, _BLOCK - 4)
        if _is_zero(after) == is_start and _is_zero(before) != is_start:
            return True
    start, stop = sorted((edge, edge - _NEAR_ROWS * step))
    start, stop = max(start, matrix.offset), min(stop, matrix.offset + matrix.size)
    return bytes(2 * _BLOCK) in read(start, stop - start)


@dataclass(frozen=True, eq=False)
class GapCheck:
    """For one state of one file."""

    path: Path
    size: int
    matrices: Sequence[Matrix]  # in the file's order
    whole: set[tuple[int, int]] = field(default_factory=set)  # the offset and size of reads that had no gap
    _cleared: list[range] = field(default_factory=list)  # long stretches of zeros that belong there

    def _cuts_a_row(self, read: Read, edge: int, is_start: bool) -> bool:
        """Whether a stretch of zeros begins or ends at this place in the middle of an ordinary row."""
        index = bisect_right(self.matrices, edge, key=lambda matrix: matrix.offset) - 1
        if index < 0 or edge >= (matrix := self.matrices[index]).offset + matrix.size:
            return False
        kept = (edge - matrix.offset) % matrix.row_size
        row, zeros = edge - kept, matrix.row_size - kept if is_start else kept
        if not kept or zeros <= _OWN_ZEROS or not _is_zero(read(edge if is_start else edge - STRIDE, STRIDE)):
            return False
        # The row beside it, on the side that has values, tells whether these columns or most values are pruned.
        other = row - matrix.row_size if is_start else row + matrix.row_size
        if not matrix.offset <= other < matrix.offset + matrix.size:
            return False
        beside = read(other, matrix.row_size)
        is_sparse = np.mean(np.frombuffer(beside, np.int32, len(beside) // 4) == 0) > _SPARSE
        if is_sparse or _is_zero(beside[kept + 4 :] if is_start else beside[: kept - 4]):
            return False
        return not _is_a_blocks_edge(read, matrix, edge, is_start)

    def examine(self, read: Read, places: Sequence[int]) -> None:
        """Raise if the zeros at one of these places in the file are part of a gap."""
        for place in places:
            if any(place in stretch for stretch in self._cleared[-64:]) or not _is_zero(read(place, _PROBE)):
                continue
            start = place - _zeros_from(read, place, place, backwards=True)
            stop = place + _zeros_from(read, place, self.size - place, backwards=False)
            if stop - start < STRIDE:
                continue
            if self._cuts_a_row(read, start, is_start=True) or self._cuts_a_row(read, stop, is_start=False):
                raise FinalError(
                    f"Let the download finish, or download it again. {self.path.name} has its full size, but "
                    f"{readable_size(stop - start)} inside it are empty, as in a download that did not finish."
                )
            self._cleared.append(range(start, stop))
