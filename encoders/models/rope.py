"""Rope scaling. We and GGUF keep a factor for each frequency; a config.json names a rule that gives them."""

import math
from collections.abc import Iterator

import numpy as np

from .family import Config

CONTEXT = 131_072  # rope has no limit, but other programs want one stated


def rope_factors(rope: Config, theta: float, head_size: int) -> tuple[float, ...]:
    """It raises ValueError for a rule that does more than to divide each frequency."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in ("default", "none", "mrope"):  # mrope differs from plain rope only on images
        return ()
    if kind == "linear":
        return (float(rope["factor"]),) * (head_size // 2)
    if kind == "longrope" and rope.get("attention_factor") == 1 and rope["short_factor"] == rope["long_factor"]:
        return tuple(map(float, rope["short_factor"]))
    if kind != "llama3":
        raise ValueError(f"rope scaling of type {kind}")
    turns = rope["original_max_position_embeddings"] / (2 * math.pi * theta ** (np.arange(0, head_size, 2) / head_size))
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return tuple((1 / ((1 - kept) / rope["factor"] + kept)).tolist())


def _usual_rules(factor: float) -> Iterator[Config]:
    yield {"rope_type": "linear", "factor": factor}
    for power in range(4, 17):
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 1 << power}
        yield {"rope_type": "llama3", "factor": factor, **bands}


def rope_scaling(factors: tuple[float, ...], theta: float) -> Config:
    """A rule by which transformers arrives at these factors."""
    for rule in _usual_rules(max(factors)):
        if np.allclose(rope_factors(rule, theta, 2 * len(factors)), factors, rtol=1e-5, atol=0):
            return rule
    return {  # the one rule that takes any list
        "rope_type": "longrope",
        "short_factor": list(factors),
        "long_factor": list(factors),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": CONTEXT,
    }
