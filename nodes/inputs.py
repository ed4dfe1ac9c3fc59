"""Socket types, and the widgets that several nodes have."""

from typing import Any

from ..conditioning.pipeline import STAND_INS
from ..model_management import PRECISIONS, accelerators
from ..tokenizers.syntax import SYNTAXES

CATEGORY = "Triptych"
ENCODER, SLIDER = "TRIPTYCH_ENCODER", "TRIPTYCH_SLIDER"
Inputs = dict[str, dict[str, tuple[Any, dict[str, Any]]]]


def declare(kind: Any, tooltip: str, default: Any = None, **more: Any) -> tuple[Any, dict[str, Any]]:
    """A socket or widget. A list of values is a drop-down list, which starts on `default` or its first."""
    if not isinstance(kind, str):
        kind = list(kind)
        default = default or next(iter(kind), None)
    return kind, {"tooltip": tooltip, **({} if default is None else {"default": default}), **more}


def encoder_file(names: list[str], start: str | None) -> tuple[Any, dict[str, Any]]:
    return declare(names, "A file or folder in models/text_encoders, or a checkpoint.", start)


def device_choice() -> tuple[Any, dict[str, Any]]:
    return declare(["auto", "cpu", *accelerators()], "auto is ComfyUI's device for text encoders.")


CLIP = declare("CLIP", "From any loader, through any LoRA loaders.")
TEXT = declare("STRING", "The prompt.", "", multiline=True, dynamicPrompts=True)
SYNTAX = declare(
    SYNTAXES,
    "comfy: (word:1.2) as in ComfyUI. a1111: nested weights multiply, [word] weakens, BREAK starts a chunk. "
    "plain: everything is text.",
)
STAND_IN = declare(
    STAND_INS,
    "What takes the place of an encoder that is left out. stock: what ComfyUI does. zeros: rows of zeros. "
    "empty: its encoded empty prompt (keep it connected, at strength 0 in Triptych Encode).",
)
PRECISION = declare(
    PRECISIONS,
    "auto: ComfyUI's own numbers. fp32: the file's values, never rounded. bf16: multiplies in bf16, about 1% off. "
    "fast: your CPU's quickest arithmetic for this file, up to a few percent off.",
)
OVERWRITE = declare("BOOLEAN", "Replace a different file of the same name.", False)


def encoding() -> Any:
    """host/encoding.py, imported when a node runs. A change in ComfyUI's internals must not stop the pack loading."""
    from ..host import encoding

    return encoding
