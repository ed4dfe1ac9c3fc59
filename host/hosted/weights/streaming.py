"""Where a hosted model's parameters get their values: from the engine during a pass, and one by one outside it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from ....engine.hashing import digest
from ....engine.linear import Weights
from ....engine.transfer import Feed
from ....engine.values import Total, total_to_keep
from ....model_management import CPU, Numerics
from ....weights.weight_set import WeightSet
from ...patches import HostPatches
from .missing import Missing

_OWN_USES = 2  # of a held tensor's memory: by the tensor, and by whoever asks
_GENERATING_ROWS = 16  # a step of generation has one row, two with guidance, and about eight when it speculates
_GENERATING_USES = 3
_LARGEST_WHOLE = 1 << 25  # elements; a larger matrix is always multiplied tile by tile


class Generating(Exception):
    """Raised, if asked for, when a pass turns out to use every weight again and again."""


@dataclass(frozen=True)
class Edits:
    """The bound clone's patches, with whatever another node has written into a parameter or wrapped around it."""

    patches: HostPatches | None = None
    written: Mapping[str, torch.Tensor] = field(default_factory=dict)
    wrappers: Mapping[str, list[Callable[[torch.Tensor], torch.Tensor]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.patches is not None or bool(self.written or self.wrappers)

    @property
    def digest(self) -> str | None:
        patches = "" if self.patches is None else self.patches.digest
        return None if patches is None or self.wrappers else digest(patches, sorted(self.written.items()))

    def __contains__(self, name: str) -> bool:
        return name in self.written or name in self.wrappers or (self.patches is not None and name in self.patches)

    def low_rank(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor, float]] | None:
        if self.patches is None or name in self.written or name in self.wrappers:
            return None
        return self.patches.low_rank(name)

    def apply(self, name: str, weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        if name in self.written:
            weight.copy_(self.written[name])
        if self.patches is not None and name in self.patches:
            weight = self.patches.apply(name, weight, storage)
        for wrapper in self.wrappers.get(name, ()):
            weight = wrapper(weight)
        return weight


@dataclass
class Pass:
    weights: Weights
    before_product: Callable[[], None]  # it raises to end the pass
    tick: Callable[[int, int], None]
    room: int  # the bytes that may still be kept on the device
    stop_generating: bool = False
    generates: bool = False
    uses: Counter[str] = field(default_factory=Counter)
    totals: dict[str, Total] = field(default_factory=dict)  # for naming the first layer that gives NaN

    def expect_generation(self) -> None:
        """Give the room on a GPU to the stored weights, but for a tenth, which is for what `keep` is asked."""
        stored = 0 if self.weights.device == CPU else self.room * 9 // 10
        self.weights.keep_for_reuse(stored)
        self.generates, self.room = True, self.room - stored

    def keep(self, key: object, size: int, make: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """The tensor, made only once, or None if there is no room."""
        kept = self.weights.kept
        if key not in kept and size <= self.room:
            kept[key] = make()
            self.room -= size
        return kept.get(key)

    def on_device(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        kept = self.keep(key, tensor.nbytes, lambda: tensor.to(self.weights.device))
        return tensor.to(self.weights.device) if kept is None else kept


class Streaming:
    def __init__(self, source: WeightSet, numerics: Numerics, missing: Missing) -> None:
        self.source, self.numerics, self.missing = source, numerics, missing
        self.held: dict[str, torch.Tensor] = {}  # parameters that another pack has written to, or has a view of
        self.edits = Edits(written=self.held)
        self._of_thread = threading.local()  # each member of a joint pass has a Pass of its own
        self._matrices = sum(len(weight.shape) == 2 for weight in source.weights.values())

    @property
    def current(self) -> Pass | None:
        return getattr(self._of_thread, "current", None)

    @property
    def device(self) -> torch.device:
        """That of the current pass."""
        return getattr(self._of_thread, "device", CPU)

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        vars(self._of_thread).update(current=current, device=torch.empty(0, device=current.weights.device).device)
        try:
            yield
        finally:
            vars(self._of_thread).clear()

    @contextmanager
    def _weights(self, device: torch.device) -> Iterator[Weights]:
        if self.current is not None:
            yield self.current.weights
            return
        with self.source.files() as files:  # another pack calls a layer, or reads a parameter
            yield Weights(self.source, files, self.numerics, self.edits or None, Feed(device))

    def read(self, key: str, edits: Edits) -> torch.Tensor:
        """A whole parameter with these edits, on the CPU, whether a pass is running or not."""
        if key in self.missing.shapes:
            return self.missing.nan(key, self.missing.shapes[key], CPU)
        with self.source.files() as files:
            return Weights(self.source, files, self.numerics, edits or None).tensor(key)

    def let_go(self) -> None:
        """Drop the held parameters that still equal the file's, and of which nobody has a view any more."""
        for key, values in list(self.held.items()):
            is_shared = torch._C._storage_Use_Count(values.untyped_storage()._cdata) > _OWN_USES
            if not is_shared and torch.equal(values, self.read(key, Edits()).to(values)):
                del self.held[key]

    def tensor(self, key: str, device: torch.device) -> torch.Tensor:
        if key in self.missing.shapes:
            return self.missing.nan(key, self.missing.shapes[key], device)
        with self._weights(device) as weights:
            kept, shape = None, self.source.weights[key].shape
            if self.current is not None and self.current.generates and len(shape) != 2:  # or it is read for each token
                kept = self.current.keep(key, prod(shape) * 4, lambda: weights.tensor(key))
            return weights.tensor(key).to(device) if kept is None else kept.to(device, copy=True)

    def rows(self, key: str, ids: torch.Tensor) -> torch.Tensor:
        if key in self.missing.shapes:  # T5 would turn NaN into zeros
            self.missing.read = {key: None}
            raise self.missing.error()
        with self._weights(ids.device) as weights:
            return weights.rows(key, ids).to(ids.device)

    def _is_generating(self, key: str, rows: int) -> bool:
        """Whether this product is a step of generation. The first that is has the stored weights kept."""
        current = self.current
        if current is None or rows > _GENERATING_ROWS:
            return False
        current.uses[key] += 1
        if current.uses[key] >= _GENERATING_USES and not current.generates:
            if current.stop_generating:
                raise Generating
            current.expect_generation()
        return current.generates

    def _patched_step(self, x: torch.Tensor, key: str, current: Pass) -> torch.Tensor | None:
        """A step's product with a patched weight, which it would take long to patch again for every token."""
        weights, storage = current.weights, current.weights.held_dtype(key) or torch.float32
        factors = self.edits.low_rank(key) if storage == torch.float32 else None
        shape = self.source.weights[key].shape
        if factors is None or any((len(up), down.shape[1]) != shape for up, down, _ in factors):
            size = prod(shape) * storage.itemsize  # the sum is rounded, so it is kept as stock keeps it

            def by_the_kept(fetch: Callable[[], torch.Tensor]) -> torch.Tensor | None:
                kept = current.keep(key, size, lambda: fetch().to(storage))
                return None if kept is None else F.linear(x, kept.to(x.dtype))

            return weights.with_whole(key, prod(x.shape[:-1]), by_the_kept)
        out, scale = weights.matmul(x, key, patched=False), weights.input_scale(key)
        scaled = x.float() if scale is None else x * scale
        for number, (up, down, strength) in enumerate(factors):
            up, down = (current.on_device((key, number, side), one).float() for side, one in enumerate((up, down)))
            out = out + F.linear(F.linear(scaled, down), up) * strength
        return out

    def _product(self, x: torch.Tensor, key: str, bias: Any, some: range | None, weights: Weights) -> torch.Tensor:
        out, is_step = None, self._is_generating(key, prod(x.shape[:-1]))
        if is_step and self.current is not None and some is None and key in self.edits:
            out = self._patched_step(x, key, self.current)
        elif x.dtype != torch.float32 and some is None and prod(self.source.weights[key].shape) <= _LARGEST_WHOLE:
            # Stock multiplies in the input's dtype, and its roundings are part of the result.
            return weights.with_whole(key, prod(x.shape[:-1]), lambda fetch: F.linear(x, fetch().to(x.dtype), bias))
        if out is None:
            out = weights.matmul(x, key, some)
        return (out if bias is None else out + bias).to(x.dtype).contiguous()

    def linear(self, x: torch.Tensor, key: str, bias: torch.Tensor | None, some: range | None = None) -> torch.Tensor:
        """The layer's output, or that of `some` of its rows."""
        if key in self.missing.shapes:
            width = self.missing.shapes[key][0] if some is None else len(some)
            return self.missing.nan(key, (*x.shape[:-1], width), x.device).to(x.dtype)
        current = self.current
        if current is None:
            with self._weights(x.device) as weights:
                return self._product(x, key, bias, some, weights)
        current.before_product()
        out = self._product(x.to(current.weights.device), key, bias, some, current.weights).to(x.device)
        if key not in current.totals:
            current.tick(len(current.totals), self._matrices)
            current.totals[key] = total_to_keep(out.sum(dtype=torch.float32))
        return out
