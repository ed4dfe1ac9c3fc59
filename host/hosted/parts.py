"""The encoders inside one of stock's models."""

from typing import Any

import torch

from ...configs.known_models import TITLES, title_of
from .call import ENCODE

_CLIPS = {"l": "clip_l", "h": "clip_l", "g": "clip_g"}


def encoders_of(root: torch.nn.Module) -> dict[str, Any]:
    """Return the encoders by their modules' names."""
    return {name: child for name, child in root.named_children() if hasattr(child, ENCODE)}


def title_in(clip: Any, name: str) -> str:
    """Return what users call the encoder that is this module of the CLIP."""
    hosted = getattr(clip.patcher, "hosted", None)
    if hosted is not None and len(encoders_of(hosted.root)) == 1:
        return hosted.skeleton.runner.name
    return TITLES.get(name.upper()) or title_of(name)


def part_of(name: str) -> str:
    """Return clip_l, clip_g, t5 or llm, for the name of an encoder's module or of its tokens."""
    return _CLIPS.get(name.removeprefix("clip_")) or ("t5" if "t5" in name else "llm")
