"""The node that compares two encoders."""

from typing import Any

from ..host import actions
from .inputs import CATEGORY, ENCODER, Inputs, declare


class TriptychCompare:
    TITLE = "Triptych Compare"
    DESCRIPTION = "Measures how far a quantised or fine-tuned encoder's output is from the original's."
    CATEGORY = CATEGORY
    FUNCTION = "compare"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The same figures as text.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "reference": declare(ENCODER, "The encoder that counts as right, such as the fp16 file."),
                "other": declare(ENCODER, "Its quantised, fine-tuned or steered version."),
                "prompts": declare("STRING", "One to a line. Empty uses a few built-in ones.", "", multiline=True),
            }
        }

    def compare(self, reference: Any, other: Any, prompts: str = "") -> actions.Shown:
        return actions.compare_encoders(reference, other, prompts)
