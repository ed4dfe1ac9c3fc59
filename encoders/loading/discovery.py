"""Find the encoders among a file's tensors, by the key maps, and measure them by their shapes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...weights.bundle import Bundle
from ...weights.quant import foreign
from ...weights.weight import Weight
from ..architecture import Architecture
from ..models.families import FAMILIES
from ..models.family import Family
from ..models.layouts import Layout, Rule, outwards
from .tied import tied_tables

_OTHER_TOWER = re.compile(r"vision|visual|image_|audio|decoder|diffusion_model|first_stage_model")
_LAYOUTS = [(family, layout) for family in FAMILIES.values() for layout in family.layouts]
_BLOCK = re.compile(r"(?<=\.)\d{1,3}(?=\.)")


@dataclass
class Found:
    """One encoder's tensors, by our names. Nothing has been checked yet."""

    family: Family
    layout: Layout
    prefix: str
    weights: dict[str, Weight] = field(default_factory=dict)
    rules: dict[str, Rule] = field(default_factory=dict)  # with the full key and the block filled in
    depth: int = 0

    @property
    def keys(self) -> set[str]:
        tails = {self.prefix + rule.tail[1] for rule in self.rules.values() if rule.tail}
        return {rule.key for rule in self.rules.values()} | tails


def _weight(rule: Rule, bundle: Bundle, prefix: str) -> Weight:
    weight, tensors = bundle.weight(rule.key).rearranged(rule.transposed), bundle.tensors
    if rule.third is not None and weight.shape and weight.shape[0] % 3 == 0:
        rows = weight.shape[0] // 3
        return weight.rearranged(order=range(rule.third * rows, (rule.third + 1) * rows))
    if rule.tail and prefix + rule.tail[1] in tensors:
        return replace(weight, tail=(rule.tail[0], tensors[prefix + rule.tail[1]]))
    return weight


def _collect(family: Family, layout: Layout, prefix: str, bundle: Bundle, tied: Mapping[str, str]) -> Found:
    tensors = bundle.tensors
    blocks = defaultdict(list)  # the numbers that the file has for each key with {n} in place of its first one
    for key in tensors:
        if key.startswith(prefix):
            rest = key[len(prefix) :]
            number = _BLOCK.search(rest)
            blocks[_BLOCK.sub("{n}", rest, count=1)].append(int(number[0]) if number else 0)
    found = Found(family, layout, prefix)
    ours = {parameter.name for parameter in family.parameters}
    taken: set[str] = set()
    for rule in layout.rules:
        if rule.name not in ours or (rule.unless and prefix + rule.unless in tensors):
            continue
        if rule.under is not None and not re.fullmatch(rule.under, prefix):
            continue
        for n in blocks[rule.key] if "{n}" in rule.key else [0]:
            name, places = rule.name.format(n=n), outwards(prefix) if rule.outer else [prefix]
            keys = (place + rule.key.format(n=n) for place in places)
            key = next((tied.get(key, key) for key in keys if key in tensors or key in tied), "")
            if key and name not in found.weights and (key not in taken or rule.third is not None):
                found.rules[name] = replace(rule, name=name, key=key)
                found.weights[name] = _weight(found.rules[name], bundle, prefix)
                found.depth = max(found.depth, n + 1)
                taken.add(key)
    return found


def discover(bundle: Bundle) -> list[Found]:
    # Other programs' quantisations hide the weights that show a layout. Such an encoder is found, and then refused.
    tensors = dict.fromkeys(map(foreign.weight_key, bundle.tensors))
    gguf_name = bundle.metadata.get("general.architecture")
    tied = tied_tables(bundle)
    encoders: list[Found] = []
    claimed: set[str] = set()
    for family, layout in _LAYOUTS:
        if layout.gguf and not (isinstance(gguf_name, str) and gguf_name in layout.gguf):
            continue
        for key in [key for key in tensors if key.endswith(layout.marks)]:
            prefix = key.removesuffix(next(mark for mark in layout.marks if key.endswith(mark)))
            if key not in claimed and prefix[-1:] in ("", ".") and not _OTHER_TOWER.search(prefix):
                found = _collect(family, layout, prefix, bundle, tied)
                # A vision tower saved alone has a text model's block names.
                if not any(prefix + name in tensors for name in ("embeddings.patch_embedding.weight", "conv1.weight")):
                    encoders.append(found)
                claimed |= found.keys | {prefix + mark for mark in layout.marks}
            if len(encoders) > 16:  # no real file has so many, and each costs a pass over the keys
                return encoders
    return encoders


def measure(found: Found) -> Architecture:
    """The sizes on which most tensors agree, so that an odd tensor is blamed and not all the others."""
    family = found.family
    always = {parameter.name for parameter in family.parameters if parameter.when is None}
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    flags = set()
    for parameter in family.parameters:
        for name in {parameter.name.format(n=n) for n in range(found.depth or 1)} & found.weights.keys():
            if parameter.when and name not in always:
                flags.add(parameter.when)
            if len(shape := found.weights[name].shape) == len(parameter.dims):
                for dim, size in zip(parameter.dims, shape, strict=True):
                    votes[dim][size] += 1
    if family.one_of and len(flags & set(family.one_of)) != 1:
        flags = flags - set(family.one_of) | {family.one_of[0]}
    sizes: dict[str, Any] = {dim: max(count, key=lambda size: (count[size], size)) for dim, count in votes.items()}
    return Architecture(family, found.depth or 1, tuple(sorted(flags)), **sizes)
