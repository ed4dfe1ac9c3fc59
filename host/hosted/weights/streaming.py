"""Where a hosted model's parameters get their values: from the engine during a pass, and one by one outside it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

import comfy.model_management as management
import torch
import torch.nn.functional as F

from ....engine.linear import Weights
from ....engine.transfer import Feed
from ....errors import TriptychError, first_few
from ....model_management import CPU, Numerics
from ....weights.weight_set import WeightSet
from ...patches import HostPatches

_BLOCK = re.compile(r".*?\.\d+\.")
_GENERATING_ROWS = 4  # a step of generation has one row, or two with classifier-free guidance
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
        if self.written or self.wrappers:
            return None
        return "" if self.patches is None else self.patches.digest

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


class Missing:
    """Parameters that the files lack. Stock runs on whatever its memory held; often the result does not need them.

    So they read as NaN, and it is an error if that reaches the result.
    """

    def __init__(self, label: str, shapes: Mapping[str, torch.Size], present: Collection[str]) -> None:
        self.label, self.shapes = label, shapes
        self._present_blocks = {block[0] for key in present if (block := _BLOCK.match(key))}
        self.read: dict[str, None] = {}

    def error(self) -> TriptychError:
        return TriptychError(
            f"This needs weights that {self.label} lacks: {first_few(self.read or self.shapes)}. "
            "Check the loader's type and files, or get a complete file."
        )

    def note(self, key: str) -> None:
        """Attention can turn a NaN query into zeros, so a gap in a block that is there is an error at once."""
        self.read[key] = None
        if (block := _BLOCK.match(key)) and block[0] in self._present_blocks:
            self.read = {key: None}
            raise self.error()

    def nan(self, key: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        self.note(key)
        return torch.full(shape, torch.nan, dtype=torch.float32, device=device)


@dataclass
class Pass:
    weights: Weights
    tick: Callable[[int, int], None]
    stop_generating: bool = False
    uses: Counter[str] = field(default_factory=Counter)
    totals: dict[str, torch.Tensor] = field(default_factory=dict)  # for naming the first layer that gives NaN
    decoded: dict[object, torch.Tensor] = field(default_factory=dict)  # kept while text is generated
    room: int | None = None  # the bytes that `decoded` may still take

    def keep(self, key: object, size: int, decode: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """Generation needs each weight for every token, so it is decoded once, into half of the free memory."""
        if self.room is None:
            self.room = int(management.get_free_memory(self.weights.device)) // 2
        if key not in self.decoded and size <= self.room:
            self.decoded[key] = decode()
            self.room -= size
        return self.decoded.get(key)


class Streaming:
    def __init__(self, source: WeightSet, numerics: Numerics, missing: Missing) -> None:
        self.source, self.numerics, self.missing = source, numerics, missing
        self.written: dict[str, torch.Tensor] = {}
        self.edits = Edits(written=self.written)
        self.current: Pass | None = None
        self._matrices = sum(len(weight.shape) == 2 for weight in source.weights.values())

    @property
    def device(self) -> torch.device:
        return CPU if self.current is None else self.current.weights.device

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self.current = current
        try:
            yield
        finally:
            self.current = None
            current.decoded.clear()

    @contextmanager
    def _weights(self, device: torch.device) -> Iterator[Weights]:
        if self.current is not None:
            yield self.current.weights
            return
        with self.source.files() as files:  # another pack calls a layer, or reads a parameter
            yield Weights(self.source, files, self.numerics, self.edits or None, Feed(device))

    def write(self, key: str, values: torch.Tensor) -> None:
        if key not in self.source.weights:
            raise self.missing.error()
        self.written[key] = values.detach().to(CPU, copy=True)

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
        """Some models take the logits of a part of their vocabulary."""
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
        management.throw_exception_if_processing_interrupted()
        with self._weights(x.device) as weights:
            out = self._product(x.to(weights.device), key, bias, weights).to(x.device)
        if self.current is not None and key not in self.current.totals:
            self.current.tick(len(self.current.totals), self._matrices)
            self.current.totals[key] = out.sum(dtype=torch.float32)
        return out
