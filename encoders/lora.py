"""A LoRA's layers for one encoder, read from a file of kohya's trainers, LyCORIS, ComfyUI, diffusers or PEFT."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..engine.values import all_finite
from ..errors import TriptychError, finite, first_few, quoted
from ..weights.containers.opening import Container, open_container
from ..weights.mapping import Files
from ..weights.sources import read_json
from ..weights.tensors import DTYPES
from .architecture import Architecture
from .lora_keys import Layer, Match, match
from .lora_kinds import Difference, LowRank, TableLowRank, Update

_FILES_IN_A_FOLDER = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


class NoLayers(TriptychError):
    """The file is a LoRA, but for other models."""


@dataclass(frozen=True, eq=False)
class Lora:
    """An edit of an encoder's weights. Its small tensors are held in memory, so their file may change or go."""

    updates: Mapping[str, Update]  # by the weight's name
    strength: float

    description = "a LoRA"

    def __contains__(self, name: str) -> bool:
        return name in self.updates

    @property
    def changed_layers(self) -> int:
        """How many layers it changes. A weight and its bias are one."""
        return len({name.rpartition(".")[0] for name, update in self.updates.items() if not update.is_empty})

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return self.updates[name].apply(weight, self.strength)

    def apply_to_rows(self, name: str, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        update = self.updates[name].of_rows(rows)
        return None if update is None else update.apply(values, self.strength)

    def content_digest(self, before: str = "") -> str:
        """Return a hash of this LoRA, after the edits that `before` is the hash of. Encoded sets store it."""
        digest = hashlib.sha256(before.encode())
        for name, update in sorted(self.updates.items()):
            roles = sorted(update.tensors, reverse=True)
            shapes = [tuple(update.tensors[role].shape) for role in roles]
            if roles == ["up", "down"]:
                digest.update(repr((name, update.scale * self.strength, shapes[0])).encode())
            else:
                digest.update(repr((name, update.scale, self.strength, roles, shapes)).encode())
            for role in roles:
                digest.update(update.tensors[role].float().contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def identity(self) -> str:
        return self.content_digest()


def _located(source: Path) -> Path:
    if os.path.isfile(source):
        return source
    if not os.path.isdir(source):
        raise TriptychError(f"The LoRA {source} could not be read: there is no such file.")
    for name in _FILES_IN_A_FOLDER:
        if os.path.isfile(source / name):
            return source / name
    raise TriptychError(f"{source} has no {' or '.join(_FILES_IN_A_FOLDER)}. Name the LoRA's file.")


def _peft_config(path: Path, metadata: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """PEFT keeps alpha in a file beside the weights, and diffusers in their metadata."""
    if owner == "base_model.model.":
        config = path.with_name("adapter_config.json")
        if not os.path.isfile(config):
            raise TriptychError(f"{path.name} is a PEFT adapter, which needs its adapter_config.json beside it.")
        return read_json(config)
    settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    return {name.removeprefix(owner): value for name, value in settings.items() if name.startswith(owner)}


def _peft_scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, config.get("lora_alpha", rank))
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _update(layer: Layer, container: Container, files: Files, config: dict[str, Any]) -> Update:
    stored = {role: container.contents.tensors[key] for role, key in layer.keys.items() if role != "reshape_weight"}
    if any(one.dtype not in DTYPES for one in stored.values()):
        raise ValueError(f"{layer.module} is quantised")
    tensors = {role: one.read(files) for role, one in stored.items()}
    if not all(all_finite(tensor.float()) for tensor in tensors.values()):
        raise ValueError(f"{layer.module} holds NaN or infinity")
    kind, alpha = layer.kind, tensors.pop("alpha", None)
    assert kind is not None
    if kind is Difference:
        return Difference({"diff": tensors["diff"]})
    if (rank := kind(tensors).rank) is None:
        return kind(tensors)
    if alpha is not None:
        return kind(tensors, float(alpha) / rank)
    is_pefts = kind in (LowRank, TableLowRank)
    return kind(tensors, _peft_scale(config, layer.module, rank) if is_pefts else kind.scale_without_alpha)


def _check(found: Match, file_name: str, encoder_name: str) -> None:
    if found.unknown:
        raise TriptychError(
            f"{file_name} has {first_few((quoted(key, 90) for key in found.unknown), 2)}, which is no part of a kind "
            "of LoRA that Triptych knows. Choose a LoRA, or merge this one into the encoder with its own trainer."
        )
    if not found.layers:
        raise NoLayers(f"{file_name} has no layers for {encoder_name}. It is for another encoder, or the image model.")
    if found.misfits:
        raise TriptychError(
            f"{file_name} has {quoted(found.misfits[0].module, 90)}, which does not fit {encoder_name}. "
            "Use it on the encoder that it was trained on."
        )
    for layers in found.layers.values():
        if len(layers) > 1:
            raise TriptychError(f"{file_name} has {quoted(layers[0].module, 90)} for two encoders. Save each alone.")


def read_lora(source: Path, strength: float, architecture: Architecture, encoder_name: str) -> Lora:
    """Read this encoder's layers of a file or a PEFT folder. Those of other models stay unread."""
    strength, path = finite(strength, "The LoRA's strength"), _located(source)
    try:
        container = open_container(path)
    except TriptychError as error:
        raise TriptychError(f"The LoRA is damaged, or is not a LoRA. {error}") from error
    try:
        found = match(container.contents.tensors, {name: architecture.shape(name) for name in architecture.parameters})
        _check(found, path.name, encoder_name)
        layers = {name: layer for name, (layer,) in found.layers.items()}
        owners = {layer.owner for layer in layers.values()}
        configs = {owner: _peft_config(path, container.contents.metadata, owner) for owner in owners}
        with Files([container.stamp], mapped=False) as files:
            updates = {name: _update(one, container, files, configs[one.owner]) for name, one in layers.items()}
    except (ValueError, TypeError, AttributeError, RuntimeError, re.error) as error:
        raise TriptychError(f"The LoRA {path.name} is damaged: {quoted(error, 160)}. Download it again.") from error
    return Lora(updates, strength)
