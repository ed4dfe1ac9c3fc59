"""All that is kept between calls, in RAM and on disk. Each part has a cap, and evicts the least recently used."""

import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .disk_cache import DiskCache, cap_from, folder
from .shelf import Shelf
from .tally import note_hit
from .values import from_bytes, is_storable, own_copy, tensors_in, to_bytes

Entries = dict[str, Any]
ROWS_CAP = 512 << 20
PROMISED_CAP = 1 << 30
_promised_to: ContextVar[str | None] = ContextVar("triptych_promised_to", default=None)
_SECONDS = struct.Struct("<d")  # an entry on disk starts with how long it took to compute


def ram_cap() -> int:
    return cap_from("TRIPTYCH_CACHE_RAM_MB", 256)


class Cache:
    """It takes what values.py describes, and keeps each value with the seconds that it took."""

    def __init__(self) -> None:
        self._results = Shelf(ram_cap)
        self.rows = Shelf(lambda: ROWS_CAP)  # recent prompts' keys and values, which never go to disk
        self._promised = Shelf(lambda: PROMISED_CAP)  # results for queued jobs, each with its job
        self._disk = DiskCache()

    def forget(self) -> None:
        """Empty all that is kept in RAM."""
        self._results.clear()
        self.rows.clear()
        self._promised.clear()

    @contextmanager
    def promising(self, job: str) -> Iterator[None]:
        """What is put inside stays in RAM, whatever the other caps are, until `keep_promises` leaves out this job."""
        token = _promised_to.set(job)
        try:
            yield
        finally:
            _promised_to.reset(token)

    def keep_promises(self, jobs: Collection[str]) -> None:
        """Let go of what was kept for any other job."""
        for key, (job, _) in self._promised.items():
            if job not in jobs:
                self._promised.remove(key)

    @property
    def has_room_for_promises(self) -> bool:
        return self._promised.size < PROMISED_CAP // 2

    def _remember(self, key: str, value: Any, seconds: float) -> None:
        """The value becomes the cache's own."""
        size, job = sum(tensor.nbytes for tensor in tensors_in(value)) or 1, _promised_to.get()
        self._results.put(key, (value, seconds), size)
        if job is not None and self._promised.size + size <= PROMISED_CAP:  # earlier jobs come first
            self._promised.put(key, (job, value), size)

    def get(self, key: str) -> Any:
        """A copy, which the caller may edit, or None."""
        value, seconds = self._results.get(key) or (None, 0.0)
        if (promised := self._promised.get(key)) is not None:
            value, seconds = promised[1], 0.0  # it was computed for this very use
        if (place := folder()) is not None:
            if value is None and (payload := self._disk.read(place, key)) is not None:
                value, (seconds,) = from_bytes(payload[_SECONDS.size :]), _SECONDS.unpack_from(payload)
                self._remember(key, value, seconds)
            if value is not None:
                self._disk.mark_as_used(place, key)
        if value is not None:
            note_hit(key, seconds)
        return own_copy(value)

    def put(self, entries: Mapping[str, Any], seconds: float = 0.0) -> None:
        """Keep copies of the values, which together took so long. One with other kinds of object is left out."""
        entries = {key: own_copy(value) for key, value in entries.items() if is_storable(value)}
        each = seconds / max(len(entries), 1)
        for key, value in entries.items():
            self._remember(key, value, each)
        if (place := folder()) is not None:
            self._disk.write(place, {key: _SECONDS.pack(each) + to_bytes(value) for key, value in entries.items()})

    def fetch_all(self, keys: Collection[str], compute: Callable[[Entries], tuple[Entries, bool]]) -> Entries:
        """The value of each key. `compute` gets the known ones, and gives the rest and whether they may be kept."""
        known = {key: value for key in keys if (value := self.get(key)) is not None}
        if known.keys() >= set(keys):
            return known
        began = time.perf_counter()
        fresh, may_keep = compute(known)
        if may_keep:
            self.put(fresh, time.perf_counter() - began)
        return known | fresh

    def fetch(self, key: str | None, compute: Callable[[], tuple[Any, bool]]) -> Any:
        """`fetch_all` for one value. With no key it is computed, and not kept."""
        if key is None:
            return compute()[0]

        def compute_one(known: Entries) -> tuple[Entries, bool]:
            value, may_keep = compute()
            return {key: value}, may_keep

        return self.fetch_all([key], compute_one)[key]


CACHE = Cache()
