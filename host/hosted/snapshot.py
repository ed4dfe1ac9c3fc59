"""The one walk over a model. It records the model as stock built it, so that any later change can be found quickly."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial, reduce
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ...engine.hashing import digest
from ..clip.lazy import LazyTensor
from .code import PLAIN, enclosed
from .watch import Watch, differ

PROBE = "triptych_probe"  # the name of a layer that we add, and that never runs
# Where a pass runs, which is in the key already; what we and ComfyUI keep on a model; and hooks that no pass uses.
_IGNORED = frozenset(
    ("execution_device", "device", "current_weight_patches_uuid", "current_patcher", "__getstate__")
    + ("triptych_hosted", "triptych_replaced", PROBE)
    + tuple(name for name in vars(torch.nn.Module()) if re.search("backward|state_dict|persistent|always", name))
)
_ABSENT = Ellipsis  # stands for an entry that is not there
_ALL_ITEMS = slice(None)


class Interceptor(partial[Any]):
    """A method of ours that is set on a module, through which its calls reach us."""


def is_own_method(owner: object, name: object, value: object) -> bool:
    """Return whether the value is an Interceptor or the owner's usual method, which packs leave when they undo."""
    if type(value) is MethodType:
        return value.__self__ is owner and value.__func__ is getattr(type(owner), str(name), None)
    return type(value) is Interceptor


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return value is _ABSENT or type(value) in PLAIN


def _contents(value: Any) -> Any:
    return value if isinstance(value, (dict, list, tuple)) else vars(value)


@dataclass(frozen=True, eq=False)
class Change:
    place: tuple[Any, ...]  # the keys that lead from the root to a dict, a list or an object's attributes
    name: Any  # of the entry there
    before: Any
    after: Any

    @property
    def is_setting(self) -> bool:
        """Whether plain data was replaced by plain data, as for a clip skip. Such a change can go into a key."""
        return _is_data(self.before) and _is_data(self.after)

    @property
    def replaces_weights(self) -> bool:
        return self.place[-1:] in (("_modules",), ("_parameters",))

    def __str__(self) -> str:
        return ".".join(str(key) for key in (*self.place, self.name) if key not in ("_modules", "_parameters"))

    def container(self, root: torch.nn.Module) -> Any:
        return reduce(lambda outer, key: _contents(outer[key]), self.place, vars(root))


def _put(container: Any, name: Any, value: Any) -> None:
    if value is _ABSENT:
        container.pop(name, None)
    else:
        container[name] = value


def _fingerprint(value: Any) -> str:
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(repr, value)))
    return digest(value.read() if isinstance(value, LazyTensor) else torch.as_tensor(value))


@dataclass(frozen=True, eq=False)
class _Entries:
    """A dict, or the attributes of an object, as they are and as they were."""

    place: tuple[Any, ...]
    owner: object
    kind: type
    now: dict[Any, Any]
    then: dict[Any, Any]

    @property
    def is_altered(self) -> bool:
        now, then = self.now, self.then
        return type(self.owner) is not self.kind or differ(now.values(), then.values()) or differ(now, then)

    def changes(self) -> Iterator[Change]:
        if type(self.owner) is not self.kind:
            yield Change(self.place[:-1], self.place[-1] if self.place else "its class", self.owner, self.owner)
        for name in {**self.then, **self.now}:
            before, after = self.then.get(name, _ABSENT), self.now.get(name, _ABSENT)
            if before is not after and name not in _IGNORED and not is_own_method(self.owner, name, after):
                yield Change(self.place, name, before, after)


def _watch(dicts: Sequence[_Entries]) -> Watch:
    owners, empty = [one.owner for one in dicts if one.kind is not dict], [one.now for one in dicts if not one.now]
    views = [view for one in dicts if one.now for view in (one.now.keys(), one.now.values())]
    return Watch(lambda: chain(map(type, owners), [any(empty)], *views))


