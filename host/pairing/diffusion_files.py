"""What a diffusion model's file needs of its text encoder, from its header and ComfyUI's own detection."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import comfy.model_detection as detection
import torch

from ...configs.pairings import PAIRINGS, Pairing
from ...notices import gathering, log
from ...walking import file_times
from ...weights.bundle import Bundle, open_bundles
from ...weights.containers.gguf_file import ORIGINAL_SHAPE
from ..replacing import replaced

# Where ComfyUI's detection puts the width of the rows that the model takes.
_WIDTHS = ("context_in_dim", "cap_feat_dim", "text_dim", "context_dim")
_WITH_A_HEADER = (".safetensors", ".sft", ".gguf")


def _shapes(bundle: Bundle) -> dict[str, tuple[int, ...]]:
    """Those of the diffusion model's tensors. ComfyUI-GGUF's converter folds some, and notes what they were."""
    stated = {key: bundle.metadata.get(ORIGINAL_SHAPE + key, stored.shape) for key, stored in bundle.tensors.items()}
    shapes = {key: tuple(map(int, shape)) for key, shape in stated.items()}
    prefix = detection.unet_prefix_from_state_dict(shapes)
    return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)} or shapes


def _config(path: Path) -> Any:
    (bundle,) = open_bundles(path)
    shapes, metadata = _shapes(bundle), bundle.metadata if bundle.container_format == "safetensors" else None

    def detected(shapes: Mapping[str, Sequence[int]]) -> Any:
        zeros = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}  # they take no memory
        with replaced(logging, "error", log.debug):  # stock's own loader reports a model that it does not know
            return detection.model_config_from_unet(zeros, "", metadata=metadata)

    if (config := detected(shapes)) is not None:
        return config
    empty = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return detected({key: one.shape for key, one in detection.convert_diffusers_mmdit(empty, "").items()})


def _class_name(config: Any) -> str | None:
    """Its nearest class that we know. A class between that names another model or encoder makes it unknown."""
    known = {name for pairing in PAIRINGS for name in pairing.classes}
    kind: Any
    for kind in type(config).__mro__:
        if kind.__name__ in known:
            is_the_same_model = kind.unet_config.get("image_model") == config.unet_config.get("image_model")
            return kind.__name__ if is_the_same_model else None
        if "clip_target" in vars(kind):
            break
    return None


@lru_cache(maxsize=64)
def _needs(path: Path, times: object) -> tuple[Pairing, ...]:
    """`times` only makes a changed file a new key."""
    try:
        with gathering(logged=False):
            config = _config(path)
        name = _class_name(config)
        width = next((config.unet_config[key] for key in _WIDTHS if key in config.unet_config), None)
    except Exception:  # its own loader says what is wrong with it
        log.debug("Triptych: %s is no diffusion model that it can tell.", path, exc_info=True)
        return ()
    return tuple(one for one in PAIRINGS if name in one.classes and (None in (width, one.width) or width == one.width))


def needs(path: Path) -> tuple[Pairing, ...]:
    """The pairings that fit the model in this file. There are none where that cannot be told."""
    return _needs(path, file_times(path)) if path.suffix.lower() in _WITH_A_HEADER else ()
