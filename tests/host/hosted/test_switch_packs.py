"""Five popular packs, installed together: their nodes that touch a CLIP give the same with the switch on as off."""

import asyncio
import io
from contextlib import closing, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from test_changed_hosts import RECENT
from test_packs import PACKS

import hosted_kinds
import kind_parity
from comfy_host import add_nodes, run
from support import hosted
from support.inside import Inside
from support.parity import WEIGHTED, encode

NAMES = ("ComfyUI_smZNodes", "comfyui-prompt-control", "rgthree-comfy", "ComfyUI-KJNodes", "ComfyUI-ppm")
SIZES = dict.fromkeys(("width", "height", "crop_w", "crop_h", "target_width", "target_height"), 512)
PROMPT = f"{WEIGHTED} BREAK [a dog:a cat:0.5]"


def install():
    import comfy.ldm.cosmos.predict2 as predict2
    import server
    import transformers

    del transformers.CLIPTokenizer.from_pretrained  # the tests' shared tokenizers, which smZNodes would change twice
    vars(predict2).setdefault("apply_rotary_pos_emb", None)  # some versions of ppm import it, for Anima's sampling
    server.PromptServer(asyncio.new_event_loop())  # the packs add their routes to it; it never listens
    add_nodes("nodes_latent")  # before rgthree, which imports it in an order that only a whole ComfyUI allows
    with redirect_stdout(io.StringIO()):  # rgthree prints an emoji, which Windows' code page lacks
        add_nodes(*(PACKS / name for name in NAMES))


def tiny_model():
    """A MODEL with no weights, of the class that SD 1.5 has."""
    from comfy.model_base import BaseModel
    from comfy.model_patcher import ModelPatcher

    model = object.__new__(BaseModel)
    torch.nn.Module.__init__(model)
    model.diffusion_model, model.model_config = torch.nn.Identity(), SimpleNamespace(unet_config={})
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def smz(clip, lora):
    options = {"mean_normalization": True, "multi_conditioning": True, "use_old_emphasis_implementation": False}
    options |= {"with_SDXL": False, "ascore": 6.0, "text_g": "", "text_l": "", "smZ_steps": 4, **SIZES}
    parsers = ("comfy", "comfy++", "A1111", "full", "compel", "fixed attention")
    results = [run("smZ CLIPTextEncode", clip=clip, text=PROMPT, parser=parser, **options)[0] for parser in parsers]
    kept = ("pooled_output", "start_percent", "end_percent")  # the rest are the pack's own objects
    return [[(cond, [extras.get(name) for name in kept]) for cond, extras in result] for result in results]


def prompt_control(clip, lora):
    prompts = (f"STYLE(A1111) {WEIGHTED}", f"STYLE(compel) {WEIGHTED}", "a fox BREAK a (dog:1.2) AND snow :0.5")
    return [run("PCTextEncode", clip=clip, text=prompt)[0] for prompt in prompts]


def rgthree(clip, lora):
    model, row = tiny_model(), {"on": True, "lora": lora, "strength": 0.7}
    stack = {f"{name}_0{n}": value for n in (1, 2, 3, 4) for name, value in (("lora", lora), ("strength", 0.2))}
    results = [
        run("Power Prompt (rgthree)", prompt=f"{WEIGHTED} <lora:{lora}:0.5>", opt_model=model, opt_clip=clip)[0],
        run("Power Prompt - Simple (rgthree)", prompt=WEIGHTED, opt_clip=clip)[0],
        encode(run("Power Lora Loader (rgthree)", model=model, clip=clip, lora_1=row)[1]),
        encode(run("Lora Loader Stack (rgthree)", model=model, clip=clip, **stack)[1]),
    ]
    if hasattr(clip.cond_stage_model, "clip_g"):
        texts = {"prompt_g": "a fox", "prompt_l": "snow", "opt_clip_width": 512, "opt_clip_height": 512}
        results.append(run("SDXL Power Prompt - Positive (rgthree)", opt_clip=clip, **texts)[0])
    return results


def kjnodes(clip, lora):
    import folder_paths
    import matplotlib.pyplot  # noqa: F401 (the pack counts on another to have imported it)

    boxes = {"coordinates": '[{"x": 64, "y": 64}, {"x": 70, "y": 64}]', "text": "a fox", "width": 64, "height": 64}
    boxes |= {"latents": {"samples": torch.zeros(2, 4, 16, 16)}, "conditioning_to": encode(clip)}
    placed = run("GLIGENTextBoxApplyBatchCoords", clip=clip, gligen_textbox_model="boxes", **boxes)[0]
    patched = kind_parity.take(hosted_kinds.KINDS["sd15"], clip, kind_parity.Step(change="lora"), lora)[1]
    options = {"rank": 2, "lora_type": "full", "algorithm": "svd_linalg", "lowrank_iters": 1, "output_dtype": "fp32"}
    options |= {"bias_diff": False, "adaptive_param": 0.1, "clamp_quantile": False, "filename_prefix": "kj/lora"}
    kind_parity.release()  # stock would else take the patched weights for the originals
    run("LoraExtractKJ", finetuned=patched, original=clip, **options)
    (path,) = Path(folder_paths.get_output_directory(), "kj").iterdir()
    extracted = {key: one.clone() for key, one in load_file(path).items() if "layers.0." in key}
    path.unlink()
    return placed, extracted, run("Krea2PromptWeight", clip=clip, model=tiny_model(), text="a fox", strength=1.0)[1]


def ppm(clip, lora):
    negative = run("CLIPNegPip", model=tiny_model(), clip=clip)[1]
    return [
        encode(negative),
        run("CLIPTextEncodeBREAK", clip=clip, text="a fox BREAK in (snow:1.2)")[0],
        run("CLIPTextEncodeInvertWeights", clip=clip, text=WEIGHTED, invert_special_tokens=True)[0],
        list(run("CLIPTokenCounter", clip=clip, text=PROMPT)),
        encode(run("CLIPAttentionSelector", clip=clip, attention="optimized")[0]),
    ]


def compare_inside(name):
    with hosted.thin(name) as (kind, names):
        lora = kind_parity.write_lora(kind, hosted_kinds.stock(kind, names))
        plain = encode(hosted_kinds.stock(kind, names))
        for pack in (smz, prompt_control, rgthree, kjnodes, ppm):
            with torch.inference_mode(), hosted.logged() as notices:
                expected = pack(hosted_kinds.stock(kind, names), lora)
                result = pack(ours := hosted.switched(kind, names), lora)
            assert kind_parity.error(result, expected) <= kind_parity.LIMIT, pack.__name__
            assert not [notice for notice in notices if "ComfyUI" in notice], notices  # it never stepped down
            for _ in range(2):  # and the pack has left the cache on
                assert kind_parity.error(encode(ours), plain) <= kind_parity.LIMIT
            assert (ours.stats.passes, ours.stats.notices) == (0, []), (pack.__name__, ours.stats.notices)


@pytest.mark.skipif(not RECENT, reason="no ComfyUI 0.33.0 in COMFYUI_PATH or under ~/comfy")
@pytest.mark.skipif(not all((PACKS / name).is_dir() for name in NAMES), reason=f"needs {NAMES} in ~/comfy-packs")
def test_five_packs(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    calls = [("install", {}), *(("compare_inside", {"name": name}) for name in ("sd15", "sdxl"))]
    with closing(Inside(RECENT[0], tmp_path)) as inside:  # a process of its own, since the packs change ComfyUI
        for function, arguments in calls:
            if failure := inside.call(__name__, function, arguments):
                pytest.fail(failure, pytrace=False)
