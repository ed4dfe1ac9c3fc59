"""ComfyUI's `clip.tokenizer`, with the attributes that other packs read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...conditioning.bound import NO_IMAGES
from ...conditioning.pipeline import Pipeline
from ...conditioning.prompts import Controls, Tokens, as_tokens, padding_options, reader_for
from ...configs.recipes import Slot
from ...errors import TriptychError
from ...tokenizers.chunking import Chunk, as_pairs
from ...tokenizers.embeddings import Embeddings
from ...tokenizers.reader import Reader
from ...tokenizers.syntax import check_prompt

_UNLIMITED = 99999999  # stock's length for an encoder that has no chunks


class SlotTokenizer:
    """One encoder's. As in stock, it applies no template."""

    def __init__(self, pipeline: Pipeline, slot: Slot) -> None:
        self._pipeline = pipeline
        self._slot = slot = pipeline.encoders[slot.key].slot if slot.key in pipeline.encoders else slot
        self.start_token, self.end_token, self.pad_token = slot.start, slot.end, slot.pad
        self.tokens_start = int(slot.start is not None)
        self.max_length, self.min_length = slot.chunk or _UNLIMITED, slot.min_length
        self.pad_to_max_length = slot.fill_chunks
        self.embedding_key, self.embedding_size = slot.module, slot.width
        self.embedding_directory = list(pipeline.embeddings)

    @property
    def _reader(self) -> Reader:
        reader = reader_for(self._slot, self._pipeline.encoders)
        if reader is None:
            raise TriptychError(
                f"Connect the loader of {self._slot.model}. This node needs {self._slot.model}, which is not connected."
            )
        return reader

    def tokenizer(self, text: str) -> dict[str, list[int]]:
        return {"input_ids": self._reader.vocabulary.wrapped(text)}

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, tokenizer_options: Mapping[str, Any] | None = None, **more: Any
    ) -> list[Chunk]:
        check_prompt(text)
        length, padding = padding_options(self._slot, _with_length(tokenizer_options, more, [self._slot]))
        embeddings = Embeddings(self.embedding_directory)
        reading = self._reader.read(text, _syntax(more), embeddings, min_length=length, min_padding=padding)
        return as_pairs(reading.chunks, return_word_ids, reading.notices)

    def untokenize(self, pairs: Iterable[Sequence[Any]]) -> list[tuple[Sequence[Any], str]]:
        vocabulary = self._reader.vocabulary
        return [(pair, "embedding" if torch.is_tensor(pair[0]) else vocabulary.piece(int(pair[0]))) for pair in pairs]


def _syntax(arguments: Mapping[str, Any]) -> str:
    return "plain" if arguments.get("disable_weights") else "comfy"


def _with_length(options: Mapping[str, Any] | None, arguments: Mapping[str, Any], slots: Iterable[Slot]) -> dict:
    length = arguments.get("min_length")
    return {**(options or {}), **{f"{slot.module}_min_length": length for slot in slots if length is not None}}


class Tokenizer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._slots = (*pipeline.recipe.slots, *pipeline.recipe.idle)
        for slot in self._slots:
            setattr(self, slot.module, SlotTokenizer(pipeline, slot))

    def tokenize_with_weights(self, text: str, return_word_ids: bool = False, **more: Any) -> Tokens:
        if any(more.get(name) is not None and len(more[name]) for name in ("images", "image", "image_embeds")):
            raise TriptychError(NO_IMAGES)
        controls = more.get("triptych_controls") or Controls(_syntax(more))
        options = _with_length(more.get("tokenizer_options"), more, self._slots)
        readings = self._pipeline.read(text, controls, options, more.get("llama_template"))
        return as_tokens(readings, controls, return_word_ids)

    def untokenize(self, pairs: Iterable[Sequence[Any]]) -> list[tuple[Sequence[Any], str]]:
        return getattr(self, self._slots[0].module).untokenize(pairs)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the vocabularies that stock saves with an encoder, such as UMT5's."""
        encoders = self._pipeline.encoders.values()
        held = dict(m.encoder.vocabulary.serialised() for m in encoders if m.slot.saves_vocabulary)
        return {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in held.items()}
