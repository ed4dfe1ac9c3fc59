"""What the chosen files are, and which of the user's files hold a wanted encoder. Only headers are read."""

from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

import folder_paths

from ...configs.pairings import MUSIC, PROJECTION, TITLES
from ...errors import TriptychError
from ...notices import gathering
from ...walking import file_times
from .. import folders
from ..fitting import MAX_FILES_OPENED
from ..hosted.files.encoder_file import EncoderFile, stocks_model
from ..hosted.files.opening import LTX_PROJECTION, open_files

_BIAS_OF_BLOCK_1 = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"  # T5 has one for all blocks
_MULTILINGUAL = {"T5_XXL": "UMT5_XXL", "T5_BASE": "UMT5_BASE"}


def encoders_in(file: EncoderFile) -> list[str] | None:
    """The titles of what it holds. None for a model that only a newer ComfyUI knows, or none."""
    if "model.audio_decoder.projection.weight" in file.weights:
        return [MUSIC]
    name = stocks_model(file.weights)
    if name in _MULTILINGUAL and _BIAS_OF_BLOCK_1 in file.weights:
        name = _MULTILINGUAL[name]
    if name == "LLAMA3_8" and "model.layers.0.self_attn.q_norm.weight" in file.weights:  # stock's name for any other
        return None
    projection = [PROJECTION] if any(key.startswith(LTX_PROJECTION) for key in file.weights) else []
    if name is None:
        return projection or None
    return [TITLES[name], *projection] if name in TITLES else None


@lru_cache(maxsize=256)
def _held(path: Path, times: object, kind: str) -> list[str]:
    """`times` only makes a changed file a new key."""
    try:
        with gathering(logged=False):
            return [title for file in open_files([path], kind) for title in encoders_in(file) or ()]
    except Exception:  # one odd file in the folder must not cost the message
        return []


def fitting_file(encoder: str, usual: str | None, kind: str, for_stock: bool) -> str | None:
    """A file of the user's that holds this encoder, of those that the loader lists. The closest in name comes first."""
    names = folder_paths.get_filename_list(folders.ENCODERS) if for_stock else folders.encoder_names()
    like = (usual or encoder).lower()
    ranked = sorted(names, key=lambda name: -SequenceMatcher(None, like, Path(name).name.lower()).ratio())
    for name in [name for name in ranked if ":" not in name][:MAX_FILES_OPENED]:
        try:
            path = folders.find_encoder(name)
        except TriptychError:  # a link to nothing
            continue
        if encoder in _held(path, file_times(path), kind):
            return name
    return None
