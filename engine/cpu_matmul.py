"""Which library multiplies a float32 tile on the CPU, and the size of tile that suits it.

`torch.mm` is MKL's, which leaves AVX-512 unused on AMD's processors and repacks the tile. oneDNN, which torch also
ships, does neither. On Intel's processors, with AVX2 alone, or on a short tile, oneDNN gains nothing or is the slower
of the two. For a single row, as in generation, MKL was five times as slow on an AMD EPYC. On Zen 4, oneDNN
was 1.2 to 1.3 times as fast for 77 to 256 rows; on Ice Lake, 0.8 to 1.1 times.
"""

import platform
from functools import cache
from pathlib import Path

import torch

FEW_ROWS = 8  # up to here, a matmul is fastest on the rows as they lie
_SHORT_TILE = 256  # rows; oneDNN shares out a tile of up to this many unevenly between its threads
_LARGEST_TILE = 1 << 23  # elements


def _by_onednn(matrix: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(matrix, columns.T, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """Return whether oneDNN multiplies whole numbers exactly. Its operator is private to torch's compiler."""
    matrix = torch.arange(48, dtype=torch.float32, device="cpu").view(8, 6)
    columns = torch.arange(24, dtype=torch.float32, device="cpu").view(6, 4)
    try:
        return torch.equal(_by_onednn(matrix, columns), torch.mm(matrix, columns))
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
    suits = rows == 1 or (rows > FEW_ROWS and has_avx512())
    return suits and _is_amd() and bool(torch.backends.mkldnn.enabled) and _onednn_works()


def tile_elements(rows: int, weight_rows: int, row_length: int) -> int:
    """Return the size of tile for multiplying a weight by this many rows of input."""
    if rows == 1 and _prefers_onednn(rows):
        return 1 << 22
    few_threads = torch.get_num_threads() <= 2
    if weight_rows > _SHORT_TILE and _prefers_onednn(rows):
        tallest = 512 if few_threads else 1024
        count = -(-weight_rows // tallest)
        height = -(-weight_rows // (16 * count)) * 16  # equal tiles, so that the last is not a short one
        return min(height * row_length, _LARGEST_TILE)
    # With few rows a tile should stay in the processor's cache; with many, repacking them per tile costs more.
    if rows <= 96:
        # On a Xeon, the smaller tile makes a short prompt up to a third slower.
        return 1 << 20 if few_threads and _is_amd() else 1 << 21
    return 1 << 22 if rows <= 192 else _LARGEST_TILE


def multiply(matrix: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """matrix @ columns, all in float32."""
    if len(matrix) > _SHORT_TILE and _prefers_onednn(columns.shape[1]):
        return out.copy_(_by_onednn(matrix, columns))
    return torch.mm(matrix, columns, out=out)
