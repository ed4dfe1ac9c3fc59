"""What Triptych Encode and Triptych Inspect do, on any CLIP."""

from typing import Any

from ..conditioning import view
from ..conditioning.prompts import Controls
from ..conditioning.result import Conditioning
from . import messages
from .actions import Shown, as_text, shown
from .hosted import any_clip
from .native.clip import TriptychCLIP


def _encode_native(clip: TriptychCLIP, text: str, controls: Controls) -> tuple[Any, list[str], list[str]]:
    results: list[Conditioning] = []
    clip.cond_stage_model.listener = results.append
    try:
        conditioning = clip.encode_from_tokens_scheduled(clip.tokenize(text, triptych_controls=controls))
    finally:
        clip.cond_stage_model.listener = None
    usage = [line for result in results for line in result.usage]
    return conditioning, usage, [notice for result in results for notice in result.notices]


def encode(clip: Any, text: str, controls: Controls) -> Shown:
    encoding = _encode_native if isinstance(clip, TriptychCLIP) else any_clip.encode
    conditioning, usage, notices = encoding(clip, text, controls)
    usage, notices = list(dict.fromkeys(usage)), list(dict.fromkeys(notices))  # scheduled hooks encode several times
    return shown(usage, conditioning, as_text(usage, notices), notices=notices)


def inspect(clip: Any, text: str, syntax: str) -> Shown:
    controls = Controls(syntax)
    if isinstance(clip, TriptychCLIP):
        combined = clip.cond_stage_model.pipeline
        tokens = view.token_view(combined.encoders, combined.read(text, controls, clip.tokenizer_options))
    else:
        tokens = any_clip.token_view(clip, text, syntax)
    messages.show_on_node(tokens["notices"])
    messages.show_tokens(tokens["encoders"])
    return {"ui": {"triptych_tokens": [tokens]}, "result": (view.as_text(tokens),)}
