"""What Triptych Load CLIP does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import comfy.sd
import nodes

from ...engine.cache import CACHE
from ...errors import TriptychError, check_choice
from ...model_management import PRECISIONS
from ...notices import notify
from .. import folders
from .clip import HostedCLIP
from .files.opening import open_states
from .identity import HOST_CODE, content_key
from .model import HostedModel
from .request import WEIGHTS, Request

NO_FILE = "none"
_WAYS = {
    "streamed": "Weights are read from the file as they are needed",
    "stock": "Weights are held by ComfyUI",
    "auto": "Weights are held by ComfyUI when there is room, and otherwise read from the file",
}


def types() -> list[str]:
    """Those of the running ComfyUI's own loaders."""
    loaders = (nodes.CLIPLoader, nodes.DualCLIPLoader)
    offered = [kind for loader in loaders for kind in loader.INPUT_TYPES()["required"]["type"][0]]
    return list(dict.fromkeys([*offered, *(member.name.lower() for member in comfy.sd.CLIPType)]))


def request_for(names: Sequence[str | None], kind: str, device: str, precision: str, weights: str) -> Request:
    check_choice("type", kind, types())
    check_choice("precision", precision, PRECISIONS)
    check_choice("value of weights", weights, WEIGHTS)
    paths = [folders.find_encoder(name) for name in names if name and name != NO_FILE]
    if not paths:
        raise TriptychError(
            "No file is chosen. Put a text encoder in models/text_encoders, and choose it as clip_name."
        )
    return Request(tuple(open_states(paths, kind)), kind, "auto" if device == "default" else device, precision, weights)


def _description(hosted: HostedModel) -> dict[str, Any]:
    """Stock often ignores the type, so this says what it really built."""
    weights, origins = hosted.streaming.source.weights, hosted.skeleton.origins
    lines = [f"ComfyUI's model: {hosted.runner.name}"]
    for state in dict.fromkeys(origins.values()):
        keys = [key for key, origin in origins.items() if origin is state]
        formats = Counter[str]()
        for key in keys:
            formats[weights[key].format.name] += weights[key].stored.size
        places = ", ".join(dict.fromkeys(key.partition(".")[0] for key in keys))
        lines.append(f"{places}: {state.label}, {formats.most_common(1)[0][0]}")
    return {"lines": lines, "notices": hosted.skeleton.notices}


def load(request: Request) -> tuple[HostedCLIP, list[str]]:
    """The CLIP and its report. Files that have loaded before are not built until the cache lacks a result."""
    clip = HostedCLIP(request)
    key = str(content_key("description", HOST_CODE, request.identity, request.label, request.precision))
    description = CACHE.get(key)
    if description is None:
        description = _description(clip.hosted())
        CACHE.put({key: description})
    notify(*description["notices"], *(notice for state in request.states for notice in state.notices()))
    way = "streamed" if request.weights == "auto" and request.device.type == "cpu" else request.weights
    return clip, [*description["lines"], f"Runs on {request.device}. {_WAYS[way]}"]
