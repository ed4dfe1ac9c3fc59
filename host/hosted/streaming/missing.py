"""Parameters that the files lack. Stock runs on whatever its memory held; often the result does not need them.

So they read as NaN, and it is an error if that reaches the result.
"""

import re
from collections.abc import Collection, Mapping

import torch

from ....errors import FinalError, first_few

_BLOCK = re.compile(r".*?\.\d+\.")
_TOWER = re.compile(r"\.(visual|vision_model|audio_model|multi_modal_projector|audio_projector)\.")


class Missing:
    def __init__(
        self, label: str, shapes: Mapping[str, torch.Size], present: Collection[str], for_a_tower: str
    ) -> None:
        """`for_a_tower` says what to do if a vision or audio tower is needed."""
        self.label, self.shapes, self._for_a_tower = label, shapes, for_a_tower
        self._present_blocks = {block[0] for key in present if (block := _BLOCK.match(key))}
        self.read: dict[str, None] = {}

    def error(self) -> FinalError:
        lacking = list(self.read or self.shapes)
        if _TOWER.search(lacking[0]):
            advice = self._for_a_tower or "Disconnect that input, or use the model's complete file."
            return FinalError(f"{advice} {self.label} is for text only: it lacks the part for pictures and sound.")
        return FinalError(
            f"Check the loader's type and files, or download a complete file. {self.label} is not complete, and lacks: "
            f"{first_few(lacking)}."
        )

    def nan(self, key: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """NaN in its place. Attention can turn that into zeros, so a gap in a block that is there raises at once."""
        self.read[key] = None
        if (block := _BLOCK.match(key)) and block[0] in self._present_blocks:
            self.read = {key: None}
            raise self.error()
        return torch.full(shape, torch.nan, dtype=torch.float32, device=device)
