"""Overlap the disk with the arithmetic: a thread fetches the next weights' bytes while this one multiplies.

The next weights are those that came next in the last pass over the same weight set. Before any pass, they are the next
by name, with numbers in order, which is the next block in any model. A wrong guess costs time, never the result.
"""

import re
import threading
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from weakref import WeakKeyDictionary

from ..errors import TriptychError
from ..weights.mapping import Files
from ..weights.weight_set import WeightSet

WINDOW = 768 << 20  # bytes; more than a block, so the order within a block does not matter
PIECE = 8 << 20  # bytes; the end of a pass waits for at most one
SMALL = 1 << 20  # bytes; a smaller weight says nothing about where a pass is: T5 uses block 0's bias in every block

_last_orders: WeakKeyDictionary[WeightSet, list[str]] = WeakKeyDictionary()


def _numbers_in_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(9), name)


def _pieces(source: WeightSet, name: str) -> list[tuple[Path, int, int]]:
    """(file, offset, size) of all that decoding the weight reads."""
    format = source.weights[name].format
    return [
        (tensor.path, offset + start, min(PIECE, size - start))
        for tensor in (format.stored, *format.scales)
        if tensor.loaded is None
        for offset, size in tensor.extents
        for start in range(0, size, PIECE)
    ]


class ReadAhead:
    """For one pass. It starts at the first large weight, and ends with `files`."""

    def __init__(self, source: WeightSet, files: Files) -> None:
        self._source, self._files = source, files
        self._used: dict[str, None] = {}  # in order
        self._first_piece: dict[str, int] = {}  # of each weight, in the expected order
        self._pieces: list[tuple[Path, int, int]] = []
        self._starts: list[int] = []  # the bytes before each piece
        self._fetched = bytearray()  # 1 for each piece that is in RAM, or that the thread has taken
        self._window = (0, 0)  # the pieces that are wanted now
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def reached(self, name: str) -> None:
        """The pass is about to read all of this weight from its file."""
        stored = self._source.weights[name].stored
        if stored.size < SMALL or stored.loaded is not None or name in self._source.tables:
            self._used.setdefault(name)
            return
        if name == next(reversed(self._used), None):  # a product that is made twice is no new sweep
            return
        if self._thread is None:
            self._start()
        with self._changed:
            if name in self._used:  # another sweep, as for each generated token; the system may have dropped the pages
                self._used, self._fetched = {}, bytearray(len(self._pieces))
            self._used[name] = None
            first = self._first_piece[name]
            self._window = first, bisect_right(self._starts, self._starts[first] + WINDOW)
            # Waking the thread for bytes that are in RAM takes a core from the products: 12% of a pass on two cores.
            while (index := self._fetched.find(0, *self._window)) >= 0 and self._files.in_cache(*self._pieces[index]):
                self._fetched[index] = 1
            if index >= 0:
                self._changed.notify()

    def _start(self) -> None:
        source = self._source
        for name in _last_orders.get(source) or sorted(source.weights.keys() - source.tables, key=_numbers_in_order):
            self._first_piece[name] = len(self._pieces)
            self._pieces += _pieces(source, name)
        self._starts = list(accumulate((size for _, _, size in self._pieces), initial=0))
        self._fetched = bytearray(len(self._pieces))
        self._thread = threading.Thread(target=self._fetch, name="triptych-read-ahead", daemon=True)
        self._thread.start()
        self._files.before_closing(self._close)

    def _next_piece(self) -> tuple[Path, int, int] | None:
        with self._changed:
            while not self._closed:
                if (index := self._fetched.find(0, *self._window)) >= 0:
                    self._fetched[index] = 1
                    return self._pieces[index]
                self._changed.wait()
        return None

    def _fetch(self) -> None:
        with suppress(TriptychError):  # if the pass needs that file, it meets the same fault and reports it
            while piece := self._next_piece():
                self._files.prefetch(*piece)

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()
        used = [name for name in self._used if name in self._first_piece]
        _last_orders[self._source] = list(dict.fromkeys([*used, *self._first_piece]))
