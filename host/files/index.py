"""The index of the user's encoder files: what each one holds, read from its header once for each state of the file."""

from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...errors import TriptychError
from ...notices import gathering, guarded
from ...walking import file_times
from . import folders

MOST_FILES_OPENED = 32  # for one search


@lru_cache(maxsize=512)
def _remembered(read: Callable[..., Any], path: Path, times: object, *options: str) -> Any:
    """Read a header once. `times` only makes a changed file a new key."""
    with guarded(f"reading {path.name}"), gathering(logged=False), suppress(TriptychError):
        return read(path, *options)
    return ()


def header_of(path: Path, read: Callable[..., Any], *options: str) -> Any:
    """Return what `read` finds in the file. A file that cannot be read holds nothing, and its own loader says why."""
    return _remembered(read, path, file_times(path), *options)


def contents(name: str, read: Callable[..., Any], *options: str) -> Any:
    """Do as `header_of` does, for a name in a loader's list."""
    try:
        return header_of(folders.find_encoder(name), read, *options)
    except TriptychError:  # a link to nothing
        return ()


def likeliest(names: list[str], usual: str) -> list[str]:
    """Return the files that are worth opening in a search, with those closest to the usual file's name first."""
    ranked = sorted(names, key=lambda name: -SequenceMatcher(None, usual.lower(), Path(name).name.lower()).ratio())
    return ranked[:MOST_FILES_OPENED]
