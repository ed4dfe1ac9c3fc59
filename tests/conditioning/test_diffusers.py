"""The diffusers convention and for_diffusers, against the real pipelines with tiny random models."""

import diffusers
import pytest
import torch

import triptych
from support.checks import assert_close, run_cli
from support.oracles import clip_tokenizer, oracles_in, qwen_tokenizer, t5_tokenizer
from triptych import TriptychError

LONG = " ".join(f"a red fox on hill {n}," for n in range(160))  # past every limit
PROMPTS = ["Wow! a (red:1.2)  fox \\(x\\) &amp; it’s </s> <|endoftext|> here", LONG]
ENCODERS = {
    "sd15": ["l"],
    "sdxl": ["l", "g"],
    "sd3": ["l", "g", "t5"],
    "flux": ["l", "t5"],
    "chroma": ["t5"],
    "wan": ["umt5"],
    "qwen_image": ["qwen2"],
    "z_image": ["qwen3"],
}


@pytest.fixture(scope="module")
def oracles(store):
    return oracles_in(store)


def combined(oracles, target, convention="diffusers", **options):
    return triptych.combine(target, *map(oracles.load, ENCODERS[target]), convention=convention, **options)


def unet(width, **more):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    return diffusers.UNet2DConditionModel(block_out_channels=(32,), cross_attention_dim=width, **blocks, **more)


