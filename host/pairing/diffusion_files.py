"""What a diffusion model's file needs of its text encoder, from its header and ComfyUI's own detection."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_detection as detection
import comfy.supported_models
import torch

from ...configs.pairings import PAIRINGS, Pairing
from ...weights.bundle import Bundle, open_bundles
from ...weights.containers.gguf_file import ORIGINAL_SHAPE
from ..files import index

# Where ComfyUI's detection puts the width of the rows that the model takes.
_WIDTHS = ("context_in_dim", "cap_feat_dim", "text_dim", "context_dim")
_WITH_A_HEADER = (".safetensors", ".sft", ".gguf")


def _shapes(bundle: Bundle) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the model's tensors. ComfyUI-GGUF's converter folds some, and notes what they were."""
    stated = {key: bundle.metadata.get(ORIGINAL_SHAPE + key, stored.shape) for key, stored in bundle.tensors.items()}
    shapes = {key: tuple(map(int, shape)) for key, shape in stated.items()}
    prefix = detection.unet_prefix_from_state_dict(shapes)
    return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)} or shapes


def _config(path: Path) -> Any:
    (bundle,) = open_bundles(path)
    shapes, metadata = _shapes(bundle), bundle.metadata if bundle.container_format == "safetensors" else None

    def detected(shapes: Mapping[str, Sequence[int]]) -> Any:
        zeros = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}  # they take no memory
        found = detection.detect_unet_config(zeros, "", metadata=metadata)
        # Stock's function for this last step would log an error for a model that it does not know.
        kinds = (kind for kind in comfy.supported_models.models if found is not None and kind.matches(found, zeros))
        return next((kind(found) for kind in kinds), None)

    if (config := detected(shapes)) is not None:
        return config
    empty = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return detected({key: one.shape for key, one in detection.convert_diffusers_mmdit(empty, "").items()})


def _class_name(config: Any) -> str | None:
    """Return the config's nearest class that we know, unless a class between names another model or encoder."""
    known = {name for pairing in PAIRINGS for name in pairing.classes}
    kind: Any
    for kind in type(config).__mro__:
        if kind.__name__ in known:
            is_the_same_model = kind.unet_config.get("image_model") == config.unet_config.get("image_model")
            return kind.__name__ if is_the_same_model else None
        if "clip_target" in vars(kind):
            break
    return None


def _needs(path: Path) -> tuple[Pairing, ...]:
    try:
        config = _config(path)
    except (LookupError, AttributeError, RuntimeError):  # stock's detection fails so on a file that is no such model
        return ()
    name = None if config is None else _class_name(config)
    width = name and next((config.unet_config[key] for key in _WIDTHS if key in config.unet_config), None)
    return tuple(one for one in PAIRINGS if name in one.classes and (None in (width, one.width) or width == one.width))


def needs(path: Path) -> tuple[Pairing, ...]:
    """Return the pairings that fit the model in this file. There are none where that cannot be told."""
    return index.header_of(path, _needs) if path.suffix.lower() in _WITH_A_HEADER else ()
