"""Split CLIP: the encoders of any CLIP, joined again, give what that CLIP gives."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import hosted_kinds
import thin_checkpoints
from comfy_host import run
from support.checks import assert_close
from support.hosted import restart, switch_on, thin
from support.parity import assert_same, both, encode, lora, node
from support.stock import fresh_stock, mapped_weights
from support.targets import briefly_padded
from triptych import TriptychError
from triptych.configs.recipes import PARTS


def split(clip):
    return dict(zip(PARTS, run("TriptychSplitCLIP", clip=clip), strict=True))


def joined(target, clip):
    return run("TriptychCombine", target=target, **split(clip))[0]


def report(clip):
    return run("TriptychEncode", clip=clip, text="a fox")[1]


def skip(layer):
    return node("CLIPSetLastLayer", stop_at_clip_layer=layer)


@pytest.mark.parametrize("whose", [0, 1], ids=["ours", "stock"])
def test_with_its_loras_and_clip_skip(comfy, shallow, whose):
    clips = both(shallow)
    clip, stock = (skip(-3)(lora(shallow.lora())(one)) for one in (clips[whose], clips[1]))
    expected, again = encode(stock), joined("sd3", clip)
    encode(lora(shallow.lora("another", 7))(clips[1]))  # stock's model now holds other patches
    assert_same(encode(again), expected)
    report(again)
    restart()
    assert report(joined("sd3", clip)).count("cache hit") == 3
    assert_same(encode(skip(-1)(again)), encode(skip(-1)(stock)))


@pytest.mark.parametrize(
    "target, key",
    [("pixart", "t5_fp8"), ("pixart", "t5_scaled"), ("wan", "umt5"), ("z_image", "qwen3"), ("anima", "qwen3_06b")],
)
def test_stocks_other_encoders(new_comfy, shallow, target, key):
    stock = both(shallow, target, [key])[1]
    assert_same(encode(briefly_padded(joined(target, stock), target)), encode(briefly_padded(stock, target)))


def test_stocks_weights_are_known_by_their_values(comfy, shallow):
    first, second = (fresh_stock("sd15", shallow.name("l")) for _ in range(2))
    report(joined("sd15", first))
    assert "cache hit" in report(ours := joined("sd15", second))
    hooks = run("CreateHookLora", lora_name=shallow.lora(), strength_model=1.0, strength_clip=1.0)[0]
    hooked = run("SetClipHooks", clip=second, schedule_clip=False, apply_to_conds=False, hooks=hooks)[0]
    assert_same(encode(joined("sd15", hooked)), encode(hooked))  # which writes the LoRA into stock's weights
    assert_same(encode(ours, "a dog"), encode(first, "a dog"))
    with torch.inference_mode():
        table = first.cond_stage_model.clip_l.transformer.get_input_embeddings().weight
        table.data = table.index_fill(0, torch.tensor([320]), 0.1)  # the row of "a"
    assert_same(encode(joined("sd15", first), "a dog"), encode(first, "a dog"))


def test_a_small_write_to_stocks_weights_after_the_split_is_seen_by_the_next_job(new_comfy, shallow):
    clip = both(shallow, "sd15", ["l"])[1]
    ours = joined("sd15", clip)
    for job in ("first", "second"):
        with mock.patch("triptych.host.split.held.running_context", return_value=SimpleNamespace(prompt_id=job)):
            assert_same(encode(ours, "a dog"), encode(clip, "a dog"))
        with torch.inference_mode():
            table = clip.cond_stage_model.clip_l.transformer.get_input_embeddings().weight
            table.data = table.index_fill(0, torch.tensor([320]), 0.1)  # the row of "a"


@pytest.mark.parametrize("switch", [False, True])
def test_a_checkpoints_clips_with_a_gguf_t5(new_comfy, shallow, switch):
    """SDXL's checkpoint has CLIP-G in OpenCLIP's layout, and no T5."""
    with thin("sdxl"), mapped_weights():
        name = thin_checkpoints.write("sdxl")
        with switch_on() if switch else mapped_weights():
            clip = run("CheckpointLoaderSimple", ckpt_name=name)[1]
        parts = split(clip)
        assert parts["t5"] is None and parts["llm"] is None
        assert_same(encode(joined("sdxl", clip)), encode(clip))
        t5 = run("TriptychLoadT5XXL", name=shallow.name("t5_q5"))[0]
        ours = encode(run("TriptychSD3", clip_l=parts["clip_l"], clip_g=parts["clip_g"], t5xxl=t5)[0], "a fox")[0][0]
        assert_close(ours[:, :77, :2048], encode(clip, "a fox")[0][0])
        assert_close(ours[:, 77:], encode(run("TriptychSD3", t5xxl=t5)[0], "a fox")[0][0])

        absent = run("TriptychEncoderLayer", encoder=run("TriptychEncoderLoRA", encoder=parts["t5"], lora_name="x")[0])[
            0
        ]
        assert encode(run("TriptychSD3", clip_l=parts["clip_l"], t5xxl=absent)[0], "a")[0][0].shape[1] == 77
        with pytest.raises(TriptychError, match="other gets no encoder"):
            run("TriptychBlendEncoders", encoder=t5, other=absent, amount=0.5)


@pytest.mark.parametrize("name", ["sd3", "z_image"])
def test_load_clips(new_comfy, shallow, name):
    with thin(name) as (kind, names):
        clip = skip(-1)(hosted_kinds.ours(kind, names))
        clip = lora(shallow.lora("thin", stems={"lora_te2_text_projection": (1280, 1280)}))(clip)
        assert_same(encode(joined(name, clip)), encode(clip))


def test_what_cannot_be_given_is_an_error_only_if_it_is_used(new_comfy, shallow):
    with thin("lumina2") as (kind, names), mapped_weights():
        for clip in (hosted_kinds.ours(kind, names), hosted_kinds.stock(kind, names)):
            parts = split(clip)
            for name, inputs in (
                ("TriptychCombine", {"target": "raw", "llm": parts["llm"]}),
                ("TriptychEncoderLayer", {"encoder": parts["llm"]}),
                ("TriptychCompare", {"reference": parts["llm"], "other": parts["llm"]}),
            ):
                with pytest.raises(TriptychError, match="Use the CLIP whole.*cannot give .*no forward pass of its own"):
                    run(name, **inputs)
    stock = both(shallow)[1]
    changed = stock.clone()
    changed.patcher.add_object_patch("t5xxl.encode_token_weights", lambda tokens: None)
    hooks = run("CreateHookLora", lora_name=shallow.lora(), strength_model=1.0, strength_clip=1.0)[0]
    scheduled = run("SetClipHooks", clip=stock, schedule_clip=True, apply_to_conds=False, hooks=hooks)[0]
    assert split(changed)["clip_l"].name == "CLIP-L"
    for clip, why in ((changed, "T5-XXL: another node has changed how it runs"), (scheduled, "from step to step")):
        with pytest.raises(TriptychError, match=why):
            joined("sd3", clip)
