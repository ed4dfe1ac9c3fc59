"""Which library multiplies a float32 tile on the CPU, and the size of tile that suits it.

`torch.mm` is MKL's, which leaves AVX-512 unused on AMD's processors and repacks the tile. oneDNN, which torch also
ships, does neither. On Intel's processors, or with AVX2 alone, oneDNN gains nothing or is the slower
of the two. For a single row, as in generation, MKL was five times as slow on an AMD EPYC. On Zen 4, oneDNN
was 1.2 to 1.3 times as fast for 77 to 256 rows; on Ice Lake, 0.8 to 1.1 times.
"""

import platform
from functools import cache
from pathlib import Path

import torch

_FEW_ROWS = 8  # from two up to here, MKL is the quicker
_LARGEST_TILE = 1 << 23  # elements


def _by_onednn(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """Return whether oneDNN multiplies whole numbers exactly. Its operator is private to torch's compiler."""
    matrix = torch.arange(48, dtype=torch.float32, device="cpu").view(8, 6)
    x = torch.arange(24, dtype=torch.float32, device="cpu").view(4, 6)
    try:
        return torch.equal(_by_onednn(x, matrix), torch.mm(x, matrix.T))
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _describe_processor() -> str:
    """Return a text that names the processor's maker. Python's own does on Windows, but not on Linux."""
    try:
        return Path("/proc/cpuinfo").read_text(encoding="utf-8")
    except OSError:
        return platform.processor()


@cache
def _is_amd() -> bool:
    return "AuthenticAMD" in _describe_processor()


def _prefers_onednn(rows: int) -> bool:
    suits = rows == 1 or (rows > _FEW_ROWS and has_avx512())
    return suits and _is_amd() and bool(torch.backends.mkldnn.enabled) and _onednn_works()


def tile_elements(rows: int, row_length: int) -> int:
    """Return the size of tile for multiplying a weight by this many rows of input."""
    few_threads = torch.get_num_threads() <= 2
    if _prefers_onednn(rows):
        tall_enough = (256 if few_threads else 1024) * row_length  # for each thread to have its share of rows
        return 1 << 22 if rows == 1 else min(max(tall_enough, 1 << 20), _LARGEST_TILE)
    # With few rows a tile should stay in the processor's cache; with many, repacking them per tile costs more.
    if rows <= 96:
        # On a Xeon, the smaller tile makes a short prompt up to a third slower.
        return 1 << 20 if few_threads and _is_amd() else 1 << 21
    return 1 << 22 if rows <= 192 else _LARGEST_TILE


def multiply(x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` with x @ matrix.T, all in float32."""
    if _prefers_onednn(x.shape[0]):
        out.copy_(_by_onednn(x, matrix))
    else:
        torch.mm(x, matrix.T, out=out)
