"""The switch: while it is on, stock's loaders give a hosted CLIP. A second one does so for ComfyUI-GGUF's.

The graph stays as it was submitted, and a stock loader's own code runs. Only its call into comfy.sd is ours.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import nodes

from ...notices import gathering, log, notify
from ...walking import file_times
from .. import actions, folders, messages, options
from ..graphs import Job
from ..replacing import replaced
from . import checkpoints, loading
from .loader_nodes import CHECKPOINT, GGUF, is_left_out, method_of, sort_of, toggle_for, why_left_alone

_changes = ExitStack()  # undoes all that the switch has changed of ComfyUI's
_loaders: dict[str, str] = {}  # the ids of the nodes that it has changed, each with its sort
_followed: list[bool] = []  # the two settings, as they were then
_FUNCTIONS = {CHECKPOINT: "load_checkpoint_guess_config"}  # of comfy.sd, which a loader calls; by default load_clip


def _hosted(load_clip: Callable[..., Any], kind: object, lines: list[str], *args: Any, **kwargs: Any) -> Any:
    """In the place of `comfy.sd.load_clip`, while a loader runs."""
    with replaced(comfy.sd, "load_clip", load_clip):  # for stock's own calls
        try:
            names = list(inspect.signature(load_clip).parameters)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            paths = arguments.pop("ckpt_paths")
            kind = kind if isinstance(kind, str) else getattr(arguments.get("clip_type"), "name", "stable_diffusion")
        except (KeyError, TypeError, ValueError):
            return load_clip(*args, **kwargs)
        clip, report = loading.load(loading.LoaderCall(load_clip, paths, arguments, kind.lower()))
    lines += report
    return clip


def _checkpoint(load: Callable[..., Any], lines: list[str], *args: Any, **kwargs: Any) -> Any:
    with replaced(comfy.sd, _FUNCTIONS[CHECKPOINT], load):  # for stock's own calls
        return checkpoints.load_checkpoint(load, lines, *args, **kwargs)


def _paths(inputs: Mapping[str, Any]) -> list[str]:
    names = {input: name for input, name in inputs.items() if isinstance(name, str)}
    found = (
        folder_paths.get_full_path("checkpoints" if "ckpt" in key else "text_encoders", names[key]) for key in names
    )
    return [path for path in found if path]


def _as_ours(run: Callable[[], Any], inputs: Mapping[str, Any], lines: list[str]) -> Any:
    """The output of one of ComfyUI-GGUF's loaders, whose own code is the floor."""
    paths = _paths(dict(sorted(item for item in inputs.items() if item[0].startswith("clip_name"))))
    if len(paths) != sum(input.startswith("clip_name") for input in inputs):
        return run()
    call = loading.call_on(paths, inputs.get("type", "stable_diffusion"))
    clip, report = loading.load(replace(call, floor=lambda: run()[0]))
    lines += report
    return (clip,)


def _with_our_function(run: Callable[[], Any], sort: str, inputs: Mapping[str, Any], lines: list[str]) -> Any:
    name = _FUNCTIONS.get(sort, "load_clip")
    if (stocks := getattr(comfy.sd, name, None)) is None:
        return run()
    ours = (
        partial(_checkpoint, stocks, lines)
        if sort == CHECKPOINT
        else partial(_hosted, stocks, inputs.get("type"), lines)
    )
    with replaced(comfy.sd, name, ours):
        return run()


