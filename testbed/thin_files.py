"""Write random files for ComfyUI's own model classes, and narrow those classes to match. Runs inside ComfyUI.

Nothing here uses Triptych: the keys and shapes come from stock's classes, built on the meta device.
"""

import importlib
import inspect
import json
import zlib
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from random_values import normal_bytes

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_POOL = 1_048_573  # a prime, so that no two rows of a matrix are alike
_CONTROL_ROWS = range(151_600, 153_000)  # Qwen's control tokens, and the first audio codes behind them
_LAST_ROWS = 400  # the other vocabularies keep their control tokens at the end
_GAINS = {
    "SelfAttention.q.weight": 0.125,  # T5 and Gemma 4 do not scale their scores
    "q_norm.weight": 0.4,
    "o_proj.weight": 0.3,  # soft attention adds much the same to every row
    "linear_attn.out_proj.weight": 0.1,  # Qwen3.5 norms what is nearly zero there, which magnifies rounding
    "post_feedforward_layernorm.weight": 3.0,  # Gemma norms what attention adds, so the rest must grow instead
    "post_per_layer_input_norm.weight": 0.2,  # Gemma 4 norms a sum of only eight terms there, which does so too
}


@dataclass(frozen=True)
class Model:
    """One file. Change it with dataclasses.replace, under a new name."""

    name: str
    build: Callable  # operations -> stock's module, on the meta device
    sizes: dict = field(default_factory=dict)  # {a config of stock's: its changed values}, see `narrowed`
    dtype: str = "BF16"
    rename: dict = field(default_factory=dict)  # {prefix in the module: prefix in the file, or None to leave out}
    unused: dict = field(default_factory=dict)  # {key: shape} of tensors that stock's class has no place for
    vocabulary: dict = field(default_factory=dict)  # {key: function that gives its bytes}
    lend: Callable | None = None  # folder -> a context in which stock finds a vocabulary that it would ship
    words: int = 40_000  # rows of a big table that are not zero, apart from those of control tokens
    folder: str = "text_encoders"
    seed: int = 0
    quant: str = ""  # one of thin_quant.FORMATS
    banded: bool = False  # for a large file: each quantised matrix is one band of rows, again and again


@dataclass(frozen=True)
class _Tensor:
    shape: tuple
    mean: float = 0.0
    deviation: float = 0.0


def find(path):
    """`llama.Qwen3_4BConfig` in comfy.text_encoders, or `comfy.clip_model:CLIPTextModel`. Walks into dicts too."""
    if ":" not in path:
        path = "comfy.text_encoders." + path.replace(".", ":", 1)
    module, names = path.split(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = found[name] if isinstance(found, dict) else getattr(found, name)
    return found


@contextmanager
def _changed_defaults(config, changes):
    parameters = inspect.signature(config.__init__).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    before = config.__init__.__defaults__
    config.__init__.__defaults__ = tuple(changes.get(name, value) for name, value in defaults.items())
    try:
        with ExitStack() as stack:
            for name in changes.keys() - defaults.keys():
                stack.enter_context(mock.patch.object(config, name, changes[name]))
            yield
    finally:
        config.__init__.__defaults__ = before


def _changed_json(name, changes):
    import comfy.sd1_clip

    load = comfy.sd1_clip.json.load
    reader = SimpleNamespace(load=lambda file: load(file) | (changes if Path(file.name).name == name else {}))
    return mock.patch.object(comfy.sd1_clip, "json", reader)


@contextmanager
def narrowed(model, folder):
    """Stock builds `model` at its sizes. Only data is changed: a replaced method would turn our cache off."""
    with ExitStack() as stack:
        for target, changes in model.sizes.items():
            if target.endswith(".json"):
                stack.enter_context(_changed_json(target, changes))
            elif isinstance(config := find(target), dict):
                stack.enter_context(mock.patch.dict(config, changes))
            else:
                stack.enter_context(_changed_defaults(config, changes))
        if model.lend:
            stack.enter_context(model.lend(Path(folder)))
        yield


def _operations():
    import comfy.ops

    class Operations(comfy.ops.manual_cast):
        class MoEExperts(torch.nn.Module):  # stock's has no parameters until it is loaded
            def __init__(self, num_experts, in_features, out_features, **_):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.empty(num_experts, out_features, in_features, device="meta"))
                self.bias = torch.nn.Parameter(torch.empty(num_experts, out_features, device="meta"))

    return Operations


