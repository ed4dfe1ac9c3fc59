"""Where a file holds two encoders of one kind, the one that ComfyUI takes."""

import re
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from ..architecture import Architecture
from .discovery import Found

# A part of the diffusion model's keys, and where such a checkpoint keeps its encoders. The first match counts.
_HOMES = {
    r"diffusion_model\.label_emb\.": "conditioner.",
    r"diffusion_model\.input_blocks\.": "cond_stage_model.",
    r"diffusion_model\.(joint|double)_blocks\.": "text_encoders.",
    r"^conditioner\.embedders\.1\.": "conditioner.",
    r"^text_encoders\.": "text_encoders.",
}


class Held(Protocol):
    @property
    def found(self) -> Found: ...
    @property
    def measured(self) -> Architecture: ...


AnyHeld = TypeVar("AnyHeld", bound=Held)


def _home(keys: Collection[str]) -> str | None:
    return next((home for mark, home in _HOMES.items() if any(map(re.compile(mark).search, keys))), None)


def _preferred(rivals: list[AnyHeld], keys: Collection[str]) -> list[AnyHeld]:
    """All of them, where nothing decides."""
    home = _home(keys)
    if home is None:  # an encoder's own file, of which ComfyUI reads the keys that have no prefix
        rivals = [one for one in rivals if one.found.prefix in ("", "model.")] or rivals
    else:
        rivals = [one for one in rivals if one.found.prefix.startswith(home)] or rivals
    if len({one.found.prefix for one in rivals}) > 1:
        return rivals

    def rank(one: AnyHeld) -> tuple[int, bool]:
        """ComfyUI renames some layouts' keys to Hugging Face's, over any that are there."""
        layout = one.found.layout
        renamed = layout.wins_under is not None and one.found.prefix.startswith(layout.wins_under)
        return len(one.found.weights), renamed

    return [max(rivals, key=rank)]


def without_leftovers(held: Sequence[AnyHeld], keys: Collection[str]) -> list[AnyHeld]:
    """Merging tools leave the tensors of other checkpoints behind, such as SD1.5's CLIP-L in an SDXL model."""
    by_part: dict[str, list[AnyHeld]] = {}
    for candidate in held:
        by_part.setdefault(candidate.measured.part, []).append(candidate)
    return [one for rivals in by_part.values() for one in (_preferred(rivals, keys) if len(rivals) > 1 else rivals)]
