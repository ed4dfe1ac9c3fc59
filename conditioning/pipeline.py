"""Encoders combined for a target: tokenize, cache, encode, weight, assemble."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import Any

import torch.nn.functional as F

from ..configs.recipes import Recipe, Slot
from ..encoders.encoder import Encoder, Source
from ..engine.runtime import Runtime
from ..engine.stats import CallStats
from ..errors import NotFiniteError, PromptError, TriptychError, check_choice, clip_skip_advice
from ..model_management import release_freed_memory
from ..notices import gathering, notify
from ..tokenizers.reader import Reading
from .assembly import assemble, zero_output
from .bound import BoundEncoder, Pairs
from .for_diffusers import diffusers_arguments
from .lengths import even_out
from .prompts import NOTHING_IS_ON, READ_AS_PLAIN, Controls, Tokens, as_tokens, read_prompt, same_tokens
from .result import Conditioning
from .slots import clip_skip_layers, fill_slots, resolve_template
from .weighting import EncoderOutput, encode_prompts

STAND_INS = ("stock", "zeros", "empty")
BATCH_ROWS = 1536  # for the widest encoder; enough to hide the cost of fetching the weights
TokenDict = Mapping[str, Sequence[Pairs]]


class _Default(str):
    """An argument's default, as opposed to the same text from the caller."""


_PLAIN_BY_DEFAULT = _Default("plain")
_MAY_BE_SYNTAX = re.compile(r"[][()<]|embedding:")


@dataclass(frozen=True)
class Overrides:
    """What a host's other nodes may change about an encode."""

    layers: Mapping[str, int | None] = field(default_factory=dict)  # clip skip, by the slot's key
    projected: bool | None = None
    # Other nodes' own ways of weighting, by the slot's key.
    replaced: Mapping[str, Callable[[Sequence[Pairs]], EncoderOutput]] = field(default_factory=dict)


def _usage(bound: BoundEncoder, chunks: Sequence[Pairs], stats: CallStats) -> str:
    pad, end = bound.slot.pad, bound.slot.end
    tokens = sum(not isinstance(pair[0], int) or pair[0] != pad for chunk in chunks for pair in chunk)
    tokens += len(chunks) * (pad == end)
    cost = f"{stats.named_arithmetic}, {stats.seconds:.2f} s" if stats.passes else "cache hit"
    return (
        f"{bound.encoder.name}: {tokens} tokens in {len(chunks)} chunk{'s' * (len(chunks) != 1)}, {stats.device}, "
        f"{bound.encoder.checkpoint.stored_as} weights, {cost}"
    )


def _finished(bound: BoundEncoder, chunks: Sequence[Pairs], output: EncoderOutput, strength: float) -> EncoderOutput:
    kept = bound.kept_rows([pair[0] for pair in chunks[0]]) if chunks else slice(None)
    slot, pooled = bound.slot, None if output.pooled is None else output.pooled * strength
    hidden = None if output.hidden is None else output.hidden[..., kept, :] * strength
    mask = None if output.mask is None else output.mask[:, kept]
    if hidden is not None and mask is not None:
        if slot.open_pads:
            mask = F.pad(mask, (slot.open_pads, -slot.open_pads), value=1)
        if slot.zero_filled and slot.limit:
            missing = slot.limit - mask.shape[1]
            hidden, mask = F.pad(hidden, (0, 0, 0, missing)), F.pad(mask, (0, missing))
    return EncoderOutput(hidden, pooled, mask, output.notices)