class Snapshot:
    def __init__(self, root: torch.nn.Module, with_tensors: bool = True) -> None:
        """Without `with_tensors`, writes to a tensor are not seen. Hashing weights that stock holds would take long."""
        self._with_tensors = with_tensors
        self.description: list[object] = []  # all the data that the model held, for the cache key
        self.code: dict[int, object] = {}  # the classes and functions that it held, by their ids
        self.opaque: list[str] = []  # the kinds of object that cannot be looked into
        self._seen: dict[int, tuple[int, object]] = {}
        self._dicts: list[_Entries] = []
        self._lists: list[tuple[tuple[Any, ...], list[Any], list[Any]]] = []
        self._buffers: list[tuple[tuple[Any, ...], Any, str]] = []  # these can change in place
        self._walk(root, ())
        self._altered: list[_Entries] = []  # the few that have ever differed
        self._others = _watch(self._dicts)

    def _walk(self, value: Any, place: tuple[Any, ...]) -> None:
        if type(value) in PLAIN:
            self.description.append(value)
        elif id(value) in self._seen:
            self.description.append(f"object {self._seen[id(value)][0]}")
        elif type(value) is not Interceptor:
            self._seen[id(value)] = len(self._seen), value
            self._walk_into(value, place)

    def _walk_into(self, value: Any, place: tuple[Any, ...]) -> None:
        if isinstance(value, LazyTensor) and (key := getattr(value.source, "key", None)):
            self.description.append(key)  # its file is in the key already
        elif isinstance(value, torch.Tensor) and not self._with_tensors:
            return
        elif isinstance(value, (torch.Tensor, np.ndarray, set, frozenset)):
            self._buffers.append((place, value, _fingerprint(value)))
            self.description.append(self._buffers[-1][2])
        elif isinstance(value, (Enum, range, slice, np.generic, ModuleType)):
            self.description.append(repr(value))
        elif isinstance(value, (tuple, list)):
            self._lists += [(place, value, list(value))] if isinstance(value, list) else []
            self.description.append(f"{len(value)} items")
            for index, item in enumerate(value):
                self._walk(item, (*place, index))
        elif callable(value) and not isinstance(value, torch.nn.Module):
            self.code[id(value)] = value
            self.description.append(f"code {len(self.code)}")
            self._walk(_carried_by(value), place)
        elif isinstance(value, dict) or hasattr(value, "__dict__"):
            self._walk_entries(value, _contents(value), place)
        else:
            self.opaque.append(type(value).__name__)

    def _walk_entries(self, owner: object, entries: dict[Any, Any], place: tuple[Any, ...]) -> None:
        self._dicts.append(_Entries(place, owner, type(owner), entries, dict(entries)))
        self.code[id(type(owner))] = type(owner)
        self.description.append(type(owner).__qualname__)
        for name, item in entries.items():
            if name not in _IGNORED:
                self.description.append(str(name))
                self._walk(item, (*place, name))

    def changes(self) -> list[Change]:
        """Return how the model now differs from the one that was recorded."""
        changes = [Change(place, _ALL_ITEMS, then, now[:]) for place, now, then in self._lists if differ(now, then)]
        for place, value, fingerprint in self._buffers:
            if _fingerprint(value) != fingerprint:
                changes.append(Change(place[:-1], place[-1], value, value))
        if not self._others.holds():
            known = set(self._altered)
            self._altered = [one for one in self._dicts if one in known or one.is_altered]
            known.update(self._altered)
            self._others = _watch([one for one in self._dicts if one not in known])
        return changes + [change for one in self._altered for change in one.changes()]

    def restore(self, root: torch.nn.Module, kept: Sequence[Change]) -> None:
        """Put the model back as it was when `changes` returned `kept`."""
        for change in self.changes():
            _put(change.container(root), change.name, change.before)
        for change in kept:
            _put(change.container(root), change.name, change.after)


def _carried_by(function: object) -> list[Any]:
    """Return the data that a callable carries along."""
    if isinstance(function, partial):
        return [function.func, function.args, function.keywords]
    if isinstance(function, MethodType):
        return [function.__self__]
    if isinstance(function, FunctionType):
        return enclosed(function)
    return [] if isinstance(function, type) else list(getattr(function, "__dict__", {}).values())


@contextmanager
def applied(changes: Sequence[Change], root: torch.nn.Module) -> Iterator[None]:
    """Give another model of the same build these changes, for the length of the block."""
    with ExitStack() as stack:
        for change, container in [(change, change.container(root)) for change in changes]:
            own = container[:] if isinstance(container, list) else container.get(change.name, _ABSENT)
            stack.callback(_put, container, change.name, own)
            _put(container, change.name, change.after)
        yield
