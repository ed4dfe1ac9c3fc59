"""The files of tests/encoders/test_variants.py and tests/weights/test_other_quantisers.py, on every path in ComfyUI."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_hosted_files import GEMMA2, QWEN3VL, in_float32, resized

import hosted_kinds
import thin_checkpoints
import thin_models as m
from comfy_host import run
from hosted_kinds import KINDS, use
from support import hosted
from support import other_makers as makers
from support.checks import assert_close
from support.dynamic_vram import dynamic_vram
from support.hf_names import renamed
from support.parity import assert_same, encode
from support.shallow import randn
from triptych import TriptychError

QWEN3 = resized(m.QWEN3_06B, "llama.Qwen3_06BConfig", num_hidden_layers=2)
SMALL_T5 = m._t5("t5xxl_narrow", "t5_config_xxl.json", {"wi_1": (10240, 4096)})


def saved(folder, state, name="a.safetensors"):
    save_file({key: tensor.clone() for key, tensor in state.items()}, folder / name)
    return f"{folder.name}/{name}"


def every_way(kind, *names, stock_can_hold=True):
    """Triptych Load CLIP, streamed and held by ComfyUI if it can be, and stock's loader with the switch on."""
    for load in (partial(hosted_kinds.ours, weights="stock"), hosted_kinds.ours, hosted.switched):
        with hosted.logged() as logged:
            clip = load(kind, list(names))
        is_refused = isinstance(load, partial) and not stock_can_hold
        assert ["is streamed, not held by ComfyUI" in notice for notice in logged] == ([True] if is_refused else [])
        with mock.patch.dict(os.environ, TRIPTYCH_CACHE_DIR="off"):  # so that each computes its own result
            hosted.restart()
            yield clip


@contextmanager
def scratch(shallow):
    (folder := shallow.folder("text_encoders") / "variants").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("table", ["encoder.embed_tokens", "decoder.embed_tokens"])
def test_t5s_table_under_another_name(new_comfy, shallow, table):
    with in_float32(shallow, "chroma", SMALL_T5) as (kind, stock, state, folder):
        for clip in every_way(kind, saved(folder, renamed(state, {"shared": table}))):
            assert_same(use(kind, clip), use(kind, stock))


def test_t5s_table_in_a_checkpoint(new_comfy, shallow):
    with hosted.thin("sd3") as (kind, _):
        path = shallow.folder("checkpoints") / thin_checkpoints.write("sd3")
        expected = use(kind, run("CheckpointLoaderSimple", ckpt_name=path.name)[1])
        state = {key.replace("shared", "encoder.embed_tokens"): one for key, one in load_file(path).items()}
        save_file(state, other := path.with_stem("tied"))
        with hosted.switch_on():
            assert_same(use(kind, run("CheckpointLoaderSimple", ckpt_name=other.name)[1]), expected)
            assert_same(use(kind, hosted.load("sd3", f"checkpoints:{other.name}")), expected)
            with hosted.simulated_gpu([1 << 34]):
                clip = run("CheckpointLoaderSimple", ckpt_name=other.name)[1]
                assert_same(
                    use(kind, clip, text="a fox"),
                    use(kind, hosted.load("sd3", f"checkpoints:{path.name}"), text="a fox"),
                )
                assert clip.stats.weights == "stock"
        path.unlink()
        other.unlink()


def test_a_table_that_is_kept_as_the_output_layer(new_comfy, shallow):
    with in_float32(shallow, "lumina2", GEMMA2) as (kind, stock, state, folder):
        tied = {"model.embed_tokens.weight": "lm_head.weight"}  # as safetensors' save_model notes it
        save_file(renamed(state, tied), folder / "a.safetensors", tied)
        for clip in every_way(kind, f"{folder.name}/a.safetensors"):
            assert_same(use(kind, clip), use(kind, stock))


def _t5_ids(clip):
    return [[token for token, _ in clip.tokenize("a red fox")["t5xxl"][0]]]


@pytest.mark.parametrize(("outer", "depth"), [("encoder.", 2), ("", 24)])
def test_distill_t5(comfy, shallow, outer, depth):
    model = makers.DistillT5(depth=depth).half().float()  # ComfyUI keeps most T5s in fp16
    with hosted.thin("sd15") as (_, (clip_l,)), scratch(shallow) as folder:
        name = saved(folder, model.state(outer))
        own = run("TriptychSD3", t5xxl=run("TriptychLoadT5XXL", name=name, device="auto", precision="fp32")[0])[0]
        assert_close(encode(own, "a red fox")[0][0], model(_t5_ids(own)))
        for clip in every_way(KINDS["chroma"], name):
            assert_close(encode(clip, "a red fox")[0][0], model(_t5_ids(clip)))
        for clip in every_way(KINDS["flux"], clip_l, name):
            assert_close(encode(clip, "a red fox")[0][0], model(_t5_ids(clip)))
            assert clip.stats.notices == []
        again = run("TriptychSD3", t5xxl=run("TriptychSplitCLIP", clip=clip)[2])[0]
        assert_close(encode(again, "a red fox")[0][0], model(_t5_ids(again)))
        first = encode(clip, "a (red:1.3) fox")
        assert_same(encode(clip, "a (red:1.3) fox"), first)
        assert clip.stats.passes == 0
        skipped = encode(run("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)[0], "a red fox")[0][0]
        inner = model.encoder(torch.tensor(_t5_ids(clip)), output_hidden_states=True).hidden_states[-2]
        assert_close(skipped, model.final_projection(model.encoder.encoder.final_layer_norm(inner)))


def test_distill_t5_in_a_checkpoint(new_comfy, shallow):
    model = makers.DistillT5().half().float()
    with hosted.thin("sd3"):
        path, home = shallow.folder("checkpoints") / thin_checkpoints.write("sd3"), "text_encoders.t5xxl.transformer."
        state = renamed(load_file(path), {home: None}) | renamed(model.state(outer=""), {"": home})
        save_file(state, other := path.with_stem("distilled"))
        with hosted.switch_on():
            switched = run("CheckpointLoaderSimple", ckpt_name=other.name)[1]
            for clip in (switched, hosted.load("sd3", f"checkpoints:{other.name}")):
                assert_close(encode(clip, "a red fox")[0][0][:, 77:], model(_t5_ids(clip)))
        path.unlink()
        other.unlink()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("chroma", ["projection.weight"]),
        ("lumina2", ["model.layers.1.mlp.up_proj.lora_A.weight"]),
        ("lumina2", ["model.layers.26.mlp.up_proj.weight", "model.layers.26.mlp.down_proj.weight"]),
    ],
)
def test_unused_weights_get_a_notice(new_comfy, shallow, name, keys):
    with in_float32(shallow, name, SMALL_T5 if name == "chroma" else GEMMA2) as (kind, stock, state, folder):
        file = saved(folder, state | dict.fromkeys(keys, randn(8, 8)))
        with hosted.logged() as logged:
            clip = hosted.switched(kind, [file])
        assert len(logged) == 1 and "left out" in logged[0] and all(key in logged[0] for key in keys)
        assert_same(use(kind, clip), use(kind, stock))


