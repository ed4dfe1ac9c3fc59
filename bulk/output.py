"""The folder that a set is written to. Only files that a job wrote are ever replaced, moved or removed."""

import errno
import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..atomic import UNFINISHED, NotWritten, replacing, writing
from ..errors import TriptychError
from ..walking import real_path, walk
from .formats import SetFormat
from .row_files import is_ours
from .rows import Row

FORMAT = 2
SETTINGS, MANIFEST = "settings.json", "manifest.jsonl"
_LOCK = ".triptych-lock"
_SPARE = ".triptych-spare"
_ABANDONED_AFTER = 24 * 3600  # seconds
_STOPS_EVERY_ROW = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # str.splitlines cuts at these too


class RowError(TriptychError):
    """One row's file cannot be written, but others can."""


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise TriptychError(f"{path} could not be read: {error.strerror}.") from error
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict) or not {"format", "target", "syntax"} <= settings.keys():
        raise TriptychError(f"{path} is damaged, or is not a set's settings. Encode into a new folder.")
    if settings["format"] not in (1, FORMAT):
        raise TriptychError(f"{path.parent} holds a set of a later Triptych. Update Triptych.")
    return settings


@dataclass(frozen=True)
class Output:
    root: Path
    format: SetFormat

    @property
    def manifest(self) -> Path:
        return self.root / self.format.records / MANIFEST

    def file_name(self, row: Row) -> str:
        return row.name + self.format.suffix

    @cached_property
    def _owner(self) -> str:
        """What this set's temporary files start with. Other sets may share a folder with it."""
        return hashlib.sha256(os.fsencode(real_path(self.manifest))).hexdigest()[:16]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system ends the lock with its process, so a killed job never keeps the next one out."""
        path = self.manifest.with_name(_LOCK)
        lock = FileLock(path, timeout=0)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise TriptychError(f"Another job is writing to {self.root}. Wait for it, or use a new folder.") from error
        except OSError as error:
            raise NotWritten(self.root, error) from error
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing it removes it
                path.unlink()
            lock.release()

    def held_settings(self) -> dict[str, Any] | None:
        """Those of the set that is here, or None for a folder that is free."""
        path = self.manifest.with_name(SETTINGS)
        if os.path.lexists(path):
            return read_settings(path)
        if self.format.own_folder and (os.path.lexists(self.manifest) or self._holds_safetensors()):
            raise TriptychError(f"{self.root} already holds files that this job did not write. Use a new folder.")
        return None

    def _holds_safetensors(self) -> bool:
        return any(name.endswith(".safetensors") for _, _, files in walk(self.root) for name in files)

    def _files(self) -> Iterator[tuple[Path, list[str]]]:
        """A subfolder that is a set of its own is passed over."""
        for place, children, files in walk(self.root):
            children[:] = [c for c in children if not os.path.exists(place / c / self.format.records / SETTINGS)]
            yield place, files

    def sweep(self, older_than: float = _ABANDONED_AFTER) -> None:
        """Remove what killed runs left unfinished."""
        for place, files in self._files():
            for name in files:
                with suppress(OSError):
                    if name.endswith(UNFINISHED) and (name.startswith(self._owner) or _age(place / name) >= older_than):
                        os.unlink(place / name)

    def written(self) -> Iterator[tuple[Path, str | None]]:
        """Files that may be this set's, each with its row's name. One that was set aside has none."""
        suffix = self.format.suffix
        for place, files in self._files():
            for name in files:
                if name.endswith(_SPARE + suffix):
                    yield place / name, None
                elif name.endswith(suffix):
                    yield place / name, (place / name).relative_to(self.root).as_posix().removesuffix(suffix)

    def set_aside(self, path: Path) -> Path:
        """Free a file's name. A run that is killed now leaves it where the next one finds it."""
        spare = path.with_name(secrets.token_hex(8) + _SPARE + self.format.suffix)
        os.replace(path, spare)
        return spare

    def existing(self, row: Row) -> Path | None:
        """The row's file, if an earlier run wrote one."""
        path = self.root / self.file_name(row)
        with self._for_one_row(path):
            try:
                os.lstat(path)
            except FileNotFoundError:
                return None
            if not is_ours(path, self.format.own_folder):
                raise RowError(f"{self.file_name(row)} was not written by Triptych, so it stays. Move it away.")
        return path

    def write(self, row: Row, content: bytes | Path) -> None:
        """Write the row's file, or move a spare one there."""
        path = self.root / self.file_name(row)
        self.existing(row)  # a trainer may have written its own meanwhile
        if isinstance(content, bytes):
            self.replace_file(path, [content])
        else:
            with self._for_one_row(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                os.replace(content, path)

    @contextmanager
    def _for_one_row(self, path: Path) -> Iterator[None]:
        try:
            with writing(path):
                yield
        except NotWritten as error:
            if error.errno in _STOPS_EVERY_ROW:
                raise
            raise RowError(str(error)) from error

    def replace_file(self, path: Path, pieces: Iterable[bytes]) -> None:
        with self._for_one_row(path), replacing(path, self._owner) as temporary, open(temporary, "wb") as file:
            file.writelines(pieces)

    def write_settings(self, settings: dict[str, Any]) -> None:
        self.replace_file(self.manifest.with_name(SETTINGS), [_readable_json({"format": FORMAT, **settings}, indent=1)])

    def write_manifest(self, entries: Iterable[dict[str, Any]]) -> None:
        self.replace_file(self.manifest, map(_readable_json, entries))

    def withdraw_manifest(self) -> None:
        with self._for_one_row(self.manifest):
            self.manifest.unlink(missing_ok=True)


def _readable_json(value: object, indent: int | None = None) -> bytes:
    """Return JSON in UTF-8, with letters as they are. Only broken characters and line separators are escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent).translate(_LINE_SEPARATORS)
    return f"{text}\n".encode("utf-8", "backslashreplace")


def _age(path: Path) -> float:
    return max(time.time() - os.lstat(path).st_mtime, 0)
