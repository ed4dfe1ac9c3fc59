"""Pictures, video and sound that go to a hosted CLIP with a prompt: what it never sees, and what it cannot take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ...engine.values import tensors_in
from ...errors import FinalError

_NAMES = {"image": "picture", "images": "picture", "video": "video", "audio": "sound"}  # by stock's argument


def unseen(arguments: Mapping[str, Any], tokens: Any, tokenize: Callable[..., Any]) -> list[str]:
    """Return notices for those of `tokenize`'s arguments that left no trace in the tokens."""
    given, count = [name for name in _NAMES if tensors_in(arguments.get(name))], len(tensors_in(tokens))

    def leaves_a_trace(name: str) -> bool:
        if not count or len(given) == 1:
            return bool(count)
        others = tensors_in(tokenize(**{key: value for key, value in arguments.items() if key != name}))
        return [one.shape for one in others] != [one.shape for one in tensors_in(tokens)]

    advice = "Disconnect that input, or load a model that takes it."
    if arguments.get("skip_template"):
        advice = "Turn use_default_template on, or load a model that takes it."
    return [f"{advice} The model never gets the {_NAMES[name]}." for name in given if not leaves_a_trace(name)]


def _pictures_in(value: Any) -> list[torch.Tensor]:
    """Return the pictures and videos among `tokenize`'s arguments, or among tokens."""
    if isinstance(value, dict):
        own = [value.get(name) for name in ("image", "images", "video")]
        own.append(value.get("data") if value.get("type") in ("image", "video") else None)
        return tensors_in(own) or _pictures_in(list(value.values()))
    return [one for item in value for one in _pictures_in(item)] if isinstance(value, (list, tuple)) else []


def _fault_of(picture: torch.Tensor) -> str | None:
    """Say what to do about an unusual picture. A mask has three dimensions."""
    if picture.ndim == 3 or (picture.ndim == 4 and picture.shape[-1] < 3):
        return (
            "Connect the IMAGE output of Load Image, or put a Convert Mask to Image node before this one. This model "
            "needs a picture in colour, and was given one with a single channel, such as a mask."
        )
    if picture.ndim == 4 and picture.shape[-1] > 3:
        return (
            "Put a Split Image with Alpha node before this one. This model cannot take a picture with an alpha channel."
        )
    if picture.ndim != 4 or not picture.is_floating_point() or not picture.numel():
        return (
            f"Connect the output of Load Image. This model was given something of shape {list(picture.shape)} as a "
            "picture."
        )
    return None


@contextmanager
def refusing_bad_pictures(inputs: Any) -> Iterator[None]:
    """Blame a failure on an unusual picture, if there is one, so that no fallback is tried. Some models take those."""
    try:
        yield
    except (ArithmeticError, IndexError, ValueError, RuntimeError) as error:
        if fault := next(filter(None, map(_fault_of, _pictures_in(inputs))), None):
            raise FinalError(fault) from error
        raise
