"""What other programs compute for a target, as changes to ComfyUI's recipe. docs/targets.md has them as a table."""

from dataclasses import replace
from typing import Any

from .recipes import RECIPES, Recipe

Changes = dict[str, Any]

# They all call a transformers tokenizer, cut what is too long, and read brackets as text.
_EVERY_SLOT: Changes = {"transformers_rules": True, "storage": "file", "own_turns": (), "empty_has_end": True}
_CLIP: Changes = {"chunks": 1}
_DIFFUSERS_G: Changes = {**_CLIP, "pad_text": "!"}
_KOHYA_CLIP: Changes = {**_CLIP, "cleaning": "ftfy"}  # CLIPTokenizer does that in the transformers that it pins
_QWEN_IMAGE: Changes = {"limit": 1024, "crop_rows": 34}
_Z_IMAGE: Changes = {"limit": 512}


def _rows(count: int) -> Changes:
    return {"min_length": count, "limit": count}


def _changed(target: str, *changes: Changes, **more: Any) -> Recipe:
    """`changes` are in the order of the recipe's slots."""

    def change(recipe: Recipe) -> Recipe:
        slots = tuple(replace(slot, **_EVERY_SLOT, **own) for slot, own in zip(recipe.slots, changes, strict=True))
        alternatives = tuple(map(change, recipe.alternatives))
        return replace(recipe, slots=slots, alternatives=alternatives, syntax="plain", advised_rows=None, **more)

    return change(RECIPES[target])


_DIFFUSERS = (
    _changed("sd15", _CLIP),
    _changed("sdxl", _CLIP, _DIFFUSERS_G),
    _changed("sdxl_refiner", _DIFFUSERS_G),
    _changed("sd3", {**_CLIP, "pooled": "projected"}, _DIFFUSERS_G, _rows(256)),
    _changed("flux", _CLIP, _rows(512)),
    _changed("chroma", {**_rows(512), "masked": True, "mask_output": "always", "open_pads": 1}),
    _changed("mochi", _rows(256)),
    _changed("wan", {**_rows(512), "cleaning": "wan"}),
    _changed("qwen_image", _QWEN_IMAGE),
    _changed("z_image", _Z_IMAGE),
    _changed("flux2_klein", _rows(512)),
    _changed("krea2", {"limit": 512, "crop_rows": 34, "keeps_template_end": True}),
)
_SD_SCRIPTS = (
    _changed("sdxl", {**_KOHYA_CLIP, "windows": True}, {**_KOHYA_CLIP, "windows": True}),
    _changed(
        "sd3",
        {**_KOHYA_CLIP, "pooled": "projected", "projection_is_optional": True},
        _KOHYA_CLIP,
        _rows(256),
        optional=False,
    ),
    _changed("flux", _KOHYA_CLIP, _rows(512)),
)
_MUSUBI = (
    _changed("wan", {"min_length": 1, "limit": 512, "zero_padding": False, "cleaning": "wan"}),
    _changed("qwen_image", _QWEN_IMAGE),
    _changed("z_image", _Z_IMAGE),
)

CONVENTIONS: dict[str, dict[str, Recipe]] = {
    "comfy": RECIPES,
    "diffusers": {recipe.name: recipe for recipe in _DIFFUSERS},
    "sd-scripts": {recipe.name: recipe for recipe in _SD_SCRIPTS},
    "musubi": {recipe.name: recipe for recipe in _MUSUBI},
}
