"""A notice for a LoRA whose text-encoder keys change nothing. It stays with the CLIP, so a cache hit gives it too."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import comfy.lora
import folder_paths
import torch

from ...errors import TriptychError, quoted
from ...weights.bundle import open_bundles
from ..graph import running_node
from .protocols import Patcher

_ATTACHMENT = "triptych_lora_notices"
_TEXT_ENCODER_KEY = re.compile(r"lora_(prior_)?te\d?_|text_encoder|te\d?\.")
_PEFT_KEY = re.compile(r"base_model\.model\.(model\.(language_model\.)?layers|text_model|encoder\.block)\.")


def _file_being_loaded() -> tuple[Collection[str], str | None]:
    """Return the LoRA's keys and name, if the running node names exactly one. ComfyUI drops unmatched keys."""
    names = [value for value in running_node().get("inputs", {}).values() if isinstance(value, str)]
    paths = {name: path for name in names if len(name) < 260 and (path := folder_paths.get_full_path("loras", name))}
    if len(paths) != 1:
        return (), None
    ((name, path),) = paths.items()
    try:
        return open_bundles(Path(path))[0].tensors.keys(), name
    except TriptychError:
        return (), name


def _changes(patch: Any, key: str, shape: torch.Size) -> bool:
    if getattr(patch, "name", None) == "lora" and all(extra is None for extra in patch.weights[3:]):
        up, down = patch.weights[:2]  # the usual kind is judged without multiplying it out
        fits = up.shape[0] * down[0].numel() == shape.numel()
        return fits and bool(up.float().any() and down.float().any())
    before = torch.ones(shape)
    return not torch.equal(comfy.lora.calculate_weight([(1.0, patch, 1.0, None, None)], before.clone(), key), before)


def _is_lora(key: Any, patch: Any) -> bool:
    """Return whether it is neither a merge's list, nor for a slice of a weight, whose key is no text."""
    return isinstance(key, str) and not isinstance(patch, list)


def note_lora(patcher: Patcher, patches: Mapping[Any, Any], accepted: list[Any], strength: float) -> None:
    """Attach the notice to the patcher, if these patches earn one. `accepted` are the keys that it took."""
    if strength == 0 or not all(_is_lora(key, patches[key]) for key in accepted):
        return
    weights = patcher.model.state_dict() if accepted else {}
    if any(_changes(patches[key], key, weights[key].shape) for key in accepted):
        return
    keys, name = _file_being_loaded()
    if accepted:
        cause = "is empty, or was made for an encoder of another size"
    elif any(_TEXT_ENCODER_KEY.match(key) for key in keys):
        cause = "was made for an encoder that is not loaded here"
    elif any(_PEFT_KEY.match(key) for key in keys):
        cause = "is saved in PEFT's form, which Load LoRA does not read"
    else:
        return
    subject = f"The LoRA {quoted(name, 200)}" if name else "A LoRA"
    notice = (
        f"{subject} changes nothing in the text encoder: its text part {cause}. "
        "Use a LoRA that was made for this model and for ComfyUI, or set its strength_clip to 0."
    )
    patcher.set_attachments(_ATTACHMENT, (*lora_notices(patcher), notice))


def lora_notices(patcher: Patcher) -> tuple[str, ...]:
    return patcher.get_attachment(_ATTACHMENT) or ()
