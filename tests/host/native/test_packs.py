"""Other packs' encode nodes give the same result on our CLIP as on stock's."""

import os
from functools import cache
from pathlib import Path

import pytest

from comfy_host import add_nodes
from support.parity import SD3, WEIGHTED, both, compare, encode, lora, node

PACKS = Path(os.environ.get("COMFYUI_PACKS", Path.home() / "comfy-packs"))
FILES = {"sd15": ("l",), "sdxl": ("l", "g"), "sdxl_refiner": ("g",), "sd3": SD3, "flux": ("l", "t5")}


def needs(pack):
    return pytest.mark.skipif(not (PACKS / pack).is_dir(), reason=f"no {pack} in COMFYUI_PACKS or ~/comfy-packs")


@cache
def add_pack(pack):
    add_nodes(PACKS / pack)


@needs("comfyui-prompt-control")
@pytest.mark.parametrize("target", ["sd15", "sdxl", "sd3", "flux"])
def test_prompt_control(new_comfy, shallow, target):
    add_pack("comfyui-prompt-control")
    clips = both(shallow, target, FILES[target])
    styles = [f"STYLE({style}) {WEIGHTED}" for style in ("A1111", "compel", "comfy++", "down_weight", "perp, mean")]
    cutoff = ["a red fox, blue sky CUT(red fox, red)"] if target in ("sd15", "sdxl") else []
    prompts = [*styles, *cutoff, "a fox BREAK a (dog:1.2) AND snow :0.5", "TE_WEIGHT(l=0.5) a fox"]
    for prompt in prompts:
        compare(clips, node("PCTextEncode", text=prompt))
    compare(clips, encode)


@needs("ComfyUI_ADV_CLIP_emb")
@pytest.mark.parametrize("target", ["sd15", "sdxl", "sdxl_refiner"])
def test_adv_clip_emb(comfy, shallow, target):
    add_pack("ComfyUI_ADV_CLIP_emb")
    clips = [lora(shallow.lora())(clip) for clip in both(shallow, target, FILES[target])]
    for mode in ("comfy", "A1111", "compel", "comfy++", "down_weight"):
        options = {"token_normalization": "mean", "weight_interpretation": mode}
        compare(clips, node("BNK_CLIPTextEncodeAdvanced", text="a (red:1.3) fox, (snow:0.6)", **options))
