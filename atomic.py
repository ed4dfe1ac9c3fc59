"""Writing files so that a reader, or a later run after a crash, sees all of one or none of it."""

import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .errors import TriptychError

UNFINISHED = ".triptych-part"
# How many seconds a rename waits for a virus scanner, which on Windows holds a new file while it reads it.
_SMALL_FILE_WAIT, _LARGE_FILE_WAIT = 2, 30
_PAUSE = 0.1
_LONG_PATH = 248  # characters; by default, Windows makes no folder with such a path, and no file with 260
_ABANDONED_AFTER = 60  # seconds without a write, for a temporary file that no lock speaks for


def _rename(source: Path, target: Path, patience: float) -> None:
    for _ in range(round(patience / _PAUSE)):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(_PAUSE)
    os.replace(source, target)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _advice(cause: OSError) -> str:
    """Windows says "Access is denied" of a file that is open, and "No such file" of a path that is too long."""
    if isinstance(cause, PermissionError):
        return " If another program has it open, close that program. Otherwise, check that you may write there."
    names = [name for name in (cause.filename, cause.filename2) if isinstance(name, str | Path)]
    if isinstance(cause, FileNotFoundError) and any(len(os.path.abspath(name)) >= _LONG_PATH for name in names):
        return " The path may be too long for Windows. Use shorter names, or a folder nearer the top of the drive."
    return ""


class NotWritten(TriptychError):
    def __init__(self, path: Path, cause: OSError) -> None:
        super().__init__(f"{path} could not be written: {cause.strerror or cause}.{_advice(cause)}")
        self.errno = cause.errno


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise NotWritten(path, error) from error


def refuse_existing(path: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise TriptychError(f"{path} already exists. Choose another name, or turn on overwrite.")


class Staging:
    """New files in one folder, which get their names together. Every file that Triptych writes goes through one."""

    def __init__(self, folder: Path, owner: str, patience: float) -> None:
        self._folder, self._owner, self._patience = folder, owner, patience
        self._temporaries: list[Path] = []
        self._staged: dict[Path, Path] = {}

    def temporary(self) -> Path:
        """A free name. Whatever has it is removed at the end."""
        self._temporaries.append(self._folder / f"{self._owner}.{len(self._temporaries)}{UNFINISHED}")
        return self._temporaries[-1]

    def add(self, path: Path, written_at: Path | None = None) -> Path:
        """Where the file that is to be `path` is written."""
        self._staged[path] = written_at or self.temporary()
        return self._staged[path]

    def commit(self, earlier: Iterable[Path]) -> None:
        """Put the new files in the place of the earlier ones, or leave those as they were.

        The earlier ones all go first, so that a crash cannot leave a set with shards of two models.
        """
        earlier = list(earlier)
        one_for_one = len(earlier) == 1 and earlier == list(self._staged)
        renames = [] if one_for_one else [(path, self.temporary()) for path in earlier]
        renames += [(temporary, path) for path, temporary in self._staged.items()]
        done: list[tuple[Path, Path]] = []
        try:
            for source, target in renames:
                _rename(source, target, self._patience)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                _rename(target, source, self._patience)
            raise

    def close(self) -> None:
        for path in self._temporaries:
            _remove(path)


@contextmanager
def replacing(path: Path, owner: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds. Its name starts with `owner`."""
    with writing(path), closing(Staging(path.parent, owner or secrets.token_hex(8), _SMALL_FILE_WAIT)) as stage:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield stage.add(path)
        stage.commit([path])


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def _lock_of(folder: Path, owner: str) -> Path:
    return folder / f"{owner}.lock{UNFINISHED}"


def _is_abandoned(path: Path) -> bool:
    """The system ends a lock with its process, however that dies."""
    from filelock import FileLock

    lock = _lock_of(path.parent, path.name.partition(".")[0])
    try:
        if not lock.exists():
            return time.time() - path.stat().st_mtime > _ABANDONED_AFTER
        with FileLock(lock, timeout=0):
            return True
    except (OSError, NotImplementedError):  # it is held, or this file system has no locks
        return False


def _clear(folder: Path, owner: str) -> None:
    for path in folder.glob(f"*{UNFINISHED}"):
        if path.name.partition(".")[0] == owner:
            _remove(path)


@contextmanager
def staging(destination: Path) -> Iterator[Staging]:
    """For the files of one conversion. It first clears what killed ones left in the folder."""
    from filelock import FileLock

    folder, owner = destination.parent, secrets.token_hex(8)
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        for path in list(folder.glob(f"*{UNFINISHED}")):
            if _is_abandoned(path):
                _clear(folder, path.name.partition(".")[0])
        lock = FileLock(_lock_of(folder, owner))
        with suppress(OSError, NotImplementedError):
            lock.acquire()
        try:
            yield Staging(folder, owner, _LARGE_FILE_WAIT)
        finally:
            lock.release()
            _clear(folder, owner)
