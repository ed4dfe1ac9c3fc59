"""Text to ids, through SentencePiece or the tokenizers library, and the two vocabularies that ship."""

import gzip
import io
import re
from abc import ABC, abstractmethod
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent / "data"
_CLIP_MERGES = 48894
_CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class Vocabulary(ABC):
    size: int
    start: int | None = None
    end: int | None = None
    pad: int = 0
    unknown: int | None = None
    specials: dict[str, int]  # control tokens, by how they are spelled in a prompt

    @abstractmethod
    def plain(self, text: str) -> list[int]:
        """Ids of text in which nothing is a control token."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it."""

    @abstractmethod
    def shown(self, token: int) -> str:
        """A token as a reader would."""

    @abstractmethod
    def serialised(self) -> tuple[str, bytes]:
        """The name and content of the tensor that keeps this vocabulary inside a model file."""

    def unreadable(self, text: str) -> list[str]:
        """What stands behind each unknown token of the text."""
        return []

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.specials, key=len, reverse=True))) or "(?!)")

    def encode(self, text: str, literal: tuple[int, int] | None = None) -> list[int]:
        """Ids with no start or end token. Control tokens count, except inside the `literal` span."""
        ids, done = [], 0
        for match in self.special_pattern.finditer(text):
            if literal is None or match.end() <= literal[0] or match.start() >= literal[1]:
                ids += [*self.plain(text[done : match.start()]), self.specials[match[0]]]
                done = match.end()
        return ids + self.plain(text[done:])

    def wrapped(self, text: str) -> list[int]:
        return [token for token in (self.start, *self.encode(text), self.end) if token is not None]


class SentencePiece(Vocabulary):
    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = model
        self._processor = SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.size = self._processor.get_piece_size()
        self.end, self.unknown = self._processor.eos_id(), self._processor.unk_id()
        self.pad = max(self._processor.pad_id(), 0)
        self.specials = {}  # as in ComfyUI, the multilingual vocabularies read </s> as text

    def plain(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def piece(self, token: int) -> str:
        if token < self._processor.get_piece_size():
            return self._processor.id_to_piece(token)
        return next((text for text, special in self.specials.items() if special == token), f"<{token}>")

    def shown(self, token: int) -> str:
        return self.piece(token).replace("▁", " ")

    def unreadable(self, text: str) -> list[str]:
        pairs = zip(self.plain(text), self._processor.encode(text, out_type=str), strict=True)
        return [piece for token, piece in pairs if token == self.unknown]

    def serialised(self) -> tuple[str, bytes]:
        return "spiece_model", self.model


class Fast(Vocabulary):
    """Any `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.specials = {token.content: index for index, token in added.items() if token.special}
        self.size = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        around = tokenizer.encode("a")
        self.start = around.ids[0] if around.special_tokens_mask[:1] == [1] else None
        self.end = around.ids[-1] if around.special_tokens_mask[-1:] == [1] else None
        self.unknown = self.specials.get("<unk>")
        pads = (self.specials.get(name) for name in ("<pad>", "<|endoftext|>", "<|end_of_text|>"))
        self.pad = next((pad for pad in pads if pad is not None), 0)

    def plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or f"<{token}>"

    def shown(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False).replace("</w>", " ")

    def unreadable(self, text: str) -> list[str]:
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return [text[a:b] for token, (a, b) in zip(found.ids, found.offsets, strict=True) if token == self.unknown]

    def serialised(self) -> tuple[str, bytes]:
        return "tokenizer_json", self._tokenizer.to_str().encode()


def _field(message: bytes, number: int) -> bytes:
    """A length-delimited protobuf field. ComfyUI has no protobuf, and SD3 should work with nothing more installed."""
    data = io.BytesIO(message)

    def varint() -> int:
        byte = data.read(1) or b"\0"
        return byte[0] & 0x7F | (varint() << 7 if byte[0] & 0x80 else 0)

    while (tag := varint()) & 7 == 2:  # in a SentencePiece model, all such fields come first
        if (value := data.read(varint())) and tag >> 3 == number:
            return value
    return b""


class T5Pieces(SentencePiece):
    """T5's own vocabulary, as ComfyUI applies it: with control tokens, and through the tokenizers library."""

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self.specials = {self.piece(token): token for token in range(3)}
        self.specials |= {f"<extra_id_{n}>": self.size + 99 - n for n in range(100)}
        self.size += 100

    @cached_property
    def _fast(self) -> Fast:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        ids = list(range(self._processor.get_piece_size()))
        # Control pieces get a spelling that no text has, so that `plain` syntax cannot reach them.
        texts = [text + " " * (text in self.specials) for text in self._processor.id_to_piece(ids)]
        tokenizer = Tokenizer(
            models.Unigram(list(zip(texts, self._processor.get_score(ids), strict=True)), self.unknown)
        )
        if charsmap := _field(_field(self.model, 3), 2):  # normalizer_spec.precompiled_charsmap
            tokenizer.normalizer = normalizers.Precompiled(charsmap)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        fast = Fast(tokenizer)
        fast.unknown = self.unknown
        return fast

    @staticmethod
    def _simple(text: str) -> bool:
        """The two libraries differ on rare characters, and on ties in runs of one. SentencePiece starts sooner."""
        return text.isascii() and not re.search(r"(\S)\1\1", text)

    def plain(self, text: str) -> list[int]:
        return super().plain(text) if self._simple(text) else self._fast.plain(text)

    def unreadable(self, text: str) -> list[str]:
        return super().unreadable(text) if self._simple(text) else self._fast.unreadable(text)


class _Clip(Fast):
    def encode(self, text: str, literal: tuple[int, int] | None = None) -> list[int]:
        """CLIP finds its control tokens after lowering the case."""
        return super().encode(re.sub(r"(?ai)<\|(start|end)oftext\|>", lambda match: match[0].lower(), text), literal)


@cache
def t5_vocabulary() -> Vocabulary:
    return T5Pieces((DATA / "spiece.model").read_bytes())


@cache
def clip_vocabulary() -> Vocabulary:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    with gzip.open(DATA / "bpe_simple_vocab_16e6.txt.gz", "rt", encoding="utf-8") as lines:
        merges = [tuple(line.split()) for line in islice(lines, 1, 1 + _CLIP_MERGES)]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), *map("".join, merges)]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    tokenizer = Tokenizer(models.BPE(ids, merges, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), behavior="removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|startoftext|>", "<|endoftext|>"])
    vocabulary = _Clip(tokenizer)
    vocabulary.start, vocabulary.end = len(tokens), len(tokens) + 1
    return vocabulary
