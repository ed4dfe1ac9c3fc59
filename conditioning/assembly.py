"""Join the encoders' outputs as the recipe says."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from ..configs.recipes import Recipe, Slot
from ..engine.values import all_finite
from ..errors import PromptError
from ..notices import notify
from .bound import Pairs
from .weighting import EncoderOutput

_BLOCKS_OF_AN_ABSENT_LLM = 32
Joined = tuple[torch.Tensor, torch.Tensor | None, dict[str, torch.Tensor]]


def _zeros(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32)  # whatever default another program has set


def zero_output(slot: Slot, width: int, rows: int | None = None) -> EncoderOutput:
    """Zeros for an encoder that is left out; by default as many rows as its empty prompt has."""
    rows = rows or max(slot.min_length, (slot.chunk or 0) * slot.fill_chunks)
    hidden = None if slot.every_layer else _zeros(1, rows, width * slot.states)
    return EncoderOutput(hidden, _zeros(1, width) if slot.pooled else None, torch.ones(1, rows, dtype=torch.int64))


def _has_words(slot: Slot, pairs: Pairs) -> bool:
    return any(torch.is_tensor(pair[0]) or pair[0] not in (slot.start, slot.end, slot.pad) for pair in pairs)


def _by_channel(
    slots: list[Slot], outputs: Mapping[str, EncoderOutput], tokens: Mapping[str, Sequence[Pairs]]
) -> torch.Tensor | None:
    present = {
        slot.key: hidden for slot in slots if slot.key in outputs and (hidden := outputs[slot.key].hidden) is not None
    }
    if not present:
        return None
    rows = min(hidden.shape[1] for hidden in present.values())
    for slot in slots:
        is_cut = slot.key in present and present[slot.key].shape[1] > rows
        if is_cut and _has_words(slot, [pair for chunk in tokens.get(slot.key, ()) for pair in chunk][rows:]):
            notify(
                "Shorten the text, or give each CLIP its own in the Triptych Encode node, which cuts nothing. "
                f"{slot.model}'s text is longer than the other CLIP's, and is cut after {rows} tokens to match it."
            )
    columns = [present[s.key][:, :rows] if s.key in present else _zeros(1, rows, s.width) for s in slots]
    return torch.cat(columns, -1)


def _passed_on(key: str, chunk: Pairs) -> dict[str, torch.Tensor]:
    """For a diffusion model that looks up the tokens itself. It has no place for an embedding's vectors."""
    words = [pair for pair in chunk if not torch.is_tensor(pair[0])]
    return {
        f"{key}_ids": torch.tensor([pair[0] for pair in words], dtype=torch.int32),
        f"{key}_weights": torch.tensor([pair[1] for pair in words], dtype=torch.float32),
    }


def assemble(recipe: Recipe, outputs: Mapping[str, EncoderOutput], tokens: Mapping[str, Sequence[Pairs]]) -> Joined:
    slots = {slot.key: slot for slot in recipe.slots}
    notify(*(notice for output in outputs.values() for notice in output.notices))
    joined = [_by_channel([slots[key] for key in keys], outputs, tokens) for keys in recipe.cond]
    groups = [group for group in joined if group is not None]
    last = slots[recipe.cond[-1][-1]]
    width = max(sum(slots[key].width * slots[key].states for key in keys) for keys in recipe.cond)
    padded = [F.pad(group, (0, max(0, width - group.shape[-1]))) for group in groups]
    cond = torch.cat(padded, 1) if padded else _zeros(1, last.min_length, width)

    vectors, extras = [], {}
    for slot in recipe.slots:
        output = outputs.get(slot.key) or EncoderOutput(None, None, None)
        if slot.pooled:
            vectors.append(_zeros(1, slot.width) if output.pooled is None else output.pooled)
        if slot.every_layer:
            absent = _zeros(1, _BLOCKS_OF_AN_ABSENT_LLM, 1, slot.width)
            extras[slot.every_layer] = absent if output.hidden is None else output.hidden
        if output.mask is not None and (slot.mask_output == "always" or (slot.mask_output and not output.mask.all())):
            extras["attention_mask"] = output.mask
    if recipe.passed_on:
        extras |= _passed_on(recipe.passed_on, tokens[recipe.passed_on][0])
    pooled = torch.cat(vectors, -1) if vectors else None

    # The encoders' own outputs were finite, so anything else comes from the prompt.
    if not all(all_finite(tensor) for tensor in (cond, pooled, *extras.values()) if tensor is not None):
        raise PromptError("A weight or strength is so large that the result is infinite. Usual values lie near 1.")
    notify(*too_long(recipe, cond.shape[1]))
    return cond, pooled, extras


def too_long(recipe: Recipe, rows: int) -> list[str]:
    """Return the notice for a conditioning of this many rows, if it earns one."""
    if not recipe.advised_rows or rows <= recipe.advised_rows:
        return []
    return [
        f"Shorten the prompt if the picture's edges look damaged. This prompt gives {rows} tokens in all, and past "
        f"about {recipe.advised_rows}, users of {recipe.name} report damaged image edges."
    ]
