"""Stock is the floor: which failures of ours give way to it, and what the node then says."""

import sys
from collections.abc import Callable
from typing import Any

from ...errors import FinalError, TriptychError, is_interrupt, quoted
from ...notices import log, notify
from ..replacing import replaced

_NOT_SCALES = ("weight", "bias", "scale_input", "input_scale")


def is_final(error: Exception) -> bool:
    """Whether it ends the run, with no lower step tried."""
    return isinstance(error, FinalError) or is_interrupt(error)


def cause_of(error: Exception) -> str:
    """The error as a part of a notice. One that we did not foresee goes into the log with its traceback."""
    if isinstance(error, TriptychError):
        return str(error).rstrip(".")
    log.info("Triptych: this made it step down.", exc_info=error)
    return f"{type(error).__name__} {quoted(error, 160)}"


def _ignores_scales(tensors: dict[str, Any], unused: list[str]) -> bool:
    for stem, _, leaf in (key.rpartition(".") for key in unused):
        weight = tensors.get(f"{stem}.weight")
        if leaf not in _NOT_SCALES and weight is not None and weight.itemsize == 1 and f"{stem}.weight" not in unused:
            return True
    return False


def stock_instead(load: Callable[[], Any], failure: Exception) -> Any:
    """The CLIP of stock's own loader, after ours has failed. Our error stands if stock misreads the files too."""
    if is_final(failure):
        raise failure
    clip_class = sys.modules["comfy.sd"].CLIP
    load_sd = getattr(clip_class, "load_sd", None)
    passed_over: list[bool] = []  # for each file
    wrong: list[bool] = []

    def watched(clip: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(tensors)
        report = load_sd(clip, tensors, *args, **kwargs)  # type: ignore[misc]
        unused = list(report[1]) if isinstance(report, tuple) and len(report) == 2 else []
        passed_over.append(len(unused) >= len(given))
        wrong.append(_ignores_scales(given, unused))
        return report

    is_about_the_files = isinstance(failure, TriptychError)
    try:
        with replaced(clip_class, "load_sd", watched):
            clip = load()
    except Exception as error:
        if is_about_the_files and not is_final(error):
            raise failure from error
        raise
    if any(wrong) or (any(passed_over) and (is_about_the_files or all(passed_over))):
        raise failure
    notify(f"ComfyUI's own loader runs this encoder, with no streaming and no cache: {cause_of(failure)}.")
    return clip
