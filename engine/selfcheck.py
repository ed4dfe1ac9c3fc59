"""Before a device is trusted, it must agree with the CPU. Each check runs once in a process, when first needed."""

from collections.abc import Callable
from functools import partial

import torch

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


def verdicts(device: torch.device) -> dict[str, str | None]:
    """Return each check that has run on the device, with what was wrong, or None."""
    return dict(_verdicts.get(device, {}))


def _fault(device: torch.device, name: str, probe: Callable[[], str | None]) -> str | None:
    """Run a check once, and return what was wrong. Running out of memory is raised, and is no verdict."""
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


def attention_fault(device: torch.device) -> str | None:
    return _fault(device, "attention", partial(probes.attention, device))


def decoder_fault(device: torch.device, weight: Weight, files: Files, compute: torch.dtype) -> str | None:
    """Check a format's decoder. Rows of zeros would pass on any, so they leave that to the format's next weight."""
    name = f"decoding {weight.format.name} to {dtype_name(compute)}"
    if name not in _verdicts.get(device, {}) and not probes.has_values(weight, files):
        return None
    return _fault(device, name, partial(probes.decoder, weight, files, device, compute))


def _is_decoded_on_device(weight: Weight) -> bool:
    """Return whether the device decodes this weight. Derived weights and integers stay on the CPU."""
    if isinstance(weight.format, (Unreadable, Derived)) or not weight.format.decodes_on_device or 0 in weight.shape:
        return False
    return weight.format.plain_dtype is None or weight.format.plain_dtype.is_floating_point


def _any_decoder_fault(source: WeightSet, device: torch.device, compute: torch.dtype) -> str | None:
    """Check each format's decoder, on a matrix if there is one. Embedding tables never reach the device."""
    weights = [weight for name, weight in source.weights.items() if name not in source.tables]
    weights.sort(key=lambda weight: len(weight.shape) != 2)
    with source.files() as files:
        faults = (decoder_fault(device, weight, files, compute) for weight in weights if _is_decoded_on_device(weight))
        return next(filter(None, faults), None)


def is_sound(device: torch.device) -> bool:
    """Return whether a result of this device may be cached, where the host holds the weights and runs the pass."""
    if device == CPU:
        return True
    try:
        return not (matmul_fault(device, torch.float32, pinned=False) or attention_fault(device))
    except RuntimeError:  # out of memory, so it is still unchecked
        return False


def may_run(source: WeightSet, device: torch.device, compute: torch.dtype, pinned: bool) -> bool:
    """Return whether the device passes every check that these weights need. If not, a notice says which failed."""
    fault = (
        matmul_fault(device, compute, pinned) or attention_fault(device) or _any_decoder_fault(source, device, compute)
    )
    if fault is not None:
        notify(
            f'Update torch and the graphics driver, or set the device to "cpu". {device} failed Triptych\'s self-check '
            f"({fault}), so {source.label} runs on the CPU, and is not cached."
        )
    return fault is None
