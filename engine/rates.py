"""How fast a device takes weights and multiplies them. Each figure takes about a third of a second."""

import time
from collections.abc import Callable
from contextlib import closing

import torch

from ..model_management import CPU, exact_arithmetic
from .transfer import LANES, Feed

_SECONDS = 0.3
_TILE = 32 << 20  # bytes, as in a streamed pass on an fp16 file


def _shortest(work: Callable[[], object]) -> float:
    """Return the shortest time of `work`, which must wait for the device. Its first run does not count."""
    work()
    times: list[float] = []
    while sum(times) < _SECONDS:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def transfer_rate(feed: Feed) -> float:
    """Measure GB/s from ordinary RAM to the device, any staging copy included. It closes the feed."""
    tile = torch.ones(_TILE, dtype=torch.uint8, device=CPU)

    def send() -> object:
        for _ in range(2 * LANES):
            sent = feed.send(tile)
        return sent[-1].item()

    with closing(feed):
        return 2 * LANES * _TILE / _shortest(send) / 1e9


def matrix_rate(device: torch.device) -> float:
    """Measure the GFLOP/s of a float32 matmul."""
    side = 1024 if device.type == "cpu" else 4096
    square = torch.randn(side, side, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=CPU)
    square = square.to(device)
    with exact_arithmetic(device):
        return 2 * side**3 / _shortest(lambda: (square @ square)[0, 0].item()) / 1e9
