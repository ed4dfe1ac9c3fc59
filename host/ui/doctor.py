"""The doctor's report inside ComfyUI, for the button in its Settings."""

import sys
import threading

import comfy.model_management as management
from comfy.cli_args import args

from ...engine.doctor import report
from ..compat import has_dynamic_vram
from ..memory import HostMemory

# Only switches, since the flags with values hold paths and addresses.
_FLAGS = (
    "cpu gpu_only highvram lowvram novram disable_smart_memory disable_pinned_memory disable_dynamic_vram fast_disk "
    "fp8_e4m3fn_text_enc fp8_e5m2_text_enc fp16_text_enc bf16_text_enc fp32_text_enc"
)
_measuring = threading.Lock()  # two reports at once would halve each other's rates


def host_report(busy: bool = False) -> str:
    version = getattr(sys.modules.get("comfyui_version"), "__version__", "of unknown version")
    dynamic = has_dynamic_vram()
    flags = ", ".join(flag for flag in _FLAGS.split() if getattr(args, flag, False))
    device = management.text_encoder_device()
    lines = [
        f"ComfyUI {version}, dynamic VRAM {'on' if dynamic else 'off'}, text encoders on {device}",
        f"ComfyUI's flags for memory and precision: {flags or 'none'}",
    ]
    if busy:
        lines.append("A workflow was running, so the rates below are too low.")
    with _measuring:
        return report(lines, device, HostMemory())
