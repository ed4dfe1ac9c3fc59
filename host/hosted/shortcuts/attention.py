"""Attention for a few rows at a time. On a CPU stock holds the scores of all pairs: 1.6 GiB for 3,000 tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

Attention = Callable[..., torch.Tensor]


def _in_slices(attend: Attention, height: int, q: torch.Tensor, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
    has_every_row = mask is not None and mask.ndim > 1 and mask.shape[-2] == q.shape[2]
    if not has_every_row or not kwargs.get("skip_reshape") or kwargs.get("skip_output_reshape"):
        return attend(q, *args, mask=mask, **kwargs)
    slices = zip(q.split(height, 2), mask.split(height, -2), strict=True)
    return torch.cat([attend(rows, *args, mask=own_mask, **kwargs) for rows, own_mask in slices], 1)


def _give_slices(height: int, block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    attend = kwargs.get("optimized_attention")
    if getattr(attend, "__name__", None) != "attention_basic":
        return None
    return args, {**kwargs, "optimized_attention": partial(_in_slices, attend, height)}  # type: ignore[arg-type]


@contextmanager
def in_slices(decoder: Any, rows: int, height: int) -> Iterator[None]:
    """Make the decoder's blocks call stock's own attention on slices of this height."""
    with ExitStack() as hooks:
        for block in decoder.layers if rows > height else ():
            hooks.callback(block.register_forward_pre_hook(partial(_give_slices, height), with_kwargs=True).remove)
        yield
