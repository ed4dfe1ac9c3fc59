"""Nodes that change one encoder, or take the encoders out of a CLIP."""

from typing import Any

from ..configs.recipes import PARTS
from ..host import actions, mixing
from .inputs import CATEGORY, CLIP, ENCODER, Inputs, declare, encoding

_ENCODER = declare(ENCODER, "From a loader or Split CLIP, through any other LoRAs, layers, blends and sliders.")


class _Changer:
    CATEGORY = CATEGORY
    FUNCTION = "change"
    RETURN_TYPES = (ENCODER,)
    RETURN_NAMES = ("encoder",)
    OUTPUT_TOOLTIPS = ("Connect to Triptych SD3 or Triptych Combine, or change it further.",)


class TriptychEncoderLoRA(_Changer):
    TITLE = "Triptych Encoder LoRA"
    DESCRIPTION = "Applies a LoRA to this one encoder, with a strength of its own."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "encoder": _ENCODER,
                "lora_name": declare(mixing.lora_names(), "A file in models/loras. Only this encoder's part is used."),
                "strength": declare("FLOAT", "As Load LoRA's strength_clip.", 1.0, min=-100.0, max=100.0, step=0.01),
            }
        }

    @classmethod
    def VALIDATE_INPUTS(cls, lora_name: str) -> bool:
        """The page does not show a refusal made here, so the name is checked when the node runs."""
        return True

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None = None, **others: Any) -> object:
        return mixing.lora_identity(lora_name)

    def change(self, encoder: Any, lora_name: str, strength: float = 1.0) -> actions.Shown:
        return mixing.add_lora(encoder, lora_name, strength)


class TriptychEncoderLayer(_Changer):
    TITLE = "Triptych Encoder Layer"
    DESCRIPTION = "Clip skip for this one encoder: takes its output from an earlier layer."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        layer = declare("INT", "-1 is the last, as in CLIP Set Last Layer.", -2, min=-128, max=-1)
        return {"required": {"encoder": _ENCODER, "layer": layer}}

    def change(self, encoder: Any, layer: int = -2) -> actions.Shown:
        return mixing.choose_layer(encoder, layer)


class TriptychBlendEncoders(_Changer):
    TITLE = "Triptych Blend Encoders"
    DESCRIPTION = "Mixes the weights of two versions of one encoder, such as CLIP-L and a fine-tune of it."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "encoder": _ENCODER,
                "other": declare(ENCODER, "Another version of the same model, in any format."),
                "amount": declare(
                    "FLOAT", "The share of other: 0 is none, 1 is all.", 0.5, min=-1.0, max=2.0, step=0.01
                ),
            }
        }

    def change(self, encoder: Any, other: Any, amount: float = 0.5) -> actions.Shown:
        return mixing.blend(encoder, other, amount)


class TriptychSplitCLIP:
    TITLE = "Triptych Split CLIP"
    DESCRIPTION = "Gives the encoders of any CLIP one by one, with its LoRAs and clip skip."
    CATEGORY = CATEGORY
    FUNCTION = "split"
    RETURN_TYPES = (ENCODER,) * len(PARTS)
    RETURN_NAMES = PARTS
    OUTPUT_TOOLTIPS = ("If the CLIP has no such encoder, this counts as not connected.",) * len(PARTS)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"clip": CLIP}}

    def split(self, clip: Any) -> actions.Shown:
        return encoding().split_clip(clip)