def denoiser(target):
    torch.manual_seed(0)
    heads = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 16}
    flux = {**heads, "in_channels": 16, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
    if target == "sd15":
        return unet(768)
    if target == "sdxl":
        sizes = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 1280 + 6 * 8}
        return unet(2048, addition_embed_type="text_time", **sizes)
    if target == "sd3":
        sizes = {"sample_size": 16, "in_channels": 4, "out_channels": 4, "caption_projection_dim": 16}
        return diffusers.SD3Transformer2DModel(**heads, **sizes)
    if target == "flux":
        return diffusers.FluxTransformer2DModel(**flux)
    if target == "chroma":
        return diffusers.ChromaTransformer2DModel(**flux, approximator_hidden_dim=16, approximator_layers=1)
    if target == "wan":
        return diffusers.WanTransformer3DModel(**heads, ffn_dim=16, rope_max_seq_len=32)
    if target == "qwen_image":
        return diffusers.QwenImageTransformer2DModel(**heads, in_channels=16, out_channels=4, axes_dims_rope=(8, 4, 4))
    sizes = {"in_channels": 4, "dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 1, "n_kv_heads": 1}
    model = diffusers.ZImageTransformer2DModel(**sizes, axes_dims=[8, 4, 4], axes_lens=[2048, 32, 32])
    for token in (model.x_pad_token, model.cap_pad_token):  # which start as torch.empty
        torch.nn.init.ones_(token)
    return model


def text_parts(oracles, target):
    """Each encoder with its tokenizer. SDXL's and SD3's second tokenizer has ! for its pad token."""
    if target in ("qwen_image", "z_image"):
        return [(oracles.model(ENCODERS[target][0]), qwen_tokenizer())]
    parts = {
        "l": lambda: (oracles.model("l") if target == "sd3" else oracles.unprojected("l"), clip_tokenizer()),
        "g": lambda: (oracles.model("g"), clip_tokenizer("!")),
        "t5": lambda: (oracles.model("t5"), t5_tokenizer()),
        "umt5": lambda: (oracles.model("umt5"), t5_tokenizer()),
    }
    return [parts[key]() for key in ENCODERS[target]]


def build(target, oracles=None):
    """Without `oracles`, the pipeline has no text encoders."""
    pairs = text_parts(oracles, target) if oracles else [(None, None)] * len(ENCODERS[target])
    parts = {"unet" if target in ("sd15", "sdxl") else "transformer": denoiser(target)}
    for suffix, (encoder, tokenizer) in zip(("", "_2", "_3"), pairs, strict=False):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}
    parts["scheduler"] = diffusers.DDIMScheduler() if "unet" in parts else diffusers.FlowMatchEulerDiscreteScheduler()
    sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "shift_factor": 0.0}
    parts["vae"] = None if target in ("wan", "qwen_image") else diffusers.AutoencoderKL(**sizes)
    if target == "sd15":
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    names = {"sd15": "StableDiffusion", "sdxl": "StableDiffusionXL", "sd3": "StableDiffusion3"}
    pipe = getattr(diffusers, names.get(target, target.title().replace("_", "")) + "Pipeline")(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(pipe, **arguments):
    video, side = isinstance(pipe, diffusers.WanPipeline), 32 if pipe.vae is None else 8
    options = {"height": side, "width": side, "num_inference_steps": 1, **({"num_frames": 1} if video else {})}
    output_type = "latent" if pipe.vae is None else "pt"
    return pipe(**arguments, **options, output_type=output_type, generator=torch.manual_seed(1))[0]


def own_arguments(pipe, target, prompts, **more):
    """What the pipeline's encode_prompt gives, under the names by which the pipeline takes it."""
    call = {"prompt": list(prompts), "device": torch.device("cpu"), **more}
    names = ["prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
    if target == "sd15":
        call |= {"num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    elif target == "sd3":
        call |= {"prompt_2": None, "prompt_3": None}
    elif target == "flux":
        names = ["prompt_embeds", "pooled_prompt_embeds"]
    elif target == "chroma":
        names = [
            sign + name for sign in ("", "negative_") for name in ("prompt_embeds", "ids", "prompt_attention_mask")
        ]
    elif target == "wan":
        call["max_sequence_length"] = 512  # as the pipeline calls it
    elif target == "qwen_image":
        names = ["prompt_embeds", "prompt_embeds_mask"]
    with torch.no_grad():
        given = dict(zip(names, pipe.encode_prompt(**call), strict=False))
    return {name: value for name, value in given.items() if not name.endswith("ids")}


def assert_same_arguments(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        for ours, theirs in zip(actual[name], expected[name], strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("target", ENCODERS)
def test_the_convention_gives_what_encode_prompt_gives(oracles, target):
    # UMT5's stand-in vocabulary has no control tokens.
    prompts = [PROMPTS[0].replace("</s>", ""), LONG] if target == "wan" else PROMPTS
    pipe, ours = build(target, oracles), combined(oracles, target)
    arguments, expected = ours.for_diffusers(pipe, prompts), own_arguments(pipe, target, prompts)
    assert_same_arguments(arguments, expected)
    assert_close(run(pipe, **arguments), run(pipe, **expected), 1e-3)
    long = ours.encode(LONG)
    assert_close(long.cond[0], expected["prompt_embeds"][1])
    assert any("does not read its last" in notice for notice in long.notices)


@pytest.mark.parametrize("target", ENCODERS)
@pytest.mark.parametrize(("convention", "dtype"), [("comfy", torch.float32), ("diffusers", torch.bfloat16)])
def test_a_pipeline_without_encoders_runs(oracles, target, convention, dtype):
    pipe = build(target).to(dtype=dtype)
    # ComfyUI's convention reads all of a long prompt, and gives the others its length.
    ours = combined(oracles, target, convention, pad_to=None if convention == "comfy" else 77)
    arguments = ours.for_diffusers(pipe, ["a fox", LONG[:300]], "blurry", num_images_per_prompt=2)
    assert all(tensor.dtype == dtype for tensor in arguments["prompt_embeds"])
    first, second, third, _ = arguments["prompt_embeds"]
    assert torch.equal(first, second) and not torch.equal(first[:5], third[:5])
    images = run(pipe, **arguments)
    assert len(images) == 4 and images.isfinite().all()


def test_our_padding_is_hidden_from_chroma(oracles):
    pipe, ours = build("chroma"), combined(oracles, "chroma", "comfy")
    alone, padded = (
        run(pipe, **ours.for_diffusers(pipe, "a fox", other), guidance_scale=1) for other in ("", LONG[:99])
    )
    assert_close(padded, alone)


def test_the_device_is_the_one_that_the_pipeline_works_on(oracles):
    arguments = combined(oracles, "sdxl").for_diffusers(build("sdxl").to("meta", torch.float16), "a fox")
    assert {(tensor.device.type, tensor.dtype) for tensor in arguments.values()} == {("meta", torch.float16)}


@pytest.mark.parametrize("target", ["sd15", "sdxl"])
def test_clip_skip(oracles, target):
    pipe = build(target, oracles)
    if target == "sd15":  # diffusers looks for the final norm where transformers 4 had it
        vars(pipe.text_encoder)["text_model"] = pipe.text_encoder
    expected = own_arguments(pipe, target, ["a fox"], negative_prompt=["blurry"], clip_skip=1)
    assert_same_arguments(combined(oracles, target, clip_skip=1).for_diffusers(pipe, "a fox", "blurry"), expected)
    from_the_top = {"sd15": 2, "sdxl": -3}[target]
    assert_close(
        combined(oracles, target, "comfy", clip_skip=from_the_top).encode("a fox").cond, expected["prompt_embeds"]
    )


def test_sd3_without_t5_and_with_another_length(oracles):
    pipe = build("sd3", oracles)
    expected = own_arguments(pipe, "sd3", ["a fox"], max_sequence_length=20)
    assert_same_arguments(combined(oracles, "sd3", pad_to=20).for_diffusers(pipe, "a fox"), expected)
    pipe.text_encoder_3 = None
    clips = triptych.combine("sd3", oracles.load("l"), oracles.load("g"), convention="diffusers")
    assert_same_arguments(clips.for_diffusers(pipe, "a fox"), own_arguments(pipe, "sd3", ["a fox"]))


@pytest.mark.parametrize("convention", ["comfy", "diffusers"])
@pytest.mark.parametrize(
    ("target", "pad_to", "rows"),
    [
        ("sd15", 154, 154),
        ("sd3", 32, 109),
        ("chroma", 32, 32),
        ("wan", 32, 32),
        ("qwen_image", 32, 32),
        ("z_image", 32, 32),
    ],
)
def test_pad_to_fixes_the_rows(oracles, convention, target, pad_to, rows):
    short, long = combined(oracles, target, convention, pad_to=pad_to).encode_many(["a fox", LONG])
    assert short.cond.shape[1] == long.cond.shape[1] == rows and not short.notices and "last" in long.notices[0]
    assert {name: t.shape for name, t in short.extras.items()} == {name: t.shape for name, t in long.extras.items()}
    if "image" in target:
        unpadded = combined(oracles, target, convention).encode("a fox").cond
        assert_close(short.cond[:, short.extras["attention_mask"][0].bool()], unpadded)


def test_pad_to_holds_for_what_stands_in(oracles):
    clip = oracles.load("l")
    assert triptych.combine("sdxl", clip, stand_in="zeros", pad_to=154).encode("a").cond.shape[1] == 154
    empty = triptych.combine("sd15", clip, stand_in="empty", pad_to=154).encode("a", strengths={"clip_l": 0})
    assert empty.cond.shape[1] == 154
    hidream = triptych.combine("hidream", oracles.load("t5"), pad_to=16)
    assert [result.cond.shape[1] for result in hidream.encode_many(["a", LONG])] == [16, 16]


def test_pad_to_pads_before_encoding_and_keeps_the_end(oracles):
    ours, tokenizer = combined(oracles, "flux", "comfy", pad_to=24), t5_tokenizer()
    for text in ("a fox", LONG):
        ids = tokenizer(text, padding="max_length", truncation=True, max_length=24, return_tensors="pt").input_ids
        assert_close(ours.encode(text).cond, oracles.model("t5")(ids)[0])
    z_image = combined(oracles, "z_image", "comfy", pad_to=12)
    assert_close(z_image.encode(LONG).cond, combined(oracles, "z_image", "comfy").encode("a red fox on").cond)


def test_the_command_line(oracles, tmp_path, capsys):
    from safetensors.torch import load_file

    options = ["--convention", "diffusers", "--pad-to", 154, "--clip-skip", 1, "--dtype", "bf16", "--target", "sd15"]
    assert run_cli(capsys, "encode", "a (fox)", *options, *oracles.arguments("l"), "-o", tmp_path / "a.st")[0] == 0
    expected = combined(oracles, "sd15", pad_to=154, clip_skip=1).encode("a (fox)", "plain").cond
    assert torch.equal(load_file(tmp_path / "a.st")["cond"], expected.bfloat16())


@pytest.mark.parametrize("target", ["sd3", "flux", "sdxl"])
def test_to_diffusers(oracles, target):
    pipe, ours = build(target), combined(oracles, target, "comfy", pad_to=77)
    options = {"true_cfg_scale": 4.0} if target == "flux" else {}  # without it Flux ignores the negative prompt
    fox, dog = ours.encode("a fox"), ours.encode("a dog")
    named = {"prompt_embeds": fox.cond, "pooled_prompt_embeds": fox.pooled}
    named |= {"negative_prompt_embeds": dog.cond, "negative_pooled_prompt_embeds": dog.pooled}
    expected = run(pipe, **named, **options)
    assert torch.equal(run(pipe, **fox.to_diffusers(dog), **options), expected)
    assert (run(pipe, **dog.to_diffusers(fox), **options) - expected).abs().max() > 1e-4  # so the image shows a swap


def test_refusals(oracles, tiny):
    pipe, sdxl, raw = build("sdxl"), combined(oracles, "sdxl", "comfy"), triptych.load(tiny.folder("clip"))
    for message, call in {
        "one length.*max_length": lambda: sdxl.encode("fox " * 80).to_diffusers(sdxl.encode("")),
        "must be a result of encode": lambda: sdxl.encode("a").to_diffusers("blurry"),
        "to_diffusers.*not raw": lambda: triptych.combine("raw", raw).encode("a").to_diffusers(),
        "for_diffusers.*not raw": lambda: triptych.combine("raw", raw).for_diffusers(pipe, "a"),
        "takes a diffusers pipeline": lambda: sdxl.for_diffusers("a fox", pipe),
        "has a UNet2DConditionModel": lambda: combined(oracles, "flux").for_diffusers(pipe, "a"),
        "width 2048, and sd15 gives 768": lambda: combined(oracles, "sd15").for_diffusers(pipe, "a"),
        "prompt must be a text": lambda: sdxl.for_diffusers(pipe, []),
        "3 prompts and 2 negative": lambda: sdxl.for_diffusers(pipe, ["a"] * 3, ["b"] * 2),
        "num_images_per_prompt": lambda: sdxl.for_diffusers(pipe, "a", None, 0),
        "too large for torch.float16": lambda: sdxl.for_diffusers(pipe.to(dtype=torch.float16), "(a:1e6)"),
        "Unknown convention": lambda: combined(oracles, "sdxl", "a1111"),
        "For diffusers the targets": lambda: triptych.combine("raw", raw, convention="diffusers"),
        "multiple": lambda: combined(oracles, "sdxl", pad_to=100),
        "whole number": lambda: combined(oracles, "flux", pad_to="512"),
        "no room": lambda: combined(oracles, "z_image", "comfy", pad_to=4).encode("a"),
        "0 to 1": lambda: combined(oracles, "sdxl", clip_skip=2),
        "reads a CLIP's rows": lambda: combined(oracles, "flux", clip_skip=1),
    }.items():
        with pytest.raises(TriptychError, match=message):
            call()
