"""Stored rows to floats, a tile at a time, on whichever device they are."""

from functools import cache
from math import prod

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


def _words(blocks: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """[word of the block, block], eight bytes to a word, so that each bit operation runs along all the blocks."""
    words = blocks.view(torch.int64).T
    return scratch.get("words", torch.int64, *words.shape).copy_(words)


def _nibbles(words: torch.Tensor, run: int, scratch: Scratch) -> torch.Tensor:
    """32 words of 4-bit values from 16: each run of words gives its low halves, then its high ones."""
    words = words.view(-1, run, words.shape[1])
    values = scratch.get("values", torch.int64, len(words), 2, *words.shape[1:])
    values[:, 0].copy_(words)
    torch.bitwise_right_shift(words, 4, out=values[:, 1])
    return values.bitwise_and_(_NIBBLES)


def _spread(values: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    by_block = values.view(32, -1).T
    by_block = scratch.get("by_block", torch.int64, *by_block.shape).copy_(by_block)
    out.view(-1, 256).copy_(by_block.view(torch.int8))


def _q4_q5_k(blocks: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    """d, dmin, 12 bytes of 6-bit scales and minimums, for Q5_K 32 bytes of fifth bits, 128 bytes of nibbles."""
    words = _words(blocks, scratch)
    values = _nibbles(words[-16:], 4, scratch).view(8, 4, -1)
    if len(words) == 22:
        fifth = scratch.get("high", torch.int64, *values.shape)
        for bit in range(8):
            shift = torch.bitwise_left_shift if bit < 4 else torch.bitwise_right_shift
            shift(words[2:6], abs(4 - bit), out=fifth[bit])
        values.bitwise_or_(fifth.bitwise_and_(_EACH_BYTE << 4))
    _spread(values, out, scratch)
    low_scales, low_mins, rest = words[0] >> 32, words[1], words[1] >> 32
    factors = []
    for at, low, high in ((0, low_scales, rest), (2, low_mins, rest >> 4)):
        packed = low & 0x3F3F3F3F | (high & 0x0F0F0F0F | low >> 2 & 0x30303030) << 32
        factors.append((packed.view(torch.int8).view(-1, 8).float() * _half(blocks, at)).view(-1, 1))
    out.view(-1, 32).mul_(factors[0]).sub_(factors[1])


def _q6_k(blocks: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> None:
    """128 bytes of nibbles, 64 bytes of 2-bit tops, 16 scales, d."""
    words = _words(scratch.get("aligned", torch.uint8, len(blocks), 192).copy_(blocks[:, :192]), scratch)
    values = _nibbles(words[:16], 8, scratch).view(2, 4, 4, -1)
    tops = scratch.get("high", torch.int64, *values.shape)
    for pair in range(4):
        shift = torch.bitwise_left_shift if pair < 2 else torch.bitwise_right_shift
        shift(words[16:].view(2, 4, -1), abs(4 - 2 * pair), out=tops[:, pair])
    values.bitwise_or_(tops.bitwise_and_(_EACH_BYTE * 0x30)).view(torch.int8).sub_(32)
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
    return stored.dtype in FLOATS or (stored.dtype not in DTYPES and _library_decodes(stored.dtype))


def decode(kind: str, raw: torch.Tensor, out: torch.Tensor, scratch: Scratch) -> float:
    """Fill `out`, and return a factor that it still lacks: that is cheaper to apply to a product's result."""
    if FLOATS.get(kind) in FP8:
        return _fp8(kind, raw, out, scratch)
    if kind in FLOATS:
        out.copy_(raw)
    elif kind in _IN_TORCH:
        size, decoder = _IN_TORCH[kind]
        exact = out if out.dtype == torch.float32 else scratch.get("exact", torch.float32, *out.shape)
        blocks = raw.clone() if raw.storage_offset() % (8 if size % 8 == 0 else 2) else raw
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