QUANTISERS = {
    "nf4": partial(makers.bitsandbytes_4bit, **makers.BITSANDBYTES["nf4 double"]),
    "int8": makers.bitsandbytes_int8,
    "fp8": makers.block_fp8,
}


@pytest.mark.parametrize(("name", "format"), [("anima", "nf4"), ("ideogram4", "fp8"), ("lumina2", "int8")])
def test_other_quantisers(new_comfy, shallow, name, format):
    model = {"anima": QWEN3, "ideogram4": QWEN3VL, "lumina2": GEMMA2}[name]
    with in_float32(shallow, name, model) as (kind, _, state, folder):
        tensors, values = makers.quantised(state, QUANTISERS[format])
        stock, input = (
            hosted.stock(kind, [saved(folder, values, "b.safetensors")]),
            "image" if format == "fp8" else "text",
        )
        for clip in every_way(kind, saved(folder, tensors), stock_can_hold=False):
            assert_same(use(kind, clip, input), use(kind, stock, input))


@pytest.mark.parametrize(("name", "rows"), [("anima", 151_669), ("ideogram4", 153_000), ("chroma", 32_100)])
def test_a_resized_table(new_comfy, shallow, name, rows):
    model = {"anima": QWEN3, "ideogram4": QWEN3VL, "chroma": SMALL_T5}[name]
    with in_float32(shallow, name, model) as (kind, stock, state, folder):
        for key in [key for key in state if key.endswith(("embed_tokens.weight", "lm_head.weight", "shared.weight"))]:
            state[key] = torch.cat([state[key][:rows], state[key][: max(rows - len(state[key]), 0)]])
        for clip in every_way(kind, saved(folder, state)):
            assert_same(use(kind, clip), use(kind, stock))
            assert not clip.stats.notices
        if name != "chroma":
            assert use(kind, clip, "generate") == use(kind, stock, "generate")


def test_a_token_that_a_trimmed_table_lacks(new_comfy, shallow):
    with in_float32(shallow, "ideogram4", QWEN3VL) as (kind, stock, state, folder):
        key = "model.language_model.embed_tokens.weight"
        name, expected = saved(folder, state | {key: state[key][:151_650]}), use(kind, stock)

        def check(clip):
            with pytest.raises(TriptychError, match=r"151657.* 151650 rows"):
                use(kind, clip, text="<tool_call>")
            assert_same(use(kind, clip), expected)

        for clip in every_way(kind, name):
            check(clip)
        with dynamic_vram([1 << 34]):
            check(clip := hosted.switched(kind, [name]))
            use(kind, clip, text="a prompt that is not cached")
            assert clip.stats.weights == "stock"
        with pytest.raises(TriptychError, match="does not fit the model"):  # such a table is another vocabulary's
            hosted_kinds.ours(kind, [saved(folder, state | {key: state[key][:32_000]}, "b.safetensors")])


@pytest.mark.parametrize("has_own_names", [True, False])
def test_long_clip_in_its_gmp_form(comfy, shallow, has_own_names):
    import comfy.diffusers_convert as names

    long = m._from_json(
        "long",
        "comfy.clip_model:CLIPTextModel",
        "sd1_clip_config.json",
        {**m.CLIP_L.sizes["sd1_clip_config.json"], "max_position_embeddings": 248},
    )
    with in_float32(shallow, "sd15", replace(long, sizes=m.CLIP_L.sizes)) as (kind, stock, state, folder):
        state = {key: one.half().float() for key, one in state.items()}  # so that rounding to fp16 changes nothing
        stock = hosted.stock(kind, [saved(folder, state, "b.safetensors")])
        if has_own_names:
            state = names.convert_text_enc_state_dict_v20({f"transformer.{key}": one for key, one in state.items()})
        name, text = saved(folder, makers.as_gmp(state, ".mlp.")), "a red fox, " * 30
        own = run("TriptychLoadClipL", name=name, device="auto", precision="auto")[0]
        for clip in (run("TriptychCombine", target="sd15", clip_l=own)[0], *every_way(kind, name)):
            assert_close(encode(clip, text)[0][0], encode(stock, text)[0][0])
