"""Which nodes may be run ahead of their job: only ComfyUI's own that are cheap and have no effects."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

import nodes

from ..graphs import declared_inputs

# Every node in these files of comfy_extras works on plain values.
_PLAIN_FILES = frozenset(
    f"nodes_{name}"
    for name in ("primitive", "string", "logic", "math", "number_convert", "resolution", "seed", "toolkit")
)
_CHEAP = frozenset(
    ("LoadImage", "LoadImageOutput", "EmptyImage", "GetImageSize", "ImageInvert", "PreviewAny")
    + ("ImageScale", "ImageScaleBy", "ImageScaleToTotalPixels", "ImageScaleToMaxDimension", "FluxKontextImageScale")
    + ("ResizeImageMaskNode", "ResizeAndPadImage", "ResizeImagesByLongerEdge", "ResizeImagesByShorterEdge")
    + ("ImageCrop", "ImageFlip", "ImageRotate", "ImageStitch", "ImagePadForOutpaint", "LTXVPreprocess")
    + ("ImageBatch", "BatchImagesNode", "ImageFromBatch")
    + ("LoraLoader", "CLIPSetLastLayer", "T5TokenizerOptions")
)
_COMFY = Path(nodes.__file__).parent
_OUR_NODES = Path(__file__).parent.parent.parent / "nodes"


def _home(kind: Any) -> Path:
    """The file of the code that runs the node. It is a pack's, if one has replaced or wrapped that."""
    method = inspect.getattr_static(kind, "execute" if hasattr(kind, "define_schema") else kind.FUNCTION)
    return Path(getattr(method, "__func__", method).__code__.co_filename)


def is_stocks(kind: Any) -> bool:
    """Whether this node class is ComfyUI's own, and no pack has replaced its code."""
    is_a_packs = getattr(kind, "RELATIVE_PYTHON_MODULE", "").startswith("custom_nodes")
    home = _home(kind)
    return not is_a_packs and (home == _COMFY / "nodes.py" or home.parent == _COMFY / "comfy_extras")


def is_cheap(name: str) -> bool:
    kind = nodes.NODE_CLASS_MAPPINGS.get(name)
    try:
        is_plain = _home(kind).stem in _PLAIN_FILES and not getattr(kind, "OUTPUT_NODE", False)
        return (is_plain or name in _CHEAP) and is_stocks(kind)
    except AttributeError:
        return False


@cache
def _takes_a_clip(kind: Any) -> bool:
    return any(declared[0] == "CLIP" for declared in declared_inputs(kind).values())


def is_encoder(name: str) -> bool:
    """Whether it is a node of ComfyUI's, or Triptych Encode, that encodes a prompt or generates text."""
    kind = nodes.NODE_CLASS_MAPPINGS.get(name)
    try:
        gives = "CONDITIONING" in kind.RETURN_TYPES[:1] or name.startswith("TextGenerate")
        is_known = gives and (is_stocks(kind) or _home(kind).parent == _OUR_NODES)
        return is_known and not getattr(kind, "OUTPUT_NODE", False) and _takes_a_clip(kind)
    except (AttributeError, TypeError):
        return False
