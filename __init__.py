"""Triptych: prompts to conditioning, with any mix of text encoders."""

from importlib import import_module
from typing import Any

WEB_DIRECTORY = "./web"

# Served lazily, so that importing the package needs neither ComfyUI nor torch.
_EXPORTS = {
    "load": ".encoders.encoder",
    "Encoder": ".encoders.encoder",
    "combine": ".conditioning.pipeline",
    "Pipeline": ".conditioning.pipeline",
    "Conditioning": ".conditioning.result",
    "EncodedSet": ".bulk.dataset",
    "compare": ".encoders.compare.measuring",
    "Comparison": ".encoders.compare.report",
    "make_slider": ".sliders.making",
    "TriptychError": ".errors",
    "NODE_CLASS_MAPPINGS": ".nodes.registry",
    "NODE_DISPLAY_NAME_MAPPINGS": ".nodes.registry",
}
__all__ = [name for name in _EXPORTS if not name.startswith("NODE_")]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_EXPORTS[name], __name__), name)
    except AttributeError as error:  # ComfyUI asks with hasattr, which would hide it
        raise ImportError(f"Triptych could not load {name}: {error}") from error
