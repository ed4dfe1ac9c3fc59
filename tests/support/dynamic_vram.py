"""ComfyUI's own dynamic patcher, on a simulated device with simulated pages of comfy-aimdo."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import kind_parity
from support import hosted


class Pages:
    """A model's pages in VRAM. Only half are ever used, as when blocks are skipped."""

    moved = 0  # the bytes that all models have brought onto the device

    def __init__(self, *args):
        self.size = self.used = 0

    def alloc(self, size):
        self.size += size
        self.prioritize()
        return self, self.size - size, size

    def prioritize(self):
        Pages.moved += self.size // 2 - self.used
        self.used = self.size // 2

    def loaded_size(self):
        return self.used

    def free_memory(self, size):
        freed, self.used = self.used, 0
        return freed


@contextmanager
def dynamic_vram(free):
    """As main.py sets it up. Tensors on the device say that they are on the CPU, so stock's layers cast them there."""
    import comfy.memory_management
    import comfy.model_management as management
    import comfy.model_patcher as patchers
    import comfy_aimdo.host_buffer
    import comfy_aimdo.model_vbar

    changes = (
        (patchers, "CoreModelPatcher", patchers.ModelPatcherDynamic),
        (comfy.memory_management, "aimdo_enabled", True),
        (comfy.utils, "load_safetensors", lambda path: (comfy.utils.safetensors.torch.load_file(path), None)),
        (management, "is_device_cpu", lambda device: device == torch.device("cpu")),
        (comfy_aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0, truncate=lambda *_, **__: None)),
        (comfy_aimdo.model_vbar, "ModelVBAR", Pages),
        (comfy_aimdo.model_vbar, "vbars_analyze", lambda *_: 0),
    )
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(kind_parity.release)
        yield stack.enter_context(hosted.simulated_gpu(free))
