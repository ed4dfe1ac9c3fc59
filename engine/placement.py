"""Where a pass runs: on weights that stay on the device, on streamed ones, or on the CPU."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from math import prod
from typing import TypeVar
from weakref import WeakValueDictionary

import torch

from ..errors import quoted
from ..model_management import CPU, empty_device_cache, is_out_of_memory
from ..notices import notify
from ..weights.weight_set import WeightSet
from . import selfcheck
from .linear import DEVICE_TILE, Patches
from .transfer import LANES, Feed, Resident, feed_for

Result = TypeVar("Result")
_RESERVE = 1 << 30  # left free for the user's other work
_VOCABULARY = 1 << 16  # rows
_ATTENTION_SCORES = 128 << 20
_PATCHING = 3 * 4  # bytes for each element: the weight, the change to it and their sum, in float32

# Handles own their residents, so the last handle of a file takes its weights off the device with it.
_residents: WeakValueDictionary[tuple[str, torch.device], Resident] = WeakValueDictionary()


class Memory:
    """Says how much of a device's memory may be used. A host overrides its methods."""

    def free(self, device: torch.device) -> int:
        if device.type not in ("cuda", "xpu"):
            return 0  # shared with the CPU, where the file's pages already are
        api = getattr(torch, device.type)
        try:
            return api.mem_get_info(device)[0] + api.memory_reserved(device) - api.memory_allocated(device)
        except (RuntimeError, AttributeError):  # a full GPU, an integrated Intel one, or Intel's before torch 2.6
            return 0

    def reserved(self) -> int:
        """Return the bytes that a pass must leave free, on top of what it needs itself."""
        return 0

    def may_reside(self, size: int, working: int, device: torch.device) -> bool:
        """Return whether weights of this size could stay on the device without evicting anything."""
        return self.free(device) >= size + working + _RESERVE

    def may_pin(self) -> bool:
        return True

    def make_room(self, size: int, device: torch.device) -> None:
        for resident in list(_residents.values()):
            if resident.device == device and self.free(device) < size:
                resident.drop()

    def keep(self, resident: Resident) -> None:
        resident.active = True


def resident_size(source: WeightSet) -> int:
    """Return the bytes of the weights that would stay on a device. Embedding tables stay in the file."""
    formats = [weight.format for name, weight in source.weights.items() if name not in source.tables]
    held = [stored for one in formats for stored in (one.stored, *one.scales)]
    return sum({id(stored): stored.size for stored in held}.values())


def largest_matrix(source: WeightSet) -> tuple[int, int]:
    """Return the shape of the largest matrix, leaving out embeddings and the LM head."""
    shapes = [(w.row_count, w.row_length) for name, w in source.weights.items() if name not in source.tables]
    return max((shape for shape in shapes if shape[0] < _VOCABULARY), key=prod, default=(0, 0))


def planned_memory(source: WeightSet, rows: int, patches: Patches | None) -> int:
    """Estimate the bytes that a streamed pass needs on the device. Embedding tables are patched on the CPU."""
    matrix = largest_matrix(source)
    buffers = min(DEVICE_TILE, prod(matrix)) * 4 * (LANES + 2)
    activations = rows * (3 * max(matrix) + 8 * min(matrix)) * 4
    patched = [name for name in source.weights if name not in source.tables and patches is not None and name in patches]
    largest_patched = max((prod(source.weights[name].shape) for name in patched), default=0)
    return buffers + activations + _ATTENTION_SCORES + _PATCHING * largest_patched


def release(residents: Iterable[Resident]) -> int:
    """Take these weights off their devices, and return the bytes that they held. The next pass fetches them again."""
    residents = list(residents)
    freed = sum(resident.drop() for resident in residents)
    for device in {resident.device for resident in residents}:
        empty_device_cache(device)
    return freed


def _resident_for(source: WeightSet, device: torch.device, owned: set[Resident]) -> Resident:
    resident = _residents.setdefault((source.identity, device), Resident(device, resident_size(source)))
    # Those of the file under an earlier identity. Without this they would hold their memory and never be used.
    owned.difference_update([other for other in owned if other.device == device and other is not resident])
    owned.add(resident)
    return resident


def _clear_space(resident: Resident, working: int, memory: Memory) -> None:
    if resident.active and memory.free(resident.device) < working + resident.size - resident.held:
        resident.drop()  # our own weights give way before the diffusion model does
    if memory.free(resident.device) < working:
        memory.make_room(working, resident.device)


def _discard_pending_error(device: torch.device) -> None:
    """Run one kernel, since CUDA reports a failed allocation again at the next, which may be the sampler's."""
    with suppress(RuntimeError):
        torch.ones(1, dtype=torch.uint8, device=device).add_(1).cpu()


def place(
    source: WeightSet,
    device: torch.device,
    working: int,
    memory: Memory,
    owned: set[Resident],
    run: Callable[[Feed], Result],
    compute: torch.dtype = torch.float32,
) -> tuple[Result, torch.device]:
    """Call `run` in the best way that works, and say on which device that was: the CPU, or one that was checked."""
    if device == CPU:
        return run(Feed(CPU)), CPU
    resident, label = _resident_for(source, device, owned), source.label
    for first_try in (True, False):
        kept = None
        try:
            _clear_space(resident, working, memory)
            if not selfcheck.may_run(source, device, compute, memory.may_pin()):
                break
            if first_try and not resident.active and memory.may_reside(resident.size, working, device):
                memory.keep(resident)
            kept = resident if resident.active else None
            with closing(feed_for(device, kept) if memory.may_pin() else Feed(device, kept)) as feed:
                return run(feed), device
        except NotImplementedError as error:
            notify(f"{device} cannot do a step that {label} needs ({quoted(error, 120)}), so it runs on the CPU.")
            break
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Only here, after the handler, has the traceback let go of the failed pass's tensors.
        release([resident])
        _discard_pending_error(device)
        if kept is None:
            notify(f"{device} ran out of memory, so {label} runs on the CPU.")
            break
        notify(f"{device} ran out of memory, so {label} is streamed from its file.")
    resident.drop()
    return run(Feed(CPU)), CPU
