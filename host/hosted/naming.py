"""What users call the models in a loader's files."""

from collections import Counter
from typing import TYPE_CHECKING

import torch

from ...configs.known_models import MUSIC, PROJECTION, TITLES, title_of
from ...configs.pairings import PAIRINGS
from ...notices import notify
from ..ui.report import HOLDERS
from .files.encoder_file import EncoderFile, stocks_model
from .files.opening import LTX_PROJECTION
from .request import LoadRequest

if TYPE_CHECKING:
    from .clip import HostedCLIP

_BIAS_OF_BLOCK_1 = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"  # T5 has one for all blocks
_MULTILINGUAL = {"T5_XXL": "UMT5_XXL", "T5_BASE": "UMT5_BASE"}


def encoders_in(file: EncoderFile) -> list[str] | None:
    """Return the titles of the models in a file, or None if it has none that we know."""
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


def _titles(request: LoadRequest) -> list[str]:
    return [title for file in request.files for title in encoders_in(file) or ()]


def model_name(request: LoadRequest, root: torch.nn.Module) -> str:
    """Return a name such as "CLIP-L + T5-XXL". A checkpoint's encoders, and new ones, go by their modules' names."""
    modules = [name.removeprefix("clip_") for name, child in root.named_children() if hasattr(child, "process_tokens")]
    titles = [title for title in _titles(request) if title != PROJECTION] or map(title_of, modules)
    return " + ".join(dict.fromkeys(titles)) or request.label


def _purpose(request: LoadRequest, tokenizer: object) -> str:
    """Return a phrase such as ", for Z-Image", or nothing."""
    fitting = [one for one in PAIRINGS if one.tokenizer == type(tokenizer).__name__ and one.takes(_titles(request))]
    models = [one.model for one in fitting if one.type == request.kind and one.model] or [one.model for one in fitting]
    return f", for {models[0]}" if models and models[0] else ""


def describe(clip: "HostedCLIP") -> list[str]:
    """Return the loader's report, and give its notices. Stock often ignores the type, so this says what it built."""
    hosted, device = clip.patcher.hosted, clip.patcher.load_device
    request, skeleton = hosted.request, hosted.skeleton
    notify(*skeleton.notices, *(notice for file in request.files for notice in file.notices()))
    lines = [skeleton.runner.name + _purpose(request, clip.tokenizer)]
    for file in dict.fromkeys(stored.file for stored in skeleton.origins.values()):
        formats = Counter[str]()
        for weight in (stored.weight for stored in skeleton.origins.values() if stored.file is file):
            formats[weight.format.name] += weight.stored.size
        lines.append(f"{file.label}, {formats.most_common(1)[0][0]}")
    is_held = skeleton.unstreamable or (request.wants_stock(device) and not hosted.stock.obstacle)
    if request.weights == "stock" and not is_held:
        advice = "Set weights to auto" if request.precision == "auto" else "Set weights or precision to auto"
        notify(f"{advice}. {request.label} is streamed, not held by ComfyUI: {hosted.stock.obstacle}.")
    return [*lines, f"Runs on {device}, with weights {HOLDERS['stock' if is_held else 'streamed']}"]
