"""Decoders of GGUF's K-quants, whose blocks of 256 values hold scales for their own sub-blocks."""

import torch

from .bit_fields import Unpacked, add_tops, aligned, fields, half_at, in_order, units_of
from .format import Scratch


def q2_k(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """16 bytes of 4-bit scales and minimums, 64 bytes of 2-bit values, d, dmin."""
    both = aligned(blocks[:, :16], scratch)
    scales, offsets = (both & 15).float().mul_(half_at(blocks, 80)), (both >> 4).float().mul_(-half_at(blocks, 82))
    values = fields(units_of(blocks[:, 16:80], scratch), 2, 2, scratch)
    return Unpacked(in_order(values, scratch), scales, offsets)


def q3_k(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """32 bytes of third bits, 64 bytes of 2-bit values, 12 bytes of 6-bit scales, d."""
    units = units_of(blocks[:, :96], scratch)
    first, second, tops = aligned(blocks[:, 96:108], scratch).view(torch.int32).T.contiguous()  # 4 scales at once
    lows = torch.stack([first, second, first >> 4, second >> 4]) & 0x0F0F0F0F
    highs = torch.stack([tops << 4, tops << 2, tops, tops >> 2]) & 0x30303030
    scales = torch.stack([*(lows | highs)], 1).view(torch.int8).sub_(32).float().mul_(half_at(blocks, 108))
    values = fields(units[:, 2:], 2, 2, scratch)
    add_tops(values, units[:, :2], 1, 4, scratch)
    return Unpacked(in_order(values, scratch).sub_(4), scales)


def q4_q5_k(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """d, dmin, 12 bytes of 6-bit scales and minimums, for Q5_K 32 bytes of fifth bits, 128 bytes of nibbles."""
    units = units_of(blocks, scratch)
    head = units[:, 0].view(torch.int32).permute(2, 0, 1).reshape(4, -1)
    low, high = head[1:3], torch.stack([head[3], head[3] >> 4])
    packed = torch.stack([low & 0x3F3F3F3F, (high & 0x0F0F0F0F) | (low >> 2 & 0x30303030)], -1).view(torch.int8)
    halves = head[0, :, None].view(torch.float16).float()
    scales, minimums = packed.float()
    values = fields(units[:, -8:], 4, 2, scratch)
    if units.shape[1] == 11:
        add_tops(values, units[:, 1:3], 1, 16, scratch)
    return Unpacked(in_order(values, scratch), scales.mul_(halves[:, :1]), minimums.mul_(-halves[:, 1:]))


def q6_k(blocks: torch.Tensor, scratch: Scratch) -> Unpacked:
    """128 bytes of nibbles, 64 bytes of 2-bit tops, 16 scales, d."""
    together = aligned(blocks[:, :208], scratch)
    scales = together[:, 192:].view(torch.int8).float().mul_(half_at(blocks, 208))
    units = units_of(together, scratch)
    values = fields(units[:, :8], 4, 4, scratch)
    add_tops(values, units[:, 8:12], 2, 16, scratch)
    return Unpacked(in_order(values, scratch).sub_(32), scales)
