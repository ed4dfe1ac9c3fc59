"""Triptych Encode and Triptych Inspect on a CLIP that has stock's tokenizer: a hosted one, or stock's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.sd

from ...conditioning.prompts import NOTHING_IS_ON, UNUSED_MAIN_TEXT, Controls, control_notices
from ...conditioning.view import chunk_view, token_count
from ...configs.known_models import title_of
from ...errors import TriptychError
from ...notices import gathering, notify
from ...tokenizers.chunking import Token
from ...tokenizers.syntax import check_prompt, parse
from ..clip.protocols import Clip
from ..files import folders
from .call import ENCODE
from .clip import HostedCLIP
from .parts import encoders_of, part_of
from .prompts import (
    check_syntax,
    chunk_lists,
    in_comfy_syntax,
    is_t5,
    prompt_notices,
    takes_weights,
    tokenizer_of,
    used_keys,
    weights_in,
)
from .strengths import scaled, scaled_conditioning

_USE_OUR_LOADERS = "load the encoders one by one, and join them with Triptych SD3 or Triptych Combine."


def check_is_clip(clip: object) -> None:
    if not isinstance(clip, comfy.sd.CLIP):
        raise TriptychError(
            "clip is not connected to a text encoder. Connect the CLIP output of a loader that has one."
        )


def _in_comfy_syntax(clip: Clip, text: str, syntax: str) -> str:
    if syntax == "plain" and "embedding:" in text:
        notify('With this CLIP, plain syntax cannot keep "embedding:" as text.')
    if syntax == "comfy" or not takes_weights(clip.tokenizer):
        return text
    segments = parse(text, syntax)
    if any(segment.breaks for segment in segments):
        notify(f"With this CLIP, BREAK is left out and starts no new chunk. For that, {_USE_OUR_LOADERS}")
    return in_comfy_syntax(segments)


def _tokens(clip: Clip, text: str, syntax: str) -> Any:
    """Return the tokens, by stock's own method. The notices are given here, about the text as it was typed."""
    check_prompt(text)
    converted = _in_comfy_syntax(clip, text, syntax)
    check_syntax(clip.tokenizer, converted)
    tokens = comfy.sd.CLIP.tokenize(clip, converted) if isinstance(clip, HostedCLIP) else clip.tokenize(converted)
    notify(*prompt_notices(clip, text, tokens, folders.embeddings(), syntax))
    return tokens


def _encoded(clip: Clip, tokens: Any, strengths: Mapping[str, float]) -> Any:
    """Return the conditioning, with the output of each part multiplied by its strength."""
    encoders = encoders_of(clip.cond_stage_model)
    by_module = {name: strengths[part_of(name)] for name in encoders if strengths.get(part_of(name), 1) != 1}
    if not by_module:
        return clip.encode_from_tokens_scheduled(tokens)
    if len(encoders) == 1:  # so no strength is a new pass, and no model that norms its encoder's output undoes it
        return scaled_conditioning(clip.encode_from_tokens_scheduled(tokens), *by_module.values())
    if any(f"{name}.{ENCODE}" in clip.patcher.object_patches for name in by_module):
        raise TriptychError("Another node has taken over this CLIP's encoders. Set their strengths to 1.")
    if isinstance(clip, HostedCLIP):
        return clip.encode_with_strengths(tokens, by_module)
    with scaled(clip.cond_stage_model, by_module):
        return clip.encode_from_tokens_scheduled(tokens)


