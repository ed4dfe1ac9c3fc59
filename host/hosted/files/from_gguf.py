"""A language model's GGUF, with its vision tower and vocabulary, as the one file that stock would want."""

from collections.abc import Sequence
from functools import partial

from ....encoders.gguf import mmproj
from ....encoders.gguf import vocabularies as gguf_vocabularies
from ....encoders.gguf.decoder_names import decoder_weights
from ....weights.bundle import Bundle
from . import stock_names
from .encoder_file import EncoderFile

_GEMMA3_12B_BLOCK = "model.layers.47.input_layernorm.weight"
# For these types stock's Gemma 3 4B cannot encode if it has a vision tower.
_WITHOUT_TOWER = ("lumina2", "newbie")


def gguf_file(bundle: Bundle, architecture: str, kind: str, chosen_towers: Sequence[Bundle]) -> EncoderFile:
    """Present a GGUF as stock's file for this type. A tower that was chosen comes before those beside the model."""
    weights = decoder_weights(bundle, architecture)
    width = weights["model.layers.0.input_layernorm.weight"].row_length
    tower = next((one for one in chosen_towers if mmproj.fits(one, architecture, width)), None)
    advice, notices = "", list[str]()
    is_blind = architecture == "gemma3" and _GEMMA3_12B_BLOCK not in weights and kind in _WITHOUT_TOWER
    if tower is None and architecture in mmproj.TOWERS and not is_blind:
        tower, advice, notices = mmproj.tower_beside(bundle, architecture, width)
    if tower is not None:
        weights |= mmproj.tower_weights(tower, architecture)
    elif architecture == "qwen3vl":
        weights |= stock_names.qwen3vl_marks(weights)
    starts = stock_names.renaming(weights, kind, bundle.label)
    weights = {stock_names.stocks_name(name, starts): weight for name, weight in weights.items()}
    label = bundle.label if tower is None else f"{bundle.label} with {tower.label}"
    bundles = (bundle,) if tower is None else (bundle, tower)
    vocabularies = partial(gguf_vocabularies.vocabularies, bundle, architecture)
    return EncoderFile(label, bundles, weights, vocabularies, remarks=tuple(notices), for_a_tower=advice)
