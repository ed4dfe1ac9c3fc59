"""Nodes that take a prompt."""

from typing import Any

from ..conditioning.prompts import Controls
from ..conditioning.weighting import WEIGHTINGS
from ..configs.recipes import PARTS
from ..host import actions
from ..host.files import folders
from .inputs import CATEGORY, CLIP, SYNTAX, TEXT, Inputs, declare, encoding


class _PromptNode:
    CATEGORY = CATEGORY

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> object:
        """The CLIP may come from one of stock's loaders, which do not watch the embeddings."""
        return folders.embeddings_identity()


class TriptychEncode(_PromptNode):
    TITLE = "Triptych Encode"
    DESCRIPTION = "Encodes a prompt, with an optional text and a strength for each encoder, and reports what it did."
    FUNCTION = "encode"
    RETURN_TYPES = ("CONDITIONING", "STRING")
    RETURN_NAMES = ("conditioning", "report")
    OUTPUT_TOOLTIPS = ("For the sampler.", "Tokens, device, time and notices.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        weighting = declare(
            WEIGHTINGS,
            "How weights act. comfy: as in ComfyUI. a1111: as in A1111, which scales and then restores the mean. "
            "a1111_no_norm: A1111's No norm, which only scales.",
        )
        optional = {}
        for part in PARTS:
            optional[f"{part}_text"] = declare("STRING", f"A prompt for {part} alone. Empty uses the main one.", "")
            optional[f"{part}_strength"] = declare(
                "FLOAT", f"Multiplies {part}'s output. 0 leaves it out.", 1.0, min=-10.0, max=10.0, step=0.05
            )
        return {
            "required": {"clip": CLIP, "text": TEXT, "syntax": SYNTAX, "weighting": weighting},
            "optional": optional,
        }

    def encode(
        self, clip: Any, text: str, syntax: str = "comfy", weighting: str = "comfy", **own: Any
    ) -> actions.Shown:
        texts = {part: own[f"{part}_text"] for part in PARTS if own.get(f"{part}_text")}
        strengths = {part: own.get(f"{part}_strength", 1.0) for part in PARTS}
        return encoding().encode(clip, text, Controls(syntax, weighting, texts, strengths))


class TriptychInspect(_PromptNode):
    TITLE = "Triptych Inspect"
    DESCRIPTION = "Shows each encoder's tokens, weights and chunks, and what it cannot read. Runs no encoder."
    FUNCTION = "inspect"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("tokens",)
    OUTPUT_TOOLTIPS = ("The same view as text.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"clip": CLIP, "text": TEXT, "syntax": SYNTAX}}

    def inspect(self, clip: Any, text: str, syntax: str = "comfy") -> actions.Shown:
        return encoding().inspect(clip, text, syntax)
