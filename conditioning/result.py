"""What an encode returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from ..atomic import write_bytes
from ..engine.values import all_finite
from ..errors import PromptError, TriptychError, quoted

_DIFFUSERS = ("sd3", "flux", "sdxl", "sdxl_refiner")


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Values in that dtype, if it can hold them. Ids and masks stay as they are."""
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if not all_finite(result):
        raise PromptError(f"The result has values up to {tensor.abs().max():.3g}, too large for {dtype}. Use bf16.")
    return result


def stacked(tensors: Sequence[torch.Tensor], rows: int = 0) -> torch.Tensor:
    """One batch, filled with zeros to the largest size of each axis, and to at least `rows`."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    batch = tensors[0].new_zeros(len(tensors), max(shape[0], rows), *shape[1:])
    for index, tensor in enumerate(tensors):
        batch[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch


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

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """`cond`, `pooled` where the target has one, and the extras."""
        tensors = {"cond": self.cond, "pooled": self.pooled, **self.extras}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def save(self, path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> None:
        """Write the tensors as safetensors."""
        tensors = {name: narrowed(tensor, dtype).contiguous() for name, tensor in self.tensors.items()}
        write_bytes(Path(path), safetensors.torch.save(tensors))

    def to_diffusers(self, negative: "Conditioning | None" = None) -> dict[str, torch.Tensor]:
        """Keyword arguments for diffusers' SD3, Flux and SDXL pipelines, in float32 on the CPU."""
        if self.target not in _DIFFUSERS or self.pooled is None:
            raise TriptychError(f"to_diffusers serves {', '.join(_DIFFUSERS)}, not {self.target}. Use for_diffusers.")
        arguments = {"prompt_embeds": self.cond, "pooled_prompt_embeds": self.pooled}
        if negative is None:
            return arguments
        if not isinstance(negative, Conditioning):
            raise TriptychError(
                f"The negative must be a result of encode, not {quoted(repr(negative))}. Encode it first."
            )
        if negative.target != self.target:
            raise TriptychError(f"The negative prompt was encoded for {negative.target}, not {self.target}.")
        if negative.cond.shape != self.cond.shape:
            raise TriptychError(
                f"diffusers needs both prompts at one length, but they have {self.cond.shape[1]} and "
                f"{negative.cond.shape[1]} rows. Use for_diffusers, or give both the same pad_to or max_length."
            )
        return arguments | {f"negative_{name}": tensor for name, tensor in negative.to_diffusers().items()}
