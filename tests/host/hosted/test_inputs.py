"""What a hosted CLIP cannot take, or never sees, is said in users' words."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import comfy_host
import hosted_kinds
from comfy_host import run
from support import hosted
from support.parity import assert_same, encode
from support.stock import fresh_stock
from triptych import TriptychError


def generated(clip, **inputs):
    """The notices of Generate Text."""
    comfy_host.add_nodes("nodes_textgen")
    with hosted.logged() as notices:
        run("TextGenerate", clip=clip, prompt="a fox", max_length=1, sampling_mode={"sampling_mode": "off"}, **inputs)
    return " ".join(notices)


def encoded(clip, text):
    with hosted.logged() as notices:
        run("CLIPTextEncode", clip=clip, text=text)
    return " ".join(notices)


@pytest.mark.parametrize("name", ["sd15", "wan", "flux"])
def test_an_encoder_that_cannot_generate(new_comfy, name):
    with hosted.thin(name) as (kind, names), pytest.raises(TriptychError, match="Qwen3.5.*cannot write text"):
        generated(hosted_kinds.ours(kind, names))


def test_pictures_and_video_that_are_never_seen(new_comfy):
    picture, video = hosted_kinds.image(0), hosted_kinds.image(0, frames=3)
    with hosted.thin("qwen3vl_8b") as (kind, names):
        clip = hosted_kinds.ours(kind, names)
        assert generated(clip, image=picture) == ""
        notice = generated(clip, image=picture, use_default_template=False)
        assert "Turn use_default" in notice and "never gets the picture" in notice
        assert "never gets the video" in generated(clip, video=video)
        notices = generated(clip, image=picture, video=video)
        assert "never gets the video" in notices and "picture" not in notices
        for grey in (picture[..., :1], picture[..., 0]):
            with pytest.raises(TriptychError, match="Convert Mask to Image.*needs a picture in colour"):
                generated(clip, image=grey)
    with hosted.thin("anima") as (kind, names):
        notice = generated(hosted_kinds.ours(kind, names), image=picture)
        assert "Disconnect" in notice and "never gets the picture" in notice


def test_control_tokens_and_chats(new_comfy):
    with hosted.thin("minimax") as (kind, names):
        clip = hosted_kinds.ours(kind, names)
        assert '"<|lyrics_start|>" is no control token for this encoder' in encoded(clip, "<|lyrics_start|>la la")
        assert encoded(clip, "<|im_start|>a fox<|im_end|>") == ""
        assert 'Remove the control token "</s>". ' in encoded(clip, "a fox</s>")
    for name in ("mage", "qwen_image"):
        with hosted.thin(name) as (kind, names):
            clip, chat = hosted_kinds.ours(kind, names), "<|im_start|>user\na fox<|im_end|>\n<|im_start|>assistant\n"
            assert "most of the text is lost" in encoded(clip, chat)
            assert encoded(clip, f"<|im_start|>system\nBe brief.<|im_end|>\n{chat}") == ""


@pytest.mark.parametrize("way", ["streamed", "stock", "own"])
def test_nan_in_a_block_that_a_clip_skip_leaves_out(comfy, shallow, way):
    with hosted.thin("sd15") as (kind, names):
        folder = shallow.folder("text_encoders")
        state = load_file(folder / names[0] if way != "own" else shallow.path("l"))
        last = max(int(key.split(".")[3]) for key in state if ".layers." in key)
        state[f"text_model.encoder.layers.{last}.mlp.fc1.weight"][0, 0] = torch.nan
        save_file(state, folder / (name := f"nan {way}.safetensors"))
        if way != "own":
            ours, stocks = hosted_kinds.ours(kind, [name], way), hosted.stock(kind, [name])
        else:
            ours, stocks = comfy_host.our_clip("sd15", name), fresh_stock("sd15", name)
        with pytest.raises(TriptychError, match="CLIP Set Last Layer node at -2"):
            encode(ours)
        skipped = (
            encode(run("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)[0])[0][0] for clip in (ours, stocks)
        )
        assert_same(*([[rows, {}]] for rows in skipped))


@pytest.mark.parametrize("weights", ["streamed", "stock"])
def test_a_gap_in_a_download(comfy, shallow, weights):
    with hosted.thin("sd15") as (kind, (name,)):
        data = bytearray((folder := shallow.folder("text_encoders")).joinpath(name).read_bytes())
        start = len(data) - 3_000_000
        data[start : start + 200_000] = bytes(200_000)
        (folder / "gap.safetensors").write_bytes(data)
        with pytest.raises(TriptychError, match="gap.safetensors has its full size, but .* are empty"):
            encode(hosted_kinds.ours(kind, ["gap.safetensors"], weights))


def test_a_peft_adapter_in_load_lora(comfy, shallow):
    stem = "base_model.model.text_model.encoder.layers.0.self_attn.q_proj"
    state = {f"{stem}.lora_A.weight": torch.ones(2, 768), f"{stem}.lora_B.weight": torch.ones(768, 2)}
    save_file(state, shallow.folder("loras") / "peft.safetensors")
    with hosted.thin("sd15") as (kind, names):
        inputs = {"model": None, "lora_name": "peft.safetensors", "strength_model": 0, "strength_clip": 1}
        clip = run("LoraLoader", clip=hosted_kinds.ours(kind, names), **inputs)[1]
        assert "changes nothing in the text encoder: its text part is saved in PEFT's form" in encoded(clip, "a fox")
