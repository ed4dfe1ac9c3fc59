"""What to say about a file in which no encoder was found."""

import re

from ...errors import TriptychError, first_few, quoted
from ...weights.bundle import Bundle
from ..models.families import FAMILIES

# What the file seems to be, by a part of its keys. The first match counts.
_STRANGERS = {
    "a LoRA": r"lora[_.]|\.lokr_|\.hada_",
    "a slider (control vector)": r"^direction\.\d",
    "a textual-inversion embedding": r"^(emb_params|string_to_param\..*|clip_[lg])$",
    "a ControlNet": r"control_model|controlnet_|input_hint_block",
    "a diffusion model": r"diffusion_model\.|(double|joint|transformer|input)_blocks\.|\.cross_attn\.|time_embed",
    "a VAE": r"decoder\.(conv_in|conv1|mid|up)|quant_conv",
    "the vision half of a CLIP (for Load CLIP Vision)": r"vision_model\.|visual\.|embeddings\.patch_embedding",
}
_GGUF_NAMES = {name for family in FAMILIES.values() for layout in family.layouts for name in layout.gguf}
HOSTED_ADVICE = "Try Triptych Load CLIP, which runs the models that ComfyUI has."


def what_it_seems(bundle: Bundle) -> TriptychError | None:
    """None unless the file is clearly something other than a text encoder."""
    if any(key.startswith(("v.blk.", "v.patch_embd.", "a.blk.", "mm.")) for key in bundle.tensors):
        return TriptychError(
            f"Choose the model's main GGUF file, and leave this one beside it. {bundle.label} is a language model's "
            "vision tower (an mmproj file), not a text encoder."
        )
    for what, mark in _STRANGERS.items():
        if any(map(re.compile(mark).search, bundle.tensors)):
            return TriptychError(
                f"Choose a text encoder's file. {bundle.label} seems to be {what}, not a text encoder."
            )
    return None


def no_encoder(bundle: Bundle) -> TriptychError:
    if (error := what_it_seems(bundle)) is not None:
        return error
    name = bundle.metadata.get("general.architecture")
    if isinstance(name, str) and name not in _GGUF_NAMES and "token_embd.weight" in bundle.tensors:
        return TriptychError(
            f"{HOSTED_ADVICE} {bundle.label} has the GGUF architecture {quoted(name)}, for which Triptych has no "
            "forward pass of its own."
        )
    seen = first_few(map(quoted, bundle.tensors), 2)
    held = f"its tensors have names such as {seen}" if seen else "it has no tensors"
    return TriptychError(f"Choose another file. {bundle.label} holds no text encoder that Triptych knows: {held}.")
