"""Nodes that make and apply sliders."""

from typing import Any

from ..host import actions
from ..host.files import folders
from .inputs import CATEGORY, ENCODER, OVERWRITE, SLIDER, Inputs, declare


def _sliders() -> Any:
    """host/sliders.py, imported when a node runs, for the same reason as `encoding`."""
    from ..host import sliders

    return sliders


class TriptychMakeSlider:
    TITLE = "Triptych Make Slider"
    DESCRIPTION = "Makes a slider for one encoder from contrasting prompts, and saves it in models/control_vectors."
    CATEGORY = CATEGORY
    FUNCTION = "make"
    RETURN_TYPES = (SLIDER,)
    RETURN_NAMES = ("slider",)
    OUTPUT_TOOLTIPS = ("Connect to Triptych Apply Slider.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {},
            "optional": {  # all of them, so that they keep their order though the first may be left out
                "encoder": declare(ENCODER, "The slider works only on this model."),
                "toward": declare("STRING", "What a positive weight adds; one to a line.", "at night", multiline=True),
                "away": declare("STRING", "The opposite; one to a line.", "at noon", multiline=True),
                "name": declare("STRING", "The file's name, without .gguf.", "night"),
                "overwrite": OVERWRITE,
                "clip": declare("CLIP", "Instead of an encoder. The slider is for the CLIP's largest encoder."),
            },
        }

    @classmethod
    def IS_CHANGED(cls, name: str | None = None, **others: Any) -> object:
        return actions.made_slider_identity(name)

    def make(
        self,
        encoder: Any = None,
        toward: str = "",
        away: str = "",
        name: str = "",
        overwrite: bool = False,
        clip: Any = None,
    ) -> actions.Shown:
        return _sliders().make_slider(encoder, clip, toward, away, name, overwrite)


class TriptychApplySlider:
    TITLE = "Triptych Apply Slider"
    DESCRIPTION = "Steers an encoder or a CLIP with a slider (a control vector). Chain several to combine them."
    CATEGORY = CATEGORY
    FUNCTION = "apply"
    RETURN_TYPES = (ENCODER, "CLIP")
    RETURN_NAMES = ("encoder", "clip")
    OUTPUT_TOOLTIPS = ("The steered encoder.", "The steered CLIP.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {},
            "optional": {
                "encoder": declare(ENCODER, "From a loader, or from another slider."),
                "name": declare([*folders.slider_names(), actions.NO_FILE], "A file in models/control_vectors."),
                "weight": declare("FLOAT", "Negative goes the other way.", 1.0, min=-20.0, max=20.0, step=0.05),
                "keep_norm": declare("BOOLEAN", "Restore the activations' size. Off is llama.cpp's plain sum.", True),
                "select": declare("STRING", "Instead of one file: mood:dark:0.5,tone:warm:1 from that folder.", ""),
                "slider": declare(SLIDER, "Instead of a file: the slider from Triptych Make Slider."),
                "clip": declare("CLIP", "Instead of an encoder. The slider goes to the encoder that it fits."),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, name: str | None = None) -> bool:
        """Checked when the node runs, since a connected slider makes the name irrelevant."""
        return True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> object:
        return actions.slider_identity(is_linked="slider" in inputs)

    def apply(
        self,
        encoder: Any = None,
        name: str = actions.NO_FILE,
        weight: float = 1,
        keep_norm: bool = True,
        select: str = "",
        slider: Any = None,
        clip: Any = None,
    ) -> actions.Shown:
        return _sliders().apply_slider(encoder, clip, name, weight, keep_norm, select, slider)
