"""Pictures, video and sound that go to a hosted CLIP with a prompt: what it never sees, and what it cannot take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...engine.values import tensors_in
from ...errors import FinalError

_NAMES = {"image": "picture", "images": "picture", "video": "video", "audio": "sound"}  # by stock's argument


def unseen(arguments: Mapping[str, Any], tokens: Any, tokenize: Callable[..., Any]) -> list[str]:
    """Notices for those among `tokenize`'s arguments that left no trace in the tokens."""
    given, count = [name for name in _NAMES if tensors_in(arguments.get(name))], len(tensors_in(tokens))

    def leaves_a_trace(name: str) -> bool:
        if not count or len(given) == 1:
            return bool(count)
        others = tensors_in(tokenize(**{key: value for key, value in arguments.items() if key != name}))
        return [one.shape for one in others] != [one.shape for one in tensors_in(tokens)]

    advice = "Disconnect it, or load a model that takes it."
    if arguments.get("skip_template"):
        advice = "Turn use_default_template on, or load a model that takes it."
    return [f"The model never gets the {_NAMES[name]}. {advice}" for name in given if not leaves_a_trace(name)]


def _has_a_grey_picture(value: Any) -> bool:
    """Whether a picture among the arguments or tokens has no three colours. A mask has three dimensions."""
    if isinstance(value, dict):
        pictures = [value.get(name) for name in ("image", "images", "video")]
        pictures.append(value.get("data") if value.get("type") == "image" else None)
        is_grey = any(one.ndim == 3 or (one.ndim == 4 and one.shape[-1] < 3) for one in tensors_in(pictures))
        return is_grey or any(map(_has_a_grey_picture, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_has_a_grey_picture, value))


@contextmanager
def explaining_failures(inputs: Any) -> Iterator[None]:
    """Some models take a picture of one channel. When one fails on it, the error says so."""
    try:
        yield
    except (IndexError, ValueError, RuntimeError) as error:
        if not _has_a_grey_picture(inputs):
            raise
        raise FinalError(
            "This model needs a picture in colour, and was given one with a single channel, such as a mask. "
            "Connect the IMAGE output of Load Image, or put a Convert Mask to Image node before this one."
        ) from error
