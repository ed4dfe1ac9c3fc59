"""Matrices that were saved as they were trained: as a direction and a length for each row."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from .quant.derived import Derived
from .quant.format import Format
from .tensors import FLOATS, TensorRef

# The ends of the keys of the directions and of the lengths: GmP's, and those of torch's two kinds of weight_norm.
_FORMS = {
    ".theta": ".r",
    ".weight_v": ".weight_g",
    ".parametrizations.weight.original1": ".parametrizations.weight.original0",
}


def _fit(directions: TensorRef, lengths: TensorRef) -> bool:
    if len(directions.shape) != 2 or directions.dtype not in FLOATS or lengths.dtype not in FLOATS:
        return False
    return lengths.shape in ((directions.shape[0], 1), (directions.shape[0],))


def pairs_in(tensors: Mapping[str, TensorRef]) -> dict[str, tuple[str, str]]:
    """Return the keys of the directions and the lengths of each such matrix, by the key that it usually has."""
    pairs = {}
    for ending, other_ending in _FORMS.items():
        for key in [key for key in tensors if key.endswith(ending)]:
            stem = key.removesuffix(ending)
            lengths = tensors.get(stem + other_ending)
            if lengths is not None and _fit(tensors[key], lengths) and f"{stem}.weight" not in tensors:
                pairs[f"{stem}.weight"] = key, stem + other_ending
    return pairs


def _scaled_rows(directions: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return F.normalize(directions, dim=1).mul_(lengths.view(-1, 1))


def matrix(directions: Format, lengths: Format) -> Format:
    return Derived.of([directions, lengths], directions.shape, _scaled_rows)
