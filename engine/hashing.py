"""The hash behind every cache key: of values by their content."""

import hashlib
import numbers
from typing import Any

import torch

_PLAIN = (type(None), str, bytes, numbers.Number, torch.dtype, torch.device)
_EXACTLY_PLAIN = frozenset((type(None), bool, int, float, str))


class NoIdentity(Exception):
    """Something cannot be put into a key. The text says what, in words for the user."""


def _feed(hasher: Any, value: Any) -> None:
    if isinstance(value, (tuple, list)):
        if _EXACTLY_PLAIN.issuperset(map(type, value)):  # most are, and one call is far quicker than many
            hasher.update(ascii(list(value)).encode())
            return
        hasher.update(b"(")
        for item in value:
            _feed(hasher, item)
        hasher.update(b")")
    elif isinstance(value, _PLAIN):
        hasher.update(f"{value!a},".encode())
    elif isinstance(value, dict):
        hasher.update(b"{")
        _feed(hasher, list(value.items()))
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        hasher.update(f"{value.dtype}{list(value.shape)}".encode())
        hasher.update(tensor_bytes(value).data)
    else:
        raise NoIdentity(f"Triptych cannot tell one {type(value).__name__} from another")


def tensor_bytes(tensor: torch.Tensor) -> Any:
    """Return the tensor's bytes as a numpy array, with no copy if it is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def digest(*values: Any) -> str:
    """Return a hash of tensors, numbers and text, in any tuples, lists and dicts. Anything else raises NoIdentity."""
    hasher = hashlib.sha256()
    _feed(hasher, values)
    return hasher.hexdigest()
