"""A language model's GGUF, with its vision tower and vocabulary, as the one file that stock would want."""

from collections.abc import Sequence
from functools import partial

import torch

from ....encoders.gguf import mmproj
from ....encoders.gguf import vocabularies as gguf_vocabularies
from ....encoders.gguf.decoder_names import decoder_weights
from ....weights.bundle import Bundle
from ....weights.quant.derived import Derived
from ....weights.weight import Weight
from .encoder_file import EncoderFile

_GEMMA3_12B_BLOCK = "model.layers.47.input_layernorm.weight"
_QWEN3VL_32B_BLOCK = "model.layers.49.input_layernorm.weight"
_QWEN3VL_4B_WIDTH = 2560
# For these types stock's Gemma 3 4B cannot encode if it has a vision tower.
_WITHOUT_TOWER = ("lumina2", "newbie")


def _qwen3vl_marks(weights: dict[str, Weight], width: int) -> dict[str, Weight]:
    """Stock tells Qwen3-VL from Qwen3 by two tensors of its tower. With no tower they only need their shapes."""
    try:
        from comfy.text_encoders.qwen3vl import QWEN3VL_VISION
    except ImportError:  # this ComfyUI has no such model
        return {}
    size = "32b" if _QWEN3VL_32B_BLOCK in weights else "4b" if width == _QWEN3VL_4B_WIDTH else "8b"
    merged = 4 * QWEN3VL_VISION[f"qwen3vl_{size}"]["hidden_size"]
    source = weights["model.layers.0.input_layernorm.weight"].format

    def unknown(*shape: int) -> Weight:
        return Weight(Derived.of([source], shape, lambda _: torch.full(shape, torch.nan)))

    return {
        "visual.deepstack_merger_list.0.norm.weight": unknown(merged),
        "visual.merger.linear_fc2.weight": unknown(width, merged),
    }


def gguf_file(bundle: Bundle, architecture: str, kind: str, chosen_towers: Sequence[Bundle]) -> EncoderFile:
    """`kind` is the loader's type. A tower that was chosen as a further file comes before those beside the model."""
    weights = decoder_weights(bundle, architecture)
    width, label = weights["model.layers.0.input_layernorm.weight"].row_length, bundle.label
    tower = next((one for one in chosen_towers if mmproj.fits(one, architecture, width)), None)
    notices: list[str] = []
    is_blind = architecture == "gemma3" and _GEMMA3_12B_BLOCK not in weights and kind in _WITHOUT_TOWER
    if tower is None and architecture in mmproj.TOWERS and not is_blind:
        tower, notices = mmproj.tower_beside(bundle, architecture, width)
        if tower is None:  # the label is in the error that an image will cause
            label += " (for images, put its mmproj file beside it)"
    vision = {}
    if tower is not None:
        vision, label = mmproj.tower_weights(tower, architecture), f"{bundle.label} with {tower.label}"
    elif architecture == "qwen3vl":
        vision = _qwen3vl_marks(weights, width)
    elif architecture == "gemma4":
        label += " (as GGUF, for text only)"
    # Stock knows the smaller sizes of Qwen3-VL by a tower under `model.`, and the largest by one that is not.
    prefix = "model." if architecture == "qwen3vl" and _QWEN3VL_32B_BLOCK not in weights else ""
    weights |= {prefix + name: weight for name, weight in vision.items()}
    bundles = (bundle,) if tower is None else (bundle, tower)
    vocabularies = partial(gguf_vocabularies.vocabularies, bundle, architecture)
    return EncoderFile(label, bundles, weights, vocabularies, remarks=tuple(notices))
