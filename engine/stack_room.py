"""Room on Python's stack for a pass, so that its speed does not depend on how deep the caller is.

From 3.11 on, CPython keeps frames in blocks of 16 KiB, and asks the system for a new block each time that a call
crosses the end of one. If that end falls inside the loop over tiles, SD3 maps 36,000 blocks for one prompt and takes an
eighth longer. A frame that is too large for such a block gets one of twice its size, and the calls below it fit there.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_SLOTS = 1 << 15  # of 8 bytes; those that are never used take no memory


def with_stack_room(function: Callable[[], Result]) -> Result:
    return function()


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=_SLOTS)
