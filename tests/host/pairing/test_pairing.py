"""A wrong encoder is named on its loader: against the type, and against the diffusion model that gets its rows."""

import re
import shutil
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

import comfy_host
import comfy_queue
import diffusion_headers
import triptych
from comfy_queue import kept, node
from support import ggufs, hosted
from triptych import TriptychError


@contextmanager
def files(shallow, *kinds):
    """Gives each kind's first file. They are the only text encoders that the user has."""
    import folder_paths

    from triptych.host.files import folders

    with ExitStack() as stack:
        names = [stack.enter_context(hosted.thin(kind))[1] for kind in kinds]
        listed = [name for some in names for name in some]
        stack.enter_context(mock.patch.object(folders, "encoder_names", return_value=listed))
        stack.enter_context(mock.patch.object(folder_paths, "get_filename_list", return_value=listed))
        stack.callback(shutil.rmtree, shallow.base / "models/diffusion_models", ignore_errors=True)
        yield [some[0] for some in names]


def with_our_nodes():
    import nodes

    return mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, triptych.NODE_CLASS_MAPPINGS)


def said(graph, loader="clip"):
    """The loader's notices, or its error after "Error: ". No pass may start."""
    from triptych.engine import runner

    with hosted.logged() as notices, mock.patch.object(runner, "place", None), with_our_nodes():
        try:
            comfy_host.run_in(graph, loader)
        except TriptychError as error:
            return f"Error: {error}"
    return " ".join(notices)


def ours(type, *names):
    return node("TriptychLoadCLIP", type=type, **dict(zip(("clip_name", "clip_name2"), names, strict=False)))


def sampled(shallow, loader, name="z_image_turbo.safetensors", **changes):
    """A text-to-image graph, with a LoRA and a patch on the way."""
    diffusion_headers.write(shallow.base / "models/diffusion_models" / name)
    graph = {
        "clip": loader,
        "unet": node("UNETLoader", unet_name=name, weight_dtype="default"),
        "lora": node("LoraLoader", model=["unet", 0], clip=["clip", 0], lora_name="a.safetensors"),
        "patch": node("ModelSamplingSD3", model=["lora", 0], shift=3.0),
        "yes": node("CLIPTextEncode", clip=["lora", 1], text="a fox"),
        "no": node("ConditioningZeroOut", conditioning=["yes", 0]),
        "7:sampler": node("KSampler", model=["patch", 0], positive=["yes", 0], negative=["no", 0]),  # in a subgraph
        "save": node("SaveLatent", samples=["7:sampler", 0]),
    }
    return graph | changes


def with_nodes():
    comfy_host.add_nodes("nodes_model_advanced", "nodes_logic", "nodes_custom_sampler")


def pack_node(returns, **inputs):
    declared = {"required": {name: (type,) for name, type in inputs.items()}}
    members = {"INPUT_TYPES": classmethod(lambda cls: declared), "RETURN_TYPES": returns, "FUNCTION": "run"}
    return type("Packs", (), {**members, "RELATIVE_PYTHON_MODULE": "custom_nodes.pack", "run": lambda self: None})


def test_the_table_agrees_with_comfyui(new_comfy):
    import comfy.supported_models

    from triptych.configs.pairings import PAIRINGS, TITLES

    assert {model.name for model in comfy.sd.TEModel} <= TITLES.keys()
    for name in {name for pairing in PAIRINGS for name in pairing.classes} - {"Flux2", "ACEStep15", "CogVideoX_T2V"}:
        kind = getattr(comfy.supported_models, name)
        if name not in ("LTXAV", "HiDream", "MiniMaxMusic3"):  # their checkpoints hold no encoder
            tokenizer = kind(dict(kind.unet_config)).clip_target({}).tokenizer.__name__
            assert tokenizer in [pairing.tokenizer for pairing in PAIRINGS if name in pairing.classes], name


def test_against_the_type(new_comfy, shallow):
    with files(shallow, "z_image", "krea2", "sd15", "anima", "mochi") as (qwen, vl, clip_l, small, t5):
        for loader, parts in (
            (ours("krea2", qwen), ("is Qwen3-4B, but type krea2 needs Qwen3-VL-4B", f"Choose {vl}", "lumina2 for Z-I")),
            (ours("wan", qwen), ("type wan needs UMT5-XXL", "Download umt5_xxl_fp8_e4m3fn_scaled.safetensors into")),
            (ours("lumina2", clip_l), ("is CLIP-L", f"{qwen} for Z-Image")),
            (ours("lumina2", small), ("is Qwen3-0.6B", f"{qwen} for Z-Image")),
            (ours("flux", t5), ("type flux needs CLIP-L and T5-XXL", f"Choose {clip_l}")),
            (ours("wan", t5), ("Error: ", "is T5-XXL, but type wan needs UMT5-XXL")),
        ):
            assert all(part in said({"clip": loader}) for part in parts), said({"clip": loader})
        for loader in (ours("ltxv", qwen), ours("ideogram4", vl), ours("stable_diffusion", small), ours("sd3", t5)):
            assert said({"clip": loader}) == ""


