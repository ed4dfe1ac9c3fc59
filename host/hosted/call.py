"""The state of one call of a hosted CLIP, and the calls of the model's own methods that it leads to."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..clip.protocols import Clip, Patcher

ENCODE = "encode_token_weights"
_PIXELS_OF_A_ROW = 28 * 28  # the fewest that a vision tower makes one token of
_FEWEST_ROWS = 256


@dataclass(eq=False)
class Call:
    """A call from a node: of one of the CLIP's public methods or, from another pack, of the model itself."""

    patcher: Patcher
    clip: Clip | None = None
    public: Callable[[Clip], Any] | None = None  # makes the same public call on another CLIP
    strengths: Mapping[str, float] = field(default_factory=dict)  # Triptych Encode's, by the encoder's module
    code: str | None = None  # a hash of the code that the model runs, once it has been taken
    running: torch.nn.Module | None = None  # the model that a pass is running on: the skeleton, or stock's
    has_loaded: bool = False  # whether stock has been asked to load its weights
    has_moved_weights: bool = False  # whether it then had to bring some onto a GPU
    has_fallen_back: bool = False
    is_cached: bool = True  # whether all that it computed went into the cache


def _rows_in(value: Any) -> int:
    if isinstance(value, torch.Tensor):  # a picture, a video or an embedding
        return value[..., 0].numel() // (_PIXELS_OF_A_ROW if value.ndim == 4 else 1)
    if isinstance(value, tuple):  # a token with its weight
        return sum(map(_rows_in, value[:1]))
    if isinstance(value, (dict, list)):
        return sum(map(_rows_in, value.values() if isinstance(value, dict) else value))
    return 0 if isinstance(value, int) and value == 0 else 1


@dataclass(frozen=True)
class Invocation:
    """A call of the model's `encode_token_weights` or `generate`, or of one of its encoders' `encode`."""

    path: str  # of the module, which is empty for the model's root
    method: str
    tokens: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, root: torch.nn.Module, path: str, method: str, /, *args: Any, **kwargs: Any) -> "Invocation":
        if args:
            return cls(path, method, args[0], args[1:], kwargs)
        _, name, *_ = inspect.signature(getattr(type(root.get_submodule(path)), method)).parameters
        return cls(path, method, kwargs.pop(name), (), kwargs)

    @property
    def generates(self) -> bool:
        return self.method == "generate"

    @property
    def rows(self) -> int:
        """An estimate of the pass's tokens, for planning its memory. Padding of id 0 is mostly not computed."""
        return max(_rows_in(self.tokens), _FEWEST_ROWS)

    def run_on(self, root: torch.nn.Module, tokens: Any) -> Any:
        """Call the method of stock's class, and not the interceptor that is set on the instance."""
        module = root.get_submodule(self.path)
        return getattr(type(module), self.method)(module, tokens, *self.args, **self.kwargs)
