"""The class of the model that stock builds for each target. Packs tell models apart by it, or by its name."""

import sys
from functools import cache
from typing import Any

_CLASSES = {
    "sd15": "comfy.sd1_clip.SD1ClipModel",
    "sdxl": "comfy.sdxl_clip.SDXLClipModel",
    "sdxl_refiner": "comfy.sdxl_clip.SDXLRefinerClipModel",
    "sd3": "comfy.text_encoders.sd3_clip.SD3ClipModel",
    "flux": "comfy.text_encoders.flux.FluxClipModel",
    "chroma": "comfy.text_encoders.pixart_t5.PixArtT5XXL",
    "pixart": "comfy.text_encoders.pixart_t5.PixArtT5XXL",
    "mochi": "comfy.text_encoders.genmo.MochiT5XXL",
    "ltxv": "comfy.text_encoders.genmo.MochiT5XXL",
    "wan": "comfy.text_encoders.wan.WanT5Model",
    "hunyuan_video": "comfy.text_encoders.hunyuan_video.HunyuanVideoClipModel",
    "hidream": "comfy.text_encoders.hidream.HiDreamTEModel",
    "qwen_image": "comfy.text_encoders.qwen_image.QwenImageTEModel",
    "z_image": "comfy.text_encoders.z_image.ZImageTEModel",
    "flux2_klein": "comfy.text_encoders.flux.Flux2TEModel",
    "anima": "comfy.text_encoders.anima.AnimaTEModel",
    "krea2": "comfy.text_encoders.krea2.Krea2TEModel",
}


@cache
def passing_for_stock(ours: type, target: str) -> Any:
    """Return a subclass of ours that is stock's class too, under its name, if this ComfyUI has the target."""
    module, _, name = _CLASSES.get(target, "").rpartition(".")
    stocks = getattr(sys.modules.get(module), name, None)  # comfy.sd has imported all that there are
    return ours if stocks is None else type(name, (ours, stocks), {"__module__": ours.__module__})
