"""Nodes that load and save one encoder."""

from typing import Any

from ..configs.recipes import PART_CHOICES
from ..host import actions
from ..host.files import fitting, folders
from .inputs import CATEGORY, ENCODER, OVERWRITE, PRECISION, Inputs, declare, device_choice, encoder_file


class _Loader:
    CATEGORY = CATEGORY
    FUNCTION = "load"
    RETURN_TYPES = (ENCODER,)
    RETURN_NAMES = ("encoder",)
    OUTPUT_TOOLTIPS = ("Connect to Triptych SD3 or Triptych Combine.",)
    MODEL: str | None = None

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        names = folders.encoder_names()
        start = fitting.first_choice(cls.MODEL, names)
        return {
            "required": {
                "name": encoder_file(names, start),
                "device": device_choice(),
                "precision": PRECISION,
            }
        }

    @classmethod
    def VALIDATE_INPUTS(cls, name: str, device: str) -> bool:
        """The page does not show a refusal made here, so these two are checked when the node runs."""
        return True

    @classmethod
    def IS_CHANGED(cls, name: str | None = None, part: str | None = None, **others: Any) -> object:
        return actions.encoder_identity(name, part, cls.MODEL)

    def load(self, name: str, device: str = "auto", precision: str = "auto", part: str = "auto") -> actions.Shown:
        return actions.load_encoder(name, device, precision, part, self.MODEL)


class TriptychLoadClipL(_Loader):
    TITLE = "Triptych Load CLIP-L"
    DESCRIPTION = "Loads CLIP-L or Long-CLIP from its own file or a checkpoint. Only the header is read."
    MODEL = "CLIP-L"


class TriptychLoadClipG(_Loader):
    TITLE = "Triptych Load CLIP-G"
    DESCRIPTION = "Loads CLIP-G from its own file or a checkpoint. Only the header is read."
    MODEL = "CLIP-G"


class TriptychLoadT5XXL(_Loader):
    TITLE = "Triptych Load T5-XXL"
    DESCRIPTION = "Loads T5-XXL in fp16, bf16, fp8 or GGUF, from its own file or a checkpoint. Only the header is read."
    MODEL = "T5-XXL"


class TriptychLoadEncoder(_Loader):
    TITLE = "Triptych Load Encoder"
    DESCRIPTION = "Loads any CLIP, T5, mT5, UMT5, Llama, Qwen or Falcon, recognised by its content."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        part = declare(
            ["auto", *PART_CHOICES],
            "Which encoder to take from a file that holds several. clip_l:2 is its second CLIP-L.",
        )
        return {"required": {**super().INPUT_TYPES()["required"], "part": part}}


class TriptychSaveEncoder:
    TITLE = "Triptych Save Encoder"
    DESCRIPTION = "Saves an encoder in another format or precision, in output/clip, where the loaders find it."
    CATEGORY = CATEGORY
    FUNCTION = "save"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "encoder": declare(ENCODER, "From a Triptych loader."),
                "name": declare("STRING", "The new file's name, without its extension.", "encoder"),
                "format": declare(actions.FORMATS, "ComfyUI's own loaders read the safetensors formats."),
                "shard_gb": declare("FLOAT", "Split into files of this size; 0 is one file.", 0.0, min=0.0, step=0.5),
                "overwrite": OVERWRITE,
            }
        }

    @classmethod
    def IS_CHANGED(cls, name: str | None = None, format: str | None = None, **others: Any) -> object:
        return actions.saved_encoder_identity(name, format)

    def save(self, encoder: Any, name: str, format: str, shard_gb: float = 0, overwrite: bool = False) -> actions.Shown:
        return actions.save_encoder(encoder, name, format, shard_gb, overwrite)
