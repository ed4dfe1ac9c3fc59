"""The node that takes the place of any of stock's text-encoder loaders."""

from typing import Any

from ..host import actions
from ..host.files import fitting, folders
from ..host.hosted import load
from ..notices import gathering
from .inputs import CATEGORY, PRECISION, Inputs, declare, device_choice, encoder_file

_FILES = ("clip_name", "clip_name2", "clip_name3", "clip_name4")


def _call(inputs: dict[str, Any]) -> load.LoaderCall:
    options = (inputs.get(name) or "auto" for name in ("device", "precision", "weights"))
    return load.call_for([inputs.get(name) for name in _FILES], inputs.get("type") or "", *options)


class TriptychLoadCLIP:
    TITLE = "Triptych Load CLIP"
    DESCRIPTION = (
        "Loads any text encoder that ComfyUI knows, from one to four files, in place of ComfyUI's own loaders."
    )
    CATEGORY = CATEGORY
    FUNCTION = "load"
    RETURN_TYPES = ("CLIP",)
    OUTPUT_TOOLTIPS = ("Works wherever the CLIP of ComfyUI's own loaders does.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        names = folders.encoder_names()
        own_files = [name for name in names if ":" not in name]
        start = fitting.first_choice("CLIP-L", own_files) or fitting.first_choice(None, own_files)  # type starts on SD
        another = declare([load.NO_FILE, *names], "Another file, for a model that has several encoders.")
        return {
            "required": {
                "clip_name": encoder_file(names, start),
                "type": declare(load.types(), "The model that will use it, as in ComfyUI's own loaders."),
            },
            "optional": {
                **dict.fromkeys(_FILES[1:], another),
                "device": device_choice(),
                "precision": PRECISION,
                "weights": declare(
                    load.WEIGHTS,
                    "streamed: read from the file as they are needed, which takes little memory. "
                    "stock: held by ComfyUI. auto: streamed on a CPU, and held by ComfyUI on a GPU.",
                ),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(
        cls, clip_name: Any, clip_name2: Any = None, clip_name3: Any = None, clip_name4: Any = None, device: Any = None
    ) -> bool:
        """The page does not show a refusal made here, so these are checked when the node runs."""
        return True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> object:
        return actions.or_changed(
            lambda: (load.identity(inputs, lambda: _call(inputs)), load.running_models_identity())
        )

    def load(self, **inputs: Any) -> actions.Shown:
        with gathering() as notices:
            clip, lines = load.load(_call(inputs))
        return actions.shown(lines, clip, notices=notices)
