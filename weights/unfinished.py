"""Download managers make a file at its full size and then fill it, so one that was stopped ends in zeros."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from math import prod

from .containers.contents import ends_in_zeros
from .mapping import Files
from .tensors import DTYPES, TensorRef

_PROBE = 256  # so many zero bytes in a row are no accident among trained weights
_EMBEDDED_FILES = ("comfy_quant", "spiece_model", "tekken_model", "tokenizer_json")
_SPARE_ROWS = 1024  # a vocabulary is rounded up by less than this, and other matrices may end in pruned rows
_SPARE_PACKED_ROWS = 31  # nvfp4 and mxfp8 pad to whole blocks


def _final_zeros(stored: TensorRef, files: Files) -> int:
    """How many zero bytes the tensor ends in. A search by halves keeps this quick on gigabytes."""

    def is_zero(start: int) -> bool:
        return not stored.bytes(files, start, min(start + _PROBE, stored.size)).any()

    last_probe = max(stored.size - _PROBE, 0)
    if not is_zero(last_probe):
        return 0
    return stored.size - bisect_left(range(last_probe), True, key=is_zero)


def _is_padding(key: str, stored: TensorRef, zeros: int) -> bool:
    rows = prod(stored.shape[:-1])
    zero_rows, rest = divmod(zeros, max(stored.size // rows, 1))
    if key.endswith("weight_scale"):  # block scales are padded too, and then reordered
        return zeros <= 512
    spare = min(_SPARE_ROWS, max(rows // 8, 1))
    if stored.dtype in DTYPES and DTYPES[stored.dtype].itemsize == 1:
        spare = max(spare, _SPARE_PACKED_ROWS)
    return (
        rows > 1 and zero_rows <= spare and rest <= 16
    )  # the last values before the padding may have zero bytes of their own


def check_finished(tensors: Mapping[str, TensorRef], files: Files, needed: Collection[str]) -> None:
    """For the tensors of one file. Whole ones may be zero, as biases and unused projections are, unless `needed`."""
    mapped = [(key, stored) for key, stored in tensors.items() if stored.size and stored.loaded is None]
    for key, stored in sorted(mapped, key=lambda item: item[1].extents[-1], reverse=True):
        zeros = _final_zeros(stored, files)
        if zeros == stored.size:
            if (key in needed and zeros >= _PROBE) or key.endswith(_EMBEDDED_FILES):
                raise ends_in_zeros(stored.path)
        elif zeros and not _is_padding(key, stored, zeros):
            raise ends_in_zeros(stored.path)
        else:
            return
