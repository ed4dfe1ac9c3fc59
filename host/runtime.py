"""Builds the engine's Runtime from ComfyUI's flags, progress bar and interrupts."""

from collections.abc import Callable, Mapping

import comfy.model_management as management
import comfy.utils
import torch

from ..engine.linear import Patches
from ..engine.runtime import Runtime
from ..model_management import FP8
from .memory import HostMemory


def progress() -> Callable[[int, int], None]:
    bars: list[comfy.utils.ProgressBar] = []

    def tick(done: int, total: int) -> None:
        management.throw_exception_if_processing_interrupted()  # the bar checks too, but is throttled
        if not bars or done == 0:
            bars[:] = [comfy.utils.ProgressBar(total)]
        bars[0].update_absolute(done, total)

    return tick


def _uncastable(device: torch.device) -> tuple[torch.dtype, ...]:
    return tuple(dtype for dtype in (torch.bfloat16, *FP8) if not management.supports_cast(device, dtype))


def host_runtime(forced_device: torch.device | None = None, patches: Mapping[str, Patches] | None = None) -> Runtime:
    device = management.text_encoder_device()
    dtype = management.text_encoder_dtype(device)
    return Runtime(device, forced_device, dtype, _uncastable, HostMemory(), progress(), patches or {})
