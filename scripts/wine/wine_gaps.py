"""Runs at the start of Windows' Python under Wine 8, and makes up for what that Wine lacks."""

import _winapi
import os
import sys

# Wine lacks what these two call. Python's `platform` and `shutil` do without them.
sys.modules["_wmi"] = None
del _winapi.CopyFile2


def _refuse_link(source, destination, target_is_directory=False, *, dir_fd=None):
    """Answer as Windows does without Developer Mode. Wine would report success and make nothing."""
    raise OSError(22, "A required privilege is not held by the client", os.fspath(source), 1314, os.fspath(destination))


os.symlink = _refuse_link
