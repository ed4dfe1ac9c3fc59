"""Nodes that join encoders into a CLIP."""

from typing import Any

from ..configs.recipes import PARTS, TARGETS
from ..host import actions
from ..host.hosted import load
from .inputs import CATEGORY, ENCODER, STAND_IN, Inputs, declare, encoding


class _Joiner:
    CATEGORY = CATEGORY
    FUNCTION = "combine"
    RETURN_TYPES = ("CLIP",)
    OUTPUT_TOOLTIPS = ("For encode nodes, LoRA loaders and merges, like the CLIP of ComfyUI's own loaders.",)

    @classmethod
    def IS_CHANGED(cls, template: str | None = None, **others: Any) -> object:
        return actions.or_changed(lambda: (actions.combine_identity(template), load.running_models_identity()))


class TriptychSD3(_Joiner):
    TITLE = "Triptych SD3"
    DESCRIPTION = "Joins any of CLIP-L, CLIP-G and T5-XXL into a CLIP for SD3 and SD3.5."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {},
            "optional": {
                "clip_l": declare(ENCODER, "From Triptych Load CLIP-L."),
                "clip_g": declare(ENCODER, "From Triptych Load CLIP-G."),
                "t5xxl": declare(ENCODER, "From Triptych Load T5-XXL. It takes most of the time."),
                "stand_in": STAND_IN,
            },
        }

    def combine(
        self, clip_l: Any = None, clip_g: Any = None, t5xxl: Any = None, stand_in: str = "stock"
    ) -> actions.Shown:
        sockets = {"clip_l": "clip_l", "clip_g": "clip_g", "t5": "t5xxl"}
        return encoding().combine("sd3", {"clip_l": clip_l, "clip_g": clip_g, "t5xxl": t5xxl}, sockets, stand_in)


class TriptychCombine(_Joiner):
    TITLE = "Triptych Combine"
    DESCRIPTION = "Joins encoders into a CLIP for SD1.5, SDXL, Flux, Wan, HunyuanVideo, Qwen-Image and other models."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"target": declare(TARGETS, "The model that will use it. raw is one encoder's own output.")},
            "optional": {
                "clip_l": declare(ENCODER, "CLIP-L."),
                "clip_g": declare(ENCODER, "CLIP-G."),
                "t5": declare(ENCODER, "T5-XXL or, for Wan, UMT5-XXL."),
                "llm": declare(ENCODER, "Llama, Qwen or Falcon."),
                "stand_in": STAND_IN,
                "max_length": declare("INT", "Cut prompts to this many tokens; 0 cuts nothing.", 0, min=0, max=8192),
                "layer": declare(
                    "INT", "The LLM's hidden layer; -1 is the last, and 0 is the target's own.", 0, min=-128, max=128
                ),
                "template": declare(
                    "STRING",
                    "The LLM's instruction, with {} for the prompt, or FILE.json#NAME in ComfyUI's input folder. "
                    "Empty is the target's own.",
                    "",
                    multiline=True,
                    dynamicPrompts=False,
                ),
            },
        }

    def combine(self, target: str, **inputs: Any) -> actions.Shown:
        encoders = {part: inputs.pop(part, None) for part in PARTS}
        return encoding().combine(target, encoders, {part: part for part in PARTS}, **inputs)
