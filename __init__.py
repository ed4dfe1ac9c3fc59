"""Triptych turns prompts into conditioning, with any mix of text encoders.

`load` opens an encoder, `combine` joins encoders for a diffusion model, and `Pipeline.encode` encodes a prompt:

>>> import triptych
>>> clip_l = triptych.load("clip_l.safetensors")
>>> t5 = triptych.load("t5xxl_fp16.safetensors")
>>> triptych.combine("flux", clip_l, t5).encode("a (red:1.2) fox")
<Conditioning for flux: cond [1, 256, 4096], pooled [1, 768]>

The examples on the other names use such encoders as `clip_l`, `clip_g` and `t5`, and all three combined as `sd3`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "1.2.0"
__all__ = [
    "load",
    "Encoder",
    "combine",
    "Pipeline",
    "Conditioning",
    "EncodedSet",
    "compare",
    "Comparison",
    "make_slider",
    "TriptychError",
]
WEB_DIRECTORY = "./web"

# Editors and type checkers read the imports. At run time each name is imported at its first use, so that importing
# the package needs neither ComfyUI nor torch.
if TYPE_CHECKING:
    from .bulk.dataset import EncodedSet
    from .conditioning.pipeline import Pipeline, combine
    from .conditioning.result import Conditioning
    from .encoders.compare.measuring import compare
    from .encoders.compare.report import Comparison
    from .encoders.encoder import Encoder, load
    from .errors import TriptychError
    from .sliders.making import make_slider
else:
    _MODULES = {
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

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(_MODULES[name], __name__), name)
        except AttributeError as error:  # ComfyUI asks with hasattr, which would hide it
            raise ImportError(f"Triptych could not load {name}: {error}") from error

    def __dir__() -> list[str]:
        """List the public names, for help() and for completion. The nodes are left out, since they need ComfyUI."""
        return [*__all__, "__version__"]
