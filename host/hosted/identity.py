"""What a hosted result depends on besides the files: the host's code, the input, and changes to the model."""

import hashlib
import numbers
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from comfy.cli_args import args

from .weights.layers import StreamedWeight

FORMAT = 1  # raise it whenever the same key would now give other numbers
_COMFY = Path(comfy.sd.__file__).parent
_HOMES = tuple(f"{home}{os.sep}" for home in (_COMFY, Path(torch.__file__).parent.parent, Path(os.__file__).parent))
_OURS = __name__.removesuffix("hosted.identity")
_LIBRARIES = ("torch", "torchaudio", "torchvision", "transformers", "tokenizers", "sentencepiece", "comfy_kitchen")
_NUMERIC_FLAGS = ("fp", "bf16", "attention", "fast", "xformers")


def _host_code() -> str:
    """Many users update between version numbers. Size and time are what Python itself reloads a module by."""
    files = []
    for folder, children, names in os.walk(_COMFY):
        children[:] = sorted(child for child in children if child != "__pycache__")
        stats = [(name, os.stat(os.path.join(folder, name))) for name in sorted(names)]
        files += [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    flags = sorted((name, str(value)) for name, value in vars(args).items() if any(f in name for f in _NUMERIC_FLAGS))
    return hashlib.sha256(repr((FORMAT, files, versions, flags)).encode()).hexdigest()


HOST_CODE = _host_code()  # at import, so that it describes the code that runs and not a later update


class NoIdentity(Exception):
    pass


def _feed(digest: Any, value: Any) -> None:
    if value is None or isinstance(value, (str, bytes, numbers.Number, torch.dtype)):
        digest.update(f"{value!a},".encode())
    elif type(value) is torch.Tensor:
        digest.update(f"{value.dtype}{list(value.shape)}".encode())
        digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, (tuple, list, dict)):
        digest.update(b"{" if isinstance(value, dict) else b"[")
        for item in value.items() if isinstance(value, dict) else value:
            _feed(digest, item)
        digest.update(b"]")
    else:
        raise NoIdentity


def content_key(*values: Any) -> str | None:
    """A hash of tokens, images and settings by their content. None if they hold any other kind of object."""
    digest = hashlib.sha256()
    try:
        _feed(digest, values)
    except NoIdentity:
        return None
    return digest.hexdigest()


def device_numerics(device: torch.device) -> tuple[object, ...]:
    return (
        device.type,
        management.text_encoder_dtype(device),
        management.should_use_bf16(device),
        torch.get_default_dtype(),
    )


def _is_foreign(function: object) -> bool:
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    return not file.startswith(("<", *_HOMES))


def replaced_code(module_names: Iterable[str]) -> bool:
    """Whether another pack has put its own function or method into one of these modules of ComfyUI."""
    for name in module_names:
        for value in list(vars(sys.modules.get(name, sys)).values()):
            own_class = isinstance(value, type) and value.__module__ == name
            if any(map(_is_foreign, vars(value).values() if own_class else [value])):
                return True
    return False


def replaced_clip_methods() -> bool:
    return any(map(_is_foreign, vars(comfy.sd.CLIP).values()))


def code_modules(*objects: object) -> list[str]:
    """ComfyUI's modules that define these objects' classes."""
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    return sorted({kind.__module__ for kind in classes if kind.__module__.startswith("comfy.")})


def _is_setting(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, (bool, int, float, str))


def _is_ours(function: object) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_OURS)


def tokenizer_state(tokenizer: object) -> list[object]:
    """The settings of a tokenizer and of each encoder's own, and which objects they hold."""
    owners = [tokenizer, *(value for value in vars(tokenizer).values() if hasattr(value, "tokenize_with_weights"))]
    held = [item for owner in owners for item in vars(owner).items()]
    return [(name, repr(value) if _is_setting(value) else id(value)) for name, value in held]


class Pristine:
    """A model as it was built. Nodes change its settings, as clip skip does, and other packs may change anything."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._modules = dict(root.named_modules())
        self._classes = [type(module) for module in self._modules.values()]
        self._parameters = dict(root.named_parameters(remove_duplicate=False))
        self.settings = {
            (path, name): value
            for path, module in self._modules.items()
            for name, value in vars(module).items()
            if _is_setting(value) and name != "execution_device" and not name.startswith("_")
        }

    def changed_settings(self) -> dict[tuple[str, str], Any]:
        now = {(path, name): vars(self._modules[path]).get(name) for path, name in self.settings}
        return {place: value for place, value in now.items() if not _is_setting(value) or value != self.settings[place]}

    def is_rewired(self, path: str, harmless: str = "") -> bool:
        """Whether anything at or below this path has a new layer, parameter, method or hook.

        A method named `harmless` does not count, since the caller does not run it.
        """
        top = self._modules[path]
        for name, module in top.named_modules(prefix=path):
            if module._forward_hooks or module._forward_pre_hooks or self._modules.get(name) is not module:
                return True
            methods = [k for k, v in vars(module).items() if callable(v) and callable(getattr(type(module), k, None))]
            if any(method != harmless and not _is_ours(vars(module)[method]) for method in methods):
                return True
        if [type(module) for module in self._modules.values()] != self._classes:
            return True
        parameters = top.named_parameters(prefix=path, remove_duplicate=False)
        streamed = ((key, now) for key, now in parameters if isinstance(self._parameters.get(key), StreamedWeight))
        return any(now is not self._parameters[key] for key, now in streamed)
