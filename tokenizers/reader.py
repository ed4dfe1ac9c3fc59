"""How one encoder reads a prompt: syntax, vocabulary, embeddings and chunks, with notices on the way."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..configs.recipes import Slot
from ..errors import PromptError
from . import remarks
from .chunking import Group, Token, into_chunks
from .embeddings import Embeddings, Use
from .lint import examine
from .syntax import Segment, parse, split_template
from .vocabulary import Vocabulary

MAX_TOKENS = 8192
_BEFORE_KEYWORD = re.compile(r"(?<=\s)(?=embedding:)")


def shared_start(first: Sequence[object], second: Sequence[int]) -> int:
    """How many ids two sequences have in common at their start."""
    same = [isinstance(a, int) and a == b for a, b in zip(first, second, strict=False)]
    return [*same, False].index(False)


@dataclass
class Reading:
    chunks: list[list[Token]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    fitting: dict[str, bool] = field(default_factory=dict)  # for each embedding, whether it has the encoder's width
    for_several: set[str] = field(default_factory=set)  # the embeddings with vectors for several encoders


@dataclass(frozen=True)
class Reader:
    slot: Slot
    vocabulary: Vocabulary
    name: str  # the encoder's, for notices
    width: int

    def _words(self, text: str, segment: Segment) -> Group:
        ids = self.vocabulary.encode(text, segment.literal)
        unknown = self.vocabulary.unknown
        unreadable = iter(self.vocabulary.unreadable(text) if unknown in ids else ())
        return Group([Token(i, segment.weight, label=next(unreadable, None) if i == unknown else None) for i in ids])

    def _embedding(self, use: Use, weight: float, embeddings: Embeddings, reading: Reading) -> list[Group]:
        if use.path is None:
            reading.notices.append(remarks.missing_embedding(use))
            return []
        vectors = embeddings.vectors(use.path, self.slot.module, self.slot.part, self.width)
        if embeddings.serves_several(use.path):
            reading.for_several.add(use.name)
        reading.fitting[use.name] = vectors.shape[1] == self.width
        return [Group([Token(vector, weight, label=use.name) for vector in vectors[: MAX_TOKENS + 1]])]

    def _groups(self, segments: list[Segment], embeddings: Embeddings, reading: Reading) -> list[Group]:
        groups, count = [], 0
        for segment in segments:
            if segment.breaks:
                groups.append(Group([], breaks=True))
            pieces: Iterable[str | Use] = [segment.text]
            if segment.literal is None:  # ComfyUI cuts the text at the keyword even where it takes no embeddings
                pieces = (embeddings.split if self.slot.embeddings else _BEFORE_KEYWORD.split)(segment.text)
            for piece in pieces:
                if isinstance(piece, str):
                    new = [self._words(piece, segment)]
                else:
                    new = self._embedding(piece, segment.weight, embeddings, reading)
                groups += new
                count += sum(len(group.tokens) for group in new)
                if count > 16 * MAX_TOKENS:  # past any use, even if max_length cuts it
                    raise self._too_long()
        return groups

    def _too_long(self) -> PromptError:
        return PromptError(f"Shorten the prompt. It is past the limit of {MAX_TOKENS:,} tokens for {self.name}.")

    def _cut(self, groups: list[Group], max_length: int, template: str | None, reading: Reading) -> None:
        """`max_length` counts the prompt's tokens and the start and end tokens, but not a template's."""
        ids = [token.id for group in groups for token in group.tokens]
        before, after = map(self.vocabulary.encode, split_template(template)) if template else ([], [])
        first, stop = shared_start(ids, before), len(ids) - shared_start(ids[::-1], after[::-1])
        room = max(0, max_length - (self.slot.start is not None) - (self.slot.end is not None))
        if stop - first > room:
            lost = stop - first - room
            reading.notices.append(f"max_length is {max_length}, so {self.name} does not read the last {lost} tokens.")
            positions = iter(range(len(ids)))
            for group in groups:
                group.tokens = [token for token in group.tokens if not first + room <= next(positions) < stop]

    def _remarks(self, text: str, syntax: str, groups: list[Group], embeddings: Embeddings) -> list[str]:
        notices, rest = examine(text, syntax, self.slot.weights)
        if syntax != "plain":
            notices += remarks.control_tokens(text, self.vocabulary.special_pattern, has_plain_syntax=True)
            if self.slot.own_turns and self.slot.crop:
                notices += remarks.lost_turn(text)
            rest = remarks.WELL_KNOWN_SPECIALS.sub(" ", rest)
            if self.slot.embeddings:
                notices += remarks.bare_embeddings(text, embeddings)
            else:
                notices += remarks.no_embeddings(text, self.name)
        labels = dict.fromkeys(t.label for group in groups for t in group.tokens if t.label and isinstance(t.id, int))
        # The < of <lora:x:1> is unknown to T5 too, but that mistake already has its notice.
        return [
            *notices,
            *remarks.unreadable((label for label in labels if label in rest or label not in text), self.name),
        ]

    def read(
        self,
        text: str,
        syntax: str,
        embeddings: Embeddings,
        template: str | None = None,
        max_length: int | None = None,
        min_length: int | None = None,
        min_padding: int | None = None,
    ) -> Reading:
        slot, reading = self.slot, Reading()
        if syntax != "plain" and text.startswith(slot.own_turns):
            template = None
        groups = self._groups(parse(text, syntax, slot.weights, template), embeddings, reading)
        if max_length is not None:
            self._cut(groups, max_length, template, reading)
        if sum(len(group.tokens) for group in groups) > MAX_TOKENS:
            raise self._too_long()
        reading.notices += self._remarks(text, syntax, groups, embeddings)
        comma = self.vocabulary.encode(",")[0] if syntax == "a1111" and slot.fill_chunks else None
        min_length = slot.min_length if min_length is None else min_length
        chunks = into_chunks(groups, slot, min_length, min_padding or 0, comma)
        if len(chunks) > 1 and sum(map(len, chunks)) > 2 * MAX_TOKENS:  # many BREAKs
            raise self._too_long()
        if slot.first_chunk_only and len(chunks) > 1:
            reading.notices.append(f"For this model {self.name} reads only the first {len(chunks[0])} tokens.")
        reading.chunks = chunks[:1] if slot.first_chunk_only else chunks
        return reading
