"""What users call the models in a loader's files."""

import torch

from ...configs.pairings import MUSIC, PAIRINGS, PROJECTION, TITLES
from .files.encoder_file import EncoderFile, stocks_model
from .files.opening import LTX_PROJECTION
from .prompts import encoder_name
from .request import Request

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


def _titles(request: Request) -> list[str]:
    return [title for file in request.files for title in encoders_in(file) or ()]


def model_name(request: Request, root: torch.nn.Module) -> str:
    """Such as "CLIP-L + T5-XXL". A checkpoint's encoders, and new ones, go by ComfyUI's names for its modules."""
    modules = [name.removeprefix("clip_") for name, child in root.named_children() if hasattr(child, "process_tokens")]
    titles = [title for title in _titles(request) if title != PROJECTION] or map(encoder_name, modules)
    return " + ".join(dict.fromkeys(titles)) or request.label


def purpose(request: Request, tokenizer: object) -> str:
    """Such as ", for Z-Image", or nothing. Stock often ignores the type, so this tells what it really built."""
    fitting = [one for one in PAIRINGS if one.tokenizer == type(tokenizer).__name__ and one.takes(_titles(request))]
    models = [one.model for one in fitting if one.type == request.kind and one.model] or [one.model for one in fitting]
    return f", for {models[0]}" if models and models[0] else ""
