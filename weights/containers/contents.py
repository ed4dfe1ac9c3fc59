"""What every container's reader returns, what every writer takes, and the limits that they share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from ...errors import FinalError, TriptychError, quoted
from ..tensors import DTYPES, TensorRef

MAX_HEADER = 64 << 20
MAX_TENSORS = 100_000
MAX_NESTING = 32
MAX_DIMS = 8


@dataclass
class Contents:
    format: str
    tensors: dict[str, TensorRef]
    header_size: int
    metadata: dict[str, Any] = field(default_factory=dict)
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class PendingTensor:
    """A tensor to be written. Its bytes are made piece by piece, when they are asked for."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    pieces: Callable[[], Iterable[bytes]]


def damaged(path: Path, what: str) -> TriptychError:
    return TriptychError(f"Download the file again. {path.name} is damaged: {what}.")


def cut_off(path: Path, expected: int | None, actual: int, exact: bool = True) -> TriptychError:
    should = f"should have {'' if exact else 'at least '}{expected:,} bytes" if expected else "should be longer"
    return TriptychError(f"Download the file again. {path.name} is cut off: it {should}, but has {actual:,} bytes.")


def ends_in_zeros(path: Path) -> FinalError:
    return FinalError(
        f"Let the download finish, or download it again. {path.name} has its full size but ends in zeros, like a "
        "download that did not finish."
    )


def past_limit(path: Path, what: str, limit: int) -> TriptychError:
    return TriptychError(f"{path.name} is damaged or is no model file: it is past the limit of {limit:,} {what}.")


def checked_shape(path: Path, name: str, shape: Sequence[object]) -> tuple[int, ...]:
    dims = tuple(dim for dim in shape if type(dim) is int and 0 <= dim < 1 << 40)
    if len(dims) != len(shape) or len(dims) > MAX_DIMS:
        raise damaged(path, f"tensor {quoted(name)} has an impossible shape")
    return dims


def check_size(name: str, stored: TensorRef) -> None:
    if stored.dtype in DTYPES and prod(stored.shape) * DTYPES[stored.dtype].itemsize != stored.size:
        raise damaged(stored.path, f"the size of tensor {quoted(name)} does not match its shape")


def check_extents(path: Path, tensors: Iterable[TensorRef], file_size: int) -> None:
    end = 0
    for offset, size in sorted(extent for stored in tensors for extent in stored.extents if extent[1]):
        if offset < end:
            raise damaged(path, "its tensors overlap")
        end = offset + size
    if end > file_size:
        raise cut_off(path, end, file_size)
