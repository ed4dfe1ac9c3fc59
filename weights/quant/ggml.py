"""GGUF's block types. The common ones are decoded in torch, on the device; the gguf library decodes the rest."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd

import torch

from ..tensors import DTYPES
from . import k_quants, small_blocks
from .format import Format, Layer, RowScale, Scratch, Tile

# The bytes of a block, and its decoder.
_IN_TORCH = {
    "Q8_0": (34, small_blocks.q8_0),
    "Q4_0": (18, small_blocks.q4_0),
    "Q4_1": (20, small_blocks.q4_1),
    "Q5_0": (22, small_blocks.q5_0),
    "Q5_1": (24, small_blocks.q5_1),
    "IQ4_NL": (18, small_blocks.iq4_nl),
    "IQ4_XS": (136, small_blocks.iq4_xs),
    "Q2_K": (84, k_quants.q2_k),
    "Q3_K": (110, k_quants.q3_k),
    "Q4_K": (144, k_quants.q4_q5_k),
    "Q5_K": (176, k_quants.q4_q5_k),
    "Q6_K": (210, k_quants.q6_k),
}
_IN_LOOKUP_ORDER = ("IQ4_NL", "IQ4_XS")


def _by_library(kind: str, raw: torch.Tensor) -> torch.Tensor:
    import gguf
    import numpy as np

    with np.errstate(all="ignore"):  # NaN is reported where it reaches a block's output
        return torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[kind]))


@cache
def _library_decodes(kind: str) -> bool:
    import gguf

    try:
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        _by_library(kind, torch.zeros(1, block_bytes, dtype=torch.uint8))
    except (KeyError, NotImplementedError):
        return False
    return True


def _unpacked(kind: str, raw: torch.Tensor, scratch: Scratch) -> Tile:
    """Whole numbers [row, run, value], with a scale, and maybe an offset, for each run."""
    size, unpack = _IN_TORCH[kind]
    blocks = raw.clone() if raw.storage_offset() % gcd(size, 16) else raw
    values, scales, offsets = unpack(blocks.view(-1, size), scratch)
    runs = (len(raw), scales.numel() // len(raw), -1)
    return Tile(values.view(runs), tuple(part.view(runs) for part in (scales, offsets) if part is not None))


def _rescale(unpacked: Tile, out: torch.Tensor, scratch: Scratch) -> None:
    scales, *offsets = unpacked.scales
    exact = out if out.dtype == torch.float32 else scratch.get("exact", torch.float32, *out.shape)
    runs = exact.view(unpacked.values.shape).copy_(unpacked.values).mul_(scales)
    if offsets:
        runs.add_(offsets[0])
    if exact is not out:
        out.copy_(exact)


@dataclass(frozen=True)
class Ggml(Format):
    columns_are_reordered: bool = False  # by `for_matmul`, so that IQ4's values can stay in look-up order

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        kind = layer.stored.dtype
        # The other containers put their own name, and a space, before a dtype that they do not know.
        if kind in DTYPES or " " in kind:
            return None
        return cls(layer.stored) if kind in _IN_TORCH or _library_decodes(kind) else None

    @property
    def decodes_on_device(self) -> bool:
        return self.stored.dtype in _IN_TORCH

    def for_matmul(self, x: torch.Tensor, tile: Tile) -> tuple[Format, torch.Tensor]:
        if self.stored.dtype not in _IN_LOOKUP_ORDER:
            return self, x
        return replace(self, columns_are_reordered=True), small_blocks.to_lookup_order(x)

    def unpack(self, tile: Tile, scratch: Scratch) -> Tile:
        """The first half of decoding. `decode` takes any rows of the result, until the next call."""
        return _unpacked(self.stored.dtype, tile.values, scratch) if self.decodes_on_device else tile

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        if not self.decodes_on_device:
            out.copy_(_by_library(self.stored.dtype, tile.values))
            return None
        unpacked = tile if tile.scales else self.unpack(tile, scratch)
        if self.stored.dtype in _IN_LOOKUP_ORDER and not self.columns_are_reordered:
            unpacked = Tile(small_blocks.from_lookup_order(unpacked.values), unpacked.scales)
        _rescale(unpacked, out, scratch)
        return None
