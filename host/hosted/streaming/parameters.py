"""The sources of the lazy tensors that stand for a hosted model's parameters."""

from functools import partial

import torch

from ....errors import TriptychError
from ...clip.lazy import TensorSource
from .weights import Streaming


class Parameter(TensorSource):
    """Streams its values. Once a pack writes to it or takes a view of it, it is a real tensor in `Streaming.held`."""

    def __init__(self, key: str, streaming: Streaming, some: range | None = None) -> None:
        """`key` is that of the model's state dict. `some` are its rows, if not all are meant."""
        self.key, self.streaming, self._some = key, streaming, some

    @property
    def device(self) -> torch.device:
        return self.streaming.device

    @property
    def _is_held(self) -> bool:
        return self.key in self.streaming.held

    def read(self, to_write: bool = False) -> torch.Tensor:
        """Return the patched values. A write goes under the patches, so it gets them without."""
        streaming = self.streaming
        streaming.refuse_if_steered(self.key)
        if self._some is not None:
            return streaming.rows(self.key, torch.tensor(self._some))
        if streaming.current is not None and not self._is_held:
            return streaming.tensor(self.key)
        if self._is_held and (to_write or not streaming.is_patched(self.key)):
            return streaming.held[self.key]
        return streaming.read(self.key, None if to_write else streaming.patches)

    def hold(self, values: torch.Tensor, written: bool) -> None:
        streaming = self.streaming
        if written and streaming.current is not None:
            raise TriptychError("this model writes to its weights as it runs")
        weight = streaming.source.weights.get(self.key)
        if weight is None:
            if written:
                raise streaming.missing.error()
        elif written or (
            streaming.current is None and weight.format.plain_dtype and not streaming.is_patched(self.key)
        ):
            streaming.held[self.key] = values  # in stock, the values of a quantised weight are a copy too

    def cast(self, device: torch.device, keeps_dtype: bool) -> TensorSource | None:
        """Stay lazy for stock's cast during a pass, and for a move of the whole model to another device."""
        if self.streaming.current is not None:
            return self if device == self.device else None
        if self._is_held or not keeps_dtype:
            return None
        moved = TensorSource(partial(self.streaming.read_file, self.key, self.streaming.patches), device)
        moved.copy_of = self
        return moved

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        return None if self._is_held else self.streaming.linear(x, self.key, bias, self._some)

    def rows(self, ids: torch.Tensor) -> torch.Tensor | None:
        return None if self._is_held or self._some else self.streaming.rows(self.key, ids)

    def part(self, rows: range) -> TensorSource | None:
        """Keep some rows of a matrix lazy during a pass: some models take the logits of a part of their vocabulary."""
        is_a_matrix = (
            self.key in self.streaming.source.weights and len(self.streaming.source.weights[self.key].shape) == 2
        )
        if self._is_held or self.streaming.current is None or self._some is not None or not is_a_matrix:
            return None
        return Parameter(self.key, self.streaming, rows)