def encode(clip: Clip, text: str, controls: Controls) -> tuple[Any, list[str], list[str]]:
    """Return the conditioning, the report's lines, and the notices."""
    check_is_clip(clip)
    with gathering() as notices:
        tokens = _tokens(clip, text, controls.syntax)
        for part, own_text in controls.texts.items():
            keys = [key for key in used_keys(clip, tokens) if part_of(key) == part]
            if not keys:
                notify(f"{part}_text is not used: this CLIP has no such encoder.")
            for key in keys:
                tokens[key] = _tokens(clip, own_text, controls.syntax)[key]
        parts = {part_of(key) for key in used_keys(clip, tokens)}
        if parts and parts <= controls.texts.keys() and text.strip() and text not in controls.texts.values():
            notify(UNUSED_MAIN_TEXT)
        if controls.texts and {"l", "g"} <= tokens.keys():  # they are joined row by row
            count, empty = max(len(tokens["l"]), len(tokens["g"])), _tokens(clip, "", "comfy")
            tokens |= {key: tokens[key] + empty[key] * (count - len(tokens[key])) for key in ("l", "g")}
        if controls.weighting != "comfy" and any(weight != 1 for weight in weights_in(tokens)):
            raise TriptychError(
                f"This CLIP cannot apply the {controls.weighting} weighting. Set weighting to comfy, or "
                f"{_USE_OUR_LOADERS}"
            )
        held = set(map(part_of, encoders_of(clip.cond_stage_model)))
        notify(*control_notices(controls, held))
        if held and not any(controls.strengths.get(part, 1) for part in held):
            notify(NOTHING_IS_ON)
    conditioning = _encoded(clip, tokens, controls.strengths)
    lines = [f"{encoder['name']}: {token_count(encoder)} tokens" for encoder in _shown(clip, tokens)]
    if isinstance(clip, HostedCLIP):
        return conditioning, [*lines, str(clip.stats)], [*notices, *clip.stats.notices]
    return conditioning, lines, notices


class _Spelling:
    """Spells the ids of one of stock's tokenizers, or of an encoder whose tokenizer we cannot find."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def piece(self, token: int) -> str:
        return str(token if self._own is None else self._own.inv_vocab.get(token, token))

    def is_control(self, token: int) -> bool:
        return bool(re.fullmatch(r"<.*(?<!</w)>", self.piece(token)))

    def shown(self, *ids: int) -> str:
        can_decode = hasattr(getattr(self._own, "tokenizer", None), "decode") and not self.is_control(ids[0])
        text = (can_decode and self._own.tokenizer.decode(list(ids))) or self.piece(ids[0])
        return text.replace("▁", " ").replace("</w>", " ")

    def token(self, value: Any, weight: float, *word: int) -> Token:
        if not isinstance(value, int):  # an embedding's vector, or a dict that holds a picture
            return Token(value, float(weight))
        is_unreadable = is_t5(self._own) and self.piece(value) == "<unk>"
        return Token(value, float(weight), int(not self.is_control(value)), "?" if is_unreadable else None)


def _chunk(own: Any, chunk: list[Sequence[Any]]) -> dict[str, Any]:
    """Describe one chunk. Where the padding is the end token, as in CLIP-L, the first is the end."""
    pad, spelling = getattr(own, "pad_token", None), _Spelling(own)
    rows = [row for row, pair in enumerate(chunk) if not (isinstance(pair[0], int) and pair[0] == pad)]
    first, stop = (rows[0], rows[-1] + 1) if rows else (0, 0)
    if own is not None and pad == own.end_token:
        stop += 1
    tokens = [spelling.token(*pair) for pair in chunk[first:stop]]
    return chunk_view(tokens, len(chunk) - len(tokens), getattr(own, "embedding_size", None), spelling)


def _shown(clip: Clip, tokens: Any) -> list[dict[str, Any]]:
    used = used_keys(clip, tokens)
    return [
        {"name": title_of(key), "chunks": [_chunk(tokenizer_of(clip.tokenizer, key), chunk) for chunk in chunks]}
        for key, chunks in chunk_lists(tokens)
        if key in used
    ]


def token_view(clip: Clip, text: str, syntax: str) -> dict[str, Any]:
    """Return each encoder's tokens, in the form of conditioning/view.py."""
    check_is_clip(clip)
    with gathering(logged=False) as notices:
        tokens = _tokens(clip, text, syntax)
    return {"encoders": _shown(clip, tokens), "notices": notices}
