"""What the surroundings decide about an encode. A host fills this in with plain values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from .linear import Patches
from .placement import Memory


@dataclass(frozen=True)
class Runtime:
    default_device: torch.device | None = None  # for encoders whose device is auto
    forced_device: torch.device | None = None  # for all of them
    base_dtype: torch.dtype | None = None  # the host's text-encoder dtype
    uncastable: Callable[[torch.device], tuple[torch.dtype, ...]] = lambda device: ()
    memory: Memory = field(default_factory=Memory)
    tick: Callable[[int, int], None] = lambda done, total: None  # before each block; it may raise to interrupt
    patches: Mapping[str, Patches] = field(default_factory=dict)  # by the slot's key
    cached: bool = True
