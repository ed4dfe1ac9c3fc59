"""The nodes that load a text encoder: which of them a switch takes over, and why it leaves the others alone."""

import inspect
from collections.abc import Mapping
from typing import Any

import nodes

from ..compat import method_of
from ..graph import declared_inputs
from ..ui import settings

LEAVE_OUT = "[stock]"  # in a loader's title
ENCODER, CHECKPOINT, GGUF = "encoder", "checkpoint", "gguf"
_CHECKPOINT_LOADERS = ("CheckpointLoaderSimple", "unCLIPCheckpointLoader")
_GGUF_LOADERS = tuple(f"{count}CLIPLoaderGGUF" for count in ("", "Dual", "Triple", "Quadruple"))


def _is_comfyuis(kind: Any) -> bool:
    home = getattr(kind, "RELATIVE_PYTHON_MODULE", None) or "nodes"
    return home.partition(".")[0] in ("nodes", "comfy_extras")


def _makes_a_clip(kind: Any) -> bool:
    gives = "CLIP" in [str(one) for one in kind.RETURN_TYPES]
    return gives and not any(declared[0] in ("CLIP", "*") for declared in declared_inputs(kind).values())


def sort_of(name: str, kind: Any) -> str | None:
    """Return ENCODER, CHECKPOINT or GGUF for a loader that a switch can take over."""
    if "Loader" not in name or inspect.iscoroutinefunction(getattr(kind, method_of(kind))):
        return None
    if name in _GGUF_LOADERS:
        return GGUF
    if not _is_comfyuis(kind):
        return None
    if name in _CHECKPOINT_LOADERS:
        return CHECKPOINT
    return ENCODER if tuple(kind.RETURN_TYPES) == ("CLIP",) and _makes_a_clip(kind) else None


def toggle_for(sort: str) -> settings.Toggle:
    return settings.GGUF_SWITCH if sort == GGUF else settings.SWITCH


def is_left_out(node: Mapping[str, Any]) -> bool:
    return LEAVE_OUT in str(node.get("_meta", {}).get("title", "")).lower()


def why_left_alone(node: Mapping[str, Any]) -> str | None:
    """Return why no switch takes over this node of a graph, if it loads a text encoder."""
    name = node.get("class_type", "")
    kind = nodes.NODE_CLASS_MAPPINGS.get(name)
    if kind is None or name.startswith("Triptych") or not _makes_a_clip(kind):
        return None
    if (sort := sort_of(name, kind)) is not None and toggle_for(sort).is_on():
        return f"its title holds {LEAVE_OUT}" if is_left_out(node) else None
    if not settings.SWITCH.is_on():
        return None
    if sort == GGUF:
        return "ComfyUI-GGUF's loaders have a setting of their own, under Settings > Triptych"
    if _is_comfyuis(kind):
        return "Triptych does not take over this kind of loader"
    if not any(isinstance(declared[0], list) or declared[0] == "COMBO" for declared in declared_inputs(kind).values()):
        return None  # it has no file to choose, and only passes a CLIP on
    return "it is another pack's loader. Triptych Load CLIP can take its place"
