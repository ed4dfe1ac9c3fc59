"""Join the encoders' parts as the recipe says."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from ..configs.recipes import Recipe, Slot
from ..errors import PromptError
from ..notices import notify
from .weighting import Part

_BLOCKS_OF_AN_ABSENT_LLM = 32
Joined = tuple[torch.Tensor, torch.Tensor | None, dict[str, torch.Tensor]]


def zero_part(slot: Slot, width: int, rows: int | None = None) -> Part:
    """Zeros for an encoder that is left out; by default as many rows as its empty prompt has."""
    rows = rows or max(slot.min_length, (slot.chunk or 0) * slot.fill_chunks)
    hidden = None if slot.every_layer else torch.zeros(1, rows, width)
    return Part(hidden, torch.zeros(1, width) if slot.pooled else None, torch.ones(1, rows, dtype=torch.int64))


def _by_channel(slots: list[Slot], parts: Mapping[str, Part]) -> torch.Tensor | None:
    present = {
        slot.key: hidden for slot in slots if slot.key in parts and (hidden := parts[slot.key].hidden) is not None
    }
    if not present:
        return None
    rows = min(hidden.shape[1] for hidden in present.values())
    columns = [present[s.key][:, :rows] if s.key in present else torch.zeros(1, rows, s.width) for s in slots]
    return torch.cat(columns, -1)


def assemble(recipe: Recipe, parts: Mapping[str, Part]) -> Joined:
    slots = {slot.key: slot for slot in recipe.slots}
    groups = [joined for keys in recipe.cond if (joined := _by_channel([slots[k] for k in keys], parts)) is not None]
    last = slots[recipe.cond[-1][-1]]
    width = max(sum(slots[key].width for key in keys) for keys in recipe.cond)
    padded = [F.pad(group, (0, max(0, width - group.shape[-1]))) for group in groups]
    cond = torch.cat(padded, 1) if padded else torch.zeros(1, last.min_length, width)

    vectors, extras = [], {}
    for slot in recipe.slots:
        part = parts.get(slot.key) or Part(None, None, None)
        if slot.pooled:
            vectors.append(torch.zeros(1, slot.width) if part.pooled is None else part.pooled)
        if slot.every_layer:
            absent = torch.zeros(1, _BLOCKS_OF_AN_ABSENT_LLM, 1, slot.width)
            extras[slot.every_layer] = absent if part.hidden is None else part.hidden
        if part.mask is not None and (slot.mask_output == "always" or (slot.mask_output and not part.mask.all())):
            extras["attention_mask"] = part.mask
    pooled = torch.cat(vectors, -1) if vectors else None

    # The encoders' own outputs were finite, so anything else comes from the prompt.
    if not all(tensor.isfinite().all() for tensor in (cond, pooled, *extras.values()) if tensor is not None):
        raise PromptError("A weight or strength is so large that the result is infinite. Usual values lie near 1.")
    if recipe.advised_rows and cond.shape[1] > recipe.advised_rows:
        notify(
            f"This prompt gives {cond.shape[1]} rows. Past about {recipe.advised_rows}, users of {recipe.name} report "
            "damaged image edges; shorten it if you see them."
        )
    return cond, pooled, extras
