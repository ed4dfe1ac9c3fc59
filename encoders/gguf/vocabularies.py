"""The vocabularies that stock wants inside a file, rebuilt from a GGUF's lists of tokens."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import TriptychError
from ...tokenizers.gguf_vocabulary import PREFIX, entries, sentencepiece_model
from ...tokenizers.spiece import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from ...weights.bundle import Bundle

_GEMMA_CONTROL = 4  # its first tokens: pad, end, start and unknown
_TEKKEN_TOKENS = 131_072


def _gemma_spiece(metadata: Mapping[str, Any]) -> bytes:
    """The converter marks <start_of_turn> and its like as control tokens, which SentencePiece would never give."""
    kinds = [
        USER_DEFINED if kind == CONTROL and index >= _GEMMA_CONTROL else kind
        for index, kind in enumerate(entries(metadata)["token_type"].tolist())
    ]
    return sentencepiece_model({PREFIX + "add_space_prefix": False, **metadata, PREFIX + "token_type": np.array(kinds)})


def _gemma4_json(metadata: Mapping[str, Any]) -> bytes:
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

    ggml = entries(metadata)
    tokens = ggml["tokens"].tolist()
    merges = [tuple(merge.split(" ")) for merge in ggml["merges"].tolist()]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    marked = zip(tokens, ggml["token_type"].tolist(), strict=True)
    special = [token for token, kind in marked if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return tokenizer.to_str().encode()


def _byte_of_letter() -> dict[str, int]:
    """GPT-2's alphabet: a printable byte stands for itself, and the others take the letters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


def tekken(tokens: Sequence[str], first_word: int) -> bytes:
    """Mistral's tekken.json: the control tokens, and then the words in the order of their merges."""
    alphabet = _byte_of_letter()
    words = (base64.b64encode(bytes(alphabet[letter] for letter in token)).decode() for token in tokens[first_word:])
    data = {
        "config": {"default_num_special_tokens": first_word, "default_vocab_size": len(tokens)},
        "vocab": [{"rank": rank, "token_bytes": word} for rank, word in enumerate(words)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(tokens[:first_word])],
    }
    return json.dumps(data).encode()


def _tekken(metadata: Mapping[str, Any]) -> bytes:
    ggml = entries(metadata)
    return tekken(ggml["tokens"].tolist(), ggml["token_type"].tolist().index(NORMAL))


def _wanted(bundle: Bundle, architecture: str) -> tuple[str, str, Callable[[Mapping[str, Any]], bytes]] | None:
    """Stock's name for the vocabulary, llama.cpp's for its kind, and its maker. Stock has Llama's and Qwen's itself."""
    if architecture == "gemma4":
        return "tokenizer_json", "gemma4", _gemma4_json
    if architecture.startswith("gemma"):
        return "spiece_model", "llama", _gemma_spiece
    table = bundle.tensors.get("token_embd.weight")
    if bundle.metadata.get(PREFIX + "pre") == "tekken" or (table is not None and table.shape[:1] == (_TEKKEN_TOKENS,)):
        return "tekken_model", "gpt2", _tekken
    return None


def vocabularies(bundle: Bundle, architecture: str) -> dict[str, bytes]:
    if (wanted := _wanted(bundle, architecture)) is None:
        return {}
    name, kind, make = wanted
    unusable = TriptychError(
        f"{bundle.label} holds no vocabulary from which ComfyUI's {name} can be rebuilt. "
        "Use a GGUF that llama.cpp made from the model's original files."
    )
    if str(bundle.metadata.get(PREFIX + "model")) != kind:
        raise unusable
    try:
        return {name: make(bundle.metadata)}
    except Exception as error:  # tokenizers raises the bare class
        raise unusable from error
