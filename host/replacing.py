"""Putting something in the place of an attribute, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute that the owner only inherited is removed afterwards, and not set."""
    own = [vars(owner)[name]] if name in vars(owner) else []
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own[0])
        else:
            delattr(owner, name)
