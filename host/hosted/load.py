"""Loading a hosted CLIP, for Triptych Load CLIP and for the switch.

What leans on ComfyUI's internals is imported inside the attempt, so that a failed import gives way to stock too.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import comfy.sd
import nodes

from ...engine.lru import LRU
from ...errors import TriptychError, check_choice
from ...model_management import CPU, PRECISIONS, pick_device
from ...notices import guarded, notify
from ...walking import real_path
from .. import compat
from ..clip.protocols import Clip
from ..files import folders
from ..graph import Graph
from .fallback import AS_STOCK, stock_instead

if TYPE_CHECKING:
    from .request import LoadRequest

NO_FILE = "none"
WEIGHTS = ("auto", "streamed", "stock")
_last_seen = LRU(lambda: 64)  # by a loader's inputs: the folders of its files, and its fingerprint


@dataclass(frozen=True)
class LoaderCall:
    """A call of stock's `load_clip`, with the loader's type and our own two options."""

    load_clip: Callable[..., Any]
    paths: Sequence[str]
    arguments: Mapping[str, Any]  # all others, by name
    kind: str
    precision: str = "auto"
    weights: str = "auto"
    fallback: Callable[[], Any] | None = None  # gives the CLIP if we cannot; by default the call itself

    def request(self) -> "LoadRequest":
        from .files.opening import open_files
        from .request import LoadRequest

        files = tuple(open_files([Path(path) for path in self.paths], self.kind))
        return LoadRequest(files, self.kind, self.load_clip, self.arguments, self.precision, self.weights)


def types() -> list[str]:
    """Return the types that the running ComfyUI's own loaders offer."""
    offered: list[str] = []
    for name in ("CLIPLoader", "DualCLIPLoader"):
        with suppress(LookupError, ValueError):  # the members below are nearly the same list
            choices, *options = nodes.NODE_CLASS_MAPPINGS[name].INPUT_TYPES()["required"]["type"]
            offered += options[0]["options"] if choices == "COMBO" else choices
    return list(dict.fromkeys([*offered, *(member.name.lower() for member in comfy.sd.CLIPType)]))


def call_for(names: Sequence[str | None], kind: str, device: str, precision: str, weights: str) -> LoaderCall:
    """Check Triptych Load CLIP's inputs, and return the call that they ask for."""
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
    """Return the call that stock's loaders make for these files."""
    options = {} if device in ("auto", "default") else {"load_device": pick_device(device), "offload_device": CPU}
    # As in stock's loaders, a type that has no member of its own, such as sdxl, is the default one.
    clip_type = getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    arguments = {"embedding_directory": folders.embeddings(), "clip_type": clip_type, "model_options": options}
    return LoaderCall(comfy.sd.load_clip, paths, arguments, kind, precision, weights)


def models_identity(graph: Graph, node_id: str, checkpoint: Path | None = None) -> object:
    """Return a fingerprint of the downstream diffusion models, so that the loader's check reruns when they change."""
    with guarded("following the graph"):
        from ..pairing.checking import uses_identity

        return uses_identity(graph, node_id, checkpoint)
    return None


def running_models_identity() -> object:
    """Return `models_identity` of the running node, for its IS_CHANGED."""
    context = compat.running_context()
    return context and models_identity(compat.current_run().dynprompt.get_original_prompt(), context.node_id)


def kept_while_away(names: object, find: Callable[[], tuple[Sequence[str], object]]) -> object:
    """Return the fingerprint that `find` gives with a loader's paths. `names` tells the loader's inputs apart.

    While the folder of one of its files is away, a loader keeps its last fingerprint, and so its CLIP.
    """
    parents, fingerprint = _last_seen.get(repr(names)) or ((), None)
    if all(parent.is_dir() for parent in parents):
        paths, fingerprint = find()
        _last_seen.put(repr(names), ([real_path(Path(path)).parent for path in paths], fingerprint), 1)
    return fingerprint


def identity(names: object, call: Callable[[], LoaderCall]) -> object:
    """Return a fingerprint of a loader's files and of the embeddings, so that ComfyUI reruns it when they change."""

    def find() -> tuple[Sequence[str], object]:
        try:
            chosen = call()
            return chosen.paths, (chosen.request().identity, folders.embeddings_identity())
        except Exception:  # it will be left to stock, or its error shown, when the node runs
            return (), (folders.loadable_identity(), folders.embeddings_identity())

    return kept_while_away(names, find)


def checked_clip(request: "LoadRequest") -> tuple[Clip, list[str]]:
    """Build the hosted CLIP, check it against its type and its diffusion models, and return it with its report."""
    from ..pairing.loaders import check_hosted, explained
    from .clip import new_clip
    from .naming import describe

    try:
        clip = new_clip(request)
    except TriptychError as error:
        if text := explained(request):
            raise type(error)(text) from error
        raise
    if not check_hosted(clip):
        notify(*clip.patcher.hosted.skeleton.on_unused_files)
    return clip, describe(clip)


def load(call: LoaderCall) -> tuple[Clip, list[str]]:
    """Return the CLIP and the lines of its report."""
    try:
        return checked_clip(call.request())
    except Exception as error:
        failure = error
    fallback = call.fallback or (lambda: call.load_clip(list(call.paths), **call.arguments))
    return stock_instead(fallback, failure), [AS_STOCK]