def _spread(owner, key, shape):
    """(mean, deviation) that keep attention soft, so that rounding errors do not grow, and the rows unlike."""
    name = key.rpartition(".")[2]
    if name.endswith(("_max", "_min")):
        return (20.0 if name.endswith("_max") else -20.0), 0.0
    if name.endswith("bias") or name in ("A_log", "sinks", "per_dim_scale"):
        return 0.0, 0.05
    if isinstance(owner, torch.nn.Embedding):  # a larger one, tied to the head, would make generation repeat itself
        return 0.0, 0.03 if ".embed_tokens" in f".{key}" else 0.5
    gain = next((gain for end, gain in _GAINS.items() if key.endswith(end)), 1.0)
    if len(shape) < 2:
        return (gain - 1.0 if getattr(owner, "add", False) else gain), 0.05
    inputs = prod(shape[1:]) if "Conv" in type(owner).__name__ else shape[-1]
    return 0.0, gain * inputs**-0.5


def _plan(model):
    module, tensors = model.build(_operations()), {}
    for key, value in module.state_dict().items():
        owner, shape = module.get_submodule(key.rpartition(".")[0]), tuple(value.shape)
        prefix = next((prefix for prefix in model.rename if key.startswith(prefix)), "")
        if (new := model.rename.get(prefix, "")) is not None:
            tensors[new + key.removeprefix(prefix)] = _Tensor(shape, *_spread(owner, key, shape))
    return {key: _Tensor(shape) for key, shape in model.unused.items()} | tensors


def _filled(shape, words):
    """The ranges of elements that get values. The rest is a hole in the file, which reads as zeros."""
    if len(shape) != 2 or shape[0] < 100_000:
        return [(0, prod(shape))]
    rows, width = shape
    spans = [(0, words), (_CONTROL_ROWS.start, _CONTROL_ROWS.stop), (rows - _LAST_ROWS, rows)]
    if words < 2_000:  # a stand-in that cannot decode other ids, so generation must not reach them
        spans = spans[:1]
    return [(start * width, min(stop, rows) * width) for start, stop in spans if start < rows]


def _fill(file, offset, key, tensor, model):
    dtype = _DTYPES[model.dtype]
    pool, item = memoryview(normal_bytes(_POOL, tensor.mean, tensor.deviation, dtype)), dtype.itemsize
    seed = zlib.crc32(f"{model.name}{key}{model.seed}".encode())
    for start, stop in _filled(tensor.shape, model.words):
        file.seek(offset + start * item)
        while start < stop:
            first = (seed + start) % _POOL
            count = min(stop - start, _POOL - first)
            file.write(pool[first * item : (first + count) * item])
            start += count


def write(model, path, in_bands=lambda key, shape, deviation: None):
    """Call it inside `narrowed`. A file that is already right is left alone.

    `in_bands` may give what stands for a tensor: {key: (dtype, shape, bytes, how often they are repeated)}.
    """
    tensors = _plan(model)
    blobs = {key: ("U8", (len(blob := make()),), blob, 1) for key, make in model.vocabulary.items()}
    recipe = zlib.crc32(repr((tensors, model.words, model.seed)).encode())
    for key, one in list(tensors.items()):
        if bands := in_bands(key, one.shape, one.deviation):
            blobs |= bands
            del tensors[key]
    item = _DTYPES[model.dtype].itemsize
    entries = [(key, model.dtype, one.shape, prod(one.shape) * item) for key, one in tensors.items()]
    entries += [(key, dtype, shape, len(data) * count) for key, (dtype, shape, data, count) in blobs.items()]
    if model.banded:
        entries.sort(key=lambda entry: (bool(entry[3] % 4), bool(entry[3] % 16)))  # so that the large stay aligned
    header, size = {"__metadata__": {"weights": f"random {recipe}"}}, 0
    for key, dtype, shape, length in entries:
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size + length]}
        size += length
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(start)) == start:
                return
    path.parent.mkdir(parents=True, exist_ok=True)
    with (unfinished := path.with_suffix(".part")).open("wb") as file:
        file.write(start)
        file.truncate(len(start) + size)
        for key, tensor in tensors.items():
            if tensor.mean or tensor.deviation:
                _fill(file, len(start) + header[key]["data_offsets"][0], key, tensor, model)
        for key, (_, _, data, count) in blobs.items():
            file.seek(len(start) + header[key]["data_offsets"][0])
            file.writelines([data] * count)
    unfinished.replace(path)
