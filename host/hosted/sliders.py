"""Making and applying sliders on a hosted CLIP, whose encoders need no forward pass of Triptych's own."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...engine.hashing import NoIdentity
from ...errors import TriptychError
from ...notices import gathering
from ...sliders.making import Probe
from ...sliders.steering import Blocks, Steering
from ...tokenizers.syntax import check_prompt
from .clip import HostedCLIP
from .parts import encoders_of, part_of, title_in
from .prompts import tokenizer_of
from .steering import blocks_of, set_sliders, sliders_of


def steerable(clip: HostedCLIP) -> dict[str, Blocks]:
    """Return the encoders that can take a slider, by their modules' names."""
    hosted, found = clip.patcher.hosted, {}
    for name, encoder in encoders_of(hosted.root).items():
        is_in_use = encoders_of(clip.cond_stage_model).get(name) == encoder  # or a pack has put in its own
        if is_in_use and (blocks := blocks_of(encoder)) is not None:
            found[name] = Blocks(
                title_in(clip, name), encoder.transformer.get_input_embeddings().weight.shape[1], len(blocks)
            )
    if not found:
        raise TriptychError(
            f"{hosted.skeleton.runner.name} takes no sliders. They work on CLIP, T5, and language models of the "
            "Llama, Qwen and Gemma kinds."
        )
    return found


def with_sliders(clip: HostedCLIP, name: str, steering: Steering) -> HostedCLIP:
    clone = clip.clone()
    set_sliders(clone.patcher, name, steering)
    return clone


@dataclass(frozen=True, eq=False)
class _Recorder(Steering):
    """Steers as usual, and keeps each block's output."""

    outputs: dict[int, torch.Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return True

    @property
    def digest(self) -> str:
        raise NoIdentity("a slider is being made of it")

    def to(self, device: torch.device) -> Steering:
        return self

    def moved(self, n: int, x: torch.Tensor, visible: torch.Tensor | None, keep_norm: bool = True) -> torch.Tensor:
        moved = super().moved(n, x, visible, keep_norm)
        self.outputs[n] = moved.to("cpu", torch.float32, copy=True)
        return moved


def probe_of(clip: HostedCLIP, name: str) -> Probe:
    """Return the probe of one encoder, with the CLIP's LoRAs and sliders. It stops at the CLIP's clip skip."""
    blocks, own = steerable(clip)[name], tokenizer_of(clip.tokenizer, name)
    if own is None:
        raise TriptychError(f"{blocks.name} reads its prompts in a way of its own, so no slider can be made for it.")
    before = sliders_of(clip.patcher).get(name, Steering())
    recorder, encoder = _Recorder(before.normed, before.plain), getattr(clip.cond_stage_model, name)
    is_clip, is_causal = part_of(name).startswith("clip"), part_of(name) != "t5"
    has_layer = clip.layer_idx is not None and -blocks.depth <= clip.layer_idx < blocks.depth
    depth = clip.layer_idx % blocks.depth + 1 if has_layer else blocks.depth

    def tokenize(text: str) -> list[int]:
        check_prompt(text)
        words = own.tokenizer(text)["input_ids"][own.tokens_start : -1 if own.tokenizer_adds_end_token else None]
        return [token for token in (own.start_token, *words, own.end_token) if token is not None]

    def run(sequences: list[list[int]]) -> list[torch.Tensor]:
        # Stock takes sequences of one length, and a CLIP only whole chunks. Padding changes no earlier row but in T5.
        longest = own.max_length if is_clip else max(map(len, sequences))
        padded = [ids + [own.pad_token] * (longest - len(ids)) for ids in sequences] if is_causal else sequences
        states: dict[int, Any] = {}
        with_sliders(clip, name, recorder).load_model()
        try:
            for length in set(map(len, padded)):
                rows = [row for row, ids in enumerate(padded) if len(ids) == length]
                with gathering(logged=False):  # that this is not cached is no news
                    encoder.encode([padded[row] for row in rows])
                states |= zip(rows, torch.stack([recorder.outputs[n] for n in range(depth)], 1), strict=True)
        finally:
            clip.load_model()
        return [states[row][:, : len(ids)] for row, ids in enumerate(sequences)]

    return Probe(
        blocks.name, name, own.max_length if is_clip else 0, is_causal, own.end_token is not None, tokenize, run
    )
