"""Prompts of a fixed or limited length, as `pad_to` and the conventions other than ComfyUI's need them."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..configs.recipes import Recipe, Slot
from ..encoders.encoder import MAX_ROWS
from ..errors import TriptychError, missing_package, quoted
from ..tokenizers.chunking import Chunk, Group, Token
from ..tokenizers.embeddings import Embeddings
from ..tokenizers.reader import Reader, Reading, shared_start
from ..tokenizers.syntax import Segment, split_template


def padded_to(slot: Slot, recipe: Recipe, rows: int) -> Slot:
    """The slot with that many rows. Beside a T5 or a language model, which has them, a CLIP reads one chunk."""
    if not isinstance(rows, int) or not 2 <= rows <= MAX_ROWS // 2:
        raise TriptychError(f"pad_to is {quoted(rows)}. It must be a whole number from 2 to {MAX_ROWS // 2:,}.")
    if slot.fill_chunks and slot.chunk:
        if not all(other.fill_chunks for other in recipe.slots):
            return replace(slot, chunks=1)
        if rows % slot.chunk:
            raise TriptychError(f"CLIP reads chunks of {slot.chunk} rows, so pad_to must be a multiple of that.")
        return replace(slot, chunks=rows // slot.chunk)
    if slot.part.startswith("clip") and slot.chunk and rows > slot.chunk:
        raise TriptychError(f"This CLIP has {slot.chunk} positions, so pad_to cannot be more.")
    slot = replace(slot, limit=rows, chunk=None, first_chunk_only=False, mask_output=slot.mask_output and "always")
    if slot.part == "llm" and slot.min_length == 1:  # later rows change no earlier one, so zeros will do
        return replace(slot, zero_filled=True, mask_output="always")
    return replace(slot, min_length=rows, masked=slot.masked or (slot.model is None and slot.part == "t5"))


def even_out(prompts: Sequence[Mapping[str, list[Chunk]]], recipe: Recipe, empty: Mapping[str, list[Chunk]]) -> None:
    """Pad these prompts' tokens to the longest: a CLIP's with the `empty` prompt's chunk, and others with pads."""
    for slot in filter(recipe.needs_rows, recipe.slots):
        all_chunks = [prompt[slot.key] for prompt in prompts]
        count, rows = max(map(len, all_chunks)), max(len(chunks[-1]) for chunks in all_chunks)
        for chunks in all_chunks:
            chunks[-1] += [(slot.pad, 1.0)] * (rows - len(chunks[-1]))
            chunks += empty[slot.key][:1] * (count - len(chunks))


def _cleaned(text: str, cleaning: str | None) -> str:
    if cleaning is None:
        return text
    try:
        import ftfy
    except ImportError as error:
        raise missing_package(error, "requirements-cli.txt") from error
    text = ftfy.fix_text(text)
    return " ".join(html.unescape(html.unescape(text)).split()) if cleaning == "wan" else text


def _windows(chunks: list[list[Token]], slot: Slot) -> list[list[Token]]:
    """sd-scripts cuts one padded row of ids into chunks, so a chunk may hold the end token twice, or not last."""
    assert slot.start is not None and slot.end is not None
    start, end, pad, size = Token(slot.start), Token(slot.end), Token(slot.pad), len(chunks[0]) - 2
    ids = [token for chunk in chunks for token in chunk if token.word] + [end]
    ids += [pad] * (len(chunks) * size + 1 - len(ids))
    windows = [[start, *ids[at : at + size], ids[-1]] for at in range(0, len(chunks) * size, size)]
    for window in windows:
        if window[-2].id not in (end.id, pad.id):
            window[-1] = end
        if window[1].id == pad.id:
            window[1] = end
    return windows


@dataclass(frozen=True)
class LimitedReader(Reader):
    """Reads as Reader does, then cuts and pads to what the slot says."""

    kept_rows: Callable[[Sequence[object]], slice] = lambda ids: slice(None)
    needs_rows: bool = True

    def _words(self, text: str, segment: Segment) -> Group:
        if self.slot.transformers_rules and segment.literal is not None:
            segment = replace(segment, literal=(0, 0))  # its tokenizers find control tokens anywhere
        first, *rest = text.split(self.slot.pad_text) if self.slot.pad_text else [text]
        group = super()._words(first, segment)
        for piece in rest:
            group.tokens += [Token(self.slot.pad, segment.weight), *super()._words(piece, segment).tokens]
        return group

    def read(self, text: str, syntax: str, embeddings: Embeddings, template: str | None = None, *more: Any) -> Reading:
        reading = super().read(_cleaned(text, self.slot.cleaning), syntax, embeddings, template, *more)
        lost = self._fit_chunks(reading) if self.slot.chunks else self._fit_rows(reading, template)
        if lost and self.needs_rows:
            reading.notices.append(f"The prompt is too long, so {self.name} does not read its last {lost} tokens.")
        return reading

    def _fit_chunks(self, reading: Reading) -> int:
        slot, count = self.slot, self.slot.chunks or 1
        assert slot.start is not None and slot.end is not None and slot.chunk is not None
        empty = [Token(slot.start), Token(slot.end), *[Token(slot.pad)] * (slot.chunk - 2)]
        kept, cut = reading.chunks[:count], reading.chunks[count:]
        kept += [list(empty) for _ in range(count - len(kept))]
        reading.chunks = _windows(kept, slot) if slot.windows and count > 1 else kept
        return sum(1 for chunk in cut for token in chunk if token.word)

    def _fit_rows(self, reading: Reading, template: str | None) -> int:
        slot, (chunk,) = self.slot, reading.chunks
        words = [row for row, token in enumerate(chunk) if token.word]
        if not words or slot.limit is None:
            return 0
        stop = words[-1] + 1
        tokens = chunk[: stop + (0 if slot.end is None else 1)]  # without padding
        ids = [token.id for token in tokens]
        lost = len(ids[self.kept_rows(ids)]) - slot.limit
        if lost <= 0:
            return 0
        first = words[0]
        if template:
            before, after = map(self.vocabulary.encode, split_template(template))
            first += shared_start(ids[first:], before)
            if slot.keeps_template_end or not slot.transformers_rules:
                stop -= shared_start(ids[:stop][::-1], after[::-1])
        if stop - lost <= first:
            raise TriptychError(f"{slot.limit} rows leave {self.name} no room for a prompt. Give a larger pad_to.")
        reading.chunks = [tokens[: stop - lost] + tokens[stop:]]
        return lost
