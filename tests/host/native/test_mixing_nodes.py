"""Encoder LoRA, Encoder Layer, Blend Encoders and merges, against stock's way to the same result."""

import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from comfy_host import run
from support import loras
from support.checks import assert_close, error
from support.hosted import restart
from support.parity import assert_same, both, encode, lora, node
from support.shallow import randn
from support.stock import fresh_stock, shared_stock
from triptych import TriptychError

CLIP_LAYERS = {
    "lora_te1_text_model_encoder_layers_0_self_attn_v_proj": (768, 768),
    "lora_te1_text_model_encoder_layers_1_mlp_fc1": (256, 768),
}


def load(shallow, key):
    return run("TriptychLoadEncoder", name=shallow.name(key), device="auto", precision="auto")[0]


def with_lora(encoder, name, strength=0.8):
    return run("TriptychEncoderLoRA", encoder=encoder, lora_name=name, strength=strength)[0]


def blend(encoder, other, amount):
    return run("TriptychBlendEncoders", encoder=encoder, other=other, amount=amount)[0]


def merge(first, second, ratio):
    return run("CLIPMergeSimple", clip1=first, clip2=second, ratio=ratio)[0]


def alone(target, encoder):
    return run("TriptychCombine", target=target, **{encoder.architecture.part: encoder})[0]


def report(clip, text="a fox"):
    return run("TriptychEncode", clip=clip, text=text)[1]


def ran(clip):
    """The encoders that were not served by the cache."""
    return [line.split(":")[0] for line in report(clip).splitlines() if line.endswith(" s")]


def test_every_kind_of_lora(new_comfy, shallow):
    encoder, stock = load(shallow, "l"), shared_stock("sd15", shallow.name("l"))
    plain = encode(stock, "a fox")[0][0]
    for number, kind in enumerate(loras.layers(32, 32)):
        name = loras.write(
            shallow.folder("loras") / f"kind{number}.{'safetensors' if number else 'pt'}", kind, CLIP_LAYERS
        )
        strength = 1.0 if kind == "dora by row" else 0.7
        ours, expected = (
            encode(alone("sd15", with_lora(encoder, name, strength)), "a fox"),
            encode(lora(name, strength)(stock), "a fox"),
        )
        assert error(ours[0][0], expected[0][0]) < 1e-4 < 1e-3 < error(expected[0][0], plain), kind


def test_the_lora_node_says_what_it_changed(comfy, shallow):
    def text(encoder, name):
        with torch.inference_mode():
            shown = triptych.NODE_CLASS_MAPPINGS["TriptychEncoderLoRA"]().change(encoder, name, 0.5)
        return shown["ui"]["text"][0]

    encoder, folder = load(shallow, "l"), shallow.folder("loras")
    assert text(encoder, shallow.lora()) == "2 layers of CLIP-L changed, at strength 0.5"
    unet = shallow.lora("unet", stems={"lora_unet_mid_block_proj_in": (8, 8)})
    assert "0 layers of CLIP-L changed\nNotice: unet.safetensors has no layers for CLIP-L" in text(encoder, unet)
    tensors = load_file(folder / shallow.lora())
    save_file({key: one * ("up" not in key) for key, one in tensors.items()}, folder / "untrained.safetensors")
    assert "0 layers" in (shown := text(encoder, "untrained.safetensors")) and "untrained." in shown
    with pytest.raises(TriptychError, match="is not in models/loras"):
        text(encoder, "absent.safetensors")

    changed = triptych.NODE_CLASS_MAPPINGS["TriptychEncoderLoRA"].IS_CHANGED
    before = changed(lora_name="untrained.safetensors")
    assert changed(lora_name="untrained.safetensors") == before
    save_file({"other": randn(2)}, folder / "untrained.safetensors")
    assert changed(lora_name="untrained.safetensors") != before


