"""The CLIP that Triptych Prompt Weights gives: any CLIP, with a few methods mixed into its class.

Its model and its patcher stay as they are, and get the plain sentence. So a cache below it sees no weights.
"""

import copy
from functools import cache
from typing import Any

from ...errors import TriptychError
from ...notices import guarded, notify
from ...tokenizers.chunking import Chunk
from ..clip.binding import BindingCLIP, adopted
from ..clip.protocols import Clip
from ..hosted.prompts import chunk_lists
from ..ui import messages
from .conditioning import with_weights
from .families import Family
from .tokenizer import RewrittenTokens, WeightedTokenizer, encoder_key, pairs_of


@cache
def _mixed(mixin: type, kind: type) -> type:
    """Return a subclass of the same name, so that code which asks what a CLIP or tokenizer is gets the same answer."""
    return kind if issubclass(kind, mixin) else type(kind.__name__, (mixin, kind), {"plain_class": kind})


def _weighted(clip: Any) -> Any:
    return adopted(_mixed(WeightedCLIP, clip.__class__), clip)


class WeightedCLIP:
    """Is mixed into the class of any CLIP whose tokenizer is a WeightedTokenizer."""

    plain_class: type
    tokenizer: Any

    @property
    def _base(self) -> Any:
        return super()

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return _weighted(self._base.clone(*args, **kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _weighted(copy.deepcopy(adopted(self.plain_class, self), memo))

    def __setattr__(self, name: str, value: Any) -> None:
        """Stay weighted. A hosted CLIP changes its class when a pack gives it another patcher."""
        super().__setattr__(name, value)
        kind: type = type(self)
        object.__setattr__(self, "__class__", _mixed(WeightedCLIP, kind))

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        """Give a language model its instruction as it was typed, with the brackets."""
        typed = tokens.as_typed() if isinstance(tokens, RewrittenTokens) else tokens
        return self._base.generate(typed, *args, **kwargs)

    def _split(self, tokens: Any) -> tuple[Any, Any]:
        """Return the tokens for the encoder, and the chunks that hold our weights, or None if there are none."""
        if not isinstance(self.tokenizer, WeightedTokenizer):  # a pack has put in its own
            return tokens, None
        family, key = self.tokenizer.family, self.tokenizer.weighted_key
        chunks: Any = dict(chunk_lists(tokens)).get(key, [])
        if chunks and isinstance(chunks[0], Chunk) and not isinstance(self, BindingCLIP):  # ours show them themselves
            notices, chunks[0].notices = chunks[0].notices, ()  # once, though one encode method calls the other
            notify(*notices)
            with guarded("showing notices"):
                messages.show_on_node(notices)
        if not any(family.takes(pair[1]) for pair in pairs_of(chunks)):
            return tokens, None
        plain = copy.copy(tokens)  # copies, since controls and notices ride on these
        plain[key] = [copy.copy(chunk) for chunk in chunks]
        for chunk in plain[key]:
            chunk[:] = [(pair[0], 1.0, *pair[2:]) if family.takes(pair[1]) else pair for pair in chunk]
        return plain, chunks

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        plain, chunks = self._split(tokens)
        conditioning = self._base.encode_from_tokens_scheduled(plain, *args, **kwargs)
        if chunks is None:
            return conditioning
        return [with_weights(self.tokenizer.family, chunks, *item) for item in conditioning]

    def encode_from_tokens(self, tokens: Any, return_pooled: Any = False, return_dict: bool = False) -> Any:
        plain, chunks = self._split(tokens)
        if chunks is not None and not return_dict:
            raise TriptychError("Use CLIP Text Encode, or remove the weights. This node cannot pass prompt weights on.")
        entries = self._base.encode_from_tokens(plain, return_pooled=return_pooled, return_dict=return_dict)
        if chunks is None:
            return entries
        rows, entries = with_weights(self.tokenizer.family, chunks, entries["cond"], entries)
        return {**entries, "cond": rows}


def weighted_clip(clip: Clip, family: Family) -> Clip:
    tokenizer: Any = adopted(_mixed(WeightedTokenizer, clip.tokenizer.__class__), clip.tokenizer)
    if replacement := vars(tokenizer).pop("tokenize_with_weights", None):  # a pack's, which would hide ours
        tokenizer.tokenize_plainly = replacement
    tokenizer.family, tokenizer.weighted_key = family, encoder_key(tokenizer.tokenize_plainly(""), family)
    weighted = _weighted(clip.clone())
    weighted.tokenizer = tokenizer
    return weighted