def test_wrong_pairs_in_the_two_file_loader(new_comfy, shallow):
    with files(shallow, "sd15", "sdxl_refiner", "mochi", "wan") as (clip_l, clip_g, t5, umt5), hosted.switch_on():
        for type, first, second, parts in (
            ("flux", clip_l, clip_g, ("is CLIP-G, but type flux needs CLIP-L and T5-XXL", t5, "sdxl for SDXL")),
            ("sdxl", clip_l, clip_l, ("Both files are CLIP-L, but type sdxl needs CLIP-L and CLIP-G", clip_g)),
            ("flux", clip_l, umt5, ("is UMT5-XXL, but type flux needs", f"Choose {t5}")),
            ("flux", t5, t5, ("Both files are T5-XXL", f"Choose {clip_l}")),
        ):
            stocks = node("DualCLIPLoader", clip_name1=first, clip_name2=second, type=type)
            for text in (said({"clip": stocks}), said({"clip": ours(type, first, second)})):
                assert text.startswith("Error: ") and all(part in text for part in parts), text
                assert ".weight" not in text and "not used" not in text


def test_against_the_diffusion_model(new_comfy, shallow):
    import nodes

    with_nodes()
    packs = {
        "Adapter": pack_node(("CONDITIONING",), conditioning="CONDITIONING"),
        "Patcher": pack_node(("MODEL",), model="MODEL"),
        "UnetLoaderGGUF": pack_node(("MODEL",), unet_name="COMBO"),
    }
    with (
        files(shallow, "z_image", "anima", "krea2") as (qwen, small, vl),
        mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, packs),
    ):
        wrong = ours("stable_diffusion", small)
        expected = (
            f"Choose {qwen}, then set type to lumina2. "
            f"z_image_turbo.safetensors is Z-Image, which needs Qwen3-4B (type lumina2), but {small} is Qwen3-0.6B."
        )
        assert said(sampled(shallow, wrong)) == f"Error: {expected}"
        with hosted.switch_on():
            stocks = node("CLIPLoader", clip_name=small, type="stable_diffusion")
            assert said(sampled(shallow, stocks)) == f"Error: {expected}"
        text = said(sampled(shallow, ours("flux2", qwen)))
        assert text.startswith("Error: Set type to lumina2. ") and text.endswith("does not work with type flux2.")
        klein = sampled(shallow, ours("flux2", qwen), "flux-2-klein-9b.safetensors")
        assert "flux-2-klein-9b.safetensors is Flux.2 Klein 9B, which needs Qwen3-8B" in said(klein)
        assert said(klein).startswith("Error: Download qwen_3_8b_fp8mixed.safetensors")

        # It may work: the rows have the right width, another pack has the model, or the sampler may never run.
        assert re.match("Triptych: .* z_image_turbo", said(sampled(shallow, ours("stable_diffusion", vl))))
        switched = node("ComfySwitchNode", switch=False, on_true=["7:sampler", 0], on_false=["7:sampler", 0])
        for changes in (
            {"patch": node("Patcher", model=["lora", 0])},
            {"either": switched, "save": node("SaveLatent", samples=["either", 0])},
            {"7:sampler": node("KSampler", model=["patch", 0], negative=["no", 0])},
        ):
            assert said(sampled(shallow, wrong, **changes)) == f"Triptych: {expected}"

        # There is nothing to say: stock ignores the type, a pack may adapt the rows, or the model is unknown.
        assert said(sampled(shallow, ours("qwen_image", qwen))) == ""
        adapted = {"rows": node("CLIPTextEncode", clip=["clip", 0]), "yes": node("Adapter", conditioning=["rows", 0])}
        assert said(sampled(shallow, wrong, **adapted)) == ""
        assert said(sampled(shallow, wrong, "absent.safetensors")) == ""
        (shallow.base / "models/diffusion_models/cut.safetensors").write_bytes(b"version https://git-lfs")
        assert said(sampled(shallow, wrong, "cut.safetensors")) == ""

        shapes = diffusion_headers.model_for("z_image")[1]
        tensors = {key: np.zeros(shape, np.float16) for key, shape in shapes.items()}
        ggufs.write(shallow.base / "models/diffusion_models/z.gguf", "lumina2", tensors)
        text = said(sampled(shallow, wrong, unet=node("UnetLoaderGGUF", unet_name="z.gguf")))
        assert text.startswith("Error: ") and "z.gguf is Z-Image" in text
        diffusion_headers.write(
            path := shallow.folder("checkpoints") / "sd_xl_base.safetensors", "model.diffusion_model."
        )
        text = said(sampled(shallow, wrong, unet=node("CheckpointLoaderSimple", ckpt_name=path.name)))
        path.unlink()
        assert re.match(r"Error: .* sd_xl_base.safetensors is SDXL, which needs CLIP-L and CLIP-G \(type sdxl\)", text)


def test_triptych_combine_is_checked_too(new_comfy, shallow):
    with_nodes()
    encoder = comfy_host.run("TriptychLoadClipL", name=shallow.name("l"))[0]
    graph = sampled(shallow, node("TriptychCombine", target="sd15"))
    with (
        with_our_nodes(),
        pytest.raises(TriptychError, match="Combine with target z_image.*is Z-Image, which needs Qwen3-4B"),
    ):
        comfy_host.run_in(graph, "clip", {"target": "sd15", "clip_l": encoder})


@pytest.mark.parametrize("switched", [False, True])
def test_the_loader_speaks_again_when_only_the_diffusion_model_changes(new_comfy, shallow, switched):
    with_nodes()
    with files(shallow, "anima") as (small,), comfy_queue.queue() as queue, hosted.switch_on():
        loader = (
            node("CLIPLoader", clip_name=small, type="stable_diffusion")
            if switched
            else ours("stable_diffusion", small)
        )
        names = ("anima.safetensors", "z_image.safetensors", "anima.safetensors")
        graphs = [kept(sampled(shallow, loader, name), "clip") for name in names]
        notices = [done.messages["clip"]["notices"] for done in queue.one_by_one(*graphs)]  # the sampler is not run
        assert ["is Z-Image" in str(one) for one in notices] == [False, True, False]
