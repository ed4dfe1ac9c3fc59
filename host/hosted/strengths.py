"""Triptych Encode's strength for each encoder, on stock's model classes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management as management
import torch

from ...engine.values import all_finite
from ...errors import PromptError
from ..compat import replaced
from .call import ENCODE
from .parts import encoders_of, part_of
from .snapshot import Interceptor


def _times(tensor: torch.Tensor | None, strength: float) -> torch.Tensor | None:
    if tensor is not None and not all_finite(tensor := tensor * strength):
        raise PromptError("A strength is so large that the result is infinite. Usual values lie near 1.")
    return tensor


def scaled_conditioning(conditioning: list[Any], strength: float) -> list[Any]:
    return [
        [_times(cond, strength), {**extras, "pooled_output": _times(extras.get("pooled_output"), strength)}]
        for cond, extras in conditioning
    ]


def _scaled(encode: Callable[..., Any], strength: float, *args: Any, **kwargs: Any) -> Any:
    hidden, pooled, *rest = encode(*args, **kwargs)
    return _times(hidden, strength), _times(pooled, strength), *rest


def _zeros(encoder: Any, is_clip: bool, has_rows: bool, chunks: list[list[Any]]) -> Any:
    """Stand in for a CLIP or T5 that is left out, without running it."""
    rows, width = sum(map(len, chunks)) if has_rows else 0, encoder.transformer.get_input_embeddings().weight.shape[1]
    hidden = torch.zeros(1, rows, width, dtype=torch.float32, device=management.intermediate_device())
    masks = [{"attention_mask": hidden.new_ones(1, rows, dtype=torch.int64)}] if encoder.return_attention_masks else []
    return hidden, hidden.new_zeros(1, width) if is_clip else None, *masks


@contextmanager
def scaled(root: torch.nn.Module, strengths: Mapping[str, float]) -> Iterator[None]:
    """Multiply the outputs of these encoders, which go by their modules' names. A strength of 0 leaves one out."""
    encoders = encoders_of(root) if strengths else {}
    used = {part_of(name).partition("_")[0] for name in encoders if strengths.get(name, 1)}  # of clip, t5 and llm
    with ExitStack() as stack:
        for name, strength in strengths.items():
            encoder, family = encoders[name], part_of(name).partition("_")[0]
            if strength == 0 and name in ("clip_l", "clip_g", "t5xxl"):
                # SD3 puts its CLIPs' rows and its T5's end to end, and runs with either alone.
                has_rows = family in used or not used or not type(root).__name__.startswith("SD3ClipModel")
                stand_in = Interceptor(_zeros, encoder, family == "clip", has_rows)
            else:
                stand_in = Interceptor(_scaled, getattr(encoder, ENCODE), strength)
            stack.enter_context(replaced(encoder, ENCODE, stand_in))
        yield
