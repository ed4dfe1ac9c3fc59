"""Small computations that are run on a device and on the CPU. Each returns what was wrong, or None."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F

from ..model_management import CPU, Numerics
from ..weights.mapping import Files
from ..weights.quant.detection import detect
from ..weights.quant.format import Layer, Scratch, Tile
from ..weights.quant.plain import Plain
from ..weights.tensors import FLOATS, TensorRef
from ..weights.weight import Weight
from ..weights.weight_set import WeightSet
from .linear import Weights
from .transfer import LANES, Feed

_TILE_ROWS, _WIDTH = 32, 256
_TILES = 2 * LANES + 1  # every buffer of the ring is used again
_SAMPLE = 1 << 15  # elements in each of the two tiles of a weight that are decoded
_GGUF_TYPES = "Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 Q3_K Q2_K IQ4_NL IQ4_XS"


def _random(*shape: int, seed: int) -> torch.Tensor:
    """Draw from a generator of our own, so that the user's seed gives the same picture with or without a check."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device=CPU)


def _in_memory(data: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> TensorRef:
    raw = data.contiguous().view(torch.uint8).flatten()
    return TensorRef(Path(), dtype, shape, ((0, len(raw)),), loaded=raw)


def _difference(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Describe how far two results differ, relative to each row's largest value, or return None for rounding."""
    found, expected = found.to(CPU).float(), expected.float()
    limit = 1e-4 if dtype == torch.float32 else 3e-2
    finite = expected.isfinite()  # a damaged file is not the device's fault
    if not found[finite].isfinite().all():
        return "gave NaN or infinity"
    scale = expected.where(finite, 0).abs().amax(-1, keepdim=True).clamp(min=1e-30)
    error = ((found - expected).where(finite, 0).abs() / scale).max().item()
    return None if error <= limit else f"differed from the CPU's by {error * 100:.3g}%"


class _SmallTiles(Weight):
    def tiles(self, files: Files, elements: int, whole: Tile | None = None) -> Iterator[Tile]:
        return super().tiles(files, _TILE_ROWS * self.row_length, whole)


def matmul(new_feed: Callable[[], Feed], compute: torch.dtype) -> str | None:
    """Check the engine's own linear layer, on a matrix of several tiles with a short last one."""
    matrix, x = _random(_TILES * _TILE_ROWS - 16, _WIDTH, seed=0).half(), _random(13, _WIDTH, seed=1)
    weight = _SmallTiles(Plain(_in_memory(matrix, "F16", tuple(matrix.shape))))
    source = WeightSet("the self-check", (), {"probe.weight": weight})
    with closing(new_feed()) as feed, source.files() as files:
        weights = Weights(source, files, Numerics(compute=compute), feed=feed)
        # Twice, with other input: memory that is never written may still hold the right answer of an earlier check.
        found = [weights.linear(rows.to(feed.device), "probe").to(CPU) for rows in (x, -x)]
    expected = (x.double() @ matrix.double().T).float()
    return _difference(torch.cat(found), torch.cat([expected, -expected]), compute)


def attention(device: torch.device) -> str | None:
    """Check attention with a bias, padding, a causal mask, and a length that fits no kernel's block."""
    heads, rows, size = 2, 77, 64
    q, k, v = (_random(1, heads, rows, size, seed=seed) for seed in range(3))
    positions = torch.arange(rows, device=CPU)
    bias = _random(1, heads, rows, rows, seed=3).masked_fill(positions >= 70, torch.finfo(torch.float32).min / 4)
    bias = bias.masked_fill(positions > positions[:, None], -torch.inf)
    expected = (q.double() @ k.double().mT / size**0.5 + bias).softmax(-1) @ v.double()
    found = F.scaled_dot_product_attention(q.to(device), k.to(device), v.to(device), bias.to(device))
    return _difference(found, expected, torch.float32)


def _decoded(weight: Weight, files: Files, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return the first rows of a weight, decoded on the device, as a matrix on the CPU."""
    scratch, pieces = Scratch(device), []
    for tile in Feed(device).tiles("", islice(weight.tiles(files, _SAMPLE), 2)):
        out = torch.full((len(tile), weight.row_length), torch.nan, dtype=dtype, device=device)
        pieces.append(weight.decode(tile, out, scratch).to(CPU))
    return torch.cat(pieces)


def has_values(weight: Weight, files: Files) -> bool:
    return bool(_decoded(weight, files, CPU, torch.float32).nan_to_num(0.0, 0.0, 0.0).any())


def decoder(weight: Weight, files: Files, device: torch.device, compute: torch.dtype) -> str | None:
    return _difference(_decoded(weight, files, device, compute), _decoded(weight, files, CPU, compute), compute)


def sample_weights() -> list[Weight]:
    """Return a random weight in each common format, to check the decoders with no file at hand."""
    shape = (_TILE_ROWS, _WIDTH)
    stored = [_in_memory(_random(*shape, seed=0).to(FLOATS[name]), name, shape) for name in FLOATS if name != "F64"]
    with suppress(ImportError):
        import gguf

        for name in _GGUF_TYPES.split():
            elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
            count, seeded = _TILE_ROWS * _WIDTH // elements * size, torch.Generator().manual_seed(0)
            raw = torch.randint(256, (count,), generator=seeded, dtype=torch.uint8, device=CPU)
            raw[1::2] &= 0xBF  # keeps the blocks' fp16 scales small, wherever they lie
            stored.append(_in_memory(raw, name, shape))
    return [Weight(detect(Layer("the self-check", "sample", tensor, {}, {}))) for tensor in stored]
