"""One call of a hosted model's method, and what it took."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...model_management import CPU

ENCODE = "encode_token_weights"
_IMAGE_ROWS = 1024  # about a megapixel
_FEWEST_ROWS = 256


@dataclass
class Stats:
    """What one call of a CLIP's method took, and which step ran."""

    passes: int = 0
    seconds: float = 0.0
    device: torch.device = CPU
    weights: str = "streamed"
    notices: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        held = "weights held by ComfyUI" if self.weights == "stock" else "streamed"
        return f"{self.device}, {held}, {self.seconds:.2f} s" if self.passes else "cache hit"


def _rows_in(value: Any) -> int:
    if isinstance(value, dict):
        return _IMAGE_ROWS if "type" in value else sum(map(_rows_in, value.values()))
    if isinstance(value, tuple):  # a token with its weight
        return sum(map(_rows_in, value[:1]))
    if isinstance(value, list):
        return sum(map(_rows_in, value))
    return 0 if isinstance(value, int) and value == 0 else 1


@dataclass(frozen=True)
class Call:
    path: str  # of the module, which is empty for the root
    method: str
    tokens: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    patcher: Any
    stats: Stats
    public: Callable[[Any], Any] | None = None  # repeats, on another CLIP, the public call that led here
    scope: str | None = None  # a key for the module as it is now

    @property
    def generates(self) -> bool:
        return self.method == "generate"

    @property
    def device(self) -> torch.device:
        return self.patcher.load_device

    @property
    def rows(self) -> int:
        """About how many rows the pass will have, for the memory that it needs. Padding of id 0 is mostly left out."""
        return max(self.own_rows, _FEWEST_ROWS)

    @property
    def own_rows(self) -> int:
        """`rows`, with no least number."""
        return _rows_in(self.tokens)

    def run_on(self, root: torch.nn.Module, tokens: Any) -> Any:
        """Call the method of stock's class, and not what is set on the instance."""
        return self.run_as(root.get_submodule(self.path), tokens)

    def run_as(self, module: torch.nn.Module, tokens: Any) -> Any:
        """`run_on`, given the called module itself."""
        return getattr(type(module), self.method)(module, tokens, *self.args, **self.kwargs)
