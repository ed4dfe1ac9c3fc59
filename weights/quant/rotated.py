"""ConvRot, which turns each group of a row's columns by a Hadamard matrix before it rounds them."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch

from ...model_management import copy_to
from .format import Format, Layer, RowScale, Scratch, Tile
from .look_up import in_float32

_SIZES = (4, 16, 64, 256, 1024, 4096)


def rotation_size(layer: Layer, columns: int) -> int:
    size = layer.setting("convrot_groupsize", 256)
    if size not in _SIZES or columns % size:
        raise layer.faulty(f"its convrot_groupsize does not fit {columns} columns")
    return int(size)


@cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    """The regular one, scaled so that it is its own inverse."""
    four = 1 - 2 * torch.eye(4, dtype=torch.float32).flip(0)
    matrix = four
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return copy_to(device, matrix / size**0.5)


@dataclass(frozen=True)
class Rotated(Format):
    rotation: int = field(kw_only=True)  # the columns in a group
    input_is_rotated: bool = field(default=False, kw_only=True)
    is_rotated = True

    @abstractmethod
    def decode_as_stored(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        """`decode` into float32, without turning the values back."""

    @cached_property
    def _unturned(self) -> Format:
        return replace(self, input_is_rotated=True)

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple[Format, torch.Tensor]:
        """Rotate the input. Rotating the weight would cost as much as a product with `rotation` columns."""
        rotated = x.reshape(-1, self.rotation) @ _hadamard(self.rotation, x.device)
        return self._unturned, rotated.view(x.shape)

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        if self.input_is_rotated:
            with in_float32(out, out.shape[1], scratch) as exact:
                scale = self.decode_as_stored(tile, exact, scratch)
            return scale
        stored = scratch.get("rotated", torch.float32, *out.shape)
        if (scale := self.decode_as_stored(tile, stored, scratch)) is not None:
            stored.mul_(scale)
        out.copy_((stored.view(-1, self.rotation) @ _hadamard(self.rotation, out.device)).view(out.shape))
        return None
