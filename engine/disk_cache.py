"""The cache's folder: one file for each entry, within a cap, with the least recently used going first.

It is no library's store, since an index that all entries share loses them all when it is damaged.
"""

import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..atomic import UNFINISHED, replacing
from ..errors import TriptychError, missing_package, quoted
from ..notices import notify

FOLDER_VARIABLE, CAP_VARIABLE = "TRIPTYCH_CACHE_DIR", "TRIPTYCH_CACHE_DISK_MB"
_CODE = ("conditioning", "configs", "encoders", "engine", "host", "sliders", "tokenizers", "weights")
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_ABANDONED_AFTER = 600  # seconds, for what a killed writer left
# Listing a large folder takes seconds, so its size is kept as the length of this file, one byte for each unit.
# Processes only append to it, and so need no lock. It errs on the high side, and each listing sets it right.
_TALLY, _TALLY_UNIT = "size.tally", 16 << 10
_SHRINK_TO = 0.9  # of the cap, so that the next listing is many entries away
_SHRINK_WAIT = 0.1  # seconds; a longer listing goes on behind the encode


@dataclass
class Preferences:
    """What a host's own settings ask for. The variables override them."""

    is_on: bool = True
    cap_mib: int = 2048


PREFERENCES = Preferences()


def cap_from(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[0-9]{1,12}", value):
        raise TriptychError(f"{variable} is {quoted(value)}. Set it to a whole number of MiB.")
    return int(value) << 20


def disk_cap() -> int:
    return cap_from(CAP_VARIABLE, PREFERENCES.cap_mib)


def folder(even_if_off: bool = False) -> Path | None:
    """Return where the entries are, or None while the cache is off. It may still hold some then."""
    chosen = os.environ.get(FOLDER_VARIABLE, "").strip()
    if chosen and chosen.lower() != "off":
        return Path(os.path.expanduser(chosen))
    if chosen or not (PREFERENCES.is_on or even_if_off):
        return None
    try:
        from platformdirs import user_cache_path
    except ImportError as error:  # the pack was updated, and its requirements were not
        notify(f"The cache on disk is off. {missing_package(error)}")
        return None
    return user_cache_path("triptych", appauthor=False, opinion=False)


def disk_files(place: Path) -> Iterator[tuple[int, int, Path]]:
    """Yield (last use, size, path) of our own files. Other processes may remove any of them at any time."""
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
    """Hash the code that computes results, so that an update never gets those of the version before it."""
    package, hasher = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted([*package.glob("*.py"), *(path for name in _CODE for path in (package / name).rglob("*.py"))]):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


OWN_CODE = _own_code()  # at import, so that it describes the code that runs and not a later update


def _path_of(key: str, place: Path) -> Path:
    return place / f"{hashlib.sha256((OWN_CODE + key).encode()).hexdigest()}.entry"


def _make_private(place: Path) -> None:
    """Let only the user read the entries, which reveal prompts. A folder with other things keeps its rights."""
    with suppress(OSError):
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name != "nt" and place.stat().st_mode & 0o077:  # on Windows these bits are always set, and mean nothing
            ours = [path for _, _, path in disk_files(place)]
            for path in ours:
                path.chmod(0o600)
            if set(place.iterdir()) <= {*ours, place / _TALLY}:
                place.chmod(0o700)


class DiskCache:
    """Bytes by key. An entry's file is a checksum of its name and payload, and then the payload."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._private: set[Path] = set()
        self._unwritable: set[Path] = set()
        self._shrinking: dict[Path, threading.Thread] = {}

    def read(self, place: Path, key: str) -> bytes | None:
        """Return an entry's bytes, or None if it is absent or damaged. A fresh result will replace it."""
        try:
            with open(path := _path_of(key, place), "rb") as file:
                checksum, payload = file.read(32), file.read()
        except OSError:
            return None
        return payload if checksum == _checksum(path, payload) else None

    def mark_as_used(self, place: Path, key: str) -> None:
        _touch(_path_of(key, place))

    def write(self, place: Path, payloads: Mapping[str, bytes]) -> None:
        if place not in self._private or not place.is_dir():
            self._private.add(place)
            _make_private(place)
        cap, written = disk_cap(), 0
        try:
            for key, payload in payloads.items():
                if len(payload) < cap:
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
