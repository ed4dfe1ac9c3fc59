"""An encoder's tensors in another dtype, made a tile at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import torch

from ...engine.linear import Patches, Weights
from ...engine.values import all_finite
from ...errors import TriptychError
from ...model_management import CPU, Numerics
from ...weights.containers.contents import PendingTensor
from ...weights.mapping import Files
from ...weights.quant.format import Scratch
from ...weights.tensors import DTYPE_NAMES, DTYPES
from ..checkpoint import Checkpoint
from ..models.layouts import Rule

PLAIN = {"fp32": "F32", "bf16": "BF16", "fp16": "F16"}
# All that the gguf library can quantise to.
BLOCK_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4", "tq2_0", "tq1_0")
_TILE = 1 << 22
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_FP16_MAX = torch.finfo(torch.float16).max


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def constant(name: str, dtype: str, shape: tuple[int, ...], data: bytes) -> PendingTensor:
    return PendingTensor(name, dtype, shape, len(data), lambda: [data])


def _block_sizes(kind: str) -> tuple[int, int]:
    """The elements and the bytes of a block."""
    import gguf

    if kind not in gguf.GGMLQuantizationType.__members__:
        raise TriptychError(f"The installed gguf package cannot write {kind}. Update it, or choose another type.")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


@dataclass
class Converter:
    checkpoint: Checkpoint
    files: Files
    container: str
    dtype: str
    edits: Patches | None = None
    misfits: list[str] = field(default_factory=list)  # tensors whose rows the chosen type's blocks do not divide
    _scratch: Scratch = field(default_factory=lambda: Scratch(CPU))

    def _tiles(self, rule: Rule) -> Iterator[torch.Tensor]:
        weight, rows = self.checkpoint.weights[rule.name], None
        if rule.order:  # the inverse of the order in which it will be read
            rows = np.argsort(rule.order(self.checkpoint.architecture, weight.shape[0])).tolist()
        # A cast to fp8 turned the largest of T5's embedding values into NaN. ComfyUI and we run them as 0.
        clean = rule.name == self.checkpoint.architecture.embeddings and weight.stored.dtype == "F8_E4M3"
        if self.edits is not None and rule.name in self.edits:
            whole = Weights(self.checkpoint.weight_set, self.files, Numerics(), self.edits).tensor(rule.name)
            whole = (whole if rows is None else whole[rows]).view(weight.row_count, -1)
            tiles: Iterable[torch.Tensor] = whole.split(max(1, _TILE // weight.row_length))
        else:
            if rows is not None:
                weight = replace(weight, order=np.asarray(weight.order or range(len(rows)))[rows].tolist())
            stored = weight.tiles(self.files, prod(weight.shape) * 2 if rule.transposed else _TILE)
            tiles = (weight.floats(tile, self._scratch) for tile in stored)
        for floats in tiles:
            yield floats.nan_to_num_() if clean else floats

    def _checked(self, rule: Rule, tile: torch.Tensor, dtype: str) -> torch.Tensor:
        if not all_finite(tile):
            label = self.checkpoint.bundle.label
            raise TriptychError(f"{rule.name} of {label} has NaN, or values too large for {dtype}. Try bf16 or fp32.")
        return tile

    def _plain(self, rule: Rule, dtype: str) -> PendingTensor:
        shape = self.checkpoint.weights[rule.name].shape

        def pieces() -> Iterator[bytes]:
            tiles = (self._checked(rule, tile.to(DTYPES[dtype]), dtype) for tile in self._tiles(rule))
            return map(_bytes, [torch.cat(list(tiles)).T] if rule.transposed else tiles)

        size = prod(shape) * DTYPES[dtype].itemsize
        return PendingTensor(rule.key, dtype, shape[::-1] if rule.transposed else shape, size, pieces)

    def _blocks(self, rule: Rule, kind: str) -> PendingTensor:
        import gguf

        def pieces() -> Iterator[bytes]:
            code = gguf.GGMLQuantizationType[kind]
            for tile in self._tiles(rule):
                with np.errstate(all="ignore"):
                    blocks = gguf.quantize(self._checked(rule, tile, kind).numpy(), code)
                    if tile.abs().max() > _FP16_MAX:  # a block's scale is an fp16, and may have overflowed
                        self._checked(rule, torch.from_numpy(gguf.dequantize(blocks, code)), kind)
                yield blocks.tobytes()

        shape, (elements, size) = self.checkpoint.weights[rule.name].shape, _block_sizes(kind)
        return PendingTensor(rule.key, kind, shape, prod(shape) // elements * size, pieces)

    def _scaled_fp8(self, rule: Rule) -> list[PendingTensor]:
        """The first generation, which every ComfyUI reads. It ignores a CLIP's scales, so those are 1."""
        scale: list[torch.Tensor] = []

        def factor() -> torch.Tensor:
            if not scale:
                peak = max(self._checked(rule, tile, "fp8").abs().max() for tile in self._tiles(rule))
                applied = self.checkpoint.architecture.family.stock_applies_scales
                unscaled = peak == 0 or (not applied and peak <= _FP8_MAX)
                scale.append(torch.ones_like(peak) if unscaled else peak / _FP8_MAX)
            return scale[0]

        def pieces() -> Iterator[bytes]:
            for tile in self._tiles(rule):
                yield _bytes(tile.div_(factor()).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn))

        shape = self.checkpoint.weights[rule.name].shape
        key = rule.key.removesuffix("weight") + "scale_weight"
        return [
            PendingTensor(rule.key, "F8_E4M3", shape, prod(shape), pieces),
            PendingTensor(key, "F32", (), 4, lambda: [_bytes(factor())]),
        ]

    def _for_gguf(self, rule: Rule) -> PendingTensor:
        """A matrix or the token embeddings."""
        if self.dtype in PLAIN:
            return self._plain(rule, PLAIN[self.dtype])
        kind, row = self.dtype.upper(), self.checkpoint.weights[rule.name].shape[-1]
        if row % _block_sizes(kind)[0] == 0:
            return self._blocks(rule, kind)
        self.misfits.append(rule.key)
        return self._blocks(rule, "Q8_0") if row % _block_sizes("Q8_0")[0] == 0 else self._plain(rule, "F32")

    def _lossless(self, rule: Rule) -> str:
        plain = self.checkpoint.weights[rule.name].format.plain_dtype
        if plain is None or plain == torch.float64:
            return "F32"
        return "BF16" if plain.itemsize == 1 else DTYPE_NAMES[plain]

    def convert(self, rule: Rule) -> list[PendingTensor]:
        architecture = self.checkpoint.architecture
        matrix = architecture.parameters[rule.name].role == "matrix"
        embeddings = rule.name == architecture.embeddings
        if self.container == "gguf":  # llama.cpp computes with norms and biases only in F32
            return [self._for_gguf(rule) if matrix or embeddings else self._plain(rule, "F32")]
        if self.dtype == "fp8_scaled" and matrix:
            return self._scaled_fp8(rule)
        dtype = PLAIN.get(self.dtype) or self._lossless(rule)
        if self.dtype == "fp8_scaled" and embeddings and dtype == "F32":
            dtype = "BF16"  # it cannot overflow, and its rounding is a sixteenth of the matrices'
        return [self._plain(rule, dtype)]
