"""The Comfy registry's archive: the files of the repository, less those that .comfyignore names."""

import shutil
import subprocess
from functools import cache

from comfy_host import ROOT


def _listed(*options):
    command = ["git", "ls-files", "-z", "--cached", "--others", *options]
    return set(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0"))


@cache
def names():
    kept = _listed("--exclude-standard") - _listed("--ignored", "--exclude-from=.comfyignore")
    return sorted(name for name in kept if (ROOT / name).is_file())


def unpack(folder):
    for name in names():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder
