"""All that is set on a model's modules, as values for a key."""

import re
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ...engine.hashing import NoIdentity, digest
from ..lazy import LazyTensor
from .code import PLAIN, class_name, describe_code, enclosed, function_name

# Where a pass runs, which is in the key already, and what we and ComfyUI's memory manager keep on a model.
BOOKKEEPING = frozenset(
    ("execution_device", "device", "current_weight_patches_uuid", "current_patcher")
    + ("triptych_hosted", "triptych_replaced")
)
# torch gives each module these too, and no pass uses them.
IDLE = frozenset(name for name in vars(torch.nn.Module()) if re.search("backward|state_dict|persistent|always", name))
_IGNORED = BOOKKEEPING | IDLE
PROBE = "triptych_probe"  # the name of a layer that we add, and that never runs
_PLAIN = frozenset(PLAIN)


class Entrance(partial[Any]):
    """A method of ours that is set on a module, through which its calls reach us. It is no setting."""


def is_no_change(module: torch.nn.Module, name: str, value: Any) -> bool:
    """Whether it is an Entrance, or the module's own method, which packs leave behind when they undo a change."""
    if type(value) is MethodType:
        return value.__self__ is module and value.__func__ is getattr(type(module), name, None)
    return type(value) is Entrance


class _Describer:
    def __init__(self, top: torch.nn.Module) -> None:
        modules = dict(top.named_modules())
        self.modules = {path: module for path, module in modules.items() if not path.endswith(PROBE)}
        self.classes = {kind: class_name(kind) for kind in dict.fromkeys(map(type, self.modules.values()))}
        self._seen: dict[int, object] = {id(module): f"module {path}" for path, module in modules.items()}
        self._alive: list[object] = []  # an id says nothing once its object has gone

    def module(self, module: torch.nn.Module, ignored: frozenset[str] = _IGNORED) -> str:
        described: list[object] = [self.classes[type(module)]]
        for name, value in vars(module).items():
            if name in ignored:
                continue
            if type(value) in _PLAIN:
                described += name, value
            elif isinstance(value, dict) and not value:  # each module has several of these
                continue
            elif name in ("_forward_hooks", "_forward_pre_hooks"):  # their keys count all hooks of the process
                described += name, self.value(list(value.values()))
            elif not is_no_change(module, name, value):
                described += name, self.value(value)
        return repr(described)

    def value(self, value: Any) -> object:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)]
        if type(value) is LazyTensor and (key := getattr(value.source, "key", None)):
            return key  # its file, and any write to it, are in the key already
        if isinstance(value, (tuple, list)):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return [(self.value(name), self.value(item)) for name, item in value.items()]
        if isinstance(value, (set, frozenset)):
            return sorted(repr(self.value(item)) for item in value)
        self._seen[id(value)] = f"object {len(self._alive)}"
        self._alive.append(value)
        return self._object(value)

    def _object(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return digest(value.read() if isinstance(value, LazyTensor) else value)
        if isinstance(value, FunctionType):
            return function_name(value), self.value(enclosed(value))
        if isinstance(value, MethodType):
            return self.value([value.__func__, value.__self__])
        if isinstance(value, partial):
            return self.value([value.func, value.args, value.keywords])
        if isinstance(value, (BuiltinFunctionType, ModuleType)):
            return value.__name__
        if isinstance(value, type):
            return class_name(value)
        name = class_name(type(value))
        if isinstance(value, (Enum, range, slice)) or name.startswith("numpy."):
            return name, repr(value.tolist() if hasattr(value, "tolist") else value)
        if not hasattr(value, "__dict__"):
            raise NoIdentity(f"this model holds a {type(value).__name__}, which Triptych cannot look into")
        self.classes[type(value)] = name
        return name, self.value(vars(value))


def describe(top: torch.nn.Module, patched: bool, unused: str = "") -> list[str]:
    """The settings and code of the module and all below it. `unused` names a method of its own that will not run."""
    describer = _Describer(top)
    settings = [describer.module(top, _IGNORED | {unused})]
    settings += [describer.module(module) for path, module in describer.modules.items() if path]
    return settings + describe_code(describer.classes, patched)
