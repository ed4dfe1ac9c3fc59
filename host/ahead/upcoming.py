"""The encode nodes that are still to run: the rest of the running graph, then the waiting jobs in their order."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import nodes

from ...engine.cache import CACHE
from .. import graphs, messages
from ..graphs import Job
from .cheap_nodes import is_encoder
from .evaluating import Evaluation, Unknown, live_clips

_MOST_JOBS = 64
_ran: set[str] = set()  # signatures of the running graph's nodes that have run, in this job or one before it


def note_loaded(clip: Any, output: int = 0) -> None:
    """Remember the running node's CLIP, for the waiting jobs that have the same node."""
    with suppress(Exception):  # they then encode for themselves
        if (running := graphs.jobs()[0]) is not None:
            live_clips[running.signature(messages.running_context().node_id), output] = clip


class Upcoming:
    def __init__(self, running: Job, waiting: list[Job], clip: Any) -> None:
        """`clip` is the one that the running node has called."""
        context = messages.running_context()
        self.running, self._waiting = running, waiting[:_MOST_JOBS]
        self._node, self._item = context.node_id, context.list_index or 0
        CACHE.keep_promises({job.id for job in (running, *waiting)})
        encoders = [node_id for node_id, node in running.graph.items() if is_encoder(node["class_type"])]
        self._signatures = {running.signature(node_id) for node_id in encoders}
        _ran.intersection_update(self._signatures)
        if self._node in encoders:
            _ran.add(running.signature(self._node))
            if (link := running.links(self._node).get("clip")) is not None:  # it may come through any pack's nodes
                live_clips[running.signature(link[0]), link[1]] = clip
        self._has_more_calls = self._node in encoders and self._calls_again()

    def _calls_again(self) -> bool:
        """Whether the running node may have other prompts: it encodes two, or is run for each of a list."""

        def kind(node_id: str) -> Any:
            return nodes.NODE_CLASS_MAPPINGS[self.running.graph[node_id]["class_type"]]

        above = self.running.upstream(self._node)
        has_list = any(any(getattr(kind(node_id), "OUTPUT_IS_LIST", None) or ()) for node_id in above)
        return has_list or list(kind(self._node).RETURN_TYPES).count("CONDITIONING") > 1

    def __bool__(self) -> bool:
        return bool(self._waiting or self._signatures - _ran or self._has_more_calls)

    def run(self, before_each: Callable[[Job], None]) -> None:
        """Run them, as far as their inputs can be worked out. `before_each` is told the job, and may raise."""
        evaluation, seen = Evaluation(), set(_ran)
        for job in (self.running, *self._waiting):
            before_each(job)
            evaluation.turn_to(job)
            if job is self.running and self._has_more_calls:
                with suppress(Unknown):
                    evaluation.outputs(self._node, self._item)
            for node_id in evaluation.encoders():
                if job.signature(node_id) not in seen:
                    seen.add(job.signature(node_id))
                    before_each(job)
                    with suppress(Unknown):
                        evaluation.outputs(node_id)