@pytest.mark.parametrize(
    "target, keys",
    [("sd15", ("l", "l_other", "l_fp32")), ("pixart", ("t5_fp8", "t5")), ("pixart", ("t5_bf16", "t5_e5m2"))],
)
def test_random_chains(new_comfy, shallow, target, keys):
    choices, names = random.Random(str(keys)), [shallow.lora(), shallow.lora("another", 7)]
    if target == "pixart":  # alone, stock calls T5 the first encoder
        names = [
            shallow.lora(f"t5-{seed}", seed, {"lora_te1_encoder_block_1_layer_0_SelfAttention_v": (128, 4096)})
            for seed in (0, 1)
        ]

    def start(key):
        return load(shallow, key), shared_stock(target, shallow.name(key))

    def changed(pair, step):
        (ours, stock), amount = pair, round(choices.uniform(0.1, 0.9), 2)
        if step == "lora":
            name = choices.choice(names)
            return with_lora(ours, name, amount), lora(name, amount)(stock)
        if step == "layer":
            layer = choices.choice([-1, -2, -3])
            return run("TriptychEncoderLayer", encoder=ours, layer=layer)[0], node(
                "CLIPSetLastLayer", stop_at_clip_layer=layer
            )(stock)
        other = changed(start(choices.choice(keys[1:])), "lora")
        return blend(ours, other[0], amount), merge(stock, other[1], round(1 - amount, 2))

    for _ in range(3 if target == "sd15" else 1):
        pair = start(keys[0])
        for step in choices.sample(["lora", "layer", "blend", "blend" if target == "sd15" else "lora"], 4):
            pair = changed(pair, step)
        ours, stock = (
            lora(names[0], 0.3)(clip) for clip in (alone(target, pair[0]), pair[1])
        )  # stock's own comes last
        assert_same(encode(ours), expected := encode(stock))
        restart()
        assert_same(encode(ours), expected)
        assert "cache hit" in report(ours, r"a (red:1.3) fox, ((in deep snow)), \(sketch\), (blurry:-0.5)")


def test_one_encoder_of_sd3_changes(new_comfy, shallow):
    clip_l, other, clip_g, t5 = (load(shallow, key) for key in ("l", "l_other", "g", "t5"))

    def sd3(own):
        return run("TriptychSD3", clip_l=own, clip_g=clip_g, t5xxl=t5)[0]

    plain = encode(sd3(clip_l), "a fox")[0][0].clone()
    earlier = run("TriptychEncoderLayer", encoder=clip_l, layer=-3)[0]
    for changed in (blend(clip_l, other, 0.3), blend(clip_l, other, 0.4), with_lora(clip_l, shallow.lora()), earlier):
        assert ran(sd3(changed)) == ["CLIP-L"] and ran(sd3(changed)) == []
    skipped = encode(node("CLIPSetLastLayer", stop_at_clip_layer=-3)(both(shallow)[1]), "a fox")[0][0]
    plain[:, :77, :768] = skipped[:, :77, :768]
    assert_close(encode(sd3(earlier), "a fox")[0][0], plain)


def test_a_merge_is_cached_and_its_common_encoders_cost_nothing(new_comfy, shallow):
    first, second = both(shallow), both(shallow, files=("l_other", "g", "t5"))
    assert ran(first[0]) == ["CLIP-L", "CLIP-G", "T5-XXL"]
    assert ran(merged := merge(first[0], second[0], 0.3)) == ["CLIP-L"]
    assert {key.split(".")[0] for key in merged.patcher.patches} == {"clip_l"}
    restart()
    assert ran(merge(first[0], second[0], 0.3)) == [] and ran(merge(first[0], second[0], 0.4)) == ["CLIP-L"]
    only_g = shallow.lora("only_g", stems={"lora_te2_text_model_encoder_layers_1_mlp_fc2": (1280, 256)})
    assert ran(merge(first[0], lora(only_g)(first[0]), 0.5)) == ["CLIP-G"]
    assert ran(merge(first[0], lora(only_g, 0.5)(first[0]), 0.5)) == ["CLIP-G"]

    ours, stock = both(shallow, "sd15", ["l"])
    other, others = load(shallow, "l_other"), lora(shallow.lora())(shared_stock("sd15", shallow.name("l_other")))
    assert_same(
        encode(merge(ours, alone("sd15", with_lora(other, shallow.lora())), 0.3)), encode(merge(stock, others, 0.3))
    )
    doubled = [run("CLIPMergeAdd", clip1=clip, clip2=clip)[0] for clip in (ours, stock)]  # which is no average
    assert_same(*map(encode, doubled))
    with_stocks = merge(ours, others, 0.3)
    for clip in (
        with_stocks,
        merge(ours, with_stocks, 0.5),
        alone("sd15", run("TriptychSplitCLIP", clip=with_stocks)[0]),
    ):
        assert "CLIP-L is not cached: it is merged with a model that ComfyUI loaded" in report(clip)


