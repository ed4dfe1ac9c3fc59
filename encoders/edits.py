"""Edits of an encoder's weights, such as LoRAs and blends. They are applied in turn as each weight is fetched."""

from dataclasses import dataclass
from typing import Protocol

import torch

from ..engine.hashing import NoIdentity, digest
from ..model_management import FP8


class Edit(Protocol):
    @property
    def description(self) -> str:
        """What it is, for reports, such as "a LoRA"."""

    @property
    def identity(self) -> object:
        """All that its result depends on, for the cache key. It raises NoIdentity if that cannot be told."""

    def __contains__(self, name: str) -> bool:
        """Return whether it changes this weight."""

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return the changed float32 weight, which may be written to."""

    def apply_to_rows(self, name: str, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        """Do the same for these rows of an embedding table, or return None if that needs the whole table."""

    def content_digest(self, before: str) -> str:
        """Return a hash of this edit and the one before it, which stays the same when files are copied or moved."""


@dataclass(frozen=True)
class Edits:
    """The engine's Patches. As in ComfyUI, a weight is rounded once, after all its edits."""

    steps: tuple[Edit, ...]
    rounds: bool = True

    @property
    def identity(self) -> list[object]:
        return [step.identity for step in self.steps]

    @property
    def digest(self) -> str | None:
        try:
            return digest(self.identity)
        except NoIdentity:
            return None

    def __contains__(self, name: str) -> bool:
        return any(name in step for step in self.steps)

    def _rounded(self, values: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        """The nearest fp8 is mostly the old value, so only a host rounds to that, in its own way."""
        return values.copy_(values.to(storage)) if self.rounds and storage not in (torch.float32, *FP8) else values

    def apply(self, name: str, weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        for step in self.steps:
            if name in step:
                weight = step.apply(name, weight)
        return self._rounded(weight, storage)

    def apply_to_rows(
        self, name: str, values: torch.Tensor, rows: torch.Tensor, storage: torch.dtype
    ) -> torch.Tensor | None:
        for step in self.steps:
            if name in step:
                if (changed := step.apply_to_rows(name, values, rows)) is None:
                    return None
                values = changed
        return self._rounded(values, storage)


def content_digest(steps: tuple[Edit, ...]) -> str:
    """Return a hash of the edits for an encoded set to store. It is empty if there are none."""
    so_far = ""
    for step in steps:
        so_far = step.content_digest(so_far)
    return so_far
