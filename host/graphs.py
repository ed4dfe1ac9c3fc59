"""The graphs of ComfyUI's running and waiting jobs, as they were submitted. They are only ever read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.hashing import digest
from .messages import Graph, prompt_server, running_context


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


@dataclass(frozen=True, eq=False)
class Job:
    id: str
    graph: Graph
    outputs: Sequence[str]  # the nodes that it is run for
    _signatures: dict[str, str] = field(default_factory=dict)

    def links(self, node_id: str) -> dict[str, tuple[str, int]]:
        """By the input's name: the node that it comes from, and which of its outputs."""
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
        """A hash that is equal for nodes with the same inputs all the way up, in any job."""
        if node_id not in self._signatures:
            self._signatures[node_id] = ""  # ends a loop
            node = self.graph[node_id]
            linked = {name: (self.signature(source), slot) for name, (source, slot) in self.links(node_id).items()}
            inputs = sorted({**node.get("inputs", {}), **linked}.items())
            self._signatures[node_id] = digest(ascii([node.get("class_type"), inputs]))
        return self._signatures[node_id]


def _job(item: Sequence[Any]) -> Job:
    return Job(item[1], item[2], item[4])


def jobs() -> tuple[Job | None, list[Job]]:
    """The job that the running node belongs to, and those that wait, in their order."""
    context, server = running_context(), prompt_server()
    if context is None or server is None:
        return None, []
    running, waiting = server.prompt_queue.get_current_queue_volatile()
    own = next((item for item in running if item[1] == context.prompt_id and context.node_id in item[2]), None)
    return own and _job(own), [_job(item) for item in sorted(waiting, key=lambda item: item[0])]


def declared_inputs(kind: Any) -> Mapping[str, Sequence[Any]]:
    """A node class's inputs: for each its type, and its options if it has any."""
    declared = kind.INPUT_TYPES()
    return {**declared.get("required", {}), **declared.get("optional", {})}
