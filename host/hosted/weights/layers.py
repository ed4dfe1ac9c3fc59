"""The tensor that stands for a parameter in stock's model, and the layers that multiply by it without reading it whole.

Whatever else stock's code does with such a parameter makes it read the real values, so no path can use wrong ones.
"""

from typing import TYPE_CHECKING, Any

import comfy.ops
import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from .streaming import Streaming

# What may be asked of a tensor without its values.
DESCRIPTIONS = frozenset(
    ("shape", "dtype", "ndim", "size", "dim", "numel", "nelement", "element_size", "nbytes", "itemsize", "layout")
    + ("is_floating_point", "is_complex", "is_sparse", "is_quantized", "requires_grad", "grad", "grad_fn", "is_leaf")
    + ("__len__", "stride", "is_contiguous", "is_pinned", "data_ptr", "_has_compatible_shallow_copy_type")
)
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def function_name(func: Any) -> str:
    """Reading or setting an attribute arrives as a method of its descriptor."""
    return func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__


def with_values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(with_values, value))
    if type(value) is dict:
        return {name: with_values(item) for name, item in value.items()}
    return value.read() if isinstance(value, Unread) else value


class Unread(torch.Tensor):
    """A shape and a dtype, with values that are still in a file."""

    def read(self) -> torch.Tensor:
        raise NotImplementedError

    def fitted(self, shape: torch.Size) -> "Unread":
        """Some formats pad a matrix, and only the model knows its true shape."""
        return self


class StreamedWeight(Unread):
    key: str  # in the model's state dict
    streaming: "Streaming"
    moved_to: torch.device | None
    _is_param = True  # isinstance(..., torch.nn.Parameter) asks for this

    @classmethod
    def of(
        cls, key: str, shape: torch.Size, dtype: torch.dtype, streaming: "Streaming", moved_to: Any = None
    ) -> "StreamedWeight":
        weight = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        weight.key, weight.streaming, weight.moved_to = key, streaming, moved_to
        return weight

    def read(self) -> torch.Tensor:
        return self.streaming.tensor(self.key, self.device).to(self.dtype)

    def _to(self, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        """A matrix stays unread, since stock casts the whole embedding table to compute a token's logits."""
        like: list[Any] = [
            torch.empty(0, dtype=arg.dtype, device=arg.device) if torch.is_tensor(arg) else arg for arg in args
        ]
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*like, **kwargs)
        moved = StreamedWeight.of(self.key, self.shape, target.dtype, self.streaming, target.device)
        return moved if self.ndim == 2 and not copy else moved.read()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = function_name(func), kwargs or {}, args[0] if args else None
        if name in DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].ndim == 2:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            return weight.streaming.linear(with_values(x), weight.key, with_values(bias))
        if isinstance(first, cls):
            if name == "__repr__":
                return f"StreamedWeight({first.key})"
            if name == "device":
                return first.moved_to or first.streaming.device
            if name in ("is_meta", "is_cuda", "is_cpu"):
                return f"is_{first.device.type}" == name
            if func.__name__ == "__set__":  # weight.data = ...
                if getattr(args[1], "key", None) != first.key:
                    first.streaming.write(first.key, with_values(args[1]))
                return None
            if name in ("detach", "data", "requires_grad_"):
                return first
            if name == "to":
                return first._to(*args[1:], **kwargs)
            if name == "__getitem__" and first.ndim == 2 and isinstance(args[1], slice):
                return first.streaming.row_range(first.key, args[1], first.device).to(first.dtype)
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                values = first.read()
                func(values, *with_values(args[1:]), **with_values(kwargs))
                first.streaming.write(first.key, values)
                return first
        return func(*with_values(args), **with_values(kwargs))


def plain_loading(module: Any, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    """With dynamic VRAM, a layer that keeps stock's method has no parameter to load into."""
    if isinstance(given := state.get(f"{prefix}weight"), Unread):
        state[f"{prefix}weight"] = given.fitted(module.weight.shape)
    torch.nn.Module._load_from_state_dict(module, state, prefix, *args, **kwargs)


class StreamedOperations(comfy.ops.manual_cast):
    """Stock's `custom_operations`. The large parameters start on the meta device, so building allocates nothing."""

    class Linear(comfy.ops.manual_cast.Linear):
        _load_from_state_dict = plain_loading

        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            super().__init__(in_features, out_features, bias, "meta", dtype)

        def forward_comfy_cast_weights(self, input: torch.Tensor) -> torch.Tensor:
            if not isinstance(self.weight, StreamedWeight):  # another pack has put its own there
                return super().forward_comfy_cast_weights(input)
            bias = None if self.bias is None else self.bias.to(input)
            return self.weight.streaming.linear(input, self.weight.key, bias)

    class Embedding(comfy.ops.manual_cast.Embedding):
        _load_from_state_dict = plain_loading

        def __init__(self, *args: Any, device: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, device="meta", **kwargs)

        def forward_comfy_cast_weights(self, input: torch.Tensor, out_dtype: Any = None) -> torch.Tensor:
            if not isinstance(self.weight, StreamedWeight):
                return super().forward_comfy_cast_weights(input, out_dtype=out_dtype)
            return self.weight.streaming.rows(self.weight.key, input).to(out_dtype or self.weight.dtype)


class _HeldOnlyByStock(torch.nn.Module):
    """In the place of a layer that we cannot stream. It takes the file's tensors as parameters, and never runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        self._parameters.update({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})


class WithStocksOtherLayers:
    """StreamedOperations, and a stand-in for any layer that they lack, such as MoEExperts."""

    def __init__(self) -> None:
        self.unstreamed: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if hasattr(StreamedOperations, name) or not name[0].isupper():
            return getattr(StreamedOperations, name)
        self.unstreamed.append(name)
        return _HeldOnlyByStock
