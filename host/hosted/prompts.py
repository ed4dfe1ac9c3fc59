"""Prompts on a CLIP with stock's tokenizer: what its encoders are, and the notices that the prompt gets."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import comfy.sd1_clip
import torch

from ...conditioning.assembly import too_long
from ...configs.known_models import title_of
from ...configs.recipes import RECIPES
from ...engine.values import tensors_in
from ...errors import PromptError, quoted
from ...tokenizers import remarks
from ...tokenizers.embeddings import KEYWORD, Embeddings, Use
from ...tokenizers.lint import examine
from ...tokenizers.shipped import t5_vocabulary
from ...tokenizers.syntax import Segment, parse
from ..clip.protocols import Clip

_OWN_TAGS = {"MiniMaxH3Tokenizer": ("<d>", "</d>")}  # control tokens of an unusual form, which 0.33.0 lacks
_takes_weights: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def chunk_lists(tokens: Any) -> Iterator[tuple[str, list[list[Sequence[Any]]]]]:
    """Yield each encoder's chunks of (token, weight). Some models keep other things among their tokens."""
    for key, chunks in tokens.items() if isinstance(tokens, dict) else ():
        lists = isinstance(chunks, list) and all(isinstance(chunk, list) for chunk in chunks)
        if lists and all(isinstance(pair, tuple) and len(pair) > 1 for chunk in chunks for pair in chunk):
            yield key, chunks


def weights_in(tokens: Any) -> Iterator[float]:
    return (pair[1] for _, chunks in chunk_lists(tokens) for chunk in chunks for pair in chunk)


def takes_weights(tokenizer: Any) -> bool:
    """Return whether it reads (word:1.5) as a weight. Only trying tells, since models turn that off themselves."""
    if tokenizer not in _takes_weights:
        _takes_weights[tokenizer] = 1.5 in weights_in(tokenizer.tokenize_with_weights("(a:1.5)"))
    return _takes_weights[tokenizer]


def tokenizer_of(tokenizer: Any, key: str) -> Any:
    """Return one encoder's own tokenizer, or None."""
    names = (key, f"clip_{key}", getattr(tokenizer, "clip", ""))
    return next((own for name in names if hasattr(own := getattr(tokenizer, name, None), "inv_vocab")), None)


def is_t5(own: Any) -> bool:
    return type(getattr(own, "tokenizer", None)).__name__.startswith("T5Tokenizer") and len(own.inv_vocab) == 32100


def in_comfy_syntax(segments: Iterable[Segment]) -> str:
    """Return the text that stock's tokenizer reads as these segments."""

    def written(segment: Segment) -> str:
        text = segment.text.replace("(", "\\(").replace(")", "\\)")
        return text if segment.weight == 1 else f"({text}:{segment.weight!r})"

    return "".join(map(written, segments))


def check_syntax(tokenizer: Any, text: str) -> None:
    """Refuse at once what would end in a cryptic error inside stock's tokenizer."""
    if takes_weights(tokenizer):
        parse(text, "comfy")
    if text.split()[-1:] == [KEYWORD]:
        raise PromptError(f'Add the name of an embedding, or remove the last word. The prompt ends in "{KEYWORD}".')


def _fits(use: Use, own: Any) -> bool:
    """Return whether the embedding has this encoder's width, by stock's own choice among the file's tensors."""
    vectors = comfy.sd1_clip.load_embed(use.name, own.embedding_directory, own.embedding_size, own.embedding_key)
    return torch.is_tensor(vectors) and vectors.shape[-1] == own.embedding_size


def _embedding_notices(
    own_tokenizers: Mapping[str, Any], text: str, segments: list[Segment], folders: Sequence[str]
) -> Iterator[str]:
    taking = {key: own for key, own in own_tokenizers.items() if own.embedding_directory is not None}
    if not taking:
        yield from remarks.no_embeddings(text, "this model")
        return
    embeddings = Embeddings(folders)
    yield from remarks.bare_embeddings(text, embeddings)
    pieces = (piece for segment in segments for piece in embeddings.split(segment.text))
    for use in dict.fromkeys(piece for piece in pieces if isinstance(piece, Use)):
        if use.path is None:
            yield remarks.missing_embedding(use)
        elif re.search(rf"[^\s()]{re.escape(KEYWORD + use.name)}", text):
            yield f"Put a space before the embedding. {quoted(KEYWORD + use.name)} is not used."
        else:
            fits = {title_of(key): _fits(use, own) for key, own in taking.items()}
            yield from remarks.unused_embedding(use.name, fits, embeddings.serves_several(use.path))


def prompt_notices(clip: Clip, text: str, tokens: Any, folders: Sequence[str], syntax: str = "comfy") -> list[str]:
    if not all(map(math.isfinite, weights_in(tokens))):
        raise PromptError("Use a weight near 1. The prompt has a weight that is not a number, as in (word:nan).")
    weights = takes_weights(clip.tokenizer)
    notices, rest = examine(text, syntax, weights)
    notices += remarks.control_tokens(text)
    own_tokenizers = {key: own for key in used_keys(clip, tokens) if (own := tokenizer_of(clip.tokenizer, key))}
    if own_tokenizers:
        notices += remarks.unknown_control_tokens(
            text,
            lambda token: any(token in own.inv_vocab.values() for own in own_tokenizers.values()),
            _OWN_TAGS.get(type(clip.tokenizer).__name__, ()),
        )
    if "template_end" in inspect.signature(type(clip.cond_stage_model).encode_token_weights).parameters:
        notices += remarks.lost_turn(text)
    if t5 := next((key for key, own in own_tokenizers.items() if is_t5(own)), None):
        words = re.sub(rf"{KEYWORD}\S*", " ", remarks.WELL_KNOWN_SPECIALS.sub(" ", rest))
        notices += remarks.unreadable(t5_vocabulary().unreadable(words), title_of(t5))
    if own_tokenizers:
        notices += _embedding_notices(own_tokenizers, text, parse(text, syntax, weights), folders)
    return notices


def length_notices(tokenizer: object, result: Any) -> list[str]:
    """Return the notice for an SD3 conditioning that has too many rows. `result` is that of a public encode method."""
    if type(tokenizer).__name__ != "SD3Tokenizer":
        return []
    rows = max((tensor.shape[1] for tensor in tensors_in(result) if tensor.ndim == 3), default=0)
    return too_long(RECIPES["sd3"], rows)


def used_keys(clip: Clip, tokens: Any) -> list[str]:
    """Return the keys of the encoders that are there. SD3 and HiDream tokenize for absent ones too."""
    model = clip.cond_stage_model
    keys = [key for key, _ in chunk_lists(tokens)]
    return [key for key in keys if getattr(model, key, getattr(model, f"clip_{key}", model)) is not None]
