"""When Triptych cannot build a model, stock's own loader does, unless stock would misread the files."""

from collections.abc import Callable
from typing import Any

from ...errors import TriptychError, is_final
from ...notices import cause_of, notify
from ..clip.protocols import Clip
from ..compat import watching_loads

AS_STOCK = "Runs as stock does"
_NOT_SCALES = ("weight", "bias", "scale_input", "input_scale")


def ignores_scales(tensors: dict[str, Any], unused: list[str]) -> bool:
    """Return whether stock has loaded a quantised weight of this state dict, and left its scale unused."""
    for stem, _, leaf in (key.rpartition(".") for key in unused):
        weight = tensors.get(f"{stem}.weight")
        if leaf not in _NOT_SCALES and weight is not None and weight.itemsize == 1 and f"{stem}.weight" not in unused:
            return True
    return False


class _RefusingTokenizer:
    """Stands in a CLIP that would give wrong results, so that the error comes only if a node uses that CLIP."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self._error


def stock_instead(load: Callable[[], Clip], failure: Exception, may_be_unused: bool = False) -> Clip:
    """Return the CLIP of stock's own loader, after ours has failed. A checkpoint's CLIP `may_be_unused`."""
    if is_final(failure):
        raise failure
    is_about_the_files = isinstance(failure, TriptychError)
    try:
        with watching_loads() as loads:
            clip = load()
    except Exception as error:
        if is_about_the_files and not is_final(error):
            raise failure from error
        raise
    passed_over = [len(unused) >= len(given) for given, unused in loads]
    is_empty = any(passed_over) and (is_about_the_files or all(passed_over))
    if not is_empty and not any(ignores_scales(*one) for one in loads):
        notify(f"ComfyUI's own loader runs this encoder, with no streaming and no cache: {cause_of(failure)}.")
    elif may_be_unused:
        clip.tokenizer = _RefusingTokenizer(failure)
    else:
        raise failure
    return clip
