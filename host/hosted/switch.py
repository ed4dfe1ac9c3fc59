"""The switch: while it is on, stock's text-encoder loaders give a hosted CLIP.

The graph stays as it was submitted, and the loader's own code runs. Only its call of `load_clip` is ours.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any

import comfy.sd
import folder_paths
import nodes

from ...notices import gathering, log, notify
from .. import actions, folders, messages, options
from ..replacing import replaced
from . import loading

_changes = ExitStack()  # undoes all that the switch has changed of ComfyUI's
_loaders: set[str] = set()  # the ids of the nodes that it has changed


def method_to_change(name: str, kind: Any) -> str | None:
    """The name of the method that runs this node, if it is a text-encoder loader of stock's own."""
    home = getattr(kind, "RELATIVE_PYTHON_MODULE", None) or "nodes"
    if "Loader" not in name or home.partition(".")[0] not in ("nodes", "comfy_extras"):
        return None
    method = "execute" if hasattr(kind, "define_schema") else kind.FUNCTION
    is_loader = tuple(kind.RETURN_TYPES) == ("CLIP",) and "clip" not in kind.INPUT_TYPES().get("required", {})
    return method if is_loader and not inspect.iscoroutinefunction(getattr(kind, method)) else None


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


def _switched(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_hosted(*args: Any, **inputs: Any) -> Any:
        running = messages.running_node().get("class_type")
        if running not in (name, None) or not hasattr(comfy.sd, "load_clip"):  # another pack's node calls this one
            return run(*args, **inputs)
        lines: list[str] = []
        with gathering() as notices:
            with replaced(comfy.sd, "load_clip", partial(_hosted, comfy.sd.load_clip, inputs.get("type"), lines)):
                output = run(*args, **inputs)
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


def _fingerprint(inputs: Mapping[str, Any]) -> object:
    """What ComfyUI must run a switched loader again for."""
    if any(isinstance(value, list) for value in inputs.values()):  # a value that comes over a link is not known yet
        return folders.loadable_identity(), folders.embeddings_identity()
    found = (
        folder_paths.get_full_path("checkpoints" if "ckpt" in name else "text_encoders", value)
        for name, value in inputs.items()
        if isinstance(value, str)
    )
    paths, kind = [path for path in found if path], inputs.get("type", "stable_diffusion")
    return loading.identity(loading.LoaderCall(comfy.sd.load_clip, paths, {}, kind))


def _watching_files(get: Callable[..., Any]) -> Callable[..., Any]:
    """Stock's `IsChangedCache.get`, which also looks at the files of switched loaders.

    An IS_CHANGED on the loader would do that too, but ComfyUI would then write its value into every saved picture.
    """

    @wraps(get)
    async def get_with_files(cache: Any, node_id: str, *args: Any, **kwargs: Any) -> Any:
        changed = await get(cache, node_id, *args, **kwargs)
        with suppress(Exception), gathering(logged=False):
            node, known = cache.dynprompt.get_node(node_id), vars(cache).setdefault("triptych_fingerprints", {})
            if node["class_type"] in _loaders and node_id not in known:
                models = loading.models_identity(cache.dynprompt.get_original_prompt(), node_id)
                known[node_id] = str((_fingerprint(node["inputs"]), models))
                messages.note_fingerprint(cache.prompt_id, node_id, known[node_id])
            if node_id in known:
                return [changed, known[node_id]]
        return changed

    return get_with_files


def _turn_on() -> None:
    for name, kind in list(nodes.NODE_CLASS_MAPPINGS.items()):
        try:
            if method := method_to_change(name, kind):
                own = inspect.getattr_static(kind, method)
                is_of_class = isinstance(own, classmethod)
                run = _switched(name, own.__func__ if is_of_class else own)
                _changes.enter_context(replaced(kind, method, classmethod(run) if is_of_class else run))
                _loaders.add(name)
        except Exception:
            log.warning("Triptych: the switch leaves %s alone.", name, exc_info=True)
    changed = getattr(sys.modules.get("execution"), "IsChangedCache", None)
    if changed is not None and inspect.iscoroutinefunction(getattr(changed, "get", None)):
        _changes.enter_context(replaced(changed, "get", _watching_files(changed.get)))


def on_prompt(submitted: dict[str, Any]) -> dict[str, Any]:
    """Follow the setting, whenever a graph is submitted."""
    if not options.SWITCH.is_on():
        _changes.close()
        _loaders.clear()
    elif not _loaders:
        _changes.close()
        _turn_on()
    return submitted


def install() -> None:
    """Add the handler. Call it once, while ComfyUI loads the pack."""
    if server := messages.prompt_server():
        server.add_on_prompt_handler(on_prompt)
