"""Before a device is trusted, it must agree with the CPU. Each check runs once in a process, when first needed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import TriptychError, quoted
from ..model_management import CPU, dtype_name, exact_arithmetic, is_out_of_memory
from ..notices import notify
from ..weights.mapping import Files
from ..weights.quant.derived import Derived
from ..weights.quant.detection import Unreadable
from ..weights.weight import Weight
from ..weights.weight_set import WeightSet
from . import probes, transfer

# By device and by the check's name: what was wrong, or None.
_verdicts: dict[torch.device, dict[str, str | None]] = {}


@dataclass(frozen=True)
class CheckedWays:
    """The ways of using a device that passed."""

    pinned: bool  # or plain copies, which the device waits for
    fused_attention: bool  # or torch's attention from ordinary products

    def attention(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.fused_attention else sdpa_kernel(SDPBackend.MATH)


def verdicts(device: torch.device) -> dict[str, str | None]:
    """Each check that has run on the device: what was wrong, or None."""
    return dict(_verdicts.get(device, {}))


def _fault(device: torch.device, name: str, probe: Callable[[], str | None]) -> str | None:
    """Running out of memory is no verdict: it is raised, and the check runs again next time."""
    known = _verdicts.setdefault(device, {})
    if name not in known:
        try:
            with torch.no_grad(), exact_arithmetic(device):
                known[name] = probe()
        except TriptychError:
            raise
        except Exception as error:  # backends refuse with TypeError and AssertionError too
            if is_out_of_memory(error):
                raise
            known[name] = f"failed with {quoted(error, 160)}"
    return None if known[name] is None else f"{name} {known[name]}"


def matmul_fault(device: torch.device, compute: torch.dtype, pinned: bool) -> str | None:
    name = f"the {dtype_name(compute)} matrix product" + ("" if pinned else " with plain copies")
    new_feed = partial(transfer.feed_for if pinned else transfer.Feed, device, None)
    return _fault(device, name, partial(probes.matmul, new_feed, compute))


def attention_fault(device: torch.device, fused: bool) -> str | None:
    def probe() -> str | None:
        with CheckedWays(pinned=False, fused_attention=fused).attention():
            return probes.attention(device)

    return _fault(device, "attention" if fused else "plain attention", probe)


def decoder_fault(device: torch.device, weight: Weight, files: Files, compute: torch.dtype) -> str | None:
    """Rows of zeros would pass on any decoder, so they leave the check to the next weight of the format."""
    name = f"decoding {weight.format.name} to {dtype_name(compute)}"
    if name not in _verdicts.get(device, {}) and not probes.has_values(weight, files):
        return None
    return _fault(device, name, partial(probes.decoder, weight, files, device, compute))


def _is_decoded_on_device(weight: Weight) -> bool:
    """A derived weight goes by its source's name, but is decoded on the CPU. Integers are notes and vocabularies."""
    if isinstance(weight.format, (Unreadable, Derived)) or not weight.format.decodes_on_device or 0 in weight.shape:
        return False
    return weight.format.plain_dtype is None or weight.format.plain_dtype.is_floating_point


def _any_decoder_fault(source: WeightSet, device: torch.device, compute: torch.dtype) -> str | None:
    """Matrices go first, since they show most. Embedding tables never reach the device."""
    weights = [weight for name, weight in source.weights.items() if name not in source.tables]
    weights.sort(key=lambda weight: len(weight.shape) != 2)
    with source.files() as files:
        faults = (decoder_fault(device, weight, files, compute) for weight in weights if _is_decoded_on_device(weight))
        return next(filter(None, faults), None)


def is_sound(device: torch.device) -> bool:
    """For a pass that does not go through `place`, as on weights that the host holds, and so has no safe way."""
    if device == CPU:
        return True
    try:
        return not (matmul_fault(device, torch.float32, pinned=False) or attention_fault(device, fused=True))
    except RuntimeError:  # out of memory, so it is still unchecked
        return False


def checked_ways(source: WeightSet, device: torch.device, compute: torch.dtype, may_pin: bool) -> CheckedWays | None:
    """How these weights may run on the device, or None if they may not. Whatever failed gets a notice."""
    fast_matmul = matmul_fault(device, compute, may_pin)
    fault = fast_matmul and matmul_fault(device, compute, pinned=False)
    fused_attention = None
    if fault is None:
        fused_attention = attention_fault(device, fused=True)
        fault = fused_attention and attention_fault(device, fused=False)
    fault = fault or _any_decoder_fault(source, device, compute)
    if fault is not None:
        notify(
            f"{device} failed Triptych's self-check: {fault}. So {source.label} runs on the CPU, and is not cached. "
            'Update torch and the graphics driver, or set the device to "cpu".'
        )
        return None
    for worked_around in filter(None, (fast_matmul, fused_attention)):
        notify(
            f"On {device}, {worked_around} in Triptych's self-check, so a slower way that passed is used. "
            "Updating torch and the graphics driver may help."
        )
    return CheckedWays(pinned=may_pin and fast_matmul is None, fused_attention=fused_attention is None)