def test_saving_keeps_the_numbers(new_comfy, shallow, tmp_path):
    import folder_paths

    changed = with_lora(blend(load(shallow, "l"), load(shallow, "l_other"), 0.3), shallow.lora())
    with mock.patch.object(folder_paths, "output_directory", str(tmp_path)):
        run("TriptychSaveEncoder", encoder=changed, name="mixed", format="safetensors, same precision")
    (shallow.folder("text_encoders") / "mixed.safetensors").write_bytes(
        (tmp_path / "clip/mixed.safetensors").read_bytes()
    )
    assert_same(encode(alone("sd15", changed)), encode(fresh_stock("sd15", "mixed.safetensors")))
    saved = run("TriptychLoadEncoder", name="mixed.safetensors")[0]
    assert "The two give the same numbers" in run("TriptychCompare", reference=saved, other=changed, prompts="a fox")[0]
    with torch.inference_mode():
        by_stocks_node = alone("sd15", changed).get_sd()
    for key, tensor in load_file(tmp_path / "clip/mixed.safetensors").items():
        assert torch.equal(by_stocks_node[f"clip_l.transformer.{key}"], tensor), key


def test_a_lora_that_comfyui_extracted_from_t5(new_comfy, shallow):
    """It has the token table, the position bias and the norms."""
    from comfy_extras.nodes_lora_extract import LORAType, calc_lora_model

    stock, state = shared_stock("pixart", shallow.name("t5")), load_file(shallow.path("t5"))
    difference = {
        f"t5xxl.transformer.{key}": one.float()[:64].roll(1, 0) / 9 for key, one in state.items() if "relative" in key
    }
    difference |= {f"t5xxl.transformer.{key}": randn(4096) / 9 for key in state if "layer_norm" in key}
    patcher = mock.Mock(model_state_dict=lambda filter_prefix: difference)
    patcher.patch_weight_to_device = lambda key, **_: difference[key]
    with mock.patch("comfy.model_management.load_models_gpu"):
        tensors = calc_lora_model(patcher, 2, "", "text_encoders.", {}, LORAType.STANDARD, bias_diff=True)
    table = "text_encoders.t5xxl.transformer.shared"
    tensors |= {
        f"{table}.lora_up.weight": randn(32128, 2).half(),
        f"{table}.lora_down.weight": randn(2, 4096).half() / 4,
    }
    assert sum(key.endswith(".diff") for key in tensors) == 7 and any(
        "relative_attention_bias" in key for key in tensors
    )
    save_file(tensors, shallow.folder("loras") / "extracted.safetensors")
    ours = alone("pixart", with_lora(load(shallow, "t5"), "extracted.safetensors"))
    assert_same(encode(ours), encode(lora("extracted.safetensors")(stock)))


T5_LAYER = "encoder.block.0.layer.0.SelfAttention.v"


@pytest.mark.parametrize("prefix", ["text_encoder_2.", "text_encoder_3.", "te2."])
def test_a_half_that_stock_drops(new_comfy, shallow, prefix):
    import comfy.sd

    clip_half = {"text_encoder.text_model.encoder.layers.0.mlp.fc1": (256, 768)}
    name = shallow.lora(f"halves-{prefix}", stems={**clip_half, prefix + T5_LAYER: (128, 4096)})
    known = shallow.lora("halves", stems={**clip_half, f"text_encoders.t5xxl.transformer.{T5_LAYER}": (128, 4096)})
    ours, stock = (
        node("T5TokenizerOptions", min_padding=0, min_length=8)(clip) for clip in both(shallow, "flux", ["l", "t5"])
    )
    whole = run(
        "TriptychCombine",
        target="flux",
        clip_l=with_lora(load(shallow, "l"), name),
        t5=with_lora(load(shallow, "t5"), name),
    )[0]
    assert_same(encode(node("T5TokenizerOptions", min_padding=0, min_length=8)(whole)), encode(lora(known)(stock)))

    tensors = load_file(shallow.folder("loras") / name)
    hooks = run("CreateHookLora", lora_name=name, strength_model=1.0, strength_clip=1.0)[0]
    hooked = run("SetClipHooks", clip=ours, schedule_clip=False, apply_to_conds=False, hooks=hooks)[0]
    for clip in (lora(name)(ours), comfy.sd.load_lora_for_models(None, ours, tensors, 0, 0.8)[1], hooked):
        for _ in range(2):  # on a cache hit too
            assert f'left out 1 of its T5 layers, such as "{prefix}encoder.block.0' in report(clip)
    only_t5 = {key: one for key, one in tensors.items() if key.startswith(prefix)}
    assert "A LoRA changes nothing in the text encoder" in report(
        comfy.sd.load_lora_for_models(None, ours, only_t5, 0, 1)[1]
    )
    strange = {key.replace(prefix, "my_trainer.t5."): one for key, one in tensors.items()}
    assert "my_trainer.t5.encoder" in report(comfy.sd.load_lora_for_models(None, ours, strange, 0, 1)[1])
    assert "Notice" not in report(lora(known)(ours)) + report(lora(name, 0)(ours))
