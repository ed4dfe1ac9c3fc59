"""The graphs of ComfyUI's running and waiting jobs, as they were submitted. They are only ever read."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nodes

from ..engine.hashing import digest
from . import compat

Graph = Mapping[str, Mapping[str, Any]]  # as submitted, with subgraphs flattened
_COMFY, _OURS = Path(nodes.__file__).parent, Path(__file__).parent.parent


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


@dataclass(frozen=True, eq=False)
class Job:
    id: str
    graph: Graph
    outputs: Sequence[str]  # the nodes that it is run for
    _signatures: dict[str, str] = field(default_factory=dict)

    def links(self, node_id: str) -> dict[str, tuple[str, int]]:
        """Return, for each linked input, the node that it comes from and which of that node's outputs."""
        inputs = self.graph[node_id].get("inputs", {}).items()
        return {name: (value[0], value[1]) for name, value in inputs if is_link(value) and value[0] in self.graph}

    def upstream(self, node_id: str) -> Iterator[str]:
        seen, waiting = {node_id}, [node_id]
        while waiting:
            found = {source for source, _ in self.links(waiting.pop()).values()} - seen
            seen |= found
            waiting += found
            yield from found

    def signature(self, node_id: str) -> str:
        """Return a hash that is equal for two nodes, of any jobs, whose results ComfyUI takes for the same."""
        if node_id not in self._signatures:
            self._signatures[node_id] = ""  # ends a loop among nodes that never run
            node = self.graph[node_id]
            linked = {name: (self.signature(source), slot) for name, (source, slot) in self.links(node_id).items()}
            inputs = sorted({**node.get("inputs", {}), **linked}.items())
            marks = [node.get(name) for name in ("class_type", "is_changed", "fingerprint")]
            self._signatures[node_id] = digest(ascii([marks, inputs]))
        return self._signatures[node_id]


def jobs() -> list[Job]:
    """Return the running job and then the waiting ones, in their order."""
    return [Job(*item) for item in compat.queue_items()]


def running_node() -> Mapping[str, Any]:
    """Return the class_type and inputs of the node that is being executed, or nothing."""
    context = compat.running_context()
    return {} if context is None else compat.current_run().dynprompt.get_node(context.node_id)


def declared_inputs(kind: Any) -> Mapping[str, Sequence[Any]]:
    """Return a node class's inputs: for each its type, and its options if it has any."""
    declared = kind.INPUT_TYPES()
    return {**declared.get("required", {}), **declared.get("optional", {})}


def code_file(kind: Any) -> Path:
    """Return the file of the code that runs a node. It is a pack's file, if one has replaced or wrapped that code."""
    method = inspect.getattr_static(kind, compat.method_of(kind), None)
    return Path(getattr(getattr(getattr(method, "__func__", method), "__code__", None), "co_filename", ""))


def is_trusted(kind: Any) -> bool:
    """Return whether a node class runs ComfyUI's own code or ours, so that we know what it does."""
    if not hasattr(kind, "FUNCTION"):
        return False
    file = code_file(kind)
    is_a_packs = getattr(kind, "RELATIVE_PYTHON_MODULE", "").startswith("custom_nodes")
    is_comfyuis = not is_a_packs and (file == _COMFY / "nodes.py" or file.parent == _COMFY / "comfy_extras")
    return is_comfyuis or file.parent in (_OURS / "nodes", _OURS / "host" / "hosted")
