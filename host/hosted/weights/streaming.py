"""Where a hosted model's parameters get their values: from the engine during a pass, and one by one outside it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

import torch
import torch.nn.functional as F

from ....engine.hashing import digest
from ....engine.linear import Weights
from ....engine.transfer import Feed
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
    room: int  # the bytes that `decoded` may still take
    stop_generating: bool = False
    uses: Counter[str] = field(default_factory=Counter)
    totals: dict[str, torch.Tensor] = field(default_factory=dict)  # for naming the first layer that gives NaN
    decoded: dict[object, torch.Tensor] = field(default_factory=dict)  # kept while text is generated

    def keep(self, key: object, size: int, decode: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """The tensor, decoded only once, or None if there is no room. Generation needs each weight for every token."""
        if key not in self.decoded and size <= self.room:
            self.decoded[key] = decode()
            self.room -= size
        return self.decoded.get(key)


class Streaming:
    def __init__(self, source: WeightSet, numerics: Numerics, missing: Missing) -> None:
        self.source, self.numerics, self.missing = source, numerics, missing
        self.held: dict[str, torch.Tensor] = {}  # parameters that another pack has written to, or has a view of
        self.edits = Edits(written=self.held)
        self.current: Pass | None = None
        self.device = CPU  # of the current pass
        self._matrices = sum(len(weight.shape) == 2 for weight in source.weights.values())

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self.current, self.device = current, torch.empty(0, device=current.weights.device).device
        try:
            yield
        finally:
            self.current, self.device = None, CPU
            current.decoded.clear()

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
            if self.current is not None and len(shape) < 2:  # generation would read each norm for every token
                kept = self.current.keep(key, prod(shape) * 4, lambda: weights.tensor(key))
            return weights.tensor(key).to(device) if kept is None else kept.to(device, copy=True)

    def rows(self, key: str, ids: torch.Tensor) -> torch.Tensor:
        if key in self.missing.shapes:  # T5 would turn NaN into zeros
            self.missing.read = {key: None}
            raise self.missing.error()
        with self._weights(ids.device) as weights:
            return weights.rows(key, ids).to(ids.device)

    def row_range(self, key: str, rows: slice, device: torch.device) -> torch.Tensor:
        """A slice of a matrix's rows. Some models take the logits of a part of their vocabulary."""
        if key in self.missing.shapes:
            return self.tensor(key, device)[rows]
        count, width = self.source.weights[key].shape
        ids, kept = torch.arange(count, device=device)[rows], None
        if self.current is not None and self._is_generating(key):
            kept = self.current.keep((key, rows.indices(count)), len(ids) * width * 4, lambda: self.rows(key, ids))
        return self.rows(key, ids) if kept is None else kept

    def _is_generating(self, key: str) -> bool:
        current = self.current
        if current is None:
            return False
        current.uses[key] += 1
        if current.uses[key] >= _GENERATING_USES and current.stop_generating:
            raise Generating
        return current.uses[key] >= _GENERATING_USES

    def _product(self, x: torch.Tensor, key: str, bias: torch.Tensor | None, weights: Weights) -> torch.Tensor:
        def whole() -> torch.Tensor:
            return weights.tensor(key).to(x.dtype)

        matrix, elements = None, prod(self.source.weights[key].shape)
        if self.current is not None and prod(x.shape[:-1]) <= _GENERATING_ROWS and self._is_generating(key):
            matrix = self.current.keep((key, x.dtype), elements * x.element_size(), whole)
        if matrix is None and x.dtype != torch.float32 and elements <= _LARGEST_WHOLE:
            matrix = whole()  # stock multiplies in the input's dtype, and its roundings are part of the result
        if matrix is not None:
            return F.linear(x, matrix, bias)
        out = weights.matmul(x, key)
        return (out if bias is None else out + bias).to(x.dtype).contiguous()

    def linear(self, x: torch.Tensor, key: str, bias: torch.Tensor | None) -> torch.Tensor:
        if key in self.missing.shapes:
            return self.missing.nan(key, (*x.shape[:-1], self.missing.shapes[key][0]), x.device).to(x.dtype)
        if self.current is not None:
            self.current.before_product()
        with self._weights(x.device) as weights:
            out = self._product(x.to(weights.device), key, bias, weights).to(x.device)
        if self.current is not None and key not in self.current.totals:
            self.current.tick(len(self.current.totals), self._matrices)
            self.current.totals[key] = out.sum(dtype=torch.float32)
        return out
