"""The code that a hosted result depends on: ComfyUI's files, and whatever now stands in its modules and classes."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib import metadata
from itertools import chain
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import comfy.sd
import torch
from comfy.cli_args import args

from ...engine.hashing import NoIdentity, digest
from .watch import Watch

_COMFY = Path(comfy.sd.__file__).parent
_OURS = __name__.removesuffix("host.hosted.code")
_LIBRARIES = ("torch", "torchaudio", "torchvision", "transformers", "tokenizers", "sentencepiece", "comfy_kitchen")
_HOSTS = ("comfy", "comfy_aimdo", "comfy_api", "comfy_execution", "comfy_extras")
_NUMERIC_FLAGS = ("fp", "bf16", "attention", "fast", "xformers")
_FOR_PATCHES = {
    "comfy.lora": "calculate_weight",
    "comfy.float": "stochastic_rounding",
    "comfy.weight_adapter": "adapters",
}
# These manage memory, and compute nothing. Many packs change them, and their choice of device and dtype is in the key.
_NOT_FOLLOWED = re.compile(r"comfy\.(\w*management|\w*memory|\w*patcher\w*|model_prefetch|utils|cli_args)$")
_FOLLOWED_IN_TORCH = ("torch", "torch.nn", "torch.nn.functional")
# Methods of a module that only build, load or move it. What they did is in its settings.
_NEVER_IN_A_PASS = re.compile(r"state_dict|^(__init__|__repr__|load_sd|reset_parameters|to|_apply|cuda|cpu)$")
PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def _version_of(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # it is absent, or installed under another name
        return str(getattr(sys.modules.get(library), "__version__", None))


def host_code() -> str:
    """Hash ComfyUI's files, flags and libraries. Size and time are what Python itself reloads a module by."""
    files = []
    for folder, children, names in os.walk(_COMFY):
        children[:] = sorted(child for child in children if child != "__pycache__")
        stats = [(name, os.stat(os.path.join(folder, name))) for name in sorted(names)]
        files += [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    versions = [_version_of(name) for name in _LIBRARIES]
    flags = sorted((name, str(value)) for name, value in vars(args).items() if any(f in name for f in _NUMERIC_FLAGS))
    return digest(files, versions, flags)


HOST_CODE = host_code()  # at import, so that it describes the code that runs and not a later update


@cache
def _pack_of(module: str, file: str | None) -> str | None:
    """Name the pack that a module belongs to. Return None for one of ComfyUI, Python, a library or Triptych.

    It goes by the module, since in the portable build a function of Python's own has a bare file name.
    """
    top, parts = module.partition(".")[0], Path(file or "").parts
    if module.startswith((_OURS, "namedtuple_")):
        return None
    if "custom_nodes" in parts[:-1]:
        return parts[parts.index("custom_nodes") + 1]
    is_installed = "site-packages" in parts or "dist-packages" in parts
    is_known = top in (*_HOSTS, *_LIBRARIES) or top in sys.stdlib_module_names
    return None if is_known or is_installed else Path(file or module).name


def _refuse_foreign(namespace: Mapping[str, Any], name: str) -> None:
    if pack := _pack_of(str(namespace.get("__name__")), namespace.get("__file__")):
        raise NoIdentity(f"code of another pack runs in this model ({name} of {pack})")


def class_name(kind: type) -> str:
    """Return a class's full name, or raise NoIdentity if it is another pack's."""
    module = sys.modules.get(kind.__module__)
    _refuse_foreign({"__name__": kind.__module__} if module is None else vars(module), kind.__qualname__)
    return f"{kind.__module__.removeprefix(_OURS)}.{kind.__qualname__}"  # our own name is that of our folder


def function_name(function: FunctionType) -> str:
    """Do as `class_name` does. A decorator can copy a function's name, but not the globals that it runs in."""
    code = function.__code__
    _refuse_foreign(function.__globals__, code.co_name)
    name = f"{str(function.__globals__.get('__name__')).removeprefix(_OURS)}.{code.co_name}:{code.co_firstlineno}"
    if code.co_filename.startswith("<"):  # it was made from text, and no file speaks for it
        name += f"{code.co_code!r}{code.co_names}{[value for value in code.co_consts if type(value) in PLAIN]}"
    return name


def enclosed(function: FunctionType) -> list[Any]:
    """Return the values of a function's closure, and its defaults."""
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # never assigned
            values.append(None)
    return values


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [name for value in code.co_consts if isinstance(value, CodeType) for name in _names_in(value)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@cache
def _may_run(name: str) -> bool:
    return not _NEVER_IN_A_PASS.search(name)


@cache
def _is_followed(module: str) -> bool:
    return module.partition(".")[0] == "comfy" and not _NOT_FOLLOWED.match(module)


class _Walk:
    """Follows classes to their methods, and on to whatever ComfyUI's functions name. Of data, only constants count."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._seen: set[int] = set()
        self._views: dict[int, Iterable[object]] = {}  # of each namespace, class and container that it looked into
        self._classes: list[type] = []
        self._functions: list[FunctionType] = []

    def watch(self) -> Watch:
        """Return a watch on all that the lines came from."""
        views, classes, functions = list(self._views.values()), self._classes, self._functions
        bases, codes = attrgetter("__mro__"), attrgetter("__code__")
        return Watch(lambda: chain(*views, map(bases, classes), map(codes, functions), *map(enclosed, functions)))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def members(self, kind: type) -> None:
        is_module = issubclass(kind, torch.nn.Module)
        for base in kind.__mro__[:-1]:
            if self._is_new(base):
                self.lines.append(class_name(base))
                self._classes.append(base)
                self._views[id(base)] = vars(base).values()
                for name, value in list(vars(base).items()):
                    if (callable(value) or not name.startswith("__")) and (_may_run(name) or not is_module):
                        self.value(name, value)

    def _named(self, namespace: Mapping[str, Any], names: tuple[str, ...], depth: int = 0) -> None:
        """Follow the names that a function uses: globals, or the parts of one such as torch.nn.functional.linear."""
        self._views[id(namespace)] = namespace.values()
        for name in names:
            if name not in namespace:
                continue
            value = namespace[name]
            if not isinstance(value, ModuleType):
                self.value(name, value)
            elif depth < 4 and (_is_followed(value.__name__) or value.__name__ in _FOLLOWED_IN_TORCH):
                self._named(vars(value), tuple(other for other in names if other != name), depth + 1)

    def _function(self, name: str, function: FunctionType) -> None:
        self.lines.append(f"{name}={function_name(function)}")
        self._functions.append(function)
        self.value(name, enclosed(function))  # torch.no_grad and its like enclose the function that they wrap
        module = str(function.__globals__.get("__name__"))
        if _is_followed(module) or (name == "forward" and module.startswith("torch.nn.")):
            self._named(function.__globals__, _names_in(function.__code__))

    def value(self, name: str, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in PLAIN:
            self.lines.append(f"{name}={value!r}")
        elif kind is FunctionType:
            if self._is_new(value):
                self._function(name, value)
            else:
                self.lines.append(f"{name}={value.__qualname__}")
        elif kind in (tuple, list, dict) and depth < 4:
            self._views[id(value)] = value.values() if kind is dict else value
            for item in [pair for pair in value.items() if type(pair[0]) is str] if kind is dict else value:
                self.value(name, item, depth + 1)
        elif kind in (classmethod, staticmethod, MethodType, property):
            self.value(name, value.fget if kind is property else value.__func__)
        elif kind is partial:
            self.value(name, [value.func, value.args, value.keywords], depth + 1)
        elif isinstance(value, type):
            self.lines.append(f"{name}={class_name(value)}")
            if _is_followed(value.__module__):
                self.members(value)
        elif callable(value):
            self.lines.append(f"{name}={class_name(kind)}{getattr(value, '__name__', '')}")
            self.value(name, getattr(value, "__dict__", {}).get("__wrapped__"))


class ReachedCode:
    """The functions and constants that some classes and functions can reach."""

    def __init__(self, held: Callable[[], Iterable[object]]) -> None:
        self._held = held
        self._known: tuple[str, Watch, Watch] | None = None

    def digest(self) -> str:
        """Return their hash. Another pack's code among them raises NoIdentity, and so does any hook on all modules."""
        own = vars(torch.nn.modules.module)
        for hook in [*own["_global_forward_hooks"].values(), *own["_global_forward_pre_hooks"].values()]:
            _Walk().value("hook", hook)  # this names the pack, if it can
            raise NoIdentity("another pack has a hook on every layer")
        if self._known is None or not all(watch.holds() for watch in self._known[1:]):
            walk = _Walk()
            for value in self._held():
                if isinstance(value, type):
                    walk.members(value)
                else:
                    walk.value("held", value)
            self._known = digest(walk.lines), walk.watch(), Watch(self._held)
        return self._known[0]


def _patching() -> list[object]:
    """Return the code by which ComfyUI applies a LoRA."""
    return [getattr(sys.modules.get(module), name, None) for module, name in _FOR_PATCHES.items()]


PATCHING = ReachedCode(_patching)
