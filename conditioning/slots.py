"""Put encoders into a target's slots, or say why they do not fit. No weight is read."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..configs.conventions import CONVENTIONS
from ..configs.recipes import TARGETS, Recipe, Slot, raw_recipe
from ..encoders.encoder import Encoder
from ..encoders.loading.candidates import where_it_fits
from ..errors import TriptychError, check_choice, first_few, quoted
from ..tokenizers.syntax import check_prompt, split_template
from ..weights.sources import read_json
from .bound import BoundEncoder
from .lengths import padded_to

_JSON_ENTRY = re.compile(r"(?P<file>[^{}]+\.json)(?:[#:](?P<name>[^{}]+))?", re.IGNORECASE)


def _described(encoder: Encoder) -> str:
    return f"{encoder.checkpoint.bundle.label} is {encoder.name}"


def resolve_template(template: str, folder: Path | None = None) -> str:
    """Text with {} for the prompt, or FILE.json#NAME. With a `folder`, the file must lie in it."""
    check_prompt(template)
    if entry := _JSON_ENTRY.fullmatch(template.strip()):
        path = Path(folder or "", entry["file"].replace("\\", "/"))
        if folder is not None and not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):
            raise TriptychError(f"The template file {quoted(entry['file'])} must lie in {folder}.")
        entries = read_json(path)
        found = entries.get(entry["name"] or (next(iter(entries)) if len(entries) == 1 else ""))
        found = found.get("template") if isinstance(found, dict) else found
        if not isinstance(found, str):
            names = first_few(map(quoted, entries), 20) or "none"
            raise TriptychError(f"Name one of the templates in {path.name}, as in {path.name}#NAME. Found: {names}.")
        check_prompt(template := found)
    split_template(template)
    return template


def _fitted(slot: Slot, encoder: Encoder, template: str | None, layer: int | None) -> Slot:
    architecture, depth = encoder.architecture, encoder.architecture.depth
    if slot.model is None:
        vocabulary = encoder.vocabulary
        slot = replace(slot, start=vocabulary.start, end=vocabulary.end, pad=vocabulary.pad)
    if architecture.positions:
        if architecture.positions < 3:
            raise TriptychError(f"{_described(encoder)} with {architecture.positions} positions, too few for any text.")
        slot = replace(slot, chunk=architecture.positions)
    if template is not None and slot.part == "llm":
        slot = replace(slot, template=template)
    if encoder.layer is not None and slot.model is not None:
        slot = replace(slot, layer=encoder.layer)
    elif layer is None:
        layer = encoder.layer
    if layer is not None and (slot.part == "llm" or slot.model is None):
        if slot.every_layer:
            raise TriptychError(f"This target reads every layer of {encoder.name}, so none can be chosen.")
        if slot.joined_layers:
            raise TriptychError(f"This target reads several layers of {encoder.name}, so none can be chosen.")
        if not isinstance(layer, int) or not (-depth <= layer <= depth and layer != 0):
            raise TriptychError(f"{encoder.name} has layers 1 to {depth}, or {-depth} to -1 from the top; not {layer}.")
        blocks = layer % (depth + 1)  # as transformers' hidden_states, whose last entry is normed except in CLIP
        slot = replace(slot, layer=None if blocks == depth and not slot.pooled else blocks - 1, norm=False)
    return slot


def clip_skip_layers(encoders: Mapping[str, BoundEncoder], clip_skip: int, convention: str) -> dict[str, int]:
    """The layer of each CLIP whose rows the target reads. ComfyUI counts from the top, and diffusers from the
    target's usual layer."""
    layers = {}
    for key, bound in encoders.items():
        if not bound.slot.part.startswith("clip") or not bound.needs_rows:
            continue
        depth = bound.encoder.architecture.depth
        usual = bound.slot.layer or -1
        lowest, highest = (1, depth) if convention == "comfy" else (0, depth + usual)
        count = abs(clip_skip) if isinstance(clip_skip, int) and convention == "comfy" else clip_skip
        if not isinstance(count, int) or not lowest <= count <= highest:
            raise TriptychError(
                f"clip_skip is {quoted(clip_skip)}. For {bound.encoder.name} it is {lowest} to {highest}."
            )
        layers[key] = -count if convention == "comfy" else usual - count
    if not layers:
        raise TriptychError(
            "clip_skip is for a target that reads a CLIP's rows, and this one does not. Leave it unset."
        )
    return layers


