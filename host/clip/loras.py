"""Notices for a LoRA that stock applies in part or not at all. They stay with the CLIP, so a cache hit has them too."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.lora
import folder_paths
import torch

from ...encoders.lora_keys import is_for_text, is_under_unknown_prefix, layers_in, match
from ...engine.values import tensors_in
from ...errors import TriptychError, quoted
from ...weights.bundle import open_bundles
from ..compat import lora_being_applied
from ..graph import running_node
from .protocols import Patcher

_ATTACHMENT = "triptych_lora_notices"
_MODELS = {"T5": re.compile(r"encoder.block|shared"), "CLIP": re.compile(r"text_model|encoder.layers")}


def _file_being_loaded() -> tuple[Collection[str], str | None]:
    """Return the LoRA's keys and name, if the running node names exactly one. ComfyUI drops unmatched keys."""
    names = [value for value in running_node().get("inputs", {}).values() if isinstance(value, str)]
    paths = {name: path for name in names if len(name) < 260 and (path := folder_paths.get_full_path("loras", name))}
    if len(paths) != 1:
        return (), None
    ((name, path),) = paths.items()
    try:
        return open_bundles(Path(path))[0].tensors.keys(), name
    except TriptychError:
        return (), name


def _changes(patch: Any, key: str, shape: torch.Size) -> bool:
    if getattr(patch, "name", None) == "lora" and all(extra is None for extra in patch.weights[3:]):
        up, down = patch.weights[:2]  # the usual kind is judged without multiplying it out
        fits = up.shape[0] * down[0].numel() == shape.numel()
        return fits and bool(up.float().any() and down.float().any())
    before = torch.ones(shape)
    return not torch.equal(comfy.lora.calculate_weight([(1.0, patch, 1.0, None, None)], before.clone(), key), before)


def _is_lora(key: Any, patch: Any) -> bool:
    """Return whether it is neither a merge's list, nor for a slice of a weight, whose key is no text."""
    return isinstance(key, str) and not isinstance(patch, list)


def _attach(patcher: Patcher, predicate: str) -> None:
    name = _file_being_loaded()[1]
    notice = f"The LoRA {quoted(name, 200)} {predicate}" if name else f"A LoRA {predicate}"
    patcher.set_attachments(_ATTACHMENT, tuple(dict.fromkeys([*lora_notices(patcher), notice])))


def _keys_for_loaded_encoders(patcher: Patcher, lora: Mapping[str, Any]) -> Iterator[str]:
    """Yield the LoRA's keys, but for the diffusion model's and those of encoders that are left out."""
    encoders: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for key, weight in patcher.model.state_dict().items():
        module, _, name = key.partition(".transformer.")
        encoders[module][name] = tuple(weight.shape)
    for shapes in encoders.values():
        with suppress(ValueError):  # a damaged layer, which stock logs itself
            found = match(lora, shapes)
            layers = [*(layer for fitting in found.layers.values() for layer in fitting), *found.misfits]
            yield from (*(key for layer in layers for key in layer.keys.values()), *found.unknown)
    yield from filter(is_under_unknown_prefix, lora)


def note_left_out(patcher: Patcher, lora: Mapping[str, Any], patches: Mapping[Any, Any]) -> None:
    """Attach a notice on the keys of the LoRA that are for a loaded encoder, and of which stock has made no patch."""
    used = {id(tensor) for patch in patches.values() for tensor in tensors_in(getattr(patch, "weights", patch))}
    unused = {key for key in lora if id(lora[key]) not in used and not key.endswith((".alpha", ".reshape_weight"))}
    if not any(map(is_for_text, unused)):
        return
    if left := sorted(unused.intersection(_keys_for_loaded_encoders(patcher, lora))):
        models = {next((name for name in _MODELS if _MODELS[name].search(key)), "text") for key in left}
        _attach(
            patcher,
            f"is not applied whole: ComfyUI left out {len(layers_in(left)[0]) or len(left)} of its "
            f"{' and '.join(sorted(models))} layers, such as {quoted(left[0], 100)}. "
            "Try it in Triptych Encoder LoRA, which knows more names.",
        )


def note_lora(patcher: Patcher, patches: Mapping[Any, Any], accepted: list[Any], strength: float) -> None:
    """Attach a notice to the patcher, if these patches earn one. `accepted` are the keys that it took."""
    if strength == 0 or not all(_is_lora(key, patches[key]) for key in accepted):
        return
    weights, (lora, made) = patcher.model.state_dict() if accepted else {}, lora_being_applied()
    if any(_changes(patches[key], key, weights[key].shape) for key in accepted):
        note_left_out(patcher, lora, made)
        return
    keys = [key for key in lora or _file_being_loaded()[0] if is_for_text(key)]
    if accepted:
        cause = "is empty, or was made for an encoder of another size"
    elif any(key.startswith("base_model.model.") for key in keys):
        cause = "is saved in PEFT's form, which Load LoRA does not read"
    elif keys:
        cause = "was made for an encoder that is not loaded here, or has names that ComfyUI does not know"
    else:
        return
    advice = "Use a LoRA that was made for this model and for ComfyUI, or set its strength_clip to 0."
    _attach(patcher, f"changes nothing in the text encoder: its text part {cause}. {advice}")


def lora_notices(patcher: Patcher) -> tuple[str, ...]:
    return patcher.get_attachment(_ATTACHMENT) or ()
