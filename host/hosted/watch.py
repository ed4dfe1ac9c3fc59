"""Telling quickly that nothing has changed among thousands of values, so that a slow search for changes is spared."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any


def differ(one: Any, other: Any) -> bool:
    """Return whether two collections hold other objects, even equal ones, or hold them in another order."""
    return len(one) != len(other) or not all(map(is_, one, other))


class Watch:
    def __init__(self, look: Callable[[], Iterable[object]]) -> None:
        """`look` yields the values as they are now. It is quick if it only chains views of dicts."""
        self._look, self._then = look, list(look())

    def holds(self) -> bool:
        return not differ(list(self._look()), self._then)