def _switched(name: str, sort: str, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_hosted(*args: Any, **inputs: Any) -> Any:
        node, as_it_is = messages.running_node(), partial(run, *args, **inputs)
        running = node.get("class_type")
        if running not in (name, None) or is_left_out(node):  # another pack's node may call this one
            return as_it_is()
        lines: list[str] = []
        with gathering() as notices:
            output = (
                _as_ours(as_it_is, inputs, lines) if sort == GGUF else _with_our_function(as_it_is, sort, inputs, lines)
            )
            if not lines:
                notify("This loader runs as stock does: it loads its files in a way that Triptych does not know.")
        with suppress(Exception):  # the report is never worth a run
            text = actions.shown(lines, notices=notices)["ui"]
            if running and isinstance(output, tuple):
                return {"ui": text, "result": output}
            if getattr(output, "ui", text) is None:
                output.ui = text
        return output

    return run_hosted


def _fingerprint(graph: messages.Graph, node_id: str, node: Mapping[str, Any]) -> object:
    """What ComfyUI must run a switched loader again for."""
    inputs = node["inputs"]
    is_linked = any(isinstance(value, list) for value in inputs.values())  # such a value is not known yet
    if _loaders[node["class_type"]] == CHECKPOINT:  # it is slow to load, so only its own file counts
        return (
            folders.contents_identity("checkpoints") if is_linked else list(map(file_times, map(Path, _paths(inputs))))
        )
    models = loading.models_identity(graph, node_id)
    if is_linked:
        return folders.loadable_identity(), folders.embeddings_identity(), models
    kind = inputs.get("type", "stable_diffusion")
    return loading.identity(loading.LoaderCall(comfy.sd.load_clip, _paths(inputs), {}, kind)), models


def _watching_files(get: Callable[..., Any]) -> Callable[..., Any]:
    """Stock's `IsChangedCache.get`, which also looks at the files of switched loaders.

    An IS_CHANGED on the loader would do that too, but ComfyUI would then write its value into every saved picture.
    """

    @wraps(get)
    async def get_with_files(cache: Any, node_id: str, *args: Any, **kwargs: Any) -> Any:
        changed = await get(cache, node_id, *args, **kwargs)
        with suppress(Exception), gathering(logged=False):
            node, known = cache.dynprompt.get_node(node_id), vars(cache).setdefault("triptych_fingerprints", {})
            if node["class_type"] in _loaders and node_id not in known and not is_left_out(node):
                known[node_id] = str(_fingerprint(cache.dynprompt.get_original_prompt(), node_id, node))
                messages.note_fingerprint(cache.prompt_id, node_id, known[node_id])
            if node_id in known:
                return [changed, known[node_id]]
        return changed

    return get_with_files


def _turn_on() -> None:
    for name, kind in list(nodes.NODE_CLASS_MAPPINGS.items()):
        try:
            if (sort := sort_of(name, kind)) and toggle_for(sort).is_on():
                own = inspect.getattr_static(kind, method := method_of(kind))
                is_of_class = isinstance(own, classmethod)
                run = _switched(name, sort, own.__func__ if is_of_class else own)
                _changes.enter_context(replaced(kind, method, classmethod(run) if is_of_class else run))
                _loaders[name] = sort
        except Exception:
            log.warning("Triptych: the switch leaves %s alone.", name, exc_info=True)
    changed = getattr(sys.modules.get("execution"), "IsChangedCache", None)
    if changed is not None and inspect.iscoroutinefunction(getattr(changed, "get", None)):
        _changes.enter_context(replaced(changed, "get", _watching_files(changed.get)))


def on_prompt(submitted: dict[str, Any]) -> dict[str, Any]:
    """Follow the settings, whenever a graph is submitted."""
    if (settings := [options.SWITCH.is_on(), options.GGUF_SWITCH.is_on()]) != _followed:
        _followed[:] = settings
        _changes.close()
        _loaders.clear()
        if any(settings):
            _turn_on()
    return submitted


def as_it_is_now(graph: messages.Graph, shown: Mapping[str, Any]) -> dict[str, Any]:
    """A run's messages, less those that a switch gave which is now off, and with a line on each loader left alone."""
    job, ended, remarks = Job("", graph, ()), set(), {}
    for node_id, node in graph.items():
        with suppress(Exception):  # an odd node of another pack's gets no line
            name = node["class_type"]
            if "fingerprint" in node and not toggle_for(sort_of(name, nodes.NODE_CLASS_MAPPINGS[name]) or "").is_on():
                ended.add(node_id)
            if reason := why_left_alone(node):
                remarks[node_id] = {"report": [f"Left alone: {reason}"], "notices": []}
    gone = {node_id for node_id in graph if ended & {node_id, *job.upstream(node_id)}} if ended else set()
    return {**remarks, **{node_id: message for node_id, message in shown.items() if node_id not in gone}}


def install() -> None:
    """Add the handler. Call it once, while ComfyUI loads the pack."""
    if server := messages.prompt_server():
        server.add_on_prompt_handler(on_prompt)
