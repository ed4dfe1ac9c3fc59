"""Raw encoder outputs by key, in RAM and on disk. Each tier has a cap, and evicts the least recently used."""

import hashlib
import os
import re
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..atomic import UNFINISHED, write_bytes
from ..errors import TriptychError, quoted
from ..notices import notify

if TYPE_CHECKING:  # `triptych cache` starts without torch
    from ..encoders.batch import Outputs

_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_ABANDONED_AFTER = 600  # seconds, for what a killed writer left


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
    variable, usual = {"win32": ("LOCALAPPDATA", "AppData/Local"), "darwin": ("", "Library/Caches")}.get(
        sys.platform, ("XDG_CACHE_HOME", ".cache")
    )
    return Path(os.environ.get(variable) or os.path.expanduser(f"~/{usual}"), "triptych")


def disk_files(place: Path) -> Iterator[tuple[int, int, Path]]:
    """(last use, size, path) of our own files. Other processes may remove any of them at any time."""
    with suppress(OSError), os.scandir(place) as found:
        for file in found:
            with suppress(OSError):
                stat = file.stat()
                abandoned = file.name.endswith(UNFINISHED) and time.time() - stat.st_mtime > _ABANDONED_AFTER
                if abandoned or _ENTRY.fullmatch(file.name):
                    yield 0 if abandoned else stat.st_mtime_ns, stat.st_size, Path(file.path)


def shrink_disk(place: Path, cap: int) -> int:
    """Remove the least recently used files until the rest fit, and return the bytes freed."""
    files = sorted(disk_files(place))
    excess, freed = sum(size for _, size, _ in files) - cap, 0
    for used, size, path in files:
        if freed < excess or not used or not cap:
            with suppress(OSError):
                path.unlink()
                freed += size
    return freed


def _checksum(key: str, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


class Cache:
    """An entry on disk is a checksum of its key and payload, then the payload: safetensors with no metadata."""

    def __init__(self) -> None:
        self._ram: OrderedDict[str, Outputs] = OrderedDict()
        self._held = 0
        self._lock = threading.Lock()
        self._unwritable: set[Path] = set()

    def forget(self) -> None:
        """Empty the RAM tier."""
        with self._lock:
            self._ram.clear()
            self._held = 0

    def _remember(self, key: str, outputs: "Outputs") -> None:
        cap, size = ram_cap(), sum(tensor.nbytes for tensor in outputs.values())
        with self._lock:
            if key not in self._ram and size <= cap:
                self._ram[key] = {name: tensor.clone() for name, tensor in outputs.items()}
                self._held += size
            while self._held > cap:
                self._held -= sum(tensor.nbytes for tensor in self._ram.popitem(last=False)[1].values())

    def _read(self, key: str, path: Path) -> "Outputs | None":
        import safetensors.torch

        try:
            with open(path, "rb") as file:
                checksum, payload = file.read(32), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, payload):
            return None  # damaged; the fresh result will replace it
        outputs = safetensors.torch.load(payload)
        self._remember(key, outputs)
        return outputs

    def get(self, key: str) -> "Outputs | None":
        """A copy, which the caller may edit."""
        with self._lock:
            outputs = self._ram.get(key)
            if outputs is not None:
                self._ram.move_to_end(key)
                outputs = {name: tensor.clone() for name, tensor in outputs.items()}
        if (place := folder()) is not None:
            outputs = outputs or self._read(key, place / f"{key}.entry")
            if outputs is not None:
                _touch(place / f"{key}.entry")
        return outputs

    def put(self, entries: Mapping[str, "Outputs"]) -> None:
        import safetensors.torch

        for key, outputs in entries.items():
            self._remember(key, outputs)
        if (place := folder()) is None:
            return
        cap = disk_cap()
        try:
            for key, outputs in entries.items():
                if len(payload := safetensors.torch.save(outputs)) < cap:
                    write_bytes(path := place / f"{key}.entry", _checksum(key, payload) + payload)
                    _touch(path)
        except TriptychError as error:
            # Windows refuses to replace an entry that another process is reading, which loses nothing.
            if place not in self._unwritable and not os.path.isfile(path):
                self._unwritable.add(place)
                reason = getattr(error.__cause__, "strerror", None) or "unknown cause"
                notify(f"The cache in {place} cannot be written ({reason}). Set TRIPTYCH_CACHE_DIR to move it.")
        shrink_disk(place, cap)


CACHE = Cache()
