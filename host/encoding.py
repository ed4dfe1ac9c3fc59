"""What the nodes do that make a CLIP or take one."""

from collections.abc import Mapping
from typing import Any

from ..conditioning import pipeline, view
from ..conditioning.prompts import Controls
from ..conditioning.result import Conditioning
from ..encoders.encoder import Encoder
from ..notices import gathering, notify
from .actions import Shown, as_text, shown, template_text
from .files import fitting, folders
from .hosted import any_clip
from .native.clip import TriptychCLIP, new_clip
from .native.skeleton import listener
from .pairing.checking import check_combined
from .ui import messages


def combine(
    target: str,
    encoders: Mapping[str, Encoder | None],
    sockets: Mapping[str, str],
    stand_in: str = "stock",
    template: str = "",
    layer: int = 0,
    max_length: int = 0,
) -> Shown:
    """`encoders` goes by socket, and `sockets` names the node's socket for each part."""
    connected = {socket: encoder for socket, encoder in encoders.items() if encoder is not None}
    fitting.check_sockets(connected, sockets)
    combined = pipeline.combine(
        target,
        *connected.values(),
        template=template_text(template),
        layer=layer or None,
        max_length=max_length or None,
        stand_in=stand_in,
        embeddings=folders.embeddings(),
    )
    names = ", ".join(bound.encoder.name for bound in combined.encoders.values())
    with gathering() as notices:
        if not connected:
            notify("No encoder is connected, so no prompt is read. Connect a Triptych loader.")
        check_combined(target, connected)
    return shown([f"{target}: {names or 'no encoder'}"], new_clip(combined), notices=notices)


def _encode_native(clip: TriptychCLIP, text: str, controls: Controls) -> tuple[Any, list[str], list[str]]:
    results: list[Conditioning] = []
    token = listener.set(results.append)
    try:
        conditioning = clip.encode_from_tokens_scheduled(clip.tokenize(text, triptych_controls=controls))
    finally:
        listener.reset(token)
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
