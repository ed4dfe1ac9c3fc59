"""What Triptych Prompt Weights does when it runs."""

from typing import Any

import comfy.sd

from ...errors import TriptychError, check_choice
from ..actions import Shown, shown
from .clip import weighted_clip
from .families import family_of
from .sampling import weighted_model


def apply(model: Any, clip: Any, method: str) -> Shown:
    check_choice("method", method, ("values", "bias"))
    if model is None or not isinstance(clip, comfy.sd.CLIP):
        raise TriptychError("Connect model to a loader that has a diffusion model, and clip to its text encoder.")
    family, notices = family_of(model.model), []
    if not family.has_t5:
        line = f"{family.name}: weights act in the model's attention"
    else:
        line = f"{family.name}: negative weights act in the model's attention, and the others as usual"
        if method == "bias":
            notices.append(f"bias changes nothing: on {family.name}, ComfyUI itself applies the weights above 1.")
    return shown([line], weighted_model(model, method), weighted_clip(clip, family), notices=notices)
