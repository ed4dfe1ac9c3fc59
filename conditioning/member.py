"""An encoder in its slot: what the recipe asks of it, as a tap and as jobs."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..configs.recipes import Slot
from ..encoders.batch import Job, Tap
from ..encoders.encoder import Encoder
from ..errors import TriptychError
from ..tokenizers.reader import Reader, shared_start
from ..tokenizers.syntax import split_template

Pairs = Sequence[Sequence[Any]]  # one chunk: (token, weight[, word id]) for each row
NO_IMAGES = "Triptych encodes text only, and this node gave it an image. Use ComfyUI's own loader for this workflow."


@dataclass(frozen=True)
class Member:
    encoder: Encoder
    slot: Slot
    needs_rows: bool  # or only the pooled vector
    own_template: bool = False  # whether the user replaced the target's

    @cached_property
    def reader(self) -> Reader:
        encoder = self.encoder
        return Reader(self.slot, encoder.vocabulary, encoder.name, encoder.architecture.width)

    def tap(self, layer: int | None, projected: bool | None, rows: bool) -> Tap:
        """`layer` counts blocks as ComfyUI's clip skip does. One past the depth means the last, with its norm."""
        slot, architecture = self.slot, self.encoder.architecture
        depth, pooled = architecture.depth, slot.pooled
        if pooled and projected is not None:
            pooled = "projected" if projected else "plain"
        if pooled == "projected" and architecture.projection != architecture.width:
            raise TriptychError(
                f"{self.encoder.checkpoint.bundle.label} lacks a text_projection.weight of "
                f"{[architecture.width] * 2}, which this target needs. Use a file that has it."
            )
        tap = Tap(depth, every=slot.every_layer is not None, pooled=pooled, rope_scaling=slot.rope_scaling)
        layer = slot.layer if layer is None else layer
        if not rows:
            return replace(tap, blocks=None)
        if tap.every or layer is None or not -depth <= layer < depth:
            return tap
        return replace(tap, blocks=layer % depth + 1, norm=slot.norm)

    def _mask(self, tokens: Sequence[int | torch.Tensor]) -> list[bool]:
        """Rows count up to the first end token or, with none, the first pad. Leading pads do not."""
        slot, mask = self.slot, []
        leading, ended = isinstance(tokens[0], int), False
        for token in tokens:
            if not isinstance(token, int):
                mask.append(True)
                continue
            leading = leading and token == slot.pad
            ends = not leading and token == (slot.pad if slot.end is None else slot.end)
            mask.append(not (leading or ended or (ends and slot.end is None)))
            ended = ended or ends
        return mask

    def job(self, chunk: Pairs) -> Job:
        width, tokens = self.encoder.architecture.width, list[int | torch.Tensor]()
        for token, *_ in chunk:
            if isinstance(token, numbers.Integral):
                tokens.append(int(token))
            elif not isinstance(token, torch.Tensor) or token.numel() != token.shape[-1]:
                raise TriptychError(NO_IMAGES)
            elif token.shape[-1] == width:
                tokens.append(token.detach().flatten().to("cpu", torch.float32))
        # As in ComfyUI, another encoder's embedding is dropped, and its rows become padding at the end.
        dropped = len(chunk) - len(tokens)
        mask = (self._mask(tokens) if tokens else []) + [False] * dropped
        masked = self.slot.masked and not all(mask)
        return Job((*tokens, *[self.slot.pad] * dropped), tuple(mask) if masked else None, max(sum(mask) - 1, 0))

    def empty(self, length: int) -> Job:
        """The baseline against which weights act."""
        slot = self.slot
        tokens = [token for token in (slot.start, slot.end if slot.empty_has_end else None) if token is not None]
        return self.job([(token,) for token in tokens + [slot.pad] * (max(length, 1) - len(tokens))])

    def _template_rows(self, tokens: Sequence[object]) -> int:
        if self.slot.template is None:
            return 0
        start = [] if self.slot.start is None else [self.slot.start]
        return shared_start(tokens, start + self.encoder.vocabulary.encode(split_template(self.slot.template)[0]))

    def _turn(self, tokens: Sequence[object]) -> slice | None:
        crop = self.slot.crop
        if crop is None or self.own_template:
            return None
        ids = tuple(token if isinstance(token, int) else None for token in tokens)
        size = len(crop.marker)
        marks = [at + size - 1 for at in range(len(ids)) if ids[at : at + size] == crop.marker]
        if not marks:
            return slice(0, None)
        start = mark = marks[: crop.occurrence][-1] if crop.occurrence > 0 else marks[crop.occurrence]
        if ids[mark + 1 : mark + 1 + len(crop.then)] == crop.then and mark + 1 + len(crop.then) < len(ids):
            start += 1 + len(crop.then)
        if crop.stop is None:
            return slice(start, None)
        return slice(start, ids.index(crop.stop, mark) + 1 if crop.stop in ids[mark:] else -1)

    def prefix_rows(self, tokens: Sequence[object]) -> int:
        """How many rows at the start belong to the template."""
        turn = self._turn(tokens)
        return min(self._template_rows(tokens) if turn is None else turn.start, len(tokens) - 1)

    def kept_rows(self, tokens: Sequence[object]) -> slice:
        if not self.slot.crops_prefix:
            return slice(None)
        return self._turn(tokens) or slice(self.prefix_rows(tokens), None)