@contextmanager
def _advising_clip_skip(bound: BoundEncoder) -> Iterator[None]:
    """Some merged models have NaN in CLIP's last blocks, and were always run with a clip skip that leaves those out."""
    try:
        yield
    except NotFiniteError as error:
        slot, found = bound.slot, re.fullmatch(r"block ([1-9]\d*)", error.stage)
        if found is None or slot.part != "clip_l" or slot.pooled not in (None, "optional"):
            raise
        label, depth = bound.encoder.checkpoint.bundle.label, bound.encoder.architecture.depth
        raise TriptychError(clip_skip_advice(label, int(found[1]), depth)) from error


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Encoders that were combined for one diffusion model, as `combine` returns them. Threads may share one.

    >>> sd3 = triptych.combine("sd3", clip_l, clip_g, t5)
    >>> sd3
    <Pipeline for sd3: CLIP-L, CLIP-G, T5-XXL>
    >>> sd3.encode("a red fox").cond.shape
    torch.Size([1, 154, 4096])
    """

    recipe: Recipe
    encoders: dict[str, BoundEncoder]
    stand_in: str = "stock"
    max_length: int | None = None
    embeddings: tuple[Source, ...] = ()
    convention: str = "comfy"
    layers: Mapping[str, int] = field(default_factory=dict)  # clip skip, by the slot's key

    def __repr__(self) -> str:
        names = ", ".join(bound.encoder.name for bound in self.encoders.values()) or "no encoder"
        convention = "" if self.convention == "comfy" else f" in {self.convention}"
        return f"<Pipeline for {self.recipe.name}{convention}: {names}>"

    def read(
        self, text: str, controls: Controls, options: Mapping[str, Any] | None = None, template: str | None = None
    ) -> dict[str, Reading]:
        """Return how each encoder reads the prompt."""
        controls = replace(controls, max_length=controls.max_length or self.max_length)
        return read_prompt(self.recipe, self.encoders, text, controls, self.embeddings, options or {}, template)

    def tokenize(self, text: str, controls: Controls) -> Tokens:
        """Return the prompt's tokens and weights, in the shape of ComfyUI's token dict."""
        return as_tokens(self.read(text, controls), controls)

    def ignores_syntax(self, text: str, controls: Controls) -> bool:
        """Return whether these controls give the prompt other tokens or weights than the default syntax of `encode`."""
        looks_special = any(_MAY_BE_SYNTAX.search(own) for own in (text, *controls.texts.values()))
        if controls.syntax == self.recipe.syntax or not looks_special:  # which saves reading most prompts twice more
            return False
        try:
            both = [self.read(text, one) for one in (controls, replace(controls, syntax=self.recipe.syntax))]
        except TriptychError:  # encoding reports it, unless only the other syntax finds fault with the prompt
            return False
        return not all(same_tokens(both[0][key], both[1][key]) for key in self.encoders)

    def encode(
        self,
        text: str,
        syntax: str | None = None,
        weighting: str = "comfy",
        texts: Mapping[str, str] | None = None,
        strengths: Mapping[str, float] | None = None,
        max_length: int | None = None,
    ) -> Conditioning:
        """Encode one prompt. What was encoded before comes from the cache.

        Args:
            text: The prompt.
            syntax: "comfy", "a1111" or "plain". The default is "comfy", or "plain" in another program's convention.
            weighting: How weights are applied: "comfy", "a1111" or "a1111_no_norm".
            texts: A prompt of its own for "clip_l", "clip_g", "t5" or "llm".
            strengths: A factor for the output of each of those. 0 leaves that encoder out.
            max_length: The most tokens that are read.

        >>> sd3.encode("a (red:1.2) fox", texts={"t5": "A red fox sits in fresh snow."}, strengths={"clip_g": 0.5})
        <Conditioning for sd3: cond [1, 154, 4096], pooled [1, 2048]>
        """
        syntax = self.recipe.syntax if syntax is None else syntax
        tokens = self.tokenize(text, Controls(syntax, weighting, texts or {}, strengths or {}, max_length))
        return self.encode_tokens(tokens, Runtime(), Overrides(self.layers))

    def for_diffusers(
        self,
        pipe: Any,
        prompt: str | Sequence[str],
        negative_prompt: str | Sequence[str] | None = None,
        num_images_per_prompt: int = 1,
        syntax: str | None = None,
        weighting: str = "comfy",
    ) -> dict[str, Any]:
        """Encode prompts as the keyword arguments of the diffusers pipeline `pipe`, on its device and in its dtype.

        Give `num_images_per_prompt` here, and not to the pipeline.

        >>> images = pipe(**sd3.for_diffusers(pipe, "a red fox", negative_prompt="blurry")).images
        """
        encode = partial(self._encode_both, Controls(self.recipe.syntax if syntax is None else syntax, weighting))
        target = self.recipe.name
        return diffusers_arguments(
            target, self.convention, pipe, prompt, negative_prompt, num_images_per_prompt, encode
        )

    def _encode_both(
        self, controls: Controls, prompts: list[str], negatives: list[str], one_length: bool
    ) -> tuple[list[Conditioning], list[Conditioning]]:
        tokens = [self.tokenize(text, controls) for text in (*prompts, *negatives)]
        if one_length:
            even_out(tokens, self.recipe, self.tokenize("", controls))
        runs = [(tokens, self.layers)]
        if self.layers and self.convention == "diffusers":  # its clip skip leaves the negative prompt alone
            runs = [(tokens[: len(prompts)], self.layers), (tokens[len(prompts) :], {})]
        results = []
        for batch, layers in runs:
            for result in self._encode(batch, controls, Runtime(), Overrides(layers)):
                if isinstance(result, PromptError):
                    raise result
                results.append(result)
        release_freed_memory()
        return results[: len(prompts)], results[len(prompts) :]

    def release(self) -> int:
        """Take the encoders' weights off the GPU, and return the bytes freed. They stay usable.

        >>> freed = sd3.release()
        """
        return sum(bound.encoder.release() for bound in self.encoders.values())

    def encode_many(
        self,
        prompts: Iterable[str],
        syntax: str = _PLAIN_BY_DEFAULT,
        weighting: str = "comfy",
        strengths: Mapping[str, float] | None = None,
        max_length: int | None = None,
    ) -> Iterator[Conditioning]:
        """Encode prompts a batch at a time, without the cache, and yield the results in order.

        The arguments are those of `encode`, but the default syntax is "plain", since captions use brackets as text.
        Unless you name a syntax, a prompt that `encode` would read otherwise gets a notice.

        >>> [result.cond.shape[1] for result in sd3.encode_many(["a red fox", "a grey wolf"])]
        [154, 154]
        """
        if isinstance(prompts, str):
            raise TriptychError("encode_many takes a list of prompts. For a single one, use encode.")
        controls = Controls(str(syntax), weighting, {}, strengths or {}, max_length)

        def results() -> Iterator[Conditioning]:
            texts, to_encode = tee(prompts)
            is_logged = False
            for number, result in enumerate(self.encode_each(to_encode, controls), 1):
                text = next(texts)
                if isinstance(result, PromptError):
                    raise PromptError(f"Prompt {number}: {result}")
                if syntax is _PLAIN_BY_DEFAULT and self.ignores_syntax(text, controls):
                    result.notices.append(READ_AS_PLAIN)
                    if not is_logged:
                        notify(f"Prompt {number}: {READ_AS_PLAIN}")
                        is_logged = True
                yield result

        return results()

    def encode_each(self, prompts: Iterable[str], controls: Controls) -> Iterator[Conditioning | PromptError]:
        """As encode_many, but a bad prompt gives its error in its place."""
        waiting: list[Tokens | PromptError] = []
        rows = 0

        def flush() -> Iterator[Conditioning | PromptError]:
            good = [tokens for tokens in waiting if isinstance(tokens, Tokens)]
            results = self._encode(good, controls, Runtime(cached=False), Overrides(self.layers), logged=False)
            yield from (next(results) if isinstance(tokens, Tokens) else tokens for tokens in waiting)
            waiting.clear()

        for text in prompts:
            try:
                tokens = self.tokenize(text, controls)
            except PromptError as error:
                waiting.append(error)
                continue
            cost = max((self._cost(bound, tokens[key]) for key, bound in self.encoders.items()), default=77)
            if rows + cost > BATCH_ROWS:
                yield from flush()
                rows = 0
            waiting.append(tokens)
            rows += cost
        yield from flush()

    @staticmethod
    def _cost(bound: BoundEncoder, chunks: Sequence[Pairs]) -> int:
        """Rows that are held while a batch runs. Zeroed padding is not computed, and costs less."""
        rows = sum(map(len, chunks))
        if bound.slot.zero_filled and bound.slot.limit:
            return max(rows, bound.slot.limit // 8)
        if bound.slot.every_layer:
            return rows * 3
        return max(rows // 8, sum(bound.job(chunks[0]).mask or [1] * rows)) if bound.slot.zero_padding else rows

    def encode_tokens(self, tokens: TokenDict, runtime: Runtime, overrides: Overrides) -> Conditioning:
        """Encode what `tokenize` returned."""
        controls = tokens.controls if isinstance(tokens, Tokens) else Controls()
        (result,) = self._encode([tokens], controls, runtime, overrides)
        release_freed_memory()
        if isinstance(result, PromptError):
            raise result
        return result

    def _stand_in(self, slot: Slot, chunks: Sequence[Pairs]) -> EncoderOutput | None:
        """For an encoder that is absent or at strength 0. None leaves it to the recipe, which is stock's way."""
        if self.stand_in == "stock" and self.recipe.optional and not slot.limit:
            return None
        bound = self.encoders.get(slot.key)
        width = bound.encoder.architecture.output_width if bound else slot.width
        if slot.chunks and slot.chunk:
            return zero_output(slot, width, slot.chunks * slot.chunk)
        # Beside another CLIP, the zeros must be as long as its rows.
        return zero_output(slot, width, sum(map(len, chunks)) if slot.fill_chunks else slot.limit)

    def _slot_outputs(
        self, slot: Slot, prompts: list[Sequence[Pairs]], controls: Controls, runtime: Runtime, overrides: Overrides
    ) -> tuple[list[EncoderOutput | None], list[str]]:
        bound, strength = self.encoders.get(slot.key), controls.strengths.get(slot.part, 1.0)
        if slot.fill_chunks and self.recipe.optional and not any(prompts):  # the SD3 node's empty_padding = none
            return [None] * len(prompts), []
        if bound is None or (strength == 0 and self.stand_in != "empty"):
            usage = [f"{bound.encoder.name}: left out"] * len(prompts) if bound else []
            return [self._stand_in(slot, chunks) for chunks in prompts], usage
        if strength == 0:
            empty, strength = self.tokenize("", Controls())[slot.key], 1.0
            prompts = [empty[:1] * (len(chunks) if slot.fill_chunks else 1) for chunks in prompts]
        if slot.key in overrides.replaced:
            if controls.weighting != "comfy":
                raise TriptychError("Another node has taken over this CLIP's weighting. Set weighting to comfy.")
            outputs, usage = [overrides.replaced[slot.key](chunks) for chunks in prompts], []
        else:
            spec = bound.spec(overrides.layers.get(slot.key), overrides.projected, bound.needs_rows)
            with _advising_clip_skip(bound):
                outputs, stats = encode_prompts(bound, prompts, spec, controls.weighting, runtime)
            usage = [_usage(bound, chunks, stats) for chunks in prompts]
        return [_finished(bound, *pair, strength) for pair in zip(prompts, outputs, strict=True)], usage

    def _encode(
        self,
        batch: Sequence[TokenDict],
        controls: Controls,
        runtime: Runtime,
        overrides: Overrides,
        logged: bool = True,
    ) -> Iterator[Conditioning | PromptError]:
        if not batch:
            return
        if absent := [key for key in self.encoders if key not in batch[0]]:
            raise TriptychError(f"This node gave no tokens for {absent[0]}, so it does not suit {self.recipe.name}.")
        done = {}
        with gathering() as shared:
            for slot in self.recipe.slots:
                prompts = [tokens.get(slot.key, []) for tokens in batch]
                done[slot.key] = self._slot_outputs(slot, prompts, controls, runtime, overrides)
        used = [key for key, bound in self.encoders.items() if controls.strengths.get(bound.slot.part, 1.0)]
        for index, tokens in enumerate(batch):
            result: Conditioning | PromptError
            with gathering(logged) as notices:
                if not used and self.stand_in != "empty":
                    notify(NOTHING_IS_ON)
                for key in used:
                    for source in self.encoders[key].encoder.sources:
                        notify(*source.checkpoint.notices)
                    notify(*self.encoders[key].layer_notices(overrides.layers.get(key)))
                    notify(*(notice for chunk in tokens[key] for notice in getattr(chunk, "notices", ())))
                outputs = {key: output for key, (made, _) in done.items() if (output := made[index]) is not None}
                usage = [lines[index] for _, lines in done.values() if lines]
                try:
                    joined = assemble(self.recipe, outputs, tokens)
                    result = Conditioning(self.recipe.name, *joined, notices + shared, usage)
                except PromptError as error:
                    result = error
            yield result


