"""The Comfy registry's archive: the files of the repository, less those that .comfyignore names."""

import os
import shutil
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from comfy_host import ROOT

IGNORE_FILES = (".gitignore", ".comfyignore")


@cache
def names(ignore_files=IGNORE_FILES):
    """Found without git, which a Windows user may not have."""
    rules = "\n".join((ROOT / name).read_text("utf-8") for name in ignore_files)
    left_out, found = GitIgnoreSpec.from_lines([".git", *rules.splitlines()]), []
    for place, children, files in os.walk(ROOT):
        folder = Path(place).relative_to(ROOT)
        children[:] = [child for child in children if not left_out.match_file(f"{(folder / child).as_posix()}/")]
        found += [(folder / file).as_posix() for file in files]
    return sorted(name for name in found if not left_out.match_file(name))


def unpack(folder, ignore_files=IGNORE_FILES):
    for name in names(ignore_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder
