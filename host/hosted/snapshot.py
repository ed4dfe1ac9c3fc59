"""What is set on a model's modules at one moment, so that later changes can be undone, or repeated on another model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from operator import is_
from typing import Any

import torch

from .settings import BOOKKEEPING, IDLE, PROBE, is_no_change

_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Change:
    path: str  # of the module
    holder: str  # its attribute that has the changed entry, such as _modules or config; "" for the module itself
    name: Any
    before: Any
    after: Any

    @property
    def place(self) -> tuple[str, str, Any]:
        return self.path, self.holder, self.name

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


def _differ(one: Any, other: Any) -> bool:
    return len(one) != len(other) or not all(map(is_, one, other))


def _is_ours(module: torch.nn.Module, name: str, value: Any) -> bool:
    return name in BOOKKEEPING or is_no_change(module, name, value)


class Snapshot:
    def __init__(self, root: torch.nn.Module) -> None:
        self._dicts: list[tuple[str, str, Any, dict[Any, Any], dict[Any, Any]]] = []  # each with a copy
        self._lists: list[tuple[str, str, list[Any], list[Any]]] = []
        for path, module in root.named_modules():
            if path.endswith(PROBE):
                continue
            self._dicts.append((path, "", module, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if name in IDLE or name in BOOKKEEPING or isinstance(value, type):
                    continue
                if isinstance(value, list):
                    self._lists.append((path, name, value, list(value)))
                elif isinstance(value, dict) or (is_dataclass(value) and hasattr(value, "__dict__")):
                    self._dicts.append((path, name, module, _entries(value), dict(_entries(value))))

    def changes(self) -> list[Change]:
        changes = [Change(path, "", name, then, now) for path, name, now, then in self._lists if _differ(now, then)]
        for path, holder, module, now, then in self._dicts:
            if (now or then) and _differ(now.values(), then.values()):
                for name in {**then, **now}:
                    before, after = then.get(name, _ABSENT), now.get(name, _ABSENT)
                    if before is not after and (holder or not _is_ours(module, name, after)):
                        changes.append(Change(path, holder, name, before, after))
        return changes

    def changes_since(self, earlier: Sequence[Change]) -> list[Change]:
        """What has changed since `changes` gave these. It is far quicker than a new snapshot."""
        then, now = ({change.place: change for change in some} for some in (earlier, self.changes()))
        undone = [replace(one, before=one.after, after=one.before) for place, one in then.items() if place not in now]
        further = [replace(one, before=then[place].after) if place in then else one for place, one in now.items()]
        return undone + [change for change in further if change.before is not change.after]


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
