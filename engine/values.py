"""Results as the runner and the cache take them: tensors, numbers, text and None, in any tuples, lists and dicts."""

import json
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

_SIMPLE = (type(None), bool, int, float, str)
_STRUCTURE = "structure"
Total = torch.Tensor | float


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild the tuples, lists and dicts, with `change` applied to everything else in them."""
    if type(value) in (tuple, list):
        return type(value)([map_leaves(item, change) for item in value])
    if type(value) is dict:
        return {name: map_leaves(item, change) for name, item in value.items()}
    return change(value)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Do as `map_leaves` does, but change only the tensors."""
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found


def own_copy(value: Any) -> Any:
    """Return contiguous copies on the CPU, which share no memory with a file, a buffer or each other."""
    return map_tensors(value, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor))


def is_storable(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_storable, value))
    if type(value) is dict:
        return all(isinstance(name, str) and is_storable(item) for name, item in value.items())
    return type(value) in (torch.Tensor, *_SIMPLE)


def to_bytes(value: Any) -> bytes:
    """Write safetensors: the tensors by number, and one more that holds the structure as JSON."""
    tensors: dict[str, torch.Tensor] = {}

    def described(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = item
            return {"tensor": name}
        if isinstance(item, dict):
            return {"dict": {name: described(child) for name, child in item.items()}}
        if isinstance(item, (tuple, list)):
            return {type(item).__name__: [described(child) for child in item]}
        return item

    structure = bytearray(json.dumps(described(value)).encode())
    return safetensors.torch.save({**tensors, _STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)})


def from_bytes(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)

    def rebuilt(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind == "tensor":
            return tensors[content]
        if kind == "dict":
            return {name: rebuilt(child) for name, child in content.items()}
        children = [rebuilt(child) for child in content]
        return tuple(children) if kind == "tuple" else children

    return rebuilt(json.loads(tensors[_STRUCTURE].numpy().tobytes()))


def total_to_keep(total: torch.Tensor) -> Total:
    """Prepare a sum to be read after the pass. On a GPU it stays there, so that nothing waits.

    On the CPU it becomes a number: a tiny tensor would pin the freed memory around it, 1.5 GiB for 3,000 tokens.
    """
    return total.item() if total.is_cpu else total


def all_finite(tensor: torch.Tensor) -> bool:
    """Return whether it has no NaN and no infinity. On the CPU, its two extremes tell that ten times sooner."""
    if tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
        tensor = torch.stack([tensor.amin(), tensor.amax()])
    return bool(tensor.isfinite().all())
