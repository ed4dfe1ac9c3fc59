"""Works out the inputs of a queued job's encode nodes, as far as cheap nodes can."""

from collections.abc import Iterator
from typing import Any

import nodes

from ...engine.values import tensors_in
from ...errors import is_interrupt
from ...notices import log
from .. import compat
from ..clip.protocols import Clip
from ..graph import Job, declared_inputs
from .cheap_nodes import MOST_PIXELS, is_cheap, is_costly, is_encoder

Outputs = list[list[Any]]  # for each of a node's outputs its values, since ComfyUI runs a node once for each of a list


class Unknown(Exception):
    """A value cannot be worked out before its job runs. The text names the node that stands in the way."""


class Evaluation:
    """Runs the nodes of one job after another."""

    def __init__(self, clip: Clip, origin: tuple[str, int]) -> None:
        """`origin` is the signature and output of the node that gave `clip`, the only CLIP that may be used."""
        self._clip, self._origin = clip, origin
        self._known: dict[str, Outputs] = {}

    def turn_to(self, job: Job) -> None:
        self._job, self._known = job, {}

    def _needed_links(self, node_id: str) -> dict[str, tuple[str, int]]:
        """Return the node's links, without the branches that a switch does not take."""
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
        """Yield the job's encode nodes, each after those that it depends on."""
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
        if (signature, slot) == self._origin:
            return [self._clip.clone()]  # a CLIP keeps notices for the node that uses it
        if nodes.NODE_CLASS_MAPPINGS[name].RETURN_TYPES[slot] == "VAE":
            return [None]  # an encode node adds a VAE's latents to its result, but the text encoder never sees them
        if not is_cheap(name):
            raise Unknown(name)
        if signature not in self._known:
            self._known[signature] = self.run(node_id)
        if sum(picture.numel() for picture in tensors_in(self._known[signature][slot])) > 4 * MOST_PIXELS:
            raise Unknown(name)
        return self._known[signature][slot]

    def run(self, node_id: str) -> Outputs:
        """Run a node and those that it needs. A node that fails is left to its own job, which reports the error."""
        name, inputs = self._job.graph[node_id]["class_type"], self._job.graph[node_id]["inputs"]
        links = sorted(self._needed_links(node_id).items(), key=lambda link: link[0] != "clip")  # it most often fails
        linked = {input: self._values(*link) for input, link in links}
        try:
            if not is_costly(name, inputs | {input: values[0] for input, values in linked.items()}):
                return compat.run_node(self._job.id, nodes.NODE_CLASS_MAPPINGS[name], inputs, linked)
        except Exception as error:
            if is_interrupt(error):
                raise
            log.debug("Triptych: a queued %s is left to its own job.", name, exc_info=True)
        raise Unknown(name)
