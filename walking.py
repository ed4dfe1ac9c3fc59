"""Walking users' folders, which often hold links to other disks, and now and then a link to themselves."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def real_path(path: Path) -> Path:
    """The path with its links followed. Windows refuses that on rclone's drives and their like, which have none."""
    try:
        return path.resolve()
    except OSError:
        return path.absolute()


def walk(
    root: str | os.PathLike[str], on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As os.walk, in the order of names. Links are followed, unless they lead back to a folder on the way there."""
    above: dict[Path, list[Path]] = {}
    for place, children, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(place)
        way = [*above.pop(folder, ()), real_path(folder)]
        real = {child: real_path(folder / child) for child in sorted(children)}
        children[:] = [child for child in real if not any(passed.is_relative_to(real[child]) for passed in way)]
        yield folder, children, sorted(files)
        above |= {folder / child: way for child in children}


def file_times(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """What changes when a file is written or replaced, or None for no file. Copies can keep the time of writing."""
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
