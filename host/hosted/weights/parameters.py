"""The sources of the lazy tensors that stand for a hosted model's parameters."""

from dataclasses import replace

import torch

from ....errors import TriptychError
from ...lazy import Source
from .streaming import Edits, Streaming

_WRITES = "this model writes to its weights as it runs"


class Parameter(Source):
    def __init__(self, key: str, streaming: Streaming) -> None:
        self.key, self.streaming = key, streaming  # the key is that of the model's state dict

    @property
    def device(self) -> torch.device:
        return self.streaming.device

    @property
    def _is_patched(self) -> bool:
        return self.key in replace(self.streaming.edits, written={})

    def read(self, to_write: bool = False) -> torch.Tensor:
        """The patched values. A write goes under the patches, so it gets them without."""
        streaming = self.streaming
        if streaming.current is not None or (self._is_patched and not to_write):
            return streaming.tensor(self.key, self.device)
        return streaming.held[self.key] if self.key in streaming.held else streaming.read(self.key, Edits())

    def hold(self, values: torch.Tensor, written: bool) -> None:
        streaming = self.streaming
        if written and streaming.current is not None:
            raise TriptychError(_WRITES)
        weight = streaming.source.weights.get(self.key)
        if weight is None:
            if written:
                raise streaming.missing.error()
        elif written or (streaming.current is None and weight.format.plain_dtype and not self._is_patched):
            streaming.held[self.key] = values  # in stock, the values of a quantised weight are a copy too

    def copy(self, dtype: torch.dtype, device: torch.device) -> Source:
        return _Copy(self, dtype, device)

    def is_copied_by(self, other: Source) -> bool:
        return other is self or (isinstance(other, _Copy) and other.original is self and other.is_unchanged)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.streaming.linear(x, self.key, bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self.streaming.rows(self.key, ids)

    def part(self, rows: range) -> Source | None:
        return None if self.streaming.current is None else _Part(self, rows)  # outside a pass it must be a view


class _Part(Source):
    """Some rows of a matrix, during a pass. Some models take the logits of a part of their vocabulary."""

    def __init__(self, whole: Parameter, rows: range) -> None:
        super().__init__(lambda: whole.rows(torch.arange(rows.start, rows.stop)), whole.device)
        self._whole, self._rows = whole, rows

    def hold(self, values: torch.Tensor, written: bool) -> None:
        if written:
            raise TriptychError(_WRITES)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._whole.streaming.linear(x, self._whole.key, bias, self._rows)


class _Copy(Source):
    """A parameter in another dtype or on another device, with the values that it had when it was copied."""

    def __init__(self, original: Parameter, dtype: torch.dtype, device: torch.device) -> None:
        streaming, key, edits = original.streaming, original.key, original.streaming.edits
        self.original, self._edits, self._was_held = original, edits, key in streaming.held
        written = {key: streaming.held[key].clone()} if self._was_held else {}
        super().__init__(lambda: streaming.read(key, replace(edits, written=written)).to(dtype), device)

    def read(self, to_write: bool = False) -> torch.Tensor:
        return self.original.read() if self.is_unchanged else super().read()

    @property
    def is_unchanged(self) -> bool:
        """Whether it is sure to equal the parameter still."""
        streaming = self.original.streaming
        is_held = self._held is not None or self._was_held or self.original.key in streaming.held
        return not is_held and streaming.edits is self._edits

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        return self.original.linear(x, bias) if self.is_unchanged else None

    def rows(self, ids: torch.Tensor) -> torch.Tensor | None:
        return self.original.rows(ids) if self.is_unchanged else None

    def part(self, rows: range) -> Source | None:
        return self.original.part(rows) if self.is_unchanged else None
