"""Load Checkpoint under the switch: stock loads the model and the VAE, and the CLIP is a hosted one."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..clip.protocols import Clip
from ..ui import settings
from .fallback import AS_STOCK, stock_instead
from .load import checked_clip

_CLIP = 1  # among the results of stock's function, and among the node's outputs
_ONLY_THE_CLIP = {"output_model": False, "output_vae": False, "output_clipvision": False, "output_clip": True}


def _clip_loader(load: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """Return stock's function for checkpoints, in the form of its `load_clip`."""
    takes = inspect.signature(load).parameters

    def load_clip(paths: Sequence[str], model_options: Any = None, disable_dynamic: bool = False) -> Any:
        options = {"te_model_options": {**arguments.get("te_model_options", {}), **(model_options or {})}}
        dynamic = {"disable_dynamic": disable_dynamic} if "disable_dynamic" in takes else {}
        return load(paths[0], **{**arguments, **_ONLY_THE_CLIP, **options, **dynamic})[_CLIP]

    return load_clip


def _hosted_clip(load_clip: Callable[..., Any], path: str) -> tuple[Clip | None, list[str]]:
    """Return the CLIP and the lines of its report. There are no lines if the file holds no encoder that we know."""
    try:
        from .files.opening import open_checkpoint
        from .request import LoadRequest

        if (file := open_checkpoint(Path(path))) is None:
            return None, []
        return checked_clip(LoadRequest((file,), "checkpoint", load_clip, {}, **settings.switch_options()))
    except Exception as error:
        failure = error
    return stock_instead(lambda: load_clip([path]), failure, may_be_unused=True), [AS_STOCK]


def load_checkpoint(lines: list[str], load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for stock's `load_checkpoint_guess_config`, which is `load`. The report is added to `lines`."""
    takes = inspect.signature(load).parameters
    arguments = dict(zip(takes, args, strict=False)) | kwargs
    path = arguments.pop("ckpt_path", None)
    if (
        path is None
        or not arguments.get("output_clip", True)
        or not {*_ONLY_THE_CLIP, "te_model_options"} <= takes.keys()
    ):
        return load(*args, **kwargs)
    clip, report = _hosted_clip(_clip_loader(load, arguments), path)
    if not report:
        lines.append("Left to ComfyUI: Triptych finds no text encoder in this checkpoint")
        return load(*args, **kwargs)
    results = list(load(path, **{**arguments, "output_clip": False}))
    results[_CLIP] = clip
    lines += report
    return tuple(results)