def combine(
    target: str,
    *encoders: Encoder | None,
    template: str | None = None,
    layer: int | None = None,
    max_length: int | None = None,
    stand_in: str = "stock",
    embeddings: Source | Sequence[Source] = (),
    convention: str = "comfy",
    pad_to: int | None = None,
    clip_skip: int | None = None,
) -> Pipeline:
    """Join encoders for a diffusion model. docs/targets.md lists the targets, and explains the options.

    Args:
        target: The model, such as "sdxl", "sd3" or "flux". "raw" gives the hidden states of one encoder.
        encoders: What `load` returned, in any order. SD3 takes any subset of its three.
        template: A language model's instruction, with {} where the prompt goes.
        layer: A language model's hidden layer; -1 is the last.
        max_length: The most tokens of a prompt that are read.
        stand_in: What takes the place of an encoder that is left out: "stock", "zeros" or "empty".
        embeddings: The folders in which `embedding:NAME` is looked for.
        convention: Whose numbers to give: "comfy" or "diffusers".
        pad_to: Pad or cut every prompt to this many rows.
        clip_skip: The layer of each CLIP, counted as the convention counts it.

    >>> triptych.combine("sd3", t5, clip_l)
    <Pipeline for sd3: CLIP-L, T5-XXL>
    """
    check_choice("stand_in", stand_in, STAND_INS)
    Controls(max_length=max_length)
    connected = [encoder for encoder in encoders if encoder is not None]
    template = None if template is None else resolve_template(template)
    recipe, filled = fill_slots(target, connected, template, layer, stand_in == "zeros", convention, pad_to)
    if stand_in == "empty" and (absent := [str(slot.model) for slot in recipe.slots if slot.key not in filled]):
        raise TriptychError(
            f"Only {absent[0]} itself can encode the empty prompt that stands in for it. Set stand_in to stock or "
            "zeros, or connect it and set its strength to 0."
        )
    folders = (embeddings,) if isinstance(embeddings, (str, os.PathLike)) else tuple(embeddings)
    layers = {} if clip_skip is None else clip_skip_layers(filled, clip_skip, convention)
    return Pipeline(recipe, filled, stand_in, max_length, folders, convention, layers)
