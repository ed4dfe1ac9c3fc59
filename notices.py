"""Notices: remarks that leave the result alone. They are logged, and gathered for whoever asked."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
    """Yield the list of the notices given inside the block, each once."""
    gathered: list[str] = []
    token = _gathered.set((gathered, logged))
    try:
        yield gathered
    finally:
        _gathered.reset(token)
