"""Checks a hosted model's result for NaN, and names the cause: a missing weight, or a damaged block."""

import re
from typing import Any

from ...engine.values import Total, all_finite, tensors_in
from ...errors import FinalError, NotFiniteError, TriptychError, clip_skip_advice
from .streaming.skeleton import Skeleton

_WITH_UNUSED_POOLED = ("SD1ClipModel", "SD2ClipModel")  # their diffusion models never read it
_UNUSED_PROJECTIONS = tuple(f"clip_{size}.transformer.text_projection.weight" for size in "lh")
_SKIPPABLE = re.compile(r"(?P<blocks>clip_[lh]\.transformer\.text_model\.encoder\.layers)\.(?P<block>\d+)\.")


def may_skip_blocks(skeleton: Skeleton) -> bool:
    """Return whether a clip skip would leave damaged blocks wholly out, and the file is what damaged them."""
    is_patched = skeleton.streaming.patches is not None
    return type(skeleton.root).__name__ in (*_WITH_UNUSED_POOLED, "SDXLClipModel") and not is_patched


def check_result(skeleton: Skeleton, result: Any, stages: dict[str, Total], generated: bool, final: bool) -> None:
    """Raise for NaN. Generation picks a token from NaN as from numbers, so there no missing weight may be read.

    `stages` has a sum of each layer's output, where the pass was streamed. With `final`, no fallback is tried.
    """
    if type(skeleton.root).__name__ in _WITH_UNUSED_POOLED and isinstance(result, tuple):
        result = result[0]
    streaming, may_skip = skeleton.streaming, may_skip_blocks(skeleton)
    missing, finite = streaming.missing, all(all_finite(tensor) for tensor in tensors_in(result))
    suspects = [key for key in missing.read or missing.shapes if not (may_skip and key in _UNUSED_PROJECTIONS)]
    if (generated and missing.read) or (not finite and suspects and (missing.read or not stages)):
        raise missing.error()
    try:
        if generated or not finite:
            skeleton.runner.check_finite(stages, result, streaming.patches is not None)
    except NotFiniteError as error:
        if (found := _SKIPPABLE.match(error.stage)) and int(found["block"]) and may_skip:
            depth = len(skeleton.root.get_submodule(found["blocks"]))
            raise FinalError(clip_skip_advice(streaming.source.label, int(found["block"]), depth)) from None
        raise (FinalError if final else TriptychError)(str(error)) from None
