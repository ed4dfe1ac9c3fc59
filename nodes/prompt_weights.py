"""The node that makes prompt weights act in the diffusion model's attention."""

from typing import Any

from ..host import actions
from .inputs import CATEGORY, CLIP, Inputs, declare


class TriptychPromptWeights:
    TITLE = "Triptych Prompt Weights"
    DESCRIPTION = (
        "Makes (red:1.5) and (blurry:-1) work on Z-Image, Krea 2, Qwen-Image, Flux 2, MiniMax H3 and LTX-2, "
        "and negative weights on Flux 1, Wan and Anima."
    )
    CATEGORY = CATEGORY
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL", "CLIP")
    OUTPUT_TOOLTIPS = ("Connect to the sampler.", "Connect to the nodes that encode the prompts.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        method = declare(
            ("values", "bias"),
            "How a weight above 1 acts. values: multiplies what its words add to the picture. "
            "bias: makes the picture attend to them more, which is stronger and can be slower.",
        )
        return {
            "required": {"model": declare("MODEL", "The diffusion model."), "clip": CLIP},
            "optional": {"method": method},
        }

    def apply(self, model: Any, clip: Any, method: str = "values") -> actions.Shown:
        from ..host.prompt_weights import applying  # now, so that a changed ComfyUI cannot stop the pack loading

        return applying.apply(model, clip, method)
