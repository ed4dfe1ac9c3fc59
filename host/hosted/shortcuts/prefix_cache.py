"""The prefix cache: a new prompt reuses the KV cache and outputs of a recent one, as far as they start the same."""

from dataclasses import dataclass
from typing import Any

import torch

from ....engine.cache import CACHE
from ....engine.values import all_finite, map_tensors, tensors_in


@dataclass(frozen=True, eq=False)
class Past:
    """A prompt's rows, on the CPU. Every tensor has them on its last axis but one."""

    key: object  # of the model and outputs that they belong to
    signature: torch.Tensor
    inner: Any  # what later rows need of them, such as the KV cache
    outputs: tuple[torch.Tensor | None, torch.Tensor | None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in([self.signature, self.inner, self.outputs]))


def _signature(given: dict[str, Any], visible: torch.Tensor) -> torch.Tensor:
    """Return, for each row, all that goes into it: embedding, image features, position, id and whether it is masked."""
    embeds = given["embeds"][0]
    features = torch.zeros_like(embeds)
    if given.get("deepstack_embeds") is not None:
        features[given["visual_pos_masks"][0]] = torch.stack(list(given["deepstack_embeds"])).sum(0).to(features)
    positions = given["position_ids"].expand(3, -1).T  # images have three axes, on which text has one value
    ids = torch.full_like(visible, -1, dtype=torch.int64) if given.get("input_ids") is None else given["input_ids"][0]
    marks = torch.stack([visible.to(embeds), ids.to(embeds)], 1)
    return torch.cat([embeds, features, positions.to(embeds), marks], 1).cpu()


def _first_rows(value: Any, rows: int, device: Any, copy: bool) -> Any:
    """Cut every tensor to its first rows. A part is always copied, so that it does not keep the whole alive."""
    return map_tensors(value, lambda one: one[..., :rows, :].to(device, copy=copy or rows < one.shape[-2]))


class Prompt:
    """One call of a decoder, with the recent prompt that has the most rows in common with it."""

    def __init__(self, key: object, given: dict[str, Any]) -> None:
        embeds, mask = given["embeds"], given.get("attention_mask")
        self.visible = torch.ones_like(embeds[0, :, 0], dtype=torch.bool) if mask is None else mask[0].bool()
        self._key, self._device, self._signature = key, embeds.device, _signature(given, self.visible)
        self._past, self._common = self._longest_match()
        self.start = min(self._common, len(self._signature) - 2)  # for a single row stock makes no mask
        if getattr(given["config"], "vision_bidirectional", False):  # there, an image's rows see its later ones
            for image in given.get("embeds_info") or ():
                if image["index"] < self.start < image["index"] + image["size"]:
                    self.start = image["index"]

    def _longest_match(self) -> tuple[Past | None, int]:
        best, best_rows = None, 0
        for past in (past for _, past in CACHE.prefixes.items() if past.key == self._key):
            count = min(len(self._signature), len(past.signature))
            differing = (self._signature[:count] != past.signature[:count]).any(1).nonzero()
            if (rows := int(differing[0]) if len(differing) else count) > best_rows:
                best, best_rows = past, rows
        return best, best_rows

    def known(self, name: Any) -> Any:
        """Return what was kept under this name for the rows before `start`, which must not be written to."""
        assert self._past is not None
        return map_tensors(self._past.inner[name], lambda one: one[..., : self.start, :].to(self._device))

    def finish(self, new_outputs: Any, inner: Any) -> Any:
        """Return the outputs of all rows, given those from `start` on. Keep them, with `inner`, for later prompts."""
        outputs = new_outputs
        if self._past is not None and self.start:
            pairs = zip(_first_rows(self._past.outputs, self.start, self._device, False), new_outputs, strict=True)
            outputs = tuple(new if new is None else torch.cat([old, new], -2) for old, new in pairs)
        rows = int(self.visible.nonzero()[-1]) + 1  # the padding that follows is never shared with another prompt
        size = sum(tensor[..., :rows, :].nbytes for tensor in tensors_in([inner, outputs]))
        if size < CACHE.prefixes.cap() and all_finite(outputs[0]):
            if self._past is not None and self._common >= len(self._past.signature) - 2:
                CACHE.prefixes.remove(self._past)  # the new rows include all of these
            kept = _first_rows(inner, rows, "cpu", False), _first_rows(outputs, rows, "cpu", True)
            past = Past(self._key, self._signature[:rows].clone(), *kept)
            CACHE.prefixes.put(past, past, past.nbytes)
        return outputs
