"""All that is kept between calls, in RAM and on disk. Each part has a cap, and evicts the least recently used."""

import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..atomic import UNFINISHED, replacing
from ..errors import TriptychError, missing_package, quoted
from ..notices import notify
from .shelf import Shelf

Entries = dict[str, Any]
ROWS_CAP = 512 << 20
PROMISED_CAP = 1 << 30
_promised_to: ContextVar[str | None] = ContextVar("triptych_promised_to", default=None)
_CODE = ("conditioning", "configs", "encoders", "engine", "host", "sliders", "tokenizers", "weights")
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_ABANDONED_AFTER = 600  # seconds, for what a killed writer left
# Listing a large folder takes seconds, so its size is kept as the length of this file, one byte for each unit.
# Processes only append to it, and so need no lock. It errs on the high side, and each listing sets it right.
_TALLY, _TALLY_UNIT = "size.tally", 16 << 10
_SHRINK_TO = 0.9  # of the cap, so that the next listing is many entries away
_SHRINK_WAIT = 0.1  # seconds; a longer listing goes on behind the encode


def _cap(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[0-9]{1,12}", value):
        raise TriptychError(f"{variable} is {quoted(value)}. Set it to a whole number of MiB.")
    return int(value) << 20


def ram_cap() -> int:
    return _cap("TRIPTYCH_CACHE_RAM_MB", 256)


def disk_cap() -> int:
    return _cap("TRIPTYCH_CACHE_DISK_MB", 2048)


def folder() -> Path | None:
    if chosen := os.environ.get("TRIPTYCH_CACHE_DIR", "").strip():
        return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen))
    try:
        from platformdirs import user_cache_path
    except ImportError as error:  # the pack was updated, and its requirements were not
        notify(f"The cache on disk is off. {missing_package(error)}")
        return None
    return user_cache_path("triptych", appauthor=False, opinion=False)


def disk_files(place: Path) -> Iterator[tuple[int, int, Path]]:
    """(last use, size, path) of our own files. Other processes may remove any of them at any time."""
    with suppress(OSError), os.scandir(place) as found:
        for file in found:
            with suppress(OSError):
                stat = file.stat()
                abandoned = file.name.endswith(UNFINISHED) and time.time() - stat.st_mtime > _ABANDONED_AFTER
                if abandoned or _ENTRY.fullmatch(file.name):
                    yield 0 if abandoned else stat.st_mtime_ns, stat.st_size, Path(file.path)


def _units(size: int) -> int:
    return math.ceil(size / _TALLY_UNIT)


