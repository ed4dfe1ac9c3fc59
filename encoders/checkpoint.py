"""One encoder inside a model's files."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ..weights.bundle import Bundle
from ..weights.tensors import FLOATS
from ..weights.weight import Weight
from ..weights.weight_set import WeightSet
from .architecture import Architecture

EMBEDDED_CONFIG = "triptych_config"  # metadata or, in msgpack, a tensor of bytes


@dataclass(frozen=True, eq=False)
class Checkpoint:
    bundle: Bundle
    prefix: str
    architecture: Architecture
    weights: dict[str, Weight]  # by the names of the architecture's parameters
    own_folder: bool  # whether a config.json shows that the files beside it are this model's
    remarks: tuple[str, ...] = ()  # notices on how it was read
    for_stock: "Checkpoint | None" = None  # the same file with ComfyUI's settings, where it states others
    reading: str = ""  # which of two ways to read the same tensors this is
    on_unused: tuple[str, ...] = ()  # a notice, if the file has weights that the model has no place for

    @cached_property
    def weight_set(self) -> WeightSet:
        tables, reading = (
            frozenset([self.architecture.embeddings]),
            repr((self.prefix, self.architecture, self.reading)),
        )
        return WeightSet(self.bundle.label, self.bundle.stamps, self.weights, tables, reading)

    @property
    def identity(self) -> str:
        return self.weight_set.identity

    @property
    def notices(self) -> list[str]:
        return [*self.bundle.notices, *self.remarks, *self.on_unused]

    def _with_role(self, *roles: str) -> list[Weight]:
        return [self.weights[name] for name, p in self.architecture.parameters.items() if p.role in roles]

    @property
    def dtype(self) -> torch.dtype | None:
        """The file's dtype as ComfyUI takes it: that of the final norm. None for GGUF, which it cannot read."""
        if self.bundle.container_format == "gguf":
            return None
        return FLOATS[self._with_role("gain", "rms")[-1].stored.dtype]

    @property
    def stored_as(self) -> str:
        """The format of most of the blocks' matrices."""
        names = [weight.format.name for weight in self._with_role("matrix")]
        return max(sorted(set(names)), key=names.count)

    def verify(self) -> None:
        self.weight_set.verify()

    def content_digest(self) -> str:
        return self.weight_set.content_digest()
