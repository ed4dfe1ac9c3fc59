"""What an encode returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from ..atomic import write_bytes
from ..errors import TriptychError

_DIFFUSERS = ("sd3", "flux", "sdxl", "sdxl_refiner")


@dataclass(frozen=True)
class Conditioning:
    target: str
    cond: torch.Tensor  # [1, rows, width]
    pooled: torch.Tensor | None
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    usage: list[str] = field(default_factory=list)  # a line for each encoder

    @property
    def report(self) -> str:
        return "\n".join([*self.usage, *(f"Notice: {notice}" for notice in self.notices)])

    def serialised(self, metadata: dict[str, str] | None = None) -> bytes:
        tensors = {"cond": self.cond, "pooled": self.pooled, **self.extras}
        return safetensors.torch.save({k: v.contiguous() for k, v in tensors.items() if v is not None}, metadata)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write safetensors with `cond`, `pooled` where the target has one, and the extras."""
        write_bytes(Path(path), self.serialised())

    def to_diffusers(self, negative: "Conditioning | None" = None) -> dict[str, torch.Tensor]:
        """Keyword arguments for diffusers' SD3, Flux and SDXL pipelines."""
        if self.target not in _DIFFUSERS or self.pooled is None:
            raise TriptychError(f"to_diffusers serves {', '.join(_DIFFUSERS)}, not {self.target}.")
        arguments = {"prompt_embeds": self.cond, "pooled_prompt_embeds": self.pooled}
        if negative is None:
            return arguments
        if negative.target != self.target:
            raise TriptychError(f"The negative prompt was encoded for {negative.target}, not {self.target}.")
        if negative.cond.shape != self.cond.shape:
            raise TriptychError(
                f"diffusers needs both prompts at one length, but they have {self.cond.shape[1]} and "
                f"{negative.cond.shape[1]} rows. Encode both with the same max_length, 77 for SD3 and SDXL."
            )
        return arguments | {f"negative_{name}": tensor for name, tensor in negative.to_diffusers().items()}
