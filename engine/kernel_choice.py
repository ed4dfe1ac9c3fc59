"""Which kernel multiplies a weight. On a CPU, each is tried at first use, for right sums and for speed.

Neither can be told from the processor's name. Without VNNI, some builds of torch overflow in int8 with no error, and
others take a way that is thirty times as slow. Without bf16 instructions, bf16 is slower than float32.
"""

import time
from functools import cache
from typing import Any

import numpy as np
import torch

from ..model_management import CPU, Numerics, exact_arithmetic
from ..weights.quant.format import Format, Scratch
from .kernels import (
    BFloat16,
    BFloat16OnDevice,
    Float32,
    Float32OnDevice,
    Int8,
    Int8ByBFloat16,
    Int8InSlices,
    Int8WithoutVnni,
    Kernel,
)

Kind = Any  # a subclass of Kernel, which mypy would take for unhashable
Kernels = tuple[Kind, ...]
_STEP_ROWS, _PROMPT_ROWS = 2, 48  # the most rows in a step of generation, and the rows with which a prompt is tried
_TRIAL_SHAPE = 1024, 2048
_LEAD = 1.2  # how much quicker than float32 another kernel must be


def _product(kernel: type[Kernel], matrix: torch.Tensor, x: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    running = kernel(x, len(matrix), scratch)
    for tile in matrix.split(kernel.tile_elements(*x.shape) // matrix.shape[1]):
        running.multiply(tile)
    return running.result


def _trial(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an int8 matrix and an input that no kernel has to round, and whose products fill the whole range."""
    random = np.random.default_rng(0)
    matrix = random.choice(np.array([-128, -127, 3, 127], np.int8), _TRIAL_SHAPE)
    x = random.choice(np.array([-1, 1], np.float32), (rows, _TRIAL_SHAPE[1]))
    x[1::2, ::2] = 0
    return torch.from_numpy(matrix), torch.from_numpy(x)


@cache
def adds_up(kernel: Kind, rows: int) -> bool:
    """Return whether the kernel exists in this build of torch, and gives the right sums."""
    matrix, x = _trial(rows)
    expected = x.double() @ matrix.double().T
    try:
        error = (_product(kernel, matrix, x, Scratch(CPU)) - expected).abs().max()
    except (AttributeError, RuntimeError, TypeError):
        return False
    return bool(error <= kernel.tolerance * expected.abs().max())


@cache
def seconds_of(kernel: Kind, rows: int) -> float:
    """Return the least time of a few products, each with its conversions. A slow kernel gets fewer."""
    (matrix, x), scratch, times = _trial(rows), Scratch(CPU), list[float]()
    while len(times) < 7 and sum(times) < 0.05:
        began = time.perf_counter()
        _product(kernel, matrix, x, scratch)
        times.append(time.perf_counter() - began)
    return min(times)


@cache
def _quickest(candidates: Kernels, rows: int) -> type[Kernel]:
    with exact_arithmetic(CPU):
        right = [kernel for kernel in candidates if adds_up(kernel, rows)]
        quicker = [kernel for kernel in right if seconds_of(kernel, rows) * _LEAD < seconds_of(Float32, rows)]
    return min(quicker, key=lambda kernel: seconds_of(kernel, rows), default=Float32)


def _on_cpu(numerics: Numerics, is_step: bool, is_int8: bool, is_rotated: bool) -> type[Kernel]:
    candidates: Kernels = (Int8InSlices,) if is_int8 and is_step else ()
    if numerics.is_fast or numerics.compute == torch.bfloat16:
        candidates += (BFloat16, Int8ByBFloat16) if is_int8 and is_step else (BFloat16,)
    if numerics.is_fast and is_int8 and is_rotated:
        candidates += (Int8, Int8WithoutVnni)
    return _quickest(candidates, 1 if is_step else _PROMPT_ROWS) if candidates else Float32


def kernel_for(format: Format | None, rows: int, numerics: Numerics, device: torch.device) -> type[Kernel]:
    """Return the kernel for this many rows of input, and a weight in this format. None is a patched weight."""
    if device != CPU:
        return Float32OnDevice if numerics.compute == torch.float32 else BFloat16OnDevice
    is_step = rows <= _STEP_ROWS
    if format is None or format.shape[-1] % 16:
        return _on_cpu(numerics, is_step, False, False)
    # A step is mostly the reading of the weight, so it gains nothing from integers that must first be decoded.
    is_int8 = format.is_stored_as_int8 if is_step else format.decodes_to_int8
    return _on_cpu(numerics, is_step, is_int8, format.is_rotated)


def arithmetic_of(numerics: Numerics, device: torch.device) -> list[str]:
    """Return the arithmetic that any weight would get, for a cache key."""
    if device != CPU or not (numerics.is_fast or numerics.compute == torch.bfloat16):
        return []
    weights = (False, False), (True, False), (True, True)
    return [_on_cpu(numerics, is_step, *weight).__name__ for is_step in (False, True) for weight in weights]
