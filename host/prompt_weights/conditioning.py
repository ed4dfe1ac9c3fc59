"""How the weights travel from the encode node to the sampler, and the checks that they still fit when they arrive."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from ...errors import PromptError, TriptychError
from .families import Family, unexpected
from .tokenizer import pairs_of

KEY = "triptych_prompt_weights"
MAX_WEIGHT = 100
_ROUNDING = 0.02  # how far apart two rows of length 1 may lie and still be the same row


class WeightedRows(torch.Tensor):
    """The encoder's output for a prompt with weights. Torch gives this class to whatever is computed from it.

    So it shows where a node has used the rows and dropped their weights, as Conditioning (Concat) does.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()  # torch's own method refuses subclasses


@dataclass(frozen=True, eq=False)
class PromptWeights:
    """Lies among a conditioning's `model_conds`, which the sampler batches and passes to the model."""

    family: str
    encoded: torch.Tensor  # the encoder's output
    weights: torch.Tensor  # one for each row of the text

    def process_cond(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Stop a sampler that would ignore the weights. The node's model takes this object out before that."""
        raise TriptychError(
            "Connect the MODEL output of Triptych Prompt Weights too, with one such node for each model. The prompt "
            "has weights, but this sampler's model does not come from Triptych Prompt Weights."
        )


def _row_weights(family: Family, chunks: Any, rows: int) -> torch.Tensor:
    """Return a weight for each of the text's rows."""
    pairs = pairs_of(chunks)
    ids = [pair[0] if isinstance(pair[0], int) else None for pair in pairs]
    ours = {index: pair[1] for index, pair in enumerate(pairs) if family.takes(pair[1])}
    if abs(largest := max(ours.values(), key=abs)) > MAX_WEIGHT:
        raise PromptError(
            "Use a weight between -1 and 2, or write \\( and \\) to keep brackets as text. The prompt has a weight of "
            f"{largest:g}, and the limit is {MAX_WEIGHT}."
        )
    pictures = [index for index, pair in enumerate(pairs) if isinstance(pair[0], dict)]
    count = len(pairs) - family.cropped(ids)
    if pictures and rows >= count:  # only the encoder knows how many rows they became, so the text's end is the anchor
        count = rows
    elif rows != count and not (family.registers and rows == family.padded(count)):  # some LTX-2 files pad it
        raise TriptychError(
            f"Check that the encoder's file and type are those for {family.name}, update Triptych, or remove the "
            f"weights. The prompt weights cannot be applied: the encoder gave {rows} rows for {count} tokens."
        )
    if min(ours) < max([len(pairs) - count, *pictures]):
        raise PromptError(
            "Move the weight further back, or remove it. A weight lies in the system prompt or before a picture."
        )
    weights = torch.ones(rows)
    for index, weight in ours.items():
        weights[count - len(pairs) + index] = weight
    return weights


def with_weights(family: Family, chunks: Any, encoded: torch.Tensor, entries: dict[str, Any]) -> list[Any]:
    """Return one item of a CONDITIONING, for the encoder's output and the tokens that hold the weights."""
    rows = len(entries[family.rows_from]) if family.rows_from in entries else encoded.shape[1]
    travelling = PromptWeights(family.name, encoded, _row_weights(family, chunks, rows))
    model_conds = {**entries.get("model_conds", {}), KEY: travelling}
    return [encoded.as_subclass(WeightedRows), {**entries, "model_conds": model_conds}]


def _are_same_rows(rows: torch.Tensor, encoded: torch.Tensor) -> bool:
    """Return whether they differ at most in scale and precision."""
    if rows.shape != encoded.shape:
        return False
    if rows.data_ptr() == encoded.data_ptr():
        return True
    first, second = (F.normalize(one.cpu().float(), dim=-1) for one in (rows, encoded))
    return bool((first - second).norm(dim=-1).max() < _ROUNDING)


def on_arrival(cond: dict[str, Any]) -> dict[str, Any]:
    """Return one of the sampler's conditionings with plain rows, and with its weights only if they are the rows'."""
    rows, model_conds = cond.get("cross_attn"), dict(cond["model_conds"])
    if rows is None or not (KEY in model_conds or isinstance(rows, WeightedRows)):
        return cond
    rows = rows.as_subclass(torch.Tensor)
    if not rows.any():  # ConditioningZeroOut has made a negative prompt of it
        model_conds.pop(KEY, None)
    elif KEY not in model_conds or not _are_same_rows(rows, model_conds[KEY].encoded):
        raise TriptychError(
            "Write it as one prompt, use Conditioning (Combine), or remove the weights. A prompt with weights was "
            "joined, averaged or changed after it was encoded, so its weights no longer fit."
        )
    return {**cond, "cross_attn": rows, "model_conds": model_conds}


def context_weights(family: Family, travelling: PromptWeights | None, context: torch.Tensor) -> torch.Tensor:
    """Return [1, rows]: a weight for each row of the text as the diffusion model gets it, with its padding."""
    if travelling is None:
        return torch.ones(1, context.shape[1])
    if travelling.family != family.name:
        raise TriptychError(
            "Connect the MODEL and the CLIP of the same Triptych Prompt Weights node. The prompt was encoded for "
            f"{travelling.family}, but the model is {family.name}."
        )
    rows = len(travelling.weights)
    if context.shape[1] != family.padded(rows):
        raise unexpected(family, f"the text has {context.shape[1]} rows, and not {family.padded(rows)}")
    extra = context.shape[1] - rows
    padding = context[:, :extra] if family.pads_left else context[:, rows:]
    if extra and not family.registers and padding[..., 0].any():
        raise unexpected(family, "the text is padded in another way")
    return F.pad(travelling.weights, (extra, 0) if family.pads_left else (0, extra), value=1.0)[None]
