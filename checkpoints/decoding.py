"""Stored rows to floats, a tile at a time, on whichever device they are."""

from functools import cache
from math import gcd, prod

import torch

from ..model_management import FP8
from .tensors import DTYPES, FLOATS, Stored, Weight

_NIBBLES = 0x0F0F0F0F0F0F0F0F
_EACH_BYTE = 0x0101010101010101


class Scratch:
    """Buffers that are reused from tile to tile. Fresh memory costs a page fault for every 4 KB."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    def get(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size = prod(shape)
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=self.device)
        return buffer[:size].view(shape)


def _fp8(kind: str, raw: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> float:
    if raw.device.type not in ("cpu", "mps"):
        out.copy_(raw.view(FLOATS[kind]))
        return 1.0
    # torch's own cast is slow on the CPU and absent on MPS, so the bits are moved into an fp16 pattern.
    bits = scratch.get("bits", torch.int16, *raw.shape).copy_(raw.view(torch.int8))
    if kind == "F8_E5M2":
        out.copy_(bits.mul_(256).view(torch.float16))
        return 1.0
    out.copy_(bits.mul_(128).bitwise_and_(~0x4000).view(torch.float16))
    if raw.amax() == 0xFF or raw.view(torch.int8).amax() == 0x7F:
        out.masked_fill_(raw & 0x7F == 0x7F, torch.nan)
    return 256.0


def _half(blocks: torch.Tensor, at: int) -> torch.Tensor:
    return blocks.view(torch.float16)[:, at // 2 : at // 2 + 1].float()


def _q8_0(blocks: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    out.view(-1, 32).copy_(blocks[:, 2:].view(torch.int8)).mul_(_half(blocks, 0))


def _swapped(units: torch.Tensor, name: str, scratch: Scratch) -> torch.Tensor:
    """int64 [group, a, b, 2] -> [group, b, a, 2]. The CPU moves it three times as fast in elements of 16 bytes."""
    out = scratch.get(name, torch.int64, len(units), units.shape[2], units.shape[1], 2)
    unit = torch.complex128 if units.device.type == "cpu" else torch.int64
    out.view(unit).copy_(units.view(unit).transpose(1, 2))
    return out


def _units(blocks: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """[group, 16-byte unit of the block, block, 2]: a bit operation then takes 8 bytes at once, along many blocks.

    Threads share out the groups, so each keeps to the same data from one operation to the next.
    """
    groups = gcd(len(blocks), 32)
    return _swapped(blocks.view(torch.int64).view(groups, len(blocks) // groups, -1, 2), "units", scratch)


def _nibbles(units: torch.Tensor, run: int, scratch: Scratch) -> torch.Tensor:
    """16 units of 4-bit values from 8: each run of units gives its low halves, then its high ones."""
    runs = units.view(len(units), 8 // run, 1, -1)
    values = scratch.get("values", torch.int64, len(units), 8 // run, 2, runs.shape[3])
    torch.bitwise_right_shift(runs, torch.arange(0, 8, 4, device=units.device)[:, None], out=values)
    return values.bitwise_and_(_NIBBLES)


def _add_tops(values: torch.Tensor, tops: torch.Tensor, bits: int, scratch: Scratch) -> None:
    """values[..., i, :] takes, above its nibbles, the i-th field of `bits` bits from each byte of tops[..., 0, :]."""
    moved = scratch.get("tops", torch.int64, *values.shape)
    torch.bitwise_right_shift(tops, torch.arange(0, 8, bits, device=tops.device)[:, None], out=moved)
    values.view(torch.int8).add_(moved.bitwise_and_(_EACH_BYTE * ((1 << bits) - 1)).view(torch.int8), alpha=16)


def _spread(values: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    out.view(-1).copy_(_swapped(values.view(len(values), 16, -1, 2), "tops", scratch).view(-1).view(torch.int8))


def _q4_q5_k(blocks: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    """d, dmin, 12 bytes of 6-bit scales and minimums, for Q5_K 32 bytes of fifth bits, 128 bytes of nibbles."""
    units = _units(blocks, scratch)
    values = _nibbles(units[:, -8:], 2, scratch)
    if units.shape[1] == 11:
        _add_tops(values.view(len(units), 8, -1), units[:, 1:3].view(len(units), 1, -1), 1, scratch)
    _spread(values, out, scratch)
    head = units[:, 0].view(torch.int32).permute(2, 0, 1).reshape(4, -1)
    low, high = head[1:3], torch.stack([head[3], head[3] >> 4])
    packed = torch.stack([low & 0x3F3F3F3F, high & 0x0F0F0F0F | low >> 2 & 0x30303030], -1).view(torch.int8)
    halves = head[0].contiguous().view(torch.float16).float().view(-1, 2)
    scales, minimums = packed.float().mul_(halves.T[..., None])
    out.view(-1, 32).mul_(scales.view(-1, 1)).sub_(minimums.view(-1, 1))


def _q6_k(blocks: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    """128 bytes of nibbles, 64 bytes of 2-bit tops, 16 scales, d."""
    units = _units(scratch.get("aligned", torch.uint8, len(blocks), 192).copy_(blocks[:, :192]), scratch)
    values = _nibbles(units[:, :8], 4, scratch)
    _add_tops(values.view(len(units), 2, 4, -1), units[:, 8:].view(len(units), 2, 1, -1), 2, scratch)
    values.view(torch.int8).sub_(32)
    _spread(values, out, scratch)
    out.view(-1, 16).mul_((blocks[:, 192:208].view(torch.int8).float() * _half(blocks, 208)).view(-1, 1))


_IN_TORCH = {"Q8_0": (34, _q8_0), "Q4_K": (144, _q4_q5_k), "Q5_K": (176, _q4_q5_k), "Q6_K": (210, _q6_k)}


def _by_library(kind: str, raw: torch.Tensor) -> torch.Tensor:
    import gguf
    import numpy as np

    with np.errstate(all="ignore"):  # NaN is reported where it reaches a block's output
        return torch.from_numpy(gguf.dequantize(raw.cpu().numpy(), gguf.GGMLQuantizationType[kind]))


@cache
def _library_decodes(kind: str) -> bool:
    import gguf

    try:
        _by_library(kind, torch.zeros(1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1], dtype=torch.uint8))
    except (KeyError, NotImplementedError):
        return False
    return True


def can_decode(stored: Stored) -> bool:
    return stored.dtype in FLOATS or (
        stored.dtype not in DTYPES and " " not in stored.dtype and _library_decodes(stored.dtype)
    )


def decode(kind: str, raw: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> float:
    """Fill `out`, and return a factor that it still lacks: that is cheaper to apply to a product's result."""
    if FLOATS.get(kind) in FP8:
        return _fp8(kind, raw, out, scratch)
    if kind in FLOATS:
        out.copy_(raw)
    elif kind in _IN_TORCH:
        size, decoder = _IN_TORCH[kind]
        exact = out if out.dtype == torch.float32 else scratch.get("exact", torch.float32, *out.shape)
        blocks = raw.clone() if raw.storage_offset() % (16 if size % 16 == 0 else 2) else raw
        decoder(blocks.view(-1, size), exact, scratch)
        if exact is not out:
            out.copy_(exact)
    else:
        out.copy_(_by_library(kind, raw))
    return 1.0


def decoded(weight: Weight, raw: torch.Tensor, scales: torch.Tensor | None, scratch: Scratch) -> torch.Tensor:
    """These rows as a new float32 matrix, with their scales applied."""
    out = torch.empty(len(raw), weight.shape[-1], dtype=torch.float32, device=raw.device)
    if (factor := decode(weight.stored.dtype, raw, out, scratch)) != 1.0:
        out.mul_(factor)
    return out if scales is None else out.mul_(scales.to(out.device))
