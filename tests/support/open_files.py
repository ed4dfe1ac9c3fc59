"""Windows lets no one rename, replace or remove a file that is open. These bring that rule to every system."""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil


@contextmanager
def held_open(path):
    """As while another program reads the file."""

    def refusing(call):
        def refuse(*names, **options):
            if any(Path(name) == path for name in names):
                raise PermissionError(13, "Access is denied", str(path))
            return call(*names, **options)

        return refuse

    with open(path, "rb"), ExitStack() as stack:
        if os.name != "nt":
            for name in ("replace", "unlink"):
                stack.enter_context(mock.patch.object(os, name, refusing(getattr(os, name))))
            stack.enter_context(mock.patch.object(Path, "unlink", refusing(Path.unlink)))  # before Python 3.11
        yield


def assert_released(folder, pid=None):
    """Empty and remove every file in the folder. Only Windows would refuse, so Linux is asked what is held."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    if sys.platform == "linux":
        process = psutil.Process(pid)
        held = {one.path for one in (*process.open_files(), *process.memory_maps())}
        assert not held & {str(path.resolve()) for path in files}
    for path in files:
        path.write_bytes(b"")  # which a mapping prevents
        path.unlink()  # which an open file prevents
