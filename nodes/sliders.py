"""Nodes that make and apply sliders."""

from typing import Any

from ..host import actions
from ..host.files import folders
from .inputs import CATEGORY, ENCODER, OVERWRITE, SLIDER, Inputs, declare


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
            "required": {
                "encoder": declare(ENCODER, "The slider works only on this model."),
                "toward": declare("STRING", "What a positive weight adds; one to a line.", "at night", multiline=True),
                "away": declare("STRING", "The opposite; one to a line.", "at noon", multiline=True),
                "name": declare("STRING", "The file's name, without .gguf.", "night"),
                "overwrite": OVERWRITE,
            }
        }

    @classmethod
    def IS_CHANGED(cls, name: str | None = None, **others: Any) -> object:
        return actions.made_slider_identity(name)

    def make(self, encoder: Any, toward: str, away: str, name: str, overwrite: bool = False) -> actions.Shown:
        return actions.make_slider(encoder, toward, away, name, overwrite)


class TriptychApplySlider:
    TITLE = "Triptych Apply Slider"
    DESCRIPTION = "Steers an encoder with a slider (a control vector). Chain several to combine them."
    CATEGORY = CATEGORY
    FUNCTION = "apply"
    RETURN_TYPES = (ENCODER,)
    RETURN_NAMES = ("encoder",)
    OUTPUT_TOOLTIPS = ("The steered encoder.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "encoder": declare(ENCODER, "From a loader, or from another slider."),
                "name": declare([*folders.slider_names(), actions.NO_SLIDER], "A file in models/control_vectors."),
                "weight": declare("FLOAT", "Negative goes the other way.", 1.0, min=-20.0, max=20.0, step=0.05),
                "keep_norm": declare("BOOLEAN", "Restore the activations' size. Off is llama.cpp's plain sum.", True),
            },
            "optional": {
                "select": declare("STRING", "Instead of one file: mood:dark:0.5,tone:warm:1 from that folder.", ""),
                "slider": declare(SLIDER, "Instead of a file: the slider from Triptych Make Slider."),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, name: str) -> bool:
        """Checked when the node runs, since a connected slider makes the name irrelevant."""
        return True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> object:
        return actions.slider_identity(is_linked="slider" in inputs)

    def apply(
        self, encoder: Any, name: str, weight: float = 1, keep_norm: bool = True, select: str = "", slider: Any = None
    ) -> actions.Shown:
        return actions.apply_slider(encoder, name, weight, keep_norm, select, slider)
