"""Where a hosted model's parameters get their values: from the engine during a pass, and one by one outside it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from ....engine.linear import Weights
from ....engine.transfer import Feed
from ....engine.values import Total, total_to_keep
from ....model_management import CPU, Numerics
from ....weights.weight_set import WeightSet
from ...clip.patches import HostPatches
from ...compat import outside_recorded_step
from ..steering import slider_would_be_lost
from .missing import Missing

_OWN_USES = 2  # of a held tensor's memory: by the tensor, and by whoever asks
_GENERATING_ROWS = 16  # a step of generation has one row, two with guidance, and about eight when it speculates
_GENERATING_USES = 3
_LARGEST_WHOLE = 1 << 25  # elements; a larger matrix is always multiplied tile by tile


@dataclass
class Pass:
    weights: Weights
    before_matmul: Callable[[], None]  # it raises to end the pass
    tick: Callable[[int, int], None]
    room: int  # the bytes that may still be kept on the device
    generates: bool = False
    kept: dict[object, torch.Tensor] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    totals: dict[str, Total] = field(default_factory=dict)  # for naming the first layer that gives NaN

    def expect_generation(self) -> None:
        """Give the room to the stored weights, but for a tenth, which is for what `keep` is asked."""
        stored = self.room * 9 // 10
        self.weights.keep_for_reuse(stored)
        self.generates, self.room = True, self.room - stored

    def keep(self, key: object, size: int, make: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """Return the tensor, which is made only once in this pass, or None if there is no room to keep it."""
        if key not in self.kept and size <= self.room:
            self.kept[key] = make()
            self.room -= size
        return self.kept.get(key)

    def on_device(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        kept = self.keep(key, tensor.nbytes, lambda: tensor.to(self.weights.device))
        return tensor.to(self.weights.device) if kept is None else kept


class Streaming:
    def __init__(self, source: WeightSet, numerics: Numerics, missing: Missing) -> None:
        self.source, self.numerics, self.missing = source, numerics, missing
        self.patches: HostPatches | None = None  # those of the clone that is bound
        self.steered: tuple[str, ...] = ()  # the prefixes of the keys of that clone's encoders that have sliders
        self.held: dict[str, torch.Tensor] = {}  # parameters that another pack has written to, or has a view of
        self.current: Pass | None = None
        self.device = CPU  # that of the current pass
        self._matrices = sum(len(weight.shape) == 2 for weight in source.weights.values())

    def is_patched(self, key: str) -> bool:
        return self.patches is not None and key in self.patches

    def refuse_if_steered(self, key: str) -> None:
        """Raise if a pack uses a layer of an encoder that has a slider, since sliders act only during our passes."""
        if self.current is None and key.startswith(self.steered) and key not in self.source.tables:
            raise slider_would_be_lost("Another node uses this encoder's layers itself")

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self.current, self.device = current, torch.empty(0, device=current.weights.device).device
        try:
            yield
        finally:
            self.current, self.device = None, CPU

    @contextmanager
    def _weights(self, device: torch.device) -> Iterator[Weights]:
        if self.current is None:  # another pack calls a layer itself
            with self.source.files() as files:
                yield Weights(self.source, files, self.numerics, self.patches, Feed(device))
        else:
            with outside_recorded_step():  # buffers and kept weights outlive a step of generation
                yield self.current.weights

    def read_file(self, key: str, patches: HostPatches | None) -> torch.Tensor:
        """Return a whole parameter as its file has it, with these patches, on the CPU."""
        if key in self.missing.shapes:
            return self.missing.nan(key, self.missing.shapes[key], CPU)
        with self.source.files() as files:
            return Weights(self.source, files, self.numerics, patches).tensor(key)

    def read(self, key: str, patches: HostPatches | None) -> torch.Tensor:
        """Return a copy of a whole parameter, with these patches and with any pack's writes."""
        if (held := self.held.get(key)) is None:
            return self.read_file(key, patches)
        values = held.to(CPU, torch.float32, copy=True)
        return values if patches is None or key not in patches else patches.apply(key, values, held.dtype)

    def start_call(self) -> None:
        """Stream again those held parameters that still equal the file's, and of which nobody has a view any more."""
        self.missing.read.clear()
        for key, values in list(self.held.items()):
            is_shared = torch._C._storage_Use_Count(values.untyped_storage()._cdata) > _OWN_USES
            if not is_shared and torch.equal(values, self.read_file(key, None).to(values)):
                del self.held[key]

    def tensor(self, key: str) -> torch.Tensor:
        """Return a whole parameter for the current pass."""
        if key in self.missing.shapes:
            return self.missing.nan(key, self.missing.shapes[key], self.device)
        with self._weights(self.device) as weights:
            kept, shape = None, self.source.weights[key].shape
            if self.current is not None and self.current.generates and len(shape) != 2:  # or it is read for each token
                kept = self.current.keep(key, prod(shape) * 4, lambda: weights.tensor(key))
            return weights.tensor(key) if kept is None else kept.clone()

    def rows(self, key: str, ids: torch.Tensor) -> torch.Tensor:
        if key in self.missing.shapes:  # T5 would turn NaN into zeros
            self.missing.read = {key: None}
            raise self.missing.error()
        with self._weights(ids.device) as weights:
            return weights.rows(key, ids).to(ids.device)

    def _is_generating(self, key: str, rows: int) -> bool:
        """Return whether this matmul is a step of generation, which the music models do inside their encode."""
        current = self.current
        if current is None or rows > _GENERATING_ROWS:
            return False
        current.uses[key] += 1
        if current.uses[key] >= _GENERATING_USES and not current.generates:
            current.expect_generation()
        return current.generates

    def _patched_step(self, x: torch.Tensor, key: str, current: Pass) -> torch.Tensor | None:
        """Multiply by a patched weight without patching it again for every token, or return None if there is no way."""
        weights, storage = current.weights, current.weights.held_dtype(key) or torch.float32
        factors = self.patches.low_rank(key) if self.patches and storage == torch.float32 else None
        shape = self.source.weights[key].shape
        if factors is None or any((len(up), down.shape[1]) != shape for up, down, _ in factors):
            size = prod(shape) * storage.itemsize  # the sum is rounded, so it is kept as stock keeps it
            kept = current.keep(key, size, lambda: weights.tensor(key).to(storage))
            return None if kept is None else F.linear(x, kept.to(x.dtype))
        out, scale = weights.matmul(x, key, patched=False), weights.input_scale(key)
        scaled = x.float() if scale is None else x * scale
        for number, (up, down, strength) in enumerate(factors):
            up, down = (current.on_device((key, number, side), one).float() for side, one in enumerate((up, down)))
            out = out + F.linear(F.linear(scaled, down), up) * strength
        return out

    def _matmul(self, x: torch.Tensor, key: str, bias: Any, some: range | None, weights: Weights) -> torch.Tensor:
        out, is_step = None, self._is_generating(key, prod(x.shape[:-1]))
        if is_step and self.current is not None and some is None and self.is_patched(key):
            out = self._patched_step(x, key, self.current)
        elif x.dtype != torch.float32 and some is None and prod(self.source.weights[key].shape) <= _LARGEST_WHOLE:
            # Stock multiplies in the input's dtype, and its roundings are part of the result.
            return F.linear(x, weights.tensor(key).to(x.dtype), bias)
        if out is None:
            out = weights.matmul(x, key, some)
        return (out if bias is None else out + bias).to(x.dtype)

    def linear(self, x: torch.Tensor, key: str, bias: torch.Tensor | None, some: range | None = None) -> torch.Tensor:
        """Return the layer's output, or that of `some` of its rows."""
        if key in self.missing.shapes:
            width = self.missing.shapes[key][0] if some is None else len(some)
            return self.missing.nan(key, (*x.shape[:-1], width), x.device).to(x.dtype)
        current = self.current
        self.refuse_if_steered(key)
        with self._weights(x.device) as weights:
            if current is None:
                return self._matmul(x, key, bias, some, weights)
            current.before_matmul()
            out = self._matmul(x.to(weights.device), key, bias, some, weights).to(x.device)
            if key not in current.totals:
                if not current.generates:  # generation moves ComfyUI's bar itself, by the token
                    current.tick(len(current.totals), self._matrices)
                current.totals[key] = total_to_keep(out.sum(dtype=torch.float32))
            return out
