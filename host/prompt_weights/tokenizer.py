"""A tokenizer that reads the plain sentence, and then puts each weight on the tokens that spell its words.

ComfyUI's tokenizers do not say where in the text a token lies. So the tokens are spelled out from the vocabulary,
without white space, and each phrase is found in that spelling by counting the characters before it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any

import torch

from ...conditioning.prompts import Controls, Tokens
from ...errors import PromptError, TriptychError, quoted
from ...tokenizers.chunking import Chunk
from ...tokenizers.lint import examine
from ...tokenizers.syntax import Segment, check_prompt, parse
from ..hosted.prompts import chunk_lists, in_comfy_syntax, tokenizer_of
from .families import Family

_CONTROLS = "triptych_controls"  # Triptych Encode passes these to the CLIP of Triptych SD3 and Triptych Combine
_UNSPELLED = re.compile(r"[\s▁ĠĊĉč]|^<unk>$")  # white space as the vocabularies write it, and the unknown token


class RewrittenTokens(Tokens):
    """The tokens of a prompt whose weights were taken out of its text."""

    as_typed: Callable[[], Any]  # tokenizes the text with its brackets


def pairs_of(chunks: Sequence[Sequence[Any]]) -> list[Any]:
    return [pair for chunk in chunks for pair in chunk]


def _spellings(own: Any, chunks: Sequence[Sequence[Any]]) -> Iterator[str]:
    """Yield each token's characters. A picture or an embedding's vector counts as one."""
    for pair in pairs_of(chunks):
        if not isinstance(pair[0], int):
            yield "\0"
        elif pair[0] in (own.start_token, own.end_token, own.pad_token):
            yield ""
        else:
            yield _UNSPELLED.sub("", own.untokenize([pair])[0][1])


def _spelled(own: Any, chunks: Sequence[Sequence[Any]]) -> str:
    return "".join(_spellings(own, chunks))


def _check_embeddings(own: Any, pairs: Sequence[Any]) -> None:
    if any(torch.is_tensor(pair[0]) and pair[0].shape[-1] != own.embedding_size for pair in pairs):
        raise PromptError(
            "Remove the embedding. The prompt has an embedding for another model, which would shift its weights."
        )


def _token_weights(own: Any, chunks: Any, start: int, segments: Sequence[Segment], family: Family) -> dict[int, float]:
    """Return the weights by the index of their tokens. The first segment starts at this character of the spelling."""
    weights: dict[int, float] = {}
    spellings = list(_spellings(own, chunks))
    spelling = "".join(spellings)
    token_at = [index for index, characters in enumerate(spellings) for _ in characters]
    for segment in segments:
        phrase = _spelled(own, own.tokenize_with_weights(in_comfy_syntax([Segment(segment.text)])))
        if family.takes(segment.weight) and segment.text.strip():
            if not phrase or not spelling.startswith(phrase, start):
                raise PromptError(
                    f"Use other words, or remove this weight. {quoted(segment.text)} cannot be weighted: the encoder "
                    "does not read it as a part of the prompt."
                )
            indices = range(token_at[start], token_at[start + len(phrase) - 1] + 1)
            weights |= dict.fromkeys(indices, segment.weight)
        start += len(phrase)
    return weights


def _put_weights(chunks: list[list[Any]], weights: dict[int, float]) -> None:
    places = [(chunk, place) for chunk in chunks for place in range(len(chunk))]
    for index, weight in weights.items():
        chunk, place = places[index]
        chunk[place] = (chunk[place][0], weight, *chunk[place][2:])


def encoder_key(tokens: Any, family: Family) -> str:
    """Return the key of the tokens that become the rows which the diffusion model attends to."""
    keys = [key for key, _ in chunk_lists(tokens) if "t5" in key or not family.has_t5]
    if len(keys) != 1:
        raise TriptychError(f"Check the loader's file and type. This CLIP is not the text encoder of {family.name}.")
    return keys[0]


class WeightedTokenizer:
    """Is mixed into the class of any tokenizer."""

    family: Family
    weighted_key: str

    def tokenize_plainly(self, *args: Any, **kwargs: Any) -> Any:
        base: Any = super()
        return base.tokenize_with_weights(*args, **kwargs)

    def tokenize_with_weights(self, text: Any, return_word_ids: bool = False, **options: Any) -> Any:
        family, key = self.family, self.weighted_key
        tokenize = partial(self.tokenize_plainly, return_word_ids=return_word_ids, **options)
        controls = options.get(_CONTROLS) or Controls()
        if not isinstance(text, str) or options.get("disable_weights") or controls.syntax == "plain":
            return tokenize(text)
        prompt = controls.texts.get("t5" if "t5" in key else "llm", text)
        check_prompt(prompt)
        segments = parse(prompt, controls.syntax)
        if family.has_t5 and not any(family.takes(segment.weight) for segment in segments):
            return tokenize(text)

        in_comfy = {_CONTROLS: replace(controls, syntax="comfy", texts={})} if _CONTROLS in options else {}
        rewritten, plain = self._read(segments, partial(tokenize, **in_comfy))
        # The notices are for the prompt as it was typed, on a model that takes weights.
        stale, _ = examine(plain, "comfy", family.has_t5)
        notices = [notice for notice in getattr(rewritten[key][0], "notices", ()) if notice not in stale]
        rewritten[key][0] = Chunk(rewritten[key][0])
        rewritten[key][0].notices = (*examine(prompt, controls.syntax, True)[0], *notices)

        others_differ = controls.texts or any(segment.breaks for segment in segments)
        tokens = RewrittenTokens({**tokenize(text), key: rewritten[key]} if others_differ else rewritten)
        tokens.controls, tokens.as_typed = controls, partial(tokenize, text)
        return tokens

    def _read(self, segments: Sequence[Segment], tokenize: Callable[[str], Any]) -> tuple[Any, str]:
        """Return the tokens with their weights, and the text that they are of. It has only ComfyUI's own weights."""
        family, key = self.family, self.weighted_key
        kept = [replace(segment, weight=1.0) if family.takes(segment.weight) else segment for segment in segments]
        tokens = tokenize(plain := in_comfy_syntax(kept))
        ours = [index for index, segment in enumerate(segments) if family.takes(segment.weight)]
        if not ours:
            return tokens, plain
        own = getattr(self, key, None) or tokenizer_of(self, key)
        _check_embeddings(own, pairs_of(tokens[key]))
        # The template may hold the prompt's words too. So two texts are tokenized that part where the weights start.
        before = in_comfy_syntax(kept[: ours[0]])
        start = len(commonprefix([_spelled(own, tokenize(before + letter)[key]) for letter in "ab"]))
        _put_weights(tokens[key], _token_weights(own, tokens[key], start, segments[ours[0] : ours[-1] + 1], family))
        return tokens, plain
