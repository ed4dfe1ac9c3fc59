"""A copy of a model's modules that shares its weights. Models keep state on themselves, so each follower has one."""

import copy
from types import FunctionType, MethodType
from typing import Any

import torch

from ...engine.hashing import NoIdentity
from .code import PLAIN
from .settings import PROBE, Entrance

_LEFT_OUT = ("triptych_hosted", "triptych_replaced", "current_patcher")


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, (*PLAIN, torch.nn.Parameter, type)):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict):
        entries = copy.copy(value)
        entries.update({name: _copied(item, copies) for name, item in value.items()})
        return entries
    if type(value) in (list, tuple, set):
        return type(value)(_copied(item, copies) for item in value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copied(value.__self__, copies))
    if isinstance(value, FunctionType) and value.__closure__:
        raise NoIdentity("a function of this model may refer to the model itself")
    return copy.deepcopy(value, copies)


def copy_of(top: torch.nn.Module) -> torch.nn.Module:
    """Its methods are those of stock's classes: calls of them do not come back to the hosted model."""
    modules = dict(top.named_modules())
    copies = {id(one): one if path.endswith(PROBE) else object.__new__(type(one)) for path, one in modules.items()}
    for path, module in modules.items():
        if not path.endswith(PROBE):
            own = {name: value for name, value in vars(module).items() if type(value) is not Entrance}
            settings = {name: _copied(value, copies) for name, value in own.items() if name not in _LEFT_OUT}
            vars(copies[id(module)]).update(settings)
    return copies[id(top)]
