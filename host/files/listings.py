"""Lists of the files under a model folder, walked again only when a folder in it has changed."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from ...atomic import UNFINISHED
from ...walking import walk

_SKIPPED = (".git", ".cache")
_DIFFUSERS_OTHER_PARTS = ("vae", "unet", "transformer", "image_encoder", "safety_checker")
_CLOCK_STEP_NS = 2_000_000_000  # FAT's, the coarsest


@dataclass(frozen=True)
class _Listing:
    files: dict[Path, list[str]]  # by folder, relative to the root
    times: dict[Path, int | None]  # of every folder
    settled: bool  # a folder that changed just now can change again within the same step of its clock


_listings: dict[Path, _Listing] = {}


def _modified(folder: Path) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _walk(root: Path) -> _Listing:
    began = time.time_ns()
    files, times = {}, {root: _modified(root)}
    for folder, children, names in walk(root):
        skipped = (*_SKIPPED, *_DIFFUSERS_OTHER_PARTS) if "model_index.json" in names else _SKIPPED
        children[:] = [child for child in children if child not in skipped and not child.endswith(UNFINISHED)]
        files[folder.relative_to(root)] = names
        times |= {folder / child: _modified(folder / child) for child in children}
    settled = all(abs(began - modified) > _CLOCK_STEP_NS for modified in times.values() if modified is not None)
    return _Listing(files, times, settled)


def files_under(root: Path) -> dict[Path, list[str]]:
    """File names by folder. ComfyUI's own lists will not do: they omit GGUF files, shard indexes and configs."""
    known = _listings.get(root)
    if known is None or not known.settled or any(_modified(folder) != then for folder, then in known.times.items()):
        known = _listings[root] = _walk(root)
    return known.files
