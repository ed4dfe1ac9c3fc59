"""Sharing memory with ComfyUI: weights that stay on a GPU are registered, so that it can unload them at any time."""

import weakref
from typing import Any

import comfy.model_management as management
import torch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher

from ..engine.placement import Memory
from ..engine.transfer import Resident
from ..model_management import CPU
from . import compat


class TriptychWeights(torch.nn.Module):
    """An empty module for ComfyUI to track. Its name appears in the log."""

    def __init__(self, resident: Resident) -> None:
        super().__init__()
        self.resident = weakref.ref(resident)


class ResidentPatcher(ModelPatcher):
    """One for each encoder and not for each CLIP, so that swapping one loader leaves the others on the GPU."""

    def loaded_size(self) -> int:
        resident = self.model.resident()
        return resident.size if resident is not None and resident.active else 0

    def model_size(self) -> int:
        """Return 0 until it is registered, or ComfyUI would unpin this much of other models' RAM for it."""
        return self.loaded_size()

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        if (resident := self.model.resident()) is not None:
            resident.active = True  # the tiles follow as the pass fetches them
        self.model.device = device_to
        return self.loaded_size()

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        freed = self.loaded_size()
        if (resident := self.model.resident()) is not None:
            resident.drop()
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.partially_unload()


def _dynamic_models(device: torch.device) -> list[Any]:
    """Return the loaded models under dynamic VRAM, which gives up their pages whenever torch needs memory."""
    loaded = [held for held in compat.loaded_models() if held.device == device]
    return [held for held in loaded if hasattr(held.model, "is_dynamic") and held.model.is_dynamic()]


def _evictable(device: torch.device) -> int:
    """Return a dynamic model's pages. Its few small weights that are ordinary tensors cannot be evicted."""
    patchers = [held.model for held in _dynamic_models(device)]
    return sum(patcher.loaded_size() - patcher.model.model_loaded_weight_memory for patcher in patchers)


def _unused(device: torch.device) -> int:
    try:
        return int(management.get_free_memory(device))
    except RuntimeError:  # CUDA cannot answer on a full GPU
        return 0


class HostMemory(Memory):
    def free(self, device: torch.device) -> int:
        return _unused(device) + _evictable(device)

    def reserved(self) -> int:
        """Return ComfyUI's own reserve. Past it, Windows' driver spills into RAM and raises no error."""
        return int(management.extra_reserved_memory())

    def may_reside(self, size: int, working: int, device: torch.device) -> bool:
        """Allow it only if not even a page is evicted. ComfyUI asks for 1.1 times the size, and its reserve."""
        streams = management.vram_state in (management.VRAMState.LOW_VRAM, management.VRAMState.NO_VRAM)
        if management.DISABLE_SMART_MEMORY or streams or device.type == "mps":
            return False
        reserve = max(management.minimum_inference_memory(), working)
        return bool(_unused(device) >= size * 1.1 + reserve)

    def may_pin(self) -> bool:
        return not getattr(args, "disable_pinned_memory", False)

    def make_room(self, size: int, device: torch.device) -> None:
        """Free memory, that of our other encoders first. Dynamic models are spared, to keep their pinned RAM."""
        super().make_room(size, device)
        if self.free(device) < size:
            management.free_memory(size - _evictable(device), device, keep_loaded=_dynamic_models(device))

    def keep(self, resident: Resident) -> None:
        if resident.registration is None:
            resident.registration = ResidentPatcher(TriptychWeights(resident), resident.device, CPU)
        management.load_models_gpu([resident.registration], force_full_load=True)