def check_convention(target: str, convention: str) -> None:
    check_choice("target", target, TARGETS)
    check_choice("convention", convention, CONVENTIONS)
    if convention != "comfy" and target not in CONVENTIONS[convention]:
        served = ", ".join(CONVENTIONS[convention])
        raise TriptychError(f"For {convention} the targets are {served}, not {target}. Choose one of those.")


def _enough_for(encoders: Sequence[Encoder]) -> str:
    """A sentence on the targets that need no more than these encoders."""
    shapes = [encoder.architecture for encoder in encoders]
    fitting = [found for recipe in CONVENTIONS["comfy"].values() if (found := recipe.fitting(shapes))]
    names = [recipe.name for recipe in fitting if recipe.optional or len(recipe.slots) == len(encoders)]
    return f" What is connected is enough for: {', '.join(names)}." if encoders and names else ""


def fill_slots(
    target: str,
    encoders: Sequence[Encoder],
    template: str | None,
    layer: int | None,
    may_omit: bool,
    convention: str = "comfy",
    pad_to: int | None = None,
) -> tuple[Recipe, dict[str, BoundEncoder]]:
    check_convention(target, convention)
    for encoder in encoders:
        if not isinstance(encoder, Encoder):
            raise TriptychError(f"An encoder comes from triptych.load; {quoted(encoder)} is not one.")
    if target == "raw" and len(encoders) != 1:
        raise TriptychError(f"The raw target takes one encoder, not {len(encoders)}. Choose a target, or one encoder.")
    recipe = raw_recipe(encoders[0].architecture) if target == "raw" else CONVENTIONS[convention][target]
    takes = " or ".join(", ".join(str(slot.model) for slot in one.slots) for one in (recipe, *recipe.alternatives))
    recipe = recipe.fitting([encoder.architecture for encoder in encoders]) or recipe
    fits = f" {where_it_fits(*(encoder.architecture for encoder in encoders))}" if encoders else ""
    filled: dict[str, BoundEncoder] = {}
    for encoder in encoders:
        slot = next((slot for slot in recipe.slots if slot.admits(encoder.architecture)), None)
        if slot is None:
            raise TriptychError(f"{_described(encoder)}, but {target} takes {takes}.{fits}")
        if slot.key in filled:
            raise TriptychError(f"{target} takes one {encoder.name}, and was given two. Remove one.")
        if convention == "comfy" and slot.model and (stock := encoder.checkpoint.for_stock):
            encoder = replace(encoder, checkpoint=stock, runner=replace(encoder.runner, source=stock.weight_set))
        own = template not in (None, slot.template)
        fitted = _fitted(slot, encoder, template, layer)
        if pad_to is not None:
            fitted = padded_to(fitted, recipe, pad_to)
        filled[slot.key] = BoundEncoder(encoder, fitted, recipe.needs_rows(slot), own)
        filled[slot.key].spec(None, None, True)  # refuses a CLIP without the projection that it needs
    absent = [slot for slot in recipe.slots if slot.key not in filled]
    if absent and not recipe.optional and not (may_omit and filled):
        models, parts = " and ".join(str(slot.model) for slot in absent), " and ".join(slot.part for slot in absent)
        without = ", or set stand_in to zeros to run without it" if filled else ""
        raise TriptychError(
            f"{target} needs {models}, which is not connected. Connect it to {parts}{without}.{_enough_for(encoders)}"
        )
    has_llm = any(bound.slot.part == "llm" for bound in filled.values())
    if not has_llm and (template is not None or (layer is not None and target != "raw")):
        raise TriptychError(f"A template or layer is for a language model, and this {target} has none. Leave it unset.")
    if pad_to is not None:  # what stands in for an absent encoder has that length too
        slots = (filled[s.key].slot if s.key in filled else padded_to(s, recipe, pad_to) for s in recipe.slots)
        recipe = replace(recipe, slots=tuple(slots), advised_rows=None)
    return recipe, {slot.key: filled[slot.key] for slot in recipe.slots if slot.key in filled}
