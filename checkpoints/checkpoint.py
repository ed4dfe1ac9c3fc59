"""Handles on one model's files, and on one encoder inside them."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..configs.architectures import Architecture
from .containers.opening import Container
from .mapping import Files
from .sources import whole_name
from .tensors import FLOATS, Stored, Weight

EMBEDDED_CONFIG = "triptych_config"  # metadata or, in msgpack, a tensor of bytes
MAX_EMBEDDED = 64 << 20


@dataclass(frozen=True, eq=False)
class Bundle:
    """The files of one model: a single one, or a set of shards."""

    containers: tuple[Container, ...]

    @property
    def path(self) -> Path:
        return self.containers[0].stamp.path

    @property
    def label(self) -> str:
        """The name for messages. Files in model folders all have the same one, so the folder is added."""
        name, folder = whole_name(self.path.name), self.path.parent
        if not re.match(r"(pytorch_|flax_)?model\.", name):
            return name
        if folder.parent.name == "snapshots":  # the hub's cache
            return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
        return f"{folder.name}/{name}"

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {key: stored for container in self.containers for key, stored in container.contents.tensors.items()}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {key: value for c in reversed(self.containers) for key, value in c.contents.metadata.items()}

    def files(self, mapped: bool = True) -> Files:
        return Files((container.stamp for container in self.containers), mapped)

    def embedded(self, key: str) -> bytes | None:
        """A small file that is kept as a tensor of bytes."""
        stored = self.tensors.get(key)
        if stored is None or stored.dtype not in ("U8", "I8") or stored.size > MAX_EMBEDDED:
            return None
        with self.files(mapped=False) as files:
            return stored.bytes(files).numpy().tobytes()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    bundle: Bundle
    prefix: str
    architecture: Architecture
    weights: dict[str, Weight]
    own_folder: bool  # whether a config.json shows that the files beside it are this model's

    @cached_property
    def identity(self) -> str:
        stamps = [(container.stamp.status, container.stamp.digest) for container in self.bundle.containers]
        return hashlib.sha256(repr((stamps, self.prefix, self.architecture)).encode()).hexdigest()

    @property
    def notices(self) -> list[str]:
        return [notice for container in self.bundle.containers for notice in container.contents.notices]

    @property
    def dtype(self) -> torch.dtype | None:
        """The file's dtype as ComfyUI takes it: that of the final norm. None for GGUF, which it cannot read."""
        if self.bundle.containers[0].contents.format == "gguf":
            return None
        final = [name for name, p in self.architecture.parameters.items() if p.role in ("gain", "rms")][-1]
        return FLOATS[self.weights[final].stored.dtype]

    @property
    def stored_as(self) -> str:
        """The dtype of most of the blocks' bytes."""
        matrices = [self.weights[name] for name, p in self.architecture.parameters.items() if p.role == "matrix"]
        kinds = ["scaled " * (weight.scale is not None) + weight.stored.dtype for weight in matrices]
        return max(sorted(set(kinds)), key=kinds.count)

    def verify(self) -> None:
        for container in self.bundle.containers:
            if not container.stamp.holds():
                raise container.stamp.changed()

    def content_digest(self) -> str:
        """A hash of all the weights, which stays the same when the file is copied or moved."""
        digest = hashlib.sha256()
        with self.bundle.files() as files:
            for _, weight in sorted(self.weights.items()):
                if weight.scale is not None:
                    digest.update(weight.scale.floats(files).numpy().data)
                for tile in weight.tiles(files, 1 << 22):
                    digest.update(tile.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
