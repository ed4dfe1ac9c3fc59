"""Other packs' encode nodes give the same result on our CLIP as on stock's."""

import importlib.util
import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from comfy_host import add_nodes, run, stock_clip
from support.checks import assert_close
from support.parity import SD3, WEIGHTED, both, compare, encode, lora, node
from support.targets import CASES, label
from triptych import TriptychError, load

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


def module_of(pack, file):
    """One file of a pack, which is quicker to import than the whole."""
    spec = importlib.util.spec_from_file_location(f"{pack} {file}", PACKS / pack / file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@needs("ComfyUI-Easy-Use")
@pytest.mark.parametrize("target, files", [("sd3", ("l", "t5")), ("sd3", ("g", "t5")), ("sdxl", ("l", "g"))])
def test_easy_use(new_comfy, shallow, target, files):
    advanced_encode = module_of("ComfyUI-Easy-Use", "py/libs/adv_encode.py").advanced_encode
    with torch.inference_mode():
        compare(both(shallow, target, files), lambda clip: advanced_encode(clip, "a (red:1.3) fox", "none", "A1111"))


@pytest.mark.parametrize("target, files", [*CASES, ("sd3", SD3)], ids=label)
def test_every_target_passes_for_stocks_class(new_comfy, shallow, target, files):
    """Stock's own is a subclass for the files' dtypes, whose name ends in an underscore."""
    import comfy.sd

    with mock.patch.object(comfy.sd, "CLIP") as constructor:
        stock_clip(target, *map(shallow.name, files))
    stocks = next(kind for kind in constructor.call_args[0][0].clip.__mro__ if "<locals>" not in kind.__qualname__)
    ours = run(
        "TriptychCombine",
        target=target,
        **{load(shallow.path(key)).architecture.part: load(shallow.path(key)) for key in files},
    )[0]
    assert isinstance(ours.cond_stage_model, stocks) and type(ours.cond_stage_model).__name__ == stocks.__name__


@needs("Vector_Sculptor_ComfyUI")
@pytest.mark.parametrize("target", ["sd15", "sdxl"])
def test_vector_sculptor(new_comfy, shallow, target):
    add_pack("Vector_Sculptor_ComfyUI")
    options = {"sculptor_intensity": 1.0, "sculptor_method": "forward", "token_normalization": "mean"}
    compare(both(shallow, target, FILES[target]), node("CLIP Vector Sculptor text encode", text="a fox", **options))


def test_other_ways_to_read_weights(comfy, shallow):
    ours, stock = (lora(shallow.lora())(clip) for clip in both(shallow, "sd15", ["l"]))
    with torch.inference_mode():
        for read in (
            lambda model: model.get_input_embeddings()(torch.tensor([[5, 320]])),
            lambda model: model.get_input_embeddings().weight[320].cpu(),
            lambda model: model.text_model.embeddings.position_embedding.weight.data.float(),
            lambda model: model.to("cpu").text_model.encoder.layers[0].self_attn.q_proj.weight + 0,
        ):
            assert_close(*(read(clip.load_model().model.clip_l.transformer) for clip in (ours, stock)), 1e-3)
        with pytest.raises(TriptychError, match="cannot do having its weights written to"):
            ours.cond_stage_model.clip_l.transformer.get_input_embeddings().weight.data[5] = 0
