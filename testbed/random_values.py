"""Seeded random values, with which the random and the thin files are filled."""

from functools import cache

import numpy as np
import torch


@cache
def _standard_normal(count):
    # torch.randn's last bits differ between builds and processors, and rounding to fp8 would blow that up.
    return torch.from_numpy(np.random.default_rng(0).standard_normal(count, np.float32))


@cache
def normal_bytes(count, mean, deviation, dtype):
    values = _standard_normal(count) * deviation + mean
    return values.to(dtype).view(torch.uint8).numpy()
