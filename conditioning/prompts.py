"""One prompt as every slot of a target reads it, in the shape of ComfyUI's token dict."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..configs.recipes import PARTS, Recipe, Slot
from ..encoders.encoder import MAX_ROWS
from ..errors import TriptychError, check_choice, finite, quoted
from ..tokenizers.chunking import Chunk, Token, as_pairs, into_chunks
from ..tokenizers.embeddings import Embeddings
from ..tokenizers.reader import Reader, Reading
from ..tokenizers.remarks import unused_embedding
from ..tokenizers.shipped import clip_vocabulary, t5_vocabulary
from ..tokenizers.syntax import SYNTAXES, check_prompt
from .bound import BoundEncoder
from .weighting import WEIGHTINGS

UNUSED_MAIN_TEXT = "The main text is not used: every encoder has a text of its own."
NOTHING_IS_ON = "No encoder is connected or turned on, so the conditioning is zeros and the prompt is unread."


@dataclass(frozen=True)
class Controls:
    """What a user may set for one prompt. Texts and strengths go by part: clip_l, clip_g, t5, llm."""

    syntax: str = "comfy"
    weighting: str = "comfy"
    texts: Mapping[str, str] = field(default_factory=dict)
    strengths: Mapping[str, float] = field(default_factory=dict)
    max_length: int | None = None

    def __post_init__(self) -> None:
        check_choice("syntax", self.syntax, SYNTAXES)
        check_choice("weighting", self.weighting, WEIGHTINGS)
        for part in (*self.texts, *self.strengths):
            check_choice("encoder", part, PARTS)
        strengths = {part: finite(value, f"The strength of {part}") for part, value in self.strengths.items()}
        object.__setattr__(self, "strengths", strengths)
        if self.max_length is not None and (not isinstance(self.max_length, int) or self.max_length < 1):
            raise TriptychError(f"max_length is {quoted(self.max_length)}. It must be a whole number above 0.")


class Tokens(dict[str, list[Chunk]]):
    """The controls ride along, since ComfyUI passes nothing but the tokens from tokenize to encode."""

    controls = Controls()


def reader_for(slot: Slot, encoders: Mapping[str, BoundEncoder]) -> Reader | None:
    """Stock's nodes also expect the tokens of absent encoders. No vocabulary ships for an absent LLM."""
    if slot.key in encoders:
        return encoders[slot.key].reader
    if slot.part == "llm":
        return None
    return Reader(slot, t5_vocabulary() if slot.part == "t5" else clip_vocabulary(), str(slot.model), slot.width)


def padding_options(slot: Slot, options: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The minimum length and padding that T5TokenizerOptions sets."""
    length, padding = (options.get(f"{slot.module}_min_{name}") for name in ("length", "padding"))
    if max(length or 0, padding or 0) > MAX_ROWS:
        raise TriptychError(f"The minimum length and padding of {slot.module} have a limit of {MAX_ROWS:,}.")
    return length, padding


def _even_out(
    slots: list[Slot], used: Collection[str], encoders: Mapping[str, BoundEncoder], readings: dict[str, Reading]
) -> None:
    """Outputs that lie side by side are cut to the shorter. So that one gets empty chunks, as in stock's SDXL node."""
    rows = {slot.key: [token for chunk in readings[slot.key].chunks for token in chunk] for slot in slots}
    words = [row for key in rows if key in used for row, token in enumerate(rows[key], 1) if token.word]
    for slot in slots:
        (empty,) = into_chunks([], encoders[slot.key].slot if slot.key in encoders else slot, slot.min_length, 0)
        lacking = max(words, default=0) - len(rows[slot.key])
        readings[slot.key].chunks += [empty] * math.ceil(lacking / len(empty))


def _embedding_notices(encoders: Mapping[str, BoundEncoder], readings: Mapping[str, Reading]) -> Iterator[str]:
    for name in dict.fromkeys(name for key in encoders for name in readings[key].fitting):
        asked = [key for key in encoders if name in readings[key].fitting]
        fits = {encoders[key].encoder.name: readings[key].fitting[name] for key in asked}
        yield from unused_embedding(name, fits, any(name in readings[key].for_several for key in asked))


def control_notices(controls: Controls, parts: Collection[str]) -> Iterator[str]:
    """Yield notices on a text that only looks empty, and on a strength for none of the encoders in `parts`."""
    for part, own in controls.texts.items():
        if part in parts and own and not any(letter.isprintable() and not letter.isspace() for letter in own):
            yield f"{part}_text holds only spaces, so {part} gets an empty prompt. Clear it to use the main text."
    for part, strength in controls.strengths.items():
        if part not in parts and strength != 1:
            yield f"{part}_strength is not used: this CLIP has no such encoder."


def _unread_text_notices(
    text: str, controls: Controls, used: Mapping[str, BoundEncoder], readings: Mapping[str, Reading]
) -> Iterator[str]:
    parts = {bound.slot.part: key for key, bound in used.items()}
    for part, own in controls.texts.items():
        subject = f"The text for {part} ({part}_text)"
        if part not in parts and own.strip():
            yield f"{subject} is not used: no such encoder is connected, or its strength is 0."
        elif part in parts and not used[parts[part]].needs_rows and len(chunks := readings[parts[part]].chunks) > 1:
            yield f"{subject} is cut: this model reads only its first {len(chunks[0])} tokens. Shorten it."
    if parts and parts.keys() <= controls.texts.keys() and text.strip() and text not in controls.texts.values():
        yield UNUSED_MAIN_TEXT


def read_prompt(
    recipe: Recipe,
    encoders: Mapping[str, BoundEncoder],
    text: str,
    controls: Controls,
    folders: Sequence[str | os.PathLike[str]],
    options: Mapping[str, Any],
    template: str | None = None,
) -> dict[str, Reading]:
    """`template` is one that a ComfyUI node passes in place of the slot's."""
    embeddings, readings = Embeddings(folders), {}
    for own in (text, *controls.texts.values()):
        check_prompt(own)
    for slot in (*recipe.slots, *recipe.idle):
        reader = reader_for(slot, encoders)
        if reader is None:
            readings[slot.key] = Reading([[Token(slot.start or slot.pad)]])
            continue
        in_force = reader.slot.template and (template or reader.slot.template)
        own, padding = controls.texts.get(slot.part, text), padding_options(slot, options)
        readings[slot.key] = reader.read(own, controls.syntax, embeddings, in_force, controls.max_length, *padding)
    used = {key: bound for key, bound in encoders.items() if controls.strengths.get(bound.slot.part, 1.0)}
    for keys in recipe.cond:
        if len(keys) > 1 and any(slot.part in controls.texts for slot in recipe.slots if slot.key in keys):
            _even_out([slot for slot in recipe.slots if slot.key in keys], used, encoders, readings)
    shared = [*_embedding_notices(encoders, readings), *_unread_text_notices(text, controls, used, readings)]
    shared += control_notices(controls, [bound.slot.part for bound in encoders.values()])
    for key in encoders:
        readings[key].notices += shared
    return readings


def as_tokens(readings: Mapping[str, Reading], controls: Controls, word_ids: bool = False) -> Tokens:
    tokens = Tokens({key: as_pairs(reading.chunks, word_ids, reading.notices) for key, reading in readings.items()})
    tokens.controls = controls
    return tokens
