"""ComfyUI's flags, progress bar, interrupts and node display, as the core wants them."""

import sys
from collections.abc import Callable, Iterable, Mapping

import comfy.model_management as management
import comfy.utils
import torch
from comfy_execution.utils import get_executing_context

from ..encoders.runtime import Runtime
from ..encoders.weights import Patches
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


# For each node that shows notices: the run that gave them, and the notices. A node may encode several times.
_shown: dict[str, tuple[str, list[str]]] = {}


def show_on_node(notices: Iterable[str]) -> None:
    """Works on any node, stock's included. Without a server there is nobody to tell."""
    context = get_executing_context()
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if context is None or server is None:
        return
    run, before = _shown.pop(context.node_id, ("", []))
    now = list(dict.fromkeys([*(before if run == context.prompt_id else ()), *notices]))
    if now:
        _shown[context.node_id] = context.prompt_id, now
    if now or before:  # an empty text would put a box on every node, so it is sent only to clear one
        server.send_progress_text("\n".join(now), context.node_id)
