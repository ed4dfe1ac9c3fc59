"""A tensor whose values are still in a file. It acts as a real one, by reading them whenever they are needed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...engine.values import map_tensors, tensors_in
from ...model_management import CPU

# What may be asked of a tensor without its values.
_DESCRIPTIONS = frozenset(
    ("shape", "dtype", "ndim", "size", "dim", "numel", "nelement", "element_size", "nbytes", "itemsize", "layout")
    + ("is_floating_point", "is_complex", "is_sparse", "is_quantized", "requires_grad", "grad", "grad_fn", "is_leaf")
    + ("__len__", "stride", "storage_offset", "is_contiguous", "is_pinned", "is_nested", "untyped_storage", "_version")
)
_META = torch.device("meta")
_ITSELF = ("detach", "data", "requires_grad_", "contiguous")
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
_EXPOSING = ("numpy", "__array__", "data_ptr")  # these give away the values' memory, but not as a tensor


class TensorSource:
    """Where a LazyTensor gets its values. A subclass may compute with them without reading them whole."""

    copy_of: "TensorSource | None" = None  # the source that this one is an unchanged copy of
    identity: Callable[[], object] | None = None  # gives what tells its values from any others, for a cache key

    def __init__(self, fetch: Callable[[], torch.Tensor], device: torch.device = CPU) -> None:
        self._fetch, self._device = fetch, device
        self._held: torch.Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self._device

    def read(self, to_write: bool = False) -> torch.Tensor:
        return self._fetch() if self._held is None else self._held

    def hold(self, values: torch.Tensor, written: bool) -> None:
        """Take these as the values from now on. They were written to, or somebody has a view of them."""
        self._held, self.copy_of, self.identity = values, None, None

    def cast(self, device: torch.device, keeps_dtype: bool) -> "TensorSource | None":
        """Return the source for `tensor.to(...)`, or None if the values must be read now."""
        return None

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """Return x times the matrix, or None if that needs `read`."""
        return None

    def rows(self, ids: torch.Tensor) -> torch.Tensor | None:
        """Return these rows of the matrix, or None if that needs `read`."""
        return None

    def part(self, rows: range) -> "TensorSource | None":
        """Return the source of these consecutive rows or, of a vector, elements, or None if that needs `read`."""
        return None

    def transposed(self) -> "TensorSource | None":
        """Return the source of the transposed matrix, or None if that needs `read`."""
        return None


class LazyTensor(torch.Tensor):
    """Answers the questions that stock asks of every weight itself, which is far quicker than torch's dispatch."""

    source: TensorSource
    _shape: torch.Size
    _dtype: torch.dtype

    @classmethod
    def of(cls, shape: Any, dtype: torch.dtype, source: TensorSource) -> "LazyTensor":
        lazy = torch.empty(shape, dtype=dtype, device=_META).as_subclass(cls)
        lazy.source, lazy._shape, lazy._dtype = source, torch.Size(shape), dtype
        return lazy

    shape: Any = property(lambda self: self._shape)
    ndim: Any = property(lambda self: len(self._shape))
    dtype: Any = property(lambda self: self._dtype)
    device: Any = property(lambda self: self.source.device)

    def read(self, to_write: bool = False) -> torch.Tensor:
        return self.source.read(to_write).to(self.device, self.dtype)

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        """Cast as any tensor would. A matrix may stay unread, since stock casts each one before it uses it."""
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        device = self.device if device in (None, self.device) else torch.empty(0, device=device).device
        dtype = dtype or self.dtype
        if not copy and (dtype, device) == (self.dtype, self.device):
            return self
        source = None if copy or self.ndim != 2 else self.source.cast(device, dtype == self.dtype)
        return self.read().to(device, dtype, copy=True) if source is None else LazyTensor.of(self.shape, dtype, source)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        values = self.read().clone()
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(self, torch.nn.Parameter) else values

    def _set_data(self, values: torch.Tensor) -> None:
        """Take new values. Moving a module sets each parameter's data to a copy of itself, which is no change."""
        if not isinstance(values, LazyTensor) or self.source not in (values.source, values.source.copy_of):
            self.source.hold(_real(values), written=True)

    def _answer(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of one of this tensor's own methods, or None if it needs the values."""
        if name == "__repr__":
            return f"LazyTensor({list(self.shape)}, {self.dtype})"
        if name in ("is_meta", "is_cuda", "is_cpu"):
            return name == f"is_{self.source.device.type}"
        if name in _ITSELF:
            return self
        if name == "to":
            return self.to(*args, **kwargs)
        if name == "empty_like":  # stock's cast_to makes its target this way
            given = {option: value for option, value in kwargs.items() if value is not None}
            return torch.empty(self.shape, **{"dtype": self.dtype, "device": self.device, **given})
        if name == "__getitem__" and self.ndim in (1, 2) and isinstance(args[0], slice):
            rows = range(self.shape[0])[args[0]]
            part = self.source.part(rows) if rows and rows.step == 1 else None
            return None if part is None else LazyTensor.of((len(rows), *self.shape[1:]), self.dtype, part)
        if name == "transpose" and self.ndim == 2 and sorted(args) == [0, 1] and (turned := self.source.transposed()):
            return LazyTensor.of(self.shape[::-1], self.dtype, turned)
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Reading or setting an attribute arrives as a method of its descriptor.
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        kwargs = kwargs or {}
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "_has_compatible_shallow_copy_type":
            return True  # so that moving a module keeps its parameters
        if func.__name__ == "__set__" and name == "data" and isinstance(args[0], cls):
            return args[0]._set_data(args[1])
        result = None
        if func in (F.linear, F.embedding) and len(args) > 1 and isinstance(args[1], cls) and args[1].ndim == 2:
            result = _layer(func, args, kwargs)
        elif args and isinstance(args[0], cls):
            result = args[0]._answer(name, args[1:], kwargs)
        return _on_values(func, name, args, kwargs) if result is None else result


def _real(tensor: Any) -> Any:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def _layer(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    x, weight = args[:2]
    if func is F.linear:
        return weight.source.linear(_real(x), _real((*args, kwargs.get("bias"))[2]))
    rows = weight.source.rows(x) if kwargs.get("max_norm") is None else None
    return None if rows is None else rows.to(weight.dtype)


def _on_values(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the function on real values, and keep those that it wrote to or gave a view of."""
    in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    read: dict[int, tuple[LazyTensor, torch.Tensor]] = {}

    def values_of(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, LazyTensor):
            return tensor
        if id(tensor) not in read:
            read[id(tensor)] = tensor, tensor.read(to_write=tensor is target)
        return read[id(tensor)][1].detach()

    result = func(*map_tensors(tuple(args), values_of), **map_tensors(kwargs, values_of))
    viewed = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(result) if type(tensor) is torch.Tensor}
    for lazy, values in read.values():
        if lazy is target or name in _EXPOSING or values.untyped_storage().data_ptr() in viewed:
            lazy.source.hold(values, written=lazy is target)
    return target if isinstance(target, LazyTensor) and result is not None else result
