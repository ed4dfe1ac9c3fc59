"""Big test files, written once and then shared by every process. Tests must not change them."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock


class Store:
    def __init__(self, base):
        self.base = Path(base)

    def folder(self, name, recipe, fill):
        """The folder that `fill(folder)` has filled. `recipe` holds, as plain values, all that decides its content."""
        folder = self.base / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
        if folder.exists():
            return folder
        self.base.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                unfinished = Path(f"{folder}.part")
                shutil.rmtree(unfinished, ignore_errors=True)  # a killed run's
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(folder)
        return folder


def lend(source, destination):
    """Give a file or folder a second name, under which tests must not change it.

    Windows needs Developer Mode for symbolic links, so there it is hard links or copies. Elsewhere a hard link would
    change the file's ctime, and so its identity in other processes.
    """
    source, destination = Path(source), Path(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if os.name != "nt":
        destination.symlink_to(source)
    elif source.is_dir():
        shutil.copytree(source, destination, copy_function=lend, ignore=shutil.ignore_patterns(".*", "tests"))
    else:
        try:
            destination.hardlink_to(source)
        except FileExistsError:  # a copy would be written through it, into the store
            raise
        except OSError:  # another drive, or one that has no hard links
            shutil.copy2(source, destination)


def is_lent(path):
    return path.is_symlink() or path.stat().st_nlink > 1
