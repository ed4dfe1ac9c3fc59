"""Which diffusion models a graph gives a loader's conditioning to. Subgraphs are already flattened in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import nodes

from ...configs.pairings import Pairing
from ...errors import TriptychError
from ..files import folders
from ..graph import Graph, Job, declared_inputs, is_trusted
from .diffusion_files import needs

_ANY_TYPE = ("*", "COMFY_MATCHTYPE_V3")
_GGUF_LOADERS = ("UnetLoaderGGUF", "UnetLoaderGGUFAdvanced")  # they give the model that ComfyUI detects
_MODEL_FOLDERS = {"unet_name": "diffusion_models", "model_name": "diffusion_models", "ckpt_name": "checkpoints"}
_UNUSED_AT_CFG_1 = ("negative", "cond2", "empty_conditioning")


@dataclass(frozen=True)
class Use:
    file: str  # the diffusion model's
    needs: tuple[Pairing, ...]
    is_direct: bool  # whether it is certain to run on these rows, with nothing on the way that could adapt them
    loaders: tuple[str, ...]  # the nodes that load it


def _kind(name: str) -> Any:
    return nodes.NODE_CLASS_MAPPINGS.get(name)


def _is_known(name: str) -> bool:
    """Return whether it is a node that leaves a model's or conditioning's width as it is."""
    return name in _GGUF_LOADERS or is_trusted(_kind(name))


class _Links:
    def __init__(self, graph: Graph) -> None:
        self._job = Job("", {key: node for key, node in graph.items() if _kind(node.get("class_type", ""))}, ())
        self.graph = self._job.graph
        self._declared = cache(lambda name: declared_inputs(_kind(name)))
        self.sources = cache(self._sources)

    def name(self, node: str) -> str:
        return self.graph[node]["class_type"]

    def is_lazy(self, node: str, input: str) -> bool:
        declared = self._declared(self.name(node)).get(input)
        return declared is None or (len(declared) > 1 and bool(declared[1].get("lazy")))

    def _output_type(self, node: str, slot: int) -> str:
        types = list(_kind(self.name(node)).RETURN_TYPES)
        return str(types[slot]) if slot < len(types) else "*"

    def inputs(self, node: str, wanted: str) -> dict[str, tuple[str, int]]:
        """Return the node's linked inputs that may carry this type."""

        def carries(input: str, link: tuple[str, int]) -> bool:
            declared = str(self._declared(self.name(node)).get(input, ("*",))[0])
            return {declared, self._output_type(*link)} <= {wanted, *_ANY_TYPE}

        return {input: link for input, link in self._job.links(node).items() if carries(input, link)}

    def _sources(self, node: str, slot: int, wanted: str) -> dict[str, bool]:
        """Return the nodes that first made this output, each with whether its width is sure to be unchanged."""
        inputs, is_known = self.inputs(node, wanted), _is_known(self.name(node))
        if wanted == "CONDITIONING" and not is_known:  # it may be an adapter
            return {}
        names = list(getattr(_kind(self.name(node)), "RETURN_NAMES", None) or ())
        if slot < len(names) and names[slot] in inputs:  # positive gives positive
            inputs = {names[slot]: inputs[names[slot]]}
        found: dict[str, bool] = {}
        for input, link in inputs.items():
            is_direct = is_known and len(inputs) == 1 and not self.is_lazy(node, input)
            if wanted == "MODEL":  # all must be of one kind anyway
                is_direct = is_known
            for source, so_far in self.sources(*link, wanted).items():
                found[source] = found.get(source, False) or (so_far and is_direct)
        if found or self._output_type(node, slot) in _ANY_TYPE:
            return found
        return {node: is_known}

    def may_not_sample(self, sampler: str) -> bool:
        """Return whether it may take no steps, or another pack's node before it may block it."""
        own = self.graph[sampler]["inputs"]
        # A guider's steps are set by other nodes.
        for inputs in [own] if "denoise" in own or "steps" in own else [one["inputs"] for one in self.graph.values()]:
            counts = [inputs.get("denoise", 1), inputs.get("steps", 1), inputs.get("end_at_step", 1e9)]
            start = inputs.get("start_at_step", 0)
            if not all(isinstance(one, (int, float)) for one in (*counts, start)):  # a link
                return True
            if counts[0] <= 0 or start >= min(counts[1:]):
                return True
        return not all(_is_known(self.name(node)) for node in self._job.upstream(sampler))

    def certain_to_run(self, outputs: Sequence[str] | None) -> set[str]:
        """Return the nodes that these outputs need, other than through a switch. None stands for all outputs."""
        waiting = [node for node in self.graph if getattr(_kind(self.name(node)), "OUTPUT_NODE", False)]
        waiting = waiting if outputs is None else [node for node in waiting if node in outputs]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            found = {link[0] for input, link in self._job.links(node).items() if not self.is_lazy(node, input)} - seen
            seen |= found
            waiting += found
        return seen

    def model_file(self, loader: str) -> Path | None:
        for input, kind in _MODEL_FOLDERS.items():
            if isinstance(name := self.graph[loader].get("inputs", {}).get(input), str):
                try:
                    return folders.find(kind, name)
                except TriptychError:
                    return None
        return None

    def ways_from(self, loader: str, sampler: str) -> Iterator[bool]:
        """Yield, for each way on which this loader's conditioning reaches the node, whether it is direct."""
        for input, link in self.inputs(sampler, "CONDITIONING").items():
            for encoder, is_direct in self.sources(*link, "CONDITIONING").items():
                clips = self.inputs(encoder, "CLIP")
                for clip in clips.values():
                    if loader in (origins := self.sources(*clip, "CLIP")):
                        yield is_direct and origins[loader] and len(clips) == 1 and input not in _UNUSED_AT_CFG_1


def uses_of(graph: Graph, loader: str, outputs: Sequence[str] | None = None) -> list[Use]:
    """Return a Use for each sampler that gets this loader's conditioning, and whose model can be told."""
    links, uses = _Links(graph), []
    certain = links.certain_to_run(outputs)
    for sampler in links.graph:
        model = links.inputs(sampler, "MODEL").get("model")
        if model is None or not (ways := list(links.ways_from(loader, sampler))):
            continue
        loaders = links.sources(*model, "MODEL")
        paths = [path for one in loaders if (path := links.model_file(one))]
        if len(paths) == len(loaders) and len({needs(path) for path in paths}) == 1 and needs(paths[0]):
            name = links.name(sampler)
            samples = _is_known(name) and ("Sampler" in name or "Guider" in name) and sampler in certain
            samples = samples and not links.may_not_sample(sampler)
            is_direct = samples and any(ways) and all(loaders.values())
            uses.append(Use(paths[0].name, needs(paths[0]), is_direct, tuple(loaders)))
    return uses
