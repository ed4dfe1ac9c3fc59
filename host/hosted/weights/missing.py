"""Parameters that the files lack. Stock runs on whatever its memory held; often the result does not need them.

So they read as NaN, and it is an error if that reaches the result.
"""

import re
from collections.abc import Collection, Mapping

import torch

from ....errors import FinalError, first_few

_BLOCK = re.compile(r".*?\.\d+\.")


class Missing:
    def __init__(self, label: str, shapes: Mapping[str, torch.Size], present: Collection[str]) -> None:
        self.label, self.shapes = label, shapes
        self._present_blocks = {block[0] for key in present if (block := _BLOCK.match(key))}
        self.read: dict[str, None] = {}

    def error(self) -> FinalError:
        return FinalError(
            f"This needs weights that {self.label} lacks: {first_few(self.read or self.shapes)}. "
            "Check the loader's type and files, or get a complete file."
        )

    def nan(self, key: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """NaN in its place. Attention can turn that into zeros, so a gap in a block that is there raises at once."""
        self.read[key] = None
        if (block := _BLOCK.match(key)) and block[0] in self._present_blocks:
            self.read = {key: None}
            raise self.error()
        return torch.full(shape, torch.nan, dtype=torch.float32, device=device)
