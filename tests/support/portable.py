"""The layout of ComfyUI's portable build for Windows: `ComfyUI` beside `python_embeded`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import comfy_host
from support.store import lend

_DESCRIBE = """
import json, site, sys
print(json.dumps([sys._base_executable, sys.version_info >= (3, 11), sys.path, site.getsitepackages()]))
"""
_AT_START = """
import site, sys
for folder in {packages!a}:  # they lie elsewhere, so their .pth files would not be read
    site.addsitedir(folder)
for stream in (sys.stdout, sys.stderr):  # as on a Western Windows, once a launcher takes ComfyUI's output
    stream.reconfigure(encoding="cp1252")
"""


def portable_copy(comfy, folder):
    """Make the two folders from an installed ComfyUI and its Python, and return the first.

    A ._pth file beside Python lists the whole of sys.path. So the script's folder, the working folder and PYTHONPATH
    are not on it.
    """
    described = subprocess.check_output([comfy_host.python_of(comfy), "-I", "-c", _DESCRIBE], stdin=subprocess.DEVNULL)
    program, is_recent, paths, packages = json.loads(described)
    if os.name != "nt" and not is_recent:
        pytest.skip("outside Windows, only Python 3.11 and later read a ._pth file")
    embedded = folder / "python_embeded"
    lend(program, embedded / "python.exe")
    home = Path(program).parent
    for name, library in {path.name: path for path in (*home.glob("Library/bin/*.dll"), *home.glob("*.dll"))}.items():
        lend(library, embedded / name)
    lines = ["../ComfyUI", ".", *paths, "import site"]
    (embedded / ("python._pth" if os.name == "nt" else "python.exe._pth")).write_text("\n".join(lines), "utf-8")
    (embedded / "sitecustomize.py").write_text(_AT_START.format(packages=packages))
    left_out = shutil.ignore_patterns(".*", "tests*", "blueprints", "comfy_api_nodes")
    users = {"custom_nodes", "models", "input", "output", "temp", "user"}

    def ignore(place, names):
        return left_out(place, names) | (users if Path(place) == comfy else set())

    return shutil.copytree(comfy, folder / "ComfyUI", ignore=ignore)  # not links: Python would follow main.py's