def _tally(place: Path, added: int) -> float:
    """Count these bytes, and return the folder's size: infinite if it has never been listed."""
    try:
        with open(os.open(place / _TALLY, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            file.write(bytes(_units(added)))
            return os.fstat(file.fileno()).st_size * _TALLY_UNIT
    except OSError:
        return math.inf


def shrink_disk(place: Path, cap: int) -> int:
    """Remove the least recently used files until the rest fit, and return the bytes freed."""
    files = sorted(disk_files(place))
    total = sum(size for _, size, _ in files)
    excess, freed = total - cap, 0
    for used, size, path in files:
        if freed < excess or not used or not cap:
            with suppress(OSError):
                path.unlink()
                freed += size
    with suppress(OSError):
        if cap:
            (place / _TALLY).write_bytes(bytes(_units(total - freed)))
        else:
            (place / _TALLY).unlink()
    return freed


def _checksum(path: Path, payload: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(payload)
    return digest.digest()


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _own_code() -> str:
    """A hash of the code that computes results, so that an update never gets those of the version before it."""
    package, hasher = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted([*package.glob("*.py"), *(path for name in _CODE for path in (package / name).rglob("*.py"))]):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


OWN_CODE = _own_code()  # at import, so that it describes the code that runs and not a later update


def _path_of(key: str, place: Path) -> Path:
    return place / f"{hashlib.sha256((OWN_CODE + key).encode()).hexdigest()}.entry"


def _make_private(place: Path) -> None:
    """Entries hold prompts' token ids and generated text. A folder that holds other things keeps its own rights."""
    with suppress(OSError):
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if place.stat().st_mode & 0o077:
            ours = [path for _, _, path in disk_files(place)]
            for path in ours:
                path.chmod(0o600)
            if set(place.iterdir()) <= {*ours, place / _TALLY}:
                place.chmod(0o700)


class Cache:
    """It takes what values.py describes. An entry on disk is a checksum of its name and payload, then the payload.

    values.py is imported where it is used, so that `triptych cache` starts without torch.
    """

    def __init__(self) -> None:
        self._results = Shelf(ram_cap)
        self.rows = Shelf(lambda: ROWS_CAP)  # recent prompts' keys and values, which never go to disk
        self._promised = Shelf(lambda: PROMISED_CAP)  # results for queued jobs, each with its job
        self._lock = threading.Lock()
        self._private: set[Path] = set()
        self._unwritable: set[Path] = set()
        self._shrinking: dict[Path, threading.Thread] = {}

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

    def _remember(self, key: str, value: Any) -> None:
        """The value becomes the cache's own."""
        from .values import tensors_in

        size, job = sum(tensor.nbytes for tensor in tensors_in(value)) or 1, _promised_to.get()
        self._results.put(key, value, size)
        if job is not None and self._promised.size + size <= PROMISED_CAP:  # earlier jobs come first
            self._promised.put(key, (job, value), size)

    def _read(self, key: str, path: Path) -> Any:
        from .values import from_bytes

        try:
            with open(path, "rb") as file:
                checksum, payload = file.read(32), file.read()
        except OSError:
            return None
        if checksum != _checksum(path, payload):
            return None  # damaged; the fresh result will replace it
        value = from_bytes(payload)
        self._remember(key, value)
        return value

    def get(self, key: str) -> Any:
        """A copy, which the caller may edit, or None."""
        from .values import own_copy

        value = self._results.get(key)
        if value is None and (promised := self._promised.get(key)) is not None:
            value = promised[1]
        if (place := folder()) is not None:
            if value is None:
                value = self._read(key, _path_of(key, place))
            if value is not None:
                _touch(_path_of(key, place))
        return own_copy(value)

    def put(self, entries: Mapping[str, Any]) -> None:
        """Keep copies of the values. One that holds other kinds of object is left out."""
        from .values import is_storable, own_copy, to_bytes

        entries = {key: own_copy(value) for key, value in entries.items() if is_storable(value)}
        for key, value in entries.items():
            self._remember(key, value)
        if (place := folder()) is None:
            return
        if place not in self._private or not place.is_dir():
            self._private.add(place)
            _make_private(place)
        cap, written = disk_cap(), 0
        try:
            for key, value in entries.items():
                if len(payload := to_bytes(value)) < cap:
                    with replacing(path := _path_of(key, place)) as temporary:
                        temporary.touch(mode=0o600)
                        temporary.write_bytes(_checksum(path, payload) + payload)
                    _touch(path)
                    written += len(payload)
        except TriptychError as error:
            # Windows refuses to replace an entry that another process is reading, which loses nothing.
            if place not in self._unwritable and not os.path.isfile(path):
                self._unwritable.add(place)
                reason = getattr(error.__cause__, "strerror", None) or "unknown cause"
                notify(f"The cache in {place} cannot be written ({reason}). Set TRIPTYCH_CACHE_DIR to move it.")
        if place not in self._unwritable or written:
            self._keep_within(place, cap, written)

    def fetch_all(self, keys: Collection[str], compute: Callable[[Entries], tuple[Entries, bool]]) -> Entries:
        """The value of each key. `compute` gets the known ones, and gives the rest and whether they may be kept."""
        known = {key: value for key in keys if (value := self.get(key)) is not None}
        if known.keys() >= set(keys):
            return known
        fresh, may_keep = compute(known)
        if may_keep:
            self.put(fresh)
        return known | fresh

    def fetch(self, key: str | None, compute: Callable[[], tuple[Any, bool]]) -> Any:
        """`fetch_all` for one value. With no key it is computed, and not kept."""
        if key is None:
            return compute()[0]

        def compute_one(known: Entries) -> tuple[Entries, bool]:
            value, may_keep = compute()
            return {key: value}, may_keep

        return self.fetch_all([key], compute_one)[key]

    def _keep_within(self, place: Path, cap: int, written: int) -> None:
        if _tally(place, written) <= cap:
            return
        with self._lock:
            thread = self._shrinking.get(place)
            if thread is not None and thread.is_alive():
                return
            # Not a daemon: a command that ends now must still leave the folder within its cap.
            thread = threading.Thread(target=shrink_disk, args=(place, int(cap * _SHRINK_TO)), daemon=False)
            self._shrinking[place] = thread
            thread.start()
        thread.join(_SHRINK_WAIT)


CACHE = Cache()
