"""Running the text side of a job's graph ahead of the job, as far as cheap nodes can work it out."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import nodes
import torch

from ...engine.joint.queued import Missed
from ...errors import is_interrupt
from ...notices import log
from ..graphs import Job, declared_inputs
from .cheap_nodes import is_cheap, is_encoder

Outputs = list[list[Any]]  # for each of a node's outputs its values, since ComfyUI runs a node once for each of a list
_NO_NODE = "triptych: ahead"  # the id of the running node meanwhile, so that no message lands on a real one

# The CLIPs that ComfyUI's own run of a node gave, by that node's signature and output.
live_clips: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()


class Unknown(Exception):
    """A value cannot be worked out. The text names the node that stands in the way."""


class _NoVae:
    """Stands for a VAE. Encode nodes add its latents to their result, but the text encoder never sees them."""

    def encode(self, pixels: Any) -> torch.Tensor:
        return torch.zeros(1, 1, 1, 1, 1)

    def spacial_compression_encode(self) -> int:
        return 8


def _finished(coroutine: Any) -> Any:
    """Its result. ComfyUI's event loop is waiting for us, and a node that would wait for it is no cheap one."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    coroutine.close()
    raise Unknown("a node that waits")


class Evaluation:
    """Of one job after another. Nodes that equal those of the job before are not run again."""

    def __init__(self) -> None:
        self._known: dict[str, Outputs | Unknown] = {}
        self._earlier: dict[str, Outputs | Unknown] = {}

    def turn_to(self, job: Job) -> None:
        self._job, self._earlier, self._known = job, self._known, {}

    def _needed_links(self, node_id: str) -> dict[str, tuple[str, int]]:
        """Without the branches that a switch does not take."""
        name, links = self._job.graph[node_id]["class_type"], self._job.links(node_id)
        if not is_cheap(name):
            return links
        kind = nodes.NODE_CLASS_MAPPINGS[name]
        lazy = {input for input, (_, *options) in declared_inputs(kind).items() if options and options[0].get("lazy")}
        if not lazy & links.keys():
            return links
        eager = {input: link for input, link in links.items() if input not in lazy}
        given = self._job.graph[node_id]["inputs"] | dict.fromkeys(links)
        given |= {input: self._values(*link)[0] for input, link in eager.items()}
        return eager | {input: links[input] for input in kind().check_lazy_status(**given) or () if input in links}

    def encoders(self) -> Iterator[str]:
        """The job's nodes that encode or generate, each after those that it depends on."""
        seen: set[str] = set()

        def above(node_id: str) -> Iterator[str]:
            if node_id in seen:
                return
            seen.add(node_id)
            try:
                links = self._needed_links(node_id)
            except Unknown:
                links = {}
            for source, _ in links.values():
                yield from above(source)
            if is_encoder(self._job.graph[node_id]["class_type"]):
                yield node_id

        for output in self._job.outputs:
            yield from above(output)

    def _values(self, node_id: str, slot: int) -> list[Any]:
        name, signature = self._job.graph[node_id]["class_type"], self._job.signature(node_id)
        if (clip := live_clips.get((signature, slot))) is not None:
            return [clip.clone()]  # a CLIP keeps notes for the node that uses it
        gives = nodes.NODE_CLASS_MAPPINGS[name].RETURN_TYPES[slot]
        if gives == "VAE":
            return [_NoVae()]
        if gives in ("CONDITIONING", "MODEL") or not (is_cheap(name) or is_encoder(name)):
            raise Unknown(name)
        return self.outputs(node_id)[slot]

    def outputs(self, node_id: str, first: int = 0) -> Outputs:
        """Run the node, from this item of its lists on."""
        signature = self._job.signature(node_id)
        if signature not in self._known:
            try:
                self._known[signature] = self._earlier.get(signature) or self._run(node_id, first)
            except Exception as error:
                if is_interrupt(error):
                    raise
                if not isinstance(error, Unknown):
                    log.debug("Triptych: a queued node is left to its own job.", exc_info=True)
                name = self._job.graph[node_id]["class_type"]
                self._known[signature] = Unknown(str(error) if isinstance(error, Unknown) else f"{name} fails")
        if isinstance(result := self._known[signature], Unknown):
            raise result
        return result

    def _run(self, node_id: str, first: int) -> Outputs:
        execution, node = sys.modules["execution"], self._job.graph[node_id]
        kind = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
        inputs, _, hidden = execution.get_input_data(node["inputs"], kind, None)  # with None for each link
        for name, link in self._needed_links(node_id).items():
            if (node["class_type"], name) != ("LoraLoader", "model"):  # it patches a CLIP with no model too
                inputs[name] = self._values(*link)

        def run(given: dict[str, Any]) -> Outputs:
            return _finished(execution.get_output_data(self._job.id, _NO_NODE, kind(), given, None, None, hidden))[0]

        if not is_encoder(node["class_type"]):
            return run(inputs)
        items, results = range(first, max(map(len, inputs.values()))), []
        for item in items:
            with suppress(Missed):  # the other items' passes are wanted too
                results.append(run({name: [values[min(item, len(values) - 1)]] for name, values in inputs.items()}))
        if len(results) < len(items):
            raise Unknown("a text that is not generated yet")
        return [[value for values in slot for value in values] for slot in zip(*results, strict=True)]
