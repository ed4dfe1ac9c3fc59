"""Tensors that an encoder has no place for. Some belong to another part of the model; any other gets a notice."""

import re
from collections.abc import Iterable

from ...errors import first_few, quoted
from ...weights.bundle import Bundle
from ...weights.quant.detection import is_companion
from ..checkpoint import EMBEDDED_CONFIG
from .discovery import Found, discover

HOMES_IN_CHECKPOINTS = ("cond_stage_model.", "conditioner.", "text_encoders.", "text_encoder.")
VOCABULARIES = ("spiece_model", "tekken_model", "tokenizer_json")
_SIDE_DATA = (*VOCABULARIES, "scaled_fp8", "rope_freqs.weight", EMBEDDED_CONFIG)
# Names, anywhere between a key's dots, of what never changes the encoding of a text.
_HARMLESS_NAMES = (
    r"position_ids|\w*inv_freq|attn_mask|input_resolution|context_length|vocab_size",  # constants
    r"logit_scale|logit_bias",  # for comparing a text with a picture
    r"(shared|embed_tokens)\.weight|text_projection(\.weight)?$",  # further copies
    r"decoder|dec|lm_head\w*|^output\.weight|mtp|pooler|cls",  # for writing or classifying text
    r"visual\w*|vision\w*|audio\w*|embed_vision|embed_audio|multi_modal_projector|mm_projector|image_newline",
    r"diffusion_model|first_stage_model|vae|vocoder|optimizer\w*",
)
_HARMLESS = re.compile(rf"(^|\.)({'|'.join(_HARMLESS_NAMES)})(\.|$)")


def is_side_data(key: str) -> bool:
    """Return whether this tensor is a scale, a vocabulary or the like, and so no weight of its own."""
    return is_companion(key) or key.endswith(_SIDE_DATA)


def notices_on(label: str, unused: Iterable[str]) -> tuple[str, ...]:
    """Return a notice if any of these keys, which the model does not read, may have been meant to change its result."""
    keys = [key for key in unused if not is_side_data(key) and not _HARMLESS.search(key)]
    if not keys:
        return ()
    return (
        (
            "Check the model's page for a version or a loader for ComfyUI, since the result may not be what its maker "
            f"meant. {label} has weights that this model has no place for, and that are left out: "
            f"{first_few((quoted(key, 90) for key in keys))}."
        ),
    )


def unused_notices(bundle: Bundle, found: Found, used: set[str]) -> tuple[str, ...]:
    """Look through the whole of an encoder's own file, and through the encoder's part of a checkpoint."""
    is_checkpoint = any(home in found.prefix for home in (*HOMES_IN_CHECKPOINTS, "text_encoder_"))
    unused = [key for key in bundle.tensors if key not in used and (key.startswith(found.prefix) or not is_checkpoint)]
    if not notices_on(bundle.label, unused):
        return ()
    others = {key for other in discover(bundle) if other.keys != found.keys for key in other.keys}
    return notices_on(bundle.label, [key for key in unused if key not in others])
