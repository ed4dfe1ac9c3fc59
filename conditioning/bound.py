"""An encoder in its slot: what the recipe asks of it, as an output spec and as jobs."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..configs.recipes import Slot
from ..encoders.batch import OutputSpec, TokenSequence
from ..encoders.encoder import Encoder
from ..errors import TriptychError
from ..tokenizers.reader import Reader, shared_start
from ..tokenizers.syntax import split_template
from .lengths import LimitedReader

Pairs = Sequence[Sequence[Any]]  # one chunk: (token, weight[, word id]) for each row
NO_IMAGES = "Triptych encodes text only, and this node gave it an image. Use ComfyUI's own loader for this workflow."


@dataclass(frozen=True)
class BoundEncoder:
    encoder: Encoder
    slot: Slot
    needs_rows: bool  # or only the pooled vector
    own_template: bool = False  # whether the user replaced the target's

    @property
    def reader(self) -> Reader:
        encoder, slot = self.encoder, self.slot
        arguments = (slot, encoder.vocabulary, encoder.name, encoder.architecture.width)
        if slot.limit or slot.chunks:
            return LimitedReader(*arguments, kept_rows=self.kept_rows, needs_rows=self.needs_rows)
        return Reader(*arguments)

    def spec(self, layer: int | None, projected: bool | None, rows: bool) -> OutputSpec:
        """`layer` counts blocks as ComfyUI's clip skip does. One past the depth means the last, with its norm."""
        slot, architecture = self.slot, self.encoder.architecture
        depth, pooled = architecture.depth, slot.pooled
        if pooled and projected is not None:
            pooled = "projected" if projected else "plain"
        if pooled == "projected" and slot.projection_is_optional and not architecture.projection:
            pooled = "plain"
        for source in self.encoder.sources if pooled == "projected" else ():
            if source.architecture.projection != architecture.width:
                raise TriptychError(
                    f"{source.checkpoint.bundle.label} lacks a text_projection.weight of "
                    f"{[architecture.width] * 2}, which this target needs. Use a file that has it."
                )
        spec = OutputSpec(depth, every=slot.every_layer is not None, pooled=pooled, rope_scaling=slot.rope_scaling)
        layer = slot.layer if layer is None else layer
        if not rows:
            return replace(spec, blocks=None)
        if slot.joined_layers:  # as in ComfyUI, clip skip leaves these alone
            highest = slot.joined_layers[-1]
            if highest > depth:
                raise TriptychError(
                    f"{self.encoder.checkpoint.bundle.label} has {depth} blocks, and this target reads {highest}. "
                    "Use the complete model."
                )
            return replace(spec, blocks=highest, norm=highest == depth, joined=slot.joined_layers)
        if spec.every or layer is None or not -depth <= layer < depth:
            return spec
        return replace(spec, blocks=layer % depth + 1, norm=slot.norm)

    def layer_notices(self, clip_skip: int | None) -> list[str]:
        """Return a notice if the layer that was chosen for this encoder is not the one that is read."""
        slot, own, depth = self.slot, self.encoder.layer, self.encoder.architecture.depth
        used = next(layer for layer in (clip_skip, slot.layer, -1) if layer is not None)
        if own is None:
            return []
        if not self.needs_rows:
            reason = "this model takes only its pooled vector, which always comes from the last layer"
        elif slot.every_layer or slot.joined_layers:
            reason = "this model reads several of its layers"
        elif used % depth != own % depth:
            reason = "a later setting, such as CLIP Set Last Layer, takes its place"
        else:
            return []
        return [f"Layer {own} of {self.encoder.name} is not used: {reason}."]

    def _mask(self, tokens: Sequence[int | torch.Tensor]) -> list[bool]:
        """Which rows may be attended to: all but the leading pads and what follows the prompt's end."""
        pad, end = self.slot.pad, self.slot.end
        mask: list[bool] = []
        in_leading_pads, ended = isinstance(tokens[0], int), False
        for token in tokens:
            if not isinstance(token, int):  # an embedding
                mask.append(True)
                continue
            in_leading_pads = in_leading_pads and token == pad
            if in_leading_pads or ended:
                mask.append(False)
            elif end is None:  # with no end token, the first pad ends the prompt, and is masked itself
                ended = token == pad
                mask.append(not ended)
            else:
                ended = token == end
                mask.append(True)
        return mask

    def unpadded(self, tokens: Sequence[object]) -> list[bool]:
        """A transformers tokenizer's mask: every row but the padding at the end."""
        words = [row for row, token in enumerate(tokens) if not isinstance(token, int) or token != self.slot.pad]
        length = words[-1] + 1 if words else 1
        if self.slot.pad == self.slot.end:
            length += 1
        return [row < length for row in range(len(tokens))]

    def job(self, chunk: Pairs) -> TokenSequence:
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
        tokens += [self.slot.pad] * dropped
        pooled_row = max(sum(mask) - 1, 0)
        if self.slot.transformers_rules:
            mask = self.unpadded(tokens)
        masked = self.slot.masked and not all(mask)
        return TokenSequence(tuple(tokens), tuple(mask) if masked else None, pooled_row)

    def empty(self, length: int) -> TokenSequence:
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
        if self.slot.crop_rows is not None:
            return slice(self.slot.crop_rows, None)
        ids = tuple(token if isinstance(token, int) else None for token in tokens)
        size = len(crop.marker)
        marks = [at + size - 1 for at in range(len(ids)) if ids[at : at + size] == crop.marker]
        if not marks:
            return slice(0, None)
        # Where the marker occurs less often than the template has it, its last occurrence counts.
        mark = marks[-1] if crop.occurrence == -1 else marks[min(crop.occurrence, len(marks)) - 1]
        after_header = mark + 1 + len(crop.then)
        has_header = ids[mark + 1 : after_header] == crop.then and after_header < len(ids)
        start = after_header if has_header else mark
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
