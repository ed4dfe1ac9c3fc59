"""Device choice and dtype negotiation. ComfyUI's flags arrive here as plain values."""

import ctypes
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .errors import TriptychError, check_choice, quoted

PRECISIONS = ("auto", "fp32", "bf16", "fast")
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Numerics:
    storage: torch.dtype | None = None  # weights are first rounded to this; None keeps the file's values
    compute: torch.dtype = torch.float32  # of the matrix products; norms and the residual are always float32
    storage_by_name: Mapping[str, torch.dtype] = field(default_factory=dict)  # for a model of several dtypes
    is_fast: bool = False  # whether a CPU may take its quickest arithmetic, which rounds the inputs

    def storage_of(self, name: str) -> torch.dtype | None:
        return self.storage_by_name.get(name, self.storage)


def rounds(dtype: torch.dtype | None, storage: torch.dtype | None) -> bool:
    """Whether holding a weight of `dtype` in the `storage` dtype can change it. None is a quantised weight."""
    if dtype is None or storage in (None, dtype, torch.float32):
        return False
    return dtype not in FP8 or storage in FP8


def accelerators() -> list[str]:
    """The devices besides the CPU. ROCm appears as cuda."""
    names: list[str] = []
    if torch.cuda.is_available():  # the count alone comes from NVML, and includes GPUs whose driver is too old
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.xpu.is_available():
        names += [f"xpu:{index}" for index in range(torch.xpu.device_count())]
    if torch.backends.mps.is_available():
        names.append("mps")
    return names


def pick_device(name: str, default: torch.device | None = None) -> torch.device:
    """`auto` is the host's default device or, with no host, the first accelerator."""
    if name == "cpu":
        return CPU
    if name == "auto" and default is not None:
        return default
    choices = [*accelerators(), "cpu"]
    if name == "auto":
        return torch.device(choices[0])
    for choice in choices:
        if choice in (name, f"{name}:0"):
            return torch.device(choice)
    raise TriptychError(f"This machine has no device {quoted(name)}. Choose one of: auto, {', '.join(choices)}.")


def negotiate(
    precision: str,
    file_dtype: torch.dtype | None,
    rule: str = "file",
    base: torch.dtype | None = None,
    uncastable: Collection[torch.dtype] = (),
) -> Numerics:
    """Choose storage and compute dtypes. Compute is never fp16, in which T5 overflows.

    `base` is the host's text-encoder dtype (None outside a host), and `file_dtype` is None for a format that the
    host cannot read. `rule` is the target's: hold the weights in the `base` dtype, in the `file`'s, or in the
    `narrower` of the two.
    """
    check_choice("precision", precision, PRECISIONS)
    if precision == "bf16":
        return Numerics(compute=torch.bfloat16)
    if precision == "fp32" or base is None or file_dtype is None:
        return Numerics(is_fast=precision == "fast")
    use_base = rule == "base" or (rule == "narrower" and file_dtype.itemsize > base.itemsize)
    wanted = (base if use_base else file_dtype, base, torch.float16)
    return Numerics(next(dtype for dtype in wanted if dtype not in uncastable), is_fast=precision == "fast")


def cast(weight: torch.Tensor, dtype: torch.dtype | None, storage: torch.dtype | None) -> torch.Tensor:
    """Give float32 values that came from a file in `dtype` the rounding of the storage dtype, in place."""
    return weight.copy_(weight.to(storage)) if rounds(dtype, storage) else weight


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device's memory ran out."""
    text = str(error).lower()
    signs = ("out of memory", "alloc_failed", "out_of_device_memory", "not enough gpu video memory")
    return isinstance(error, torch.cuda.OutOfMemoryError) or any(sign in text for sign in signs)


def empty_device_cache(device: torch.device) -> None:
    """Give freed device memory back to the driver. torch keeps it otherwise, where other programs cannot use it."""
    if device.type in ("cuda", "xpu", "mps"):
        with suppress(RuntimeError):  # a device in a state of error
            getattr(torch, device.type).empty_cache()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off, if it is on. Naming a device that lacks it, such as DirectML, would assert."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def _set(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    if before == value:
        yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32 and bf16 inside float32 products. Other packs and training scripts turn those on."""
    with ExitStack() as stack:
        stack.enter_context(without_autocast(device))
        stack.enter_context(without_autocast(CPU))
        try:
            stack.enter_context(_set(torch.backends.cuda.matmul, "allow_tf32", False))
        except RuntimeError:  # torch 2.9 added a second setting, and refuses the first once the second is used
            stack.enter_context(_set(torch.backends.cuda.matmul, "fp32_precision", "ieee"))
        on_cpu = getattr(torch.backends.mkldnn, "matmul", None)
        if getattr(on_cpu, "fp32_precision", None) in ("tf32", "bf16"):
            stack.enter_context(_set(on_cpu, "fp32_precision", "ieee"))
        yield


def copy_to(device: torch.device, values: torch.Tensor) -> torch.Tensor:
    """The values on the device. Only CUDA is not waited for: MPS would read them later, when they may be gone."""
    return values.to(device, non_blocking=device.type in ("cuda", "meta"))  # meta stands in for CUDA in benchmarks


def release_freed_memory() -> None:
    """Give freed memory back to the system. glibc keeps it otherwise, hundreds of MiB after a long prompt."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
