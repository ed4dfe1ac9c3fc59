"""The check at first use: does a shortcut give the plain pass's numbers in this version of ComfyUI?"""

from collections.abc import Callable
from typing import Any

import comfy.ops
import torch

from ....engine.values import tensors_in
from ....notices import guarded, notify
from ..streaming.operations import plain_loading

_TOLERANCE = 1e-5
_verdicts: dict[object, bool] = {}


class TinyOperations(comfy.ops.manual_cast):
    """Stock's layers, with their parameters in place from the start."""

    class Linear(comfy.ops.manual_cast.Linear):
        _load_from_state_dict = plain_loading

    class Embedding(comfy.ops.manual_cast.Embedding):
        _load_from_state_dict = plain_loading


def with_random_weights(module: torch.nn.Module) -> torch.nn.Module:
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    for name, buffer in module.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4 loads this one from its file
            buffer.fill_(0.9)
    return module


def same(actual: Any, expected: Any) -> bool:
    pairs = list(zip(tensors_in(actual), tensors_in(expected), strict=True))
    return bool(pairs) and all(
        a.shape == b.shape and bool((a - b).abs().max() <= _TOLERANCE * b.abs().max()) for a, b in pairs
    )


def agrees(subject: object, check: Callable[[], bool]) -> bool:
    """Return the check's verdict, which is taken once. A check that cannot even run has failed."""
    if subject not in _verdicts:
        verdict = False
        with guarded("checking a shortcut"), torch.random.fork_rng(devices=[]), torch.no_grad():
            verdict = check()
        _verdicts[subject] = verdict
    if not _verdicts[subject]:
        notify("A shortcut is not taken: on this ComfyUI it does not give the plain pass's numbers.")
    return _verdicts[subject]
