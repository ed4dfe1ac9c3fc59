"""The cache owns all that is kept between calls, in RAM and on disk. Each of its parts has a cap."""

import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .disk_cache import DiskCache, cap_from, folder
from .lru import LRU
from .stats import count_hit, count_prefetched
from .values import from_bytes, is_storable, own_copy, tensors_in, to_bytes

Entries = dict[str, Any]
PREFIX_CAP = 512 << 20
PREFETCH_CAP = 1 << 30
_prefetching_for: ContextVar[str | None] = ContextVar("triptych_prefetching_for", default=None)
_SECONDS = struct.Struct("<d")  # an entry on disk starts with how long it took to compute


def ram_cap() -> int:
    return cap_from("TRIPTYCH_CACHE_RAM_MB", 256)


class Cache:
    """Stores results (see values.py) by key, each with the seconds that it took to compute."""

    def __init__(self) -> None:
        self._results = LRU(ram_cap)
        self.prefixes = LRU(lambda: PREFIX_CAP)  # the KV caches of recent prompts, which never go to disk
        self._prefetched = LRU(lambda: PREFETCH_CAP)  # results that wait for a queued job, each with that job's id
        self._disk = DiskCache()

    def forget(self) -> None:
        """Empty all that is kept in RAM."""
        self._results.clear()
        self.prefixes.clear()
        self._prefetched.clear()

    @contextmanager
    def prefetching(self, job: str) -> Iterator[None]:
        """Keep what is computed inside the block until this job uses it, even if the cache is turned off."""
        token = _prefetching_for.set(job)
        try:
            yield
        finally:
            _prefetching_for.reset(token)

    def drop_prefetched(self, unless_for: Collection[str]) -> None:
        """Free the results that wait for any job but these."""
        for key, (job, _) in self._prefetched.items():
            if job not in unless_for:
                self._prefetched.remove(key)

    @property
    def prefetched_bytes(self) -> int:
        return self._prefetched.size

    @property
    def has_room_to_prefetch(self) -> bool:
        return self._prefetched.size < PREFETCH_CAP // 2

    def _remember(self, key: str, value: Any, seconds: float, job: str | None = None) -> None:
        """Keep the value itself in RAM, not a copy. With a job, it waits for that job."""
        size = sum(tensor.nbytes for tensor in tensors_in(value)) or 1
        if job is None:
            self._results.put(key, (value, seconds), size)
        else:
            self._prefetched.put(key, (job, (value, seconds)), size)

    def get(self, key: str) -> Any:
        """Return a copy, which the caller may edit, or None."""
        value, seconds = self._results.get(key) or (None, 0.0)
        if (prefetched := self._prefetched.get(key)) is not None:
            value = prefetched[1][0]  # it was computed for this very use, so it saves no time
            if _prefetching_for.get() is None:
                self._prefetched.remove(key)
                self._remember(key, *prefetched[1])
        if (place := folder()) is not None:
            if value is None and (payload := self._disk.read(place, key)) is not None:
                value, (seconds,) = from_bytes(payload[_SECONDS.size :]), _SECONDS.unpack_from(payload)
                self._remember(key, value, seconds)
            if value is not None:
                self._disk.mark_as_used(place, key)
        if prefetched is not None:
            count_prefetched()
        elif value is not None:
            count_hit(key, seconds)
        return own_copy(value)

    def put(self, entries: Mapping[str, Any], seconds: float = 0.0) -> None:
        """Keep copies of the values, which together took so long. One with other kinds of object is left out."""
        entries = {key: own_copy(value) for key, value in entries.items() if is_storable(value)}
        each = seconds / max(len(entries), 1)
        for key, value in entries.items():
            self._remember(key, value, each, _prefetching_for.get())
        if (place := folder()) is not None:
            self._disk.write(place, {key: _SECONDS.pack(each) + to_bytes(value) for key, value in entries.items()})

    def fetch_all(self, keys: Collection[str], compute: Callable[[Entries], tuple[Entries, bool]]) -> Entries:
        """Return every key's value. `compute` gets the known ones, and returns the rest and whether to cache them."""
        known = {key: value for key in keys if (value := self.get(key)) is not None}
        if known.keys() >= set(keys):
            return known
        began = time.perf_counter()
        fresh, may_keep = compute(known)
        if may_keep:
            self.put(fresh, time.perf_counter() - began)
        return known | fresh

    def fetch(self, key: str, compute: Callable[[], tuple[Any, bool]]) -> Any:
        """Return one key's value, as `fetch_all` does."""

        def compute_one(known: Entries) -> tuple[Entries, bool]:
            value, may_keep = compute()
            return {key: value}, may_keep

        return self.fetch_all([key], compute_one)[key]


CACHE = Cache()
