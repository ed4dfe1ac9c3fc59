"""Notices: remarks that leave the result alone. They are logged, and gathered for whoever asked."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import TriptychError, is_final, quoted

log = logging.getLogger("triptych")
_gathered: ContextVar[tuple[list[str], bool] | None] = ContextVar("triptych_notices", default=None)


def notify(*texts: str) -> None:
    gathered, logged = _gathered.get() or ([], True)
    for text in texts:
        if text not in gathered:
            gathered.append(text)
            if logged:
                log.warning("Triptych: %s", text)


@contextmanager
def gathering(logged: bool = True) -> Iterator[list[str]]:
    """Yield the list of the notices given inside the block, each once. An unlogged block silences those within it."""
    gathered: list[str] = []
    outer = _gathered.get()
    token = _gathered.set((gathered, logged and (outer is None or outer[1])))
    try:
        yield gathered
    finally:
        _gathered.reset(token)


def cause_of(error: Exception) -> str:
    """Describe an error that Triptych has worked around, as a part of a notice.

    An error that we did not foresee is logged with its traceback. Under TRIPTYCH_STRICT=1, which the tests set, it is
    raised, so that no fallback hides a bug of ours.
    """
    if isinstance(error, TriptychError):
        return str(error).rstrip(".")
    if os.environ.get("TRIPTYCH_STRICT") == "1":
        raise error
    log.info("Triptych: this error was worked around.", exc_info=error)
    return f"{type(error).__name__} {quoted(error, 160)}"


@contextmanager
def guarded(work: str) -> Iterator[None]:
    """Run work that only informs the user or saves time. If it fails, that is logged and the run goes on."""
    try:
        yield
    except Exception as error:
        if is_final(error):
            raise
        log.info("Triptych: %s failed: %s.", work, cause_of(error))
