"""The steps that GGUF's decoders share. Blocks are uint8 [blocks, bytes of a block].

An operation on rows of a few bytes is several times as slow as one on a long run. So bits are unpacked in *units*,
int64 [group, 16-byte unit of the block, block, 2], where an operation takes 8 bytes at once along many blocks.
Threads share out the groups, so each keeps to the same data from one operation to the next.
"""

from math import gcd
from typing import NamedTuple

import torch

from .format import Scratch

EACH_BYTE = 0x0101010101010101


class Unpacked(NamedTuple):
    """The weights are values * scales + offsets, where each scale and offset serves an equal run of values."""

    values: torch.Tensor  # int8
    scales: torch.Tensor
    offsets: torch.Tensor | None = None


def half_at(blocks: torch.Tensor, at: int) -> torch.Tensor:
    """Each block's fp16 number at this byte, as a float32 column."""
    return blocks.view(torch.float16)[:, at // 2 : at // 2 + 1].float()


def _swapped(units: torch.Tensor, name: str, scratch: Scratch) -> torch.Tensor:
    """int64 [group, a, b, 2] -> [group, b, a, 2]. The CPU moves it three times as fast in elements of 16 bytes."""
    out = scratch.get(name, torch.int64, len(units), units.shape[2], units.shape[1], 2)
    unit = torch.complex128 if units.device.type == "cpu" else torch.int64
    out.view(unit).copy_(units.view(unit).transpose(1, 2))
    return out


def aligned(part: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """Some bytes of each block, contiguous."""
    if part.stride(0) == part.shape[1]:
        return part
    return scratch.get("aligned", torch.uint8, *part.shape).copy_(part)


def units_of(part: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """A multiple of 16 bytes of each block, as units."""
    groups = gcd(len(part), 32)
    by_block = aligned(part, scratch).view(torch.int64).view(groups, len(part) // groups, -1, 2)
    return by_block.transpose(1, 2) if part.shape[1] == 16 else _swapped(by_block, "units", scratch)


def fields(units: torch.Tensor, bits: int, run: int, scratch: Scratch, name: str = "values") -> torch.Tensor:
    """Units with a byte for each field of `bits` bits. Each `run` units give all their lowest fields, then the next."""
    groups, count, blocks, _ = units.shape
    runs = units.view(groups, count // run, 1, -1)
    values = scratch.get(name, torch.int64, groups, count // run, 8 // bits, runs.shape[3])
    torch.bitwise_right_shift(runs, torch.arange(0, 8, bits, device=units.device)[:, None], out=values)
    return values.bitwise_and_(EACH_BYTE * ((1 << bits) - 1)).view(groups, -1, blocks, 2)


def add_tops(values: torch.Tensor, tops: torch.Tensor, bits: int, worth: int, scratch: Scratch) -> None:
    """Add each value's higher bits, which lie in fields of `bits` bits in runs of two units."""
    values.view(torch.int32).add_(fields(tops, bits, 2, scratch, "tops").view(torch.int32), alpha=worth)


def in_order(values: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """Units -> int8 [block, value]."""
    return _swapped(values, "tops", scratch).view(-1, values.shape[1] * 2).view(torch.int8)
