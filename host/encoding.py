"""What the nodes do that make a CLIP or take one."""

from collections.abc import Mapping
from typing import Any

from ..conditioning import pipeline, view
from ..conditioning.prompts import Controls
from ..configs.recipes import PARTS
from ..engine.stats import measuring
from ..notices import gathering, notify
from ..tokenizers.chunking import Token
from ..tokenizers.reader import Reading
from .actions import Shown, as_text, shown, template_text
from .files import fitting, folders
from .hosted import any_clip
from .native.clip import TriptychCLIP, new_clip
from .pairing.checking import check_combined
from .prompt_weights.tokenizer import RewrittenTokens
from .sockets import Arriving, Unavailable, optional
from .split.splitting import split
from .ui import messages


def combine(
    target: str,
    encoders: Mapping[str, Arriving],
    sockets: Mapping[str, str],
    stand_in: str = "stock",
    template: str = "",
    layer: int = 0,
    max_length: int = 0,
) -> Shown:
    """Join encoders, given by socket, into a CLIP. `sockets` names the node's socket for each part."""
    connected = {socket: encoder for socket in encoders if (encoder := optional(encoders[socket])) is not None}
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


def split_clip(clip: Any) -> Shown:
    with gathering() as notices:
        found = split(clip)
        if not found:
            notify("This CLIP holds no encoder that can be taken out of it.")
    lines = []
    for part, one in found.items():
        content = "cannot be taken out" if isinstance(one, Unavailable) else ", with ".join([one.name, *one.changes])
        lines.append(f"{part}: {content}")
    return shown(lines, *map(found.get, PARTS), notices=notices)


def encode(clip: Any, text: str, controls: Controls) -> Shown:
    if isinstance(clip, TriptychCLIP):
        with measuring() as stats:
            conditioning = clip.encode_from_tokens_scheduled(clip.tokenize(text, triptych_controls=controls))
        usage, notices = stats.usage, stats.notices
    else:
        conditioning, usage, notices = any_clip.encode(clip, text, controls)
    usage, notices = list(dict.fromkeys(usage)), list(dict.fromkeys(notices))  # scheduled hooks encode several times
    return shown(usage, conditioning, as_text(usage, notices), notices=notices)


def inspect(clip: Any, text: str, syntax: str) -> Shown:
    controls = Controls(syntax)
    if isinstance(clip, TriptychCLIP):
        combined = clip.cond_stage_model.pipeline
        readings = combined.read(text, controls, clip.tokenizer_options)
        if isinstance(paired := clip.tokenize(text, True, triptych_controls=controls), RewrittenTokens):
            for key, chunks in paired.items():  # after Triptych Prompt Weights
                readings[key] = Reading([[Token(*pair) for pair in one] for one in chunks], list(chunks[0].notices))
        tokens = view.token_view(combined.encoders, readings)
    else:
        tokens = any_clip.token_view(clip, text, syntax)
    messages.show_on_node(tokens["notices"])
    messages.show_tokens(tokens["encoders"])
    return {"ui": {"triptych_tokens": [tokens]}, "result": (view.as_text(tokens),)}
