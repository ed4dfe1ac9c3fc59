"""From groups of tokens to the chunks that an encoder reads, by ComfyUI's rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..configs.recipes import Slot

KEPT_WHOLE = 8  # a shorter group moves to the next chunk instead of being split


class Token(NamedTuple):
    id: int | torch.Tensor  # a tensor is a textual inversion's vector
    weight: float = 1.0
    word: int = 0  # 0 for start, end and padding
    label: str | None = None  # an embedding's name, or the text behind an unknown token


@dataclass
class Group:
    tokens: list[Token]
    breaks: bool = False


class Chunk(list[tuple[Any, ...]]):
    """ComfyUI's list of (token, weight[, word id]). The notices ride along, to be given if it is encoded."""

    notices: tuple[str, ...] = ()


def as_pairs(chunks: Iterable[list[Token]], word_ids: bool, notices: Iterable[str]) -> list[Chunk]:
    paired = [Chunk(token[: 2 + word_ids] for token in chunk) for chunk in chunks]
    paired[0].notices = tuple(notices)
    return paired


def into_chunks(groups: Iterable[Group], slot: Slot, min_length: int, min_padding: int) -> list[list[Token]]:
    start, end = ([] if token is None else [Token(token)] for token in (slot.start, slot.end))
    bodies: list[list[Token]] = [[]]
    for word, group in enumerate(groups, 1):
        rest = [token._replace(word=word) for token in group.tokens]
        if slot.chunk is None:
            bodies[-1] += rest
            continue
        size = slot.chunk - len(start) - len(end)
        if group.breaks and not slot.first_chunk_only:
            bodies.append([])
        while len(rest) > (room := size - len(bodies[-1])):
            if len(group.tokens) >= KEPT_WHOLE or not bodies[-1]:
                bodies[-1] += rest[:room]
                rest = rest[room:]
            bodies.append([])
        bodies[-1] += rest
    chunks = [start + body + end for body in bodies]
    chunks[-1] += [Token(slot.pad)] * min_padding
    for chunk in chunks:
        length = max((slot.chunk or 0) * slot.fill_chunks, min_length if chunk is chunks[-1] else 0)
        chunk += [Token(slot.pad)] * (length - len(chunk))
    return chunks
