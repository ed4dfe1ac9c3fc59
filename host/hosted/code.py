"""The code that a hosted result depends on: ComfyUI's files, and whatever now stands in its modules and classes."""

import dis
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import comfy.sd
import torch
from comfy.cli_args import args

from ...engine.hashing import NoIdentity, digest

_COMFY = Path(comfy.sd.__file__).parent
_OURS = __name__.removesuffix("host.hosted.code")
_LIBRARIES = ("torch", "torchaudio", "torchvision", "transformers", "tokenizers", "sentencepiece", "comfy_kitchen")
_NUMERIC_FLAGS = ("fp", "bf16", "attention", "fast", "xformers")
_ALWAYS_USED = ("torch.nn.functional", "comfy.ops", "comfy.rmsnorm", "comfy.ldm.common_dit")
_FOR_PATCHES = ("comfy.lora", "comfy.float", "comfy.weight_adapter.lora")
# Many packs change these, and none computes with weights. Their choice of device and dtype is in the key.
_NEVER_USED = ("comfy.model_management", "comfy.utils", "comfy.cli_args", "comfy.patcher_extension")
PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def host_code() -> str:
    """A hash of ComfyUI's files, flags and libraries. Size and time are what Python itself reloads a module by."""
    files = []
    for folder, children, names in os.walk(_COMFY):
        children[:] = sorted(child for child in children if child != "__pycache__")
        stats = [(name, os.stat(os.path.join(folder, name))) for name in sorted(names)]
        files += [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    versions = [str(getattr(sys.modules.get(name), "__version__", None)) for name in _LIBRARIES]
    flags = sorted((name, str(value)) for name, value in vars(args).items() if any(f in name for f in _NUMERIC_FLAGS))
    return digest(files, versions, flags)


HOST_CODE = host_code()  # at import, so that it describes the code that runs and not a later update


@cache
def _pack_of(module: str, file: str | None) -> str | None:
    """None for a module of ComfyUI, Python, a library or Triptych. For any other, a name that the user will know.

    It goes by the module, since in the portable build a function of Python's own has a bare file name.
    """
    top, parts = module.partition(".")[0], Path(file or "").parts
    if module.startswith((_OURS, "namedtuple_")):
        return None
    if "custom_nodes" in parts[:-1]:
        return parts[parts.index("custom_nodes") + 1]
    is_installed = "site-packages" in parts or "dist-packages" in parts
    is_known = top in ("comfy", "comfy_aimdo", *_LIBRARIES) or top in sys.stdlib_module_names
    return None if is_known or is_installed else Path(file or module).name


def _refuse_foreign(namespace: Mapping[str, Any], name: str) -> None:
    if pack := _pack_of(str(namespace.get("__name__")), namespace.get("__file__")):
        raise NoIdentity(f"code of another pack runs in this model ({name} of {pack})")


def class_name(kind: type) -> str:
    """The name of a class that is no other pack's. For one that is, this raises NoIdentity."""
    module = sys.modules.get(kind.__module__)
    _refuse_foreign({"__name__": kind.__module__} if module is None else vars(module), kind.__qualname__)
    return f"{kind.__module__}.{kind.__qualname__}"


def function_name(function: FunctionType) -> str:
    """As `class_name`. A decorator can copy a function's name and module, but not the globals that it runs in."""
    code = function.__code__
    _refuse_foreign(function.__globals__, code.co_name)
    name = f"{function.__globals__.get('__name__')}.{code.co_name}:{code.co_firstlineno}"
    if code.co_filename.startswith("<"):  # it was made from text, and no file speaks for it
        name += f"{code.co_code!r}{code.co_names}{[value for value in code.co_consts if type(value) in PLAIN]}"
    return name


def enclosed(function: FunctionType) -> list[Any]:
    """The values that it carries along: those of its closure, and its defaults."""
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # never assigned
            values.append(None)
    return values


def _text_of(value: Any, depth: int = 0) -> str:
    """What a module or class holds under one name. Of data, only constants count: the rest is some cache."""
    kind = type(value)
    if kind in PLAIN:
        return repr(value)
    if depth > 4:
        return ""
    if kind is FunctionType:  # torch.no_grad and its like enclose the function that they wrap
        return function_name(value) + _text_of(enclosed(value), depth + 1)
    if kind in (tuple, list):
        return ",".join([_text_of(item, depth + 1) for item in value])
    if kind is dict:
        return _text_of([item for item in value.items() if isinstance(item[0], str)], depth)
    if kind in (classmethod, staticmethod, MethodType):
        return _text_of(value.__func__, depth)
    if kind is property:
        return _text_of(value.fget, depth)
    if kind is partial:
        return _text_of([value.func, value.args, value.keywords], depth + 1)
    if isinstance(value, type):
        return class_name(value)
    if callable(value):
        return class_name(kind) + str(getattr(value, "__name__", ""))
    return ""


def _text_of_all(owner: Any) -> str:
    items = [item for item in list(vars(owner).items()) if not item[0].startswith("__") or callable(item[1])]
    return ";".join([f"{name}={text}" for name, value in items if (text := _text_of(value))])


def _modules_used_by(classes: Iterable[type], patched: bool) -> list[ModuleType]:
    """ComfyUI's modules that define these classes, and those that they have imported functions from."""
    names = {kind.__module__ for kind in classes if kind.__module__.startswith("comfy.")}
    for name in list(names):
        values = vars(sys.modules[name]).values()
        names |= {str(value.__module__) for value in values if type(value) is FunctionType}
    names = {name for name in names if name.startswith("comfy.") and name not in _NEVER_USED}
    names |= {*_ALWAYS_USED, *(_FOR_PATCHES if patched else ())}
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def _returns_nothing(function: Any) -> bool:
    steps = pairwise(dis.get_instructions(function))
    returned = [one if one.opname == "RETURN_CONST" else before for before, one in steps if "RETURN_" in one.opname]
    return all("CONST" in step.opname and step.argval is None for step in returned)


def _global_hooks() -> list[str]:
    """torch's hooks on all modules. A profiler's, which returns nothing, is known by its code alone."""
    own = vars(torch.nn.modules.module)
    hooks = [*own["_global_forward_hooks"].values(), *own["_global_forward_pre_hooks"].values()]
    return [
        repr(hook.__code__.co_code) if type(hook) is FunctionType and _returns_nothing(hook) else _text_of(hook)
        for hook in hooks
    ]


def describe_code(classes: Iterable[type], patched: bool) -> list[str]:
    """The functions and constants of these classes and their modules. Another pack's code raises NoIdentity."""
    bases = {base for kind in classes for base in kind.__mro__ if base is not object}
    of_classes = sorted(class_name(kind) + _text_of_all(kind) for kind in bases)
    return of_classes + _global_hooks() + [_text_of_all(module) for module in _modules_used_by(bases, patched)]
