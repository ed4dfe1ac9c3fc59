"""Loading a hosted CLIP, for Triptych Load CLIP and for the switch.

What leans on ComfyUI's internals is imported inside the attempt, so that a failed import gives way to stock too.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.sd
import nodes

from ...errors import TriptychError, check_choice
from ...model_management import CPU, PRECISIONS, pick_device
from ...notices import notify
from .. import folders, messages
from ..ahead.upcoming import note_loaded
from ..messages import Graph
from .floor import stock_instead

NO_FILE, AS_STOCK = "none", "Runs as stock does"
WEIGHTS = ("auto", "streamed", "stock")


@dataclass(frozen=True)
class LoaderCall:
    """A call of stock's `load_clip`, with the loader's type and our own two options."""

    load_clip: Callable[..., Any]
    paths: Sequence[str]
    arguments: Mapping[str, Any]  # all others, by name
    kind: str
    precision: str = "auto"
    weights: str = "auto"
    floor: Callable[[], Any] | None = None  # gives the CLIP if we cannot; by default the call itself

    def request(self) -> Any:
        from .files.opening import open_files
        from .request import Request

        files = tuple(open_files([Path(path) for path in self.paths], self.kind))
        return Request(files, self.kind, self.load_clip, self.arguments, self.precision, self.weights)


def types() -> list[str]:
    """The types that the running ComfyUI's own loaders offer."""
    offered: list[str] = []
    for name in ("CLIPLoader", "DualCLIPLoader"):
        with suppress(Exception):  # the members below are nearly the same list
            choices, *options = nodes.NODE_CLASS_MAPPINGS[name].INPUT_TYPES()["required"]["type"]
            offered += options[0]["options"] if choices == "COMBO" else choices
    return list(dict.fromkeys([*offered, *(member.name.lower() for member in comfy.sd.CLIPType)]))


def call_for(names: Sequence[str | None], kind: str, device: str, precision: str, weights: str) -> LoaderCall:
    """What Triptych Load CLIP's inputs ask for."""
    check_choice("type", kind, types())
    check_choice("precision", precision, PRECISIONS)
    check_choice("value of weights", weights, WEIGHTS)
    paths = [str(folders.find_encoder(name)) for name in names if name and name != NO_FILE]
    if not paths:
        raise TriptychError(
            "No file is chosen. Put a text encoder in models/text_encoders, and choose it as clip_name."
        )
    return call_on(paths, kind, device, precision, weights)


def call_on(
    paths: Sequence[str], kind: str, device: str = "auto", precision: str = "auto", weights: str = "auto"
) -> LoaderCall:
    """The call that stock's loaders make for these files."""
    options = {} if device in ("auto", "default") else {"load_device": pick_device(device), "offload_device": CPU}
    # As in stock's loaders, a type that has no member of its own, such as sdxl, is the default one.
    clip_type = getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    arguments = {"embedding_directory": folders.embeddings(), "clip_type": clip_type, "model_options": options}
    return LoaderCall(comfy.sd.load_clip, paths, arguments, kind, precision, weights)


def models_identity(graph: Graph, node_id: str) -> object:
    """What ComfyUI must run a loader again for, so that it is checked against another kind of diffusion model."""
    try:
        from ..pairing.checking import uses_identity, uses_in
    except Exception:  # the loader reports that
        return None
    return uses_identity(uses_in(graph, node_id))


def running_models_identity() -> object:
    """`models_identity` for IS_CHANGED."""
    context = messages.running_context()
    return None if context is None else models_identity(messages.running_graph(), context.node_id)


def identity(call: LoaderCall) -> object:
    """What ComfyUI must load the CLIP again for: a change of its files, or of the embeddings."""
    try:
        files = call.request().identity
    except Exception:  # it will be left to stock, or its error shown, when the node runs
        files = folders.loadable_identity()
    return files, folders.embeddings_identity()


def _checked(request: Any) -> tuple[Any, list[str]]:
    from ..pairing.loaders import check_hosted, explained
    from .clip import new_clip

    try:
        clip = new_clip(request)
    except TriptychError as error:
        if text := explained(request):
            raise type(error)(text) from error
        raise
    if not check_hosted(clip):
        notify(*clip.patcher.hosted.skeleton.on_unused_files)
    return clip, clip.patcher.hosted.describe(clip.tokenizer)


def load(call: LoaderCall) -> tuple[Any, list[str]]:
    """The CLIP and the lines of its report."""
    try:
        clip, lines = _checked(call.request())
        note_loaded(clip)
        return clip, lines
    except Exception as error:
        failure = error
    floor = call.floor or (lambda: call.load_clip(list(call.paths), **call.arguments))
    return stock_instead(floor, failure), [AS_STOCK]
