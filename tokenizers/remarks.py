"""Notices about embeddings and vocabularies, in the same words for our own tokenizers and for ComfyUI's."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..errors import first_few, quoted
from .embeddings import KEYWORD, Embeddings, Use

_WEIGHTED_NAME = re.compile(r":\d?\.?\d{1,3}$")
_LIKE_A_CONTROL_TOKEN = re.compile(r"<\|\w{1,40}\|>")
_TURN = "<|im_start|>"
WELL_KNOWN_SPECIALS = re.compile(r"<\|endoftext\|>|</s>|<\|eot_id\|>")


def missing_embedding(use: Use) -> str:
    written = f"{quoted(KEYWORD + use.name)} {'is read as text' if use.as_text else 'is left out'}"
    if not use.name:
        return f"Add the embedding's name, with no space. {written}: no name follows it."
    if _WEIGHTED_NAME.search(use.name):
        return f"Write {quoted(f'({KEYWORD}{use.name})', 200)}. {written}: a weight needs brackets."
    return f"Correct the embedding's name, or add its file. {written}: no such file is in the embeddings folder."


def unused_embedding(name: str, fits: Mapping[str, bool], serves_several: bool) -> Iterator[str]:
    """`fits` goes by the encoder's name. A file for one encoder is expected to leave the others out."""
    without = [encoder for encoder in fits if not fits[encoder]]
    if len(without) == len(fits):
        yield (
            f"Use an embedding that was made for this model. The embedding {quoted(name)} fits no connected encoder, "
            "and is left out."
        )
    elif without and serves_several:
        yield f"The embedding {quoted(name)} gives nothing to {' or '.join(without)}. Only the others use it."


def bare_embeddings(text: str, embeddings: Embeddings) -> Iterator[str]:
    for name in embeddings.bare_names(text)[:3]:
        yield f"Write {quoted(KEYWORD + name, 200)} to use the embedding of that name. {quoted(name)} is read as text."


def no_embeddings(text: str, encoder: str) -> Iterator[str]:
    if KEYWORD in text:
        yield f'Remove the embedding. "{KEYWORD}" is read as text: {encoder} takes no embeddings.'


def control_tokens(text: str, *patterns: re.Pattern[str], has_plain_syntax: bool = False) -> Iterator[str]:
    """`has_plain_syntax` says whether Triptych Encode can keep them as text for this encoder."""
    other_way = ", or encode with the Triptych Encode node and its plain syntax" if has_plain_syntax else ""
    if found := sorted({token for pattern in (WELL_KNOWN_SPECIALS, *patterns) for token in pattern.findall(text)}):
        yield (
            f"Remove the control token {first_few(map(quoted, found))}{other_way}. An encoder that knows it does not "
            "read it as text."
        )


def unknown_control_tokens(text: str, is_known: Callable[[str], bool], own_tags: Iterable[str] = ()) -> Iterator[str]:
    written = dict.fromkeys(_LIKE_A_CONTROL_TOKEN.findall(WELL_KNOWN_SPECIALS.sub(" ", text)))
    written |= dict.fromkeys(tag for tag in own_tags if tag in text)
    if unknown := [token for token in list(written)[:32] if not is_known(token)]:
        yield (
            "Check the token's spelling, or update ComfyUI if the model's makers use it. "
            f"{first_few(map(quoted, unknown))} is no control token for this encoder, and is read letter by letter."
        )


def lost_turn(text: str) -> Iterator[str]:
    """For a model whose output is cut before the second turn of a chat, where its own template has the prompt."""
    if text.startswith(f"{_TURN}user") and text.count(_TURN) > 1:
        yield (
            f"Write the prompt alone, with no {quoted(_TURN)}. It is written as a chat, and this model drops a chat's "
            "first turn, so most of the text is lost."
        )


def unreadable(pieces: Iterable[str], encoder: str) -> Iterator[str]:
    if listed := first_few(map(quoted, dict.fromkeys(pieces)), 5):
        yield f"Use English words instead. {encoder} cannot read {listed}: it has no token for that."
