"""How many of the processor's threads a queued pass uses between its products.

Each thread that computes in parallel gets a team of helpers from OpenMP. On Linux, once the teams outnumber the cores,
all helpers sleep between operations, which slows the running pass too. So a queued pass takes none for a short prompt.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import torch

_MOST_ROWS_WITHOUT_HELPERS = 128


@cache
def _setter_for_one_thread() -> Callable[[int], None] | None:
    """That of torch's own OpenMP. torch.set_num_threads would change the whole process."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None) if sys.platform == "linux" else None


class Team:
    """Of the thread that makes it. It starts with no helpers."""

    def __init__(self) -> None:
        self._whole = torch.get_num_threads()  # torch sets a new thread up at this call, and not again
        self.size_for(rows=0)

    def size_for(self, rows: int) -> None:
        if set_threads := _setter_for_one_thread():
            set_threads(1 if rows <= _MOST_ROWS_WITHOUT_HELPERS else self._whole)
