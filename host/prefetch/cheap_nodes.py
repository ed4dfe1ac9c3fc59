"""Which nodes may be run ahead of their job: only ComfyUI's own that are cheap and have no effects."""

from collections.abc import Mapping
from typing import Any

import folder_paths
import nodes
from PIL import Image

from ..graph import code_file, declared_inputs, is_trusted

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
    + ("CLIPSetLastLayer", "T5TokenizerOptions")
)
MOST_PIXELS = 2048 * 2048  # a larger picture takes longer to load and scale than an encoder does


def is_cheap(name: str) -> bool:
    kind = nodes.NODE_CLASS_MAPPINGS.get(name)
    if not is_trusted(kind):
        return False
    is_on_plain_values = code_file(kind).stem in _PLAIN_FILES and not getattr(kind, "OUTPUT_NODE", False)
    return is_on_plain_values or name in _CHEAP


def _pixels(name: str, inputs: Mapping[str, Any]) -> float:
    """Estimate the size of the picture that a node will make, from its widgets or its file's header."""
    if name.startswith("LoadImage"):
        with Image.open(folder_paths.get_annotated_filepath(inputs["image"])) as picture:
            return picture.width * picture.height * getattr(picture, "n_frames", 1)
    numbers = {key.rpartition(".")[2]: value for key, value in inputs.items() if isinstance(value, (int, float))}
    by_sides = numbers.get("width", 0) * numbers.get("height", 0) * numbers.get("batch_size", 1)
    return max(by_sides, numbers.get("megapixels", 0) * 1024 * 1024)


def is_costly(name: str, inputs: Mapping[str, Any]) -> bool:
    return name in _CHEAP and _pixels(name, inputs) > MOST_PIXELS


def is_encoder(name: str) -> bool:
    """Return whether it is a node of ComfyUI's, or Triptych Encode, that encodes a prompt and generates nothing.

    The music models generate inside their encode nodes, which is why those take a seed.
    """
    kind = nodes.NODE_CLASS_MAPPINGS.get(name)
    if not is_trusted(kind) or "CONDITIONING" not in kind.RETURN_TYPES[:1] or getattr(kind, "OUTPUT_NODE", False):
        return False
    inputs = declared_inputs(kind)
    return "clip" in inputs and "seed" not in inputs
