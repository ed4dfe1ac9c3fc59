"""Decoding bytes that hold several codes each, with one look-up for each byte."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import gcd

import torch

from ...model_management import copy_to
from .format import Scratch


@cache
def codes_of_each_byte(device: torch.device, shifts: tuple[int, ...]) -> torch.Tensor:
    """[256, codes]: the equally wide fields of each byte, in the order of these shifts."""
    codes = torch.arange(256)[:, None] >> torch.tensor(shifts)
    return copy_to(device, codes & (1 << 8 // len(shifts)) - 1)


@cache
def table_of(levels: tuple[float, ...], shifts: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The table for `look_up` of a format whose levels are fixed."""
    table = torch.tensor(levels, dtype=torch.float32)[codes_of_each_byte(torch.device("cpu"), shifts)]
    return copy_to(device, table)


def look_up(codes: torch.Tensor, table: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """Fill the contiguous float32 `out` with the table's row for each byte."""
    if codes.device.type != "cpu":
        index = scratch.get("index", torch.int32, *codes.shape).copy_(codes)
        return torch.index_select(table, 0, index.view(-1), out=out.view(-1, table.shape[1])).view(out.shape)
    # gather is the CPU's quickest look-up. It moves a row as one element, and its threads share out the groups.
    row, groups = torch.int64 if table.shape[1] == 2 else torch.complex128, gcd(codes.numel(), 32)
    index = scratch.get("index", torch.int64, *codes.shape).copy_(codes).view(groups, -1)
    torch.gather(table.view(row).view(-1).expand(groups, -1), 1, index, out=out.view(row).view(groups, -1))
    return out


@contextmanager
def in_float32(out: torch.Tensor, columns: int, scratch: Scratch) -> Iterator[torch.Tensor]:
    """Yield a float32 matrix of this width to decode into. `out` then has its values, without any padding."""
    is_aligned = out.storage_offset() % 4 == 0 and out.device.type != "mps"  # MPS ignores an `out=` with an offset
    if out.dtype == torch.float32 and out.shape[1] == columns and is_aligned:
        yield out
        return
    exact = scratch.get("exact", torch.float32, len(out), columns)
    yield exact
    out.copy_(exact[:, : out.shape[1]])
