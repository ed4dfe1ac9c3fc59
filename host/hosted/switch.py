"""The switch: while it is on, stock's loaders give a hosted CLIP. A second one does so for ComfyUI-GGUF's.

The graph stays as it was submitted, and a stock loader's own code runs. Only its call into comfy.sd is ours.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import nodes

from ...notices import gathering, guarded, notify
from ...walking import file_times
from .. import compat
from ..files import folders
from ..graph import Graph, Job, is_link, running_node
from ..ui import messages, settings
from . import checkpoints, load
from .loader_nodes import CHECKPOINT, GGUF, is_left_out, sort_of, toggle_for, why_left_alone

_changes = ExitStack()  # undoes all that the switch has changed of ComfyUI's
_loaders: dict[str, str] = {}  # the ids of the nodes that it has changed, each with its sort
_followed: list[bool] = []  # the two settings, as they were then


def _load_clip(kind: object, lines: list[str], load_clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for `comfy.sd.load_clip` while a loader runs. The report is added to `lines`."""
    try:
        arguments = dict(zip(inspect.signature(load_clip).parameters, args, strict=False)) | kwargs
        paths = arguments.pop("ckpt_paths")
        kind = kind if isinstance(kind, str) else getattr(arguments.get("clip_type"), "name", "stable_diffusion")
    except (KeyError, TypeError, ValueError):
        return load_clip(*args, **kwargs)
    clip, report = load.load(
        load.LoaderCall(load_clip, paths, arguments, kind.lower(), "auto", settings.switch_weights())
    )
    lines += report
    return clip


def _paths(inputs: Mapping[str, Any]) -> list[str]:
    names = {input: name for input, name in inputs.items() if isinstance(name, str)}
    found = (
        folder_paths.get_full_path("checkpoints" if "ckpt" in key else "text_encoders", names[key]) for key in names
    )
    return [path for path in found if path]


def _run_loader(run: Callable[[], Any], sort: str, inputs: Mapping[str, Any], lines: list[str]) -> Any:
    """Run a loader node so that it gives a hosted CLIP. ComfyUI-GGUF's own code is only its loaders' fallback."""
    if sort == CHECKPOINT:
        with compat.intercepting_loader("load_checkpoint_guess_config", partial(checkpoints.load_checkpoint, lines)):
            return run()
    if sort != GGUF:
        with compat.intercepting_loader("load_clip", partial(_load_clip, inputs.get("type"), lines)):
            return run()
    paths = _paths(dict(sorted(item for item in inputs.items() if item[0].startswith("clip_name"))))
    if len(paths) != sum(input.startswith("clip_name") for input in inputs):
        return run()
    call = load.call_on(paths, inputs.get("type", "stable_diffusion"), weights=settings.switch_weights())
    clip, report = load.load(replace(call, fallback=lambda: run()[0]))
    lines += report
    return (clip,)


def _switched(name: str, sort: str, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_hosted(*args: Any, **inputs: Any) -> Any:
        node, lines = running_node(), list[str]()
        if node.get("class_type") not in (name, None) or is_left_out(node):  # another pack's node may call this one
            return run(*args, **inputs)
        with gathering() as notices:
            output = _run_loader(partial(run, *args, **inputs), sort, inputs, lines)
            if not lines:
                notify("This loader runs as stock does: it loads its files in a way that Triptych does not know.")
        with guarded("reporting a loader"):
            messages.show_report(lines)
            messages.show_on_node(notices)
        return output

    return run_hosted


def _loaded_from(graph: Graph, node_id: str, node: Mapping[str, Any]) -> tuple[object, object]:
    """Return fingerprints of a switched loader's files, and of the diffusion models that it is checked against."""
    inputs, is_checkpoint = node["inputs"], _loaders[node["class_type"]] == CHECKPOINT
    if any(map(is_link, inputs.values())):  # such a value is not known yet
        if is_checkpoint:
            return folders.contents_identity("checkpoints"), None
        return (folders.loadable_identity(), folders.embeddings_identity()), load.models_identity(graph, node_id)
    paths = _paths(inputs)
    if is_checkpoint:  # it is slow to load, so only its own file counts, and the models that are not its own kind
        found = [(file_times(path), load.models_identity(graph, node_id, Path(path))) for path in paths]
        return load.kept_while_away(inputs, lambda: (paths, found)), None
    call = partial(load.LoaderCall, comfy.sd.load_clip, paths, {}, inputs.get("type", "stable_diffusion"))
    return load.identity(inputs, call), load.models_identity(graph, node_id)


def _fingerprint(run: Any, node_id: str) -> str | None:
    """Return what ComfyUI must run this node again for, if it is a switched loader."""
    with guarded("watching a loader's files"), gathering(logged=False):
        node = run.dynprompt.get_node(node_id)
        if node["class_type"] in _loaders and not is_left_out(node):
            loaded_from = _loaded_from(run.dynprompt.get_original_prompt(), node_id, node)
            fingerprint = str((loaded_from, settings.switch_weights()))
            messages.note_fingerprint(run.prompt_id, node_id, fingerprint)
            return fingerprint
    return None


def on_prompt(submitted: dict[str, Any]) -> dict[str, Any]:
    """Follow the settings, whenever a graph is submitted."""
    if (chosen := [settings.SWITCH.is_on(), settings.GGUF_SWITCH.is_on()]) == _followed:
        return submitted
    _followed[:] = chosen
    _changes.close()
    _loaders.clear()
    if any(chosen):
        for name, kind in list(nodes.NODE_CLASS_MAPPINGS.items()):
            with guarded(f"switching {name}"):
                if (sort := sort_of(name, kind)) and toggle_for(sort).is_on():
                    _changes.enter_context(compat.wrapping_node(kind, partial(_switched, name, sort)))
                    _loaders[name] = sort
        _changes.enter_context(compat.adding_fingerprints(_fingerprint))
    return submitted


def as_it_is_now(graph: Graph, shown: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the messages of a switch that is now off, and add a line on each loader that is left alone."""
    job, ended, remarks = Job("", graph, ()), set(), {}
    for node_id, node in graph.items():
        with guarded("describing a loader"):
            name = node.get("class_type", "")
            if "fingerprint" in node and not toggle_for(sort_of(name, nodes.NODE_CLASS_MAPPINGS[name]) or "").is_on():
                ended.add(node_id)
            if reason := why_left_alone(node):
                remarks[node_id] = {"report": [f"Left alone: {reason}"], "notices": []}
    gone = {node_id for node_id in graph if ended & {node_id, *job.upstream(node_id)}} if ended else set()
    return {**remarks, **{node_id: message for node_id, message in shown.items() if node_id not in gone}}
