"""What is set on a model's modules at one moment, so that later changes can be undone, or repeated on another model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from operator import is_
from typing import Any

import torch

from .settings import BOOKKEEPING, PROBE, is_no_change

_ABSENT = object()
# torch gives each module these too, and no pass uses them.
_IDLE = frozenset(name for name in vars(torch.nn.Module()) if "backward" in name or "state_dict" in name)


@dataclass(frozen=True, eq=False)
class Change:
    path: str  # of the module
    holder: str  # its attribute that has the changed entry, such as _modules or config; "" for the module itself
    name: Any
    before: Any
    after: Any

    @property
    def is_a_setting(self) -> bool:
        """Whether it is only data, and so means the same on another model."""
        is_data = not callable(self.after) and not isinstance(self.after, torch.Tensor)
        return is_data and self.holder not in ("_modules", "_parameters")

    def entries(self, root: torch.nn.Module) -> dict[Any, Any]:
        own = vars(root.get_submodule(self.path))
        return _entries(own[self.holder]) if self.holder else own


def _entries(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else vars(holder)


def _put(entries: dict[Any, Any], name: Any, value: Any) -> None:
    if value is _ABSENT:
        entries.pop(name, None)
    else:
        entries[name] = value


def _are_same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


class Snapshot:
    def __init__(self, root: torch.nn.Module, top: str = "") -> None:
        """Of the module at the path `top`, and all below it."""
        self._dicts: list[tuple[str, str, Any, dict[Any, Any], dict[Any, Any]]] = []  # each with a copy
        self._lists: list[tuple[str, str, list[Any], list[Any]]] = []
        for path, module in root.get_submodule(top).named_modules(prefix=top):
            if path.endswith(PROBE):
                continue
            self._dicts.append((path, "", module, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if name in _IDLE or type(value) in (bool, int, float, str, torch.dtype) or name in BOOKKEEPING:
                    continue
                if isinstance(value, list):
                    self._lists.append((path, name, value, list(value)))
                elif isinstance(value, dict) or (is_dataclass(value) and hasattr(value, "__dict__")):
                    if not isinstance(value, type):
                        self._dicts.append((path, name, module, _entries(value), dict(_entries(value))))

    def changes(self) -> list[Change]:
        changes = []
        for path, holder, module, now, then in self._dicts:
            if _are_same(now.values(), then.values()):
                continue
            for name in {**then, **now}:
                before, after = then.get(name, _ABSENT), now.get(name, _ABSENT)
                is_ours = not holder and (name in BOOKKEEPING or is_no_change(module, name, after))
                if before is not after and not is_ours:
                    changes.append(Change(path, holder, name, before, after))
        changed_lists = [entry for entry in self._lists if not _are_same(*entry[2:])]
        return [Change(path, "", name, then, now) for path, name, now, then in changed_lists] + changes


def undo(changes: Sequence[Change], root: torch.nn.Module) -> None:
    """Put back what was there before, wherever nobody has made a further change."""
    for change in reversed(changes):
        try:
            entries = change.entries(root)
        except (AttributeError, KeyError):  # its module has been replaced since
            continue
        if entries.get(change.name, _ABSENT) is change.after:
            _put(entries, change.name, change.before)


@contextmanager
def repeated(changes: Sequence[Change], root: torch.nn.Module) -> Iterator[None]:
    """Make the changes on another model of the same build, for the length of the block."""
    with ExitStack() as stack:
        for change, entries in [(change, change.entries(root)) for change in changes]:
            stack.callback(_put, entries, change.name, entries.get(change.name, _ABSENT))
            _put(entries, change.name, change.after)
        yield
