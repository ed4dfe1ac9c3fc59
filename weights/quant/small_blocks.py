"""Decoders of GGUF's types with one scale for 32 values: Q8_0, Q4_0 to Q5_1, and the non-linear IQ4 types."""

from functools import cache
from math import gcd

import torch

from .bit_fields import EACH_BYTE, Unpacked, fields, half_at, in_order, units_of
from .format import Scratch

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BIT_OF_EACH_BYTE = 0x8040201008040201 - (1 << 64)  # bit n of byte n, as an int64


def _nibbles(blocks: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """The 32 values in a block's last 16 bytes."""
    return in_order(fields(units_of(blocks[:, -16:], scratch), 4, 1, scratch), scratch)


def _five_bits(blocks: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """The nibbles, each under its own bit of the 4 bytes before them."""
    values, pairs = _nibbles(blocks, scratch), blocks.view(torch.int16)
    fifth_bits = torch.stack([pairs[:, -10], pairs[:, -9]], 1).view(torch.uint8)
    spread = scratch.get("values", torch.int64, *fifth_bits.shape).copy_(fifth_bits)
    tops = spread.mul_(EACH_BYTE).bitwise_and_(_BIT_OF_EACH_BYTE).view(torch.uint8).clamp_(max=1)
    return values.view(torch.int32).add_(tops.view(torch.int32), alpha=16).view(torch.int8)


def q8_0(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, 32 signed bytes."""
    return Unpacked(blocks[:, 2:].view(torch.int8), half_at(blocks, 0))


def q4_0(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, 16 bytes of nibbles."""
    return Unpacked(_nibbles(blocks, scratch).sub_(8), half_at(blocks, 0))


def q4_1(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, the minimum, 16 bytes of nibbles."""
    return Unpacked(_nibbles(blocks, scratch), half_at(blocks, 0), half_at(blocks, 2))


def q5_0(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, 4 bytes of fifth bits, 16 bytes of nibbles."""
    return Unpacked(_five_bits(blocks, scratch).sub_(16), half_at(blocks, 0))


def q5_1(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, the minimum, 4 bytes of fifth bits, 16 bytes of nibbles."""
    return Unpacked(_five_bits(blocks, scratch), half_at(blocks, 0), half_at(blocks, 2))


@cache
def _iq4_table(device: torch.device) -> torch.Tensor:
    """For any two bytes, an int32 that holds the levels of their low nibbles, then those of their high ones."""
    nibbles = (torch.arange(1 << 16)[:, None] >> torch.tensor([0, 8, 4, 12])) & 15
    return torch.tensor(_IQ4_LEVELS, dtype=torch.int8)[nibbles].view(torch.int32).view(-1).to(device)


def _iq4_levels(part: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """The levels of nibbles in runs of 16 bytes, in look-up order. A look-up is slow, so each takes four values."""
    pairs, groups = part.view(torch.int16), gcd(len(part), 32)
    index = scratch.get("index", torch.int64, *pairs.shape)
    if part.device.type == "cpu":
        index.copy_(pairs.view(torch.uint16))
    else:  # not every device has that dtype
        index.copy_(pairs).bitwise_and_(0xFFFF)
    found = scratch.get("found", torch.int32, groups, index.numel() // groups)
    torch.gather(_iq4_table(part.device).expand(groups, -1), 1, index.view(groups, -1), out=found)
    return found.view(torch.int8)


def to_lookup_order(x: torch.Tensor) -> torch.Tensor:
    """The input of a product, with its columns in the order of IQ4's values: 0, 1, 16, 17, 2, 3, 18, 19 and so on."""
    return x.unflatten(1, (-1, 2, 8, 2)).transpose(2, 3).flatten(1)


def from_lookup_order(values: torch.Tensor) -> torch.Tensor:
    pairs = values.view(torch.int16).view(-1, 8, 2)
    return pairs.transpose(1, 2).contiguous().view(torch.int8).view(values.shape)


def iq4_nl(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, 16 bytes of nibbles, which are indexes of levels."""
    return Unpacked(_iq4_levels(blocks[:, 2:], scratch), half_at(blocks, 0))


def iq4_xs(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, 2 bytes of the scales' top bits, 4 bytes of their nibbles, then 8 runs of nibbles as in IQ4_NL."""
    levels = _iq4_levels(blocks[:, 8:], scratch)
    steps = torch.arange(8, dtype=torch.int32, device=blocks.device)[:, None]
    lows = (blocks.view(torch.int32)[:, 1].contiguous() >> (4 * steps)) & 15
    highs = (blocks.view(torch.int16)[:, 1].int() >> (2 * steps)) & 3
    scales = (lows.add_(highs, alpha=16).sub_(32) * half_at(blocks, 0).T).T.contiguous()
    return Unpacked(levels, scales)
