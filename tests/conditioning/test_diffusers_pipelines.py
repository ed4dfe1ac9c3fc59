"""Which of diffusers' pipelines for_diffusers serves, and which it refuses. The models have random weights."""

import inspect

import diffusers
import pytest
import torch
from test_diffusers import LONG, build, combined, denoiser, unet

import triptych
from support.checks import assert_close
from support.oracles import oracles_in, qwen_tokenizer, t5_tokenizer
from triptych import TriptychError
from triptych.conditioning.prompts import Controls

PROMPTS = ["Wow! a (red:1.2) fox <|endoftext|> here", LONG]
ROWS = 32  # in place of 512, which takes these deep encoders ten times as long
HEADS = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 16}


@pytest.fixture(scope="module")
def oracles(store):
    return oracles_in(store)


def pipeline(name, **parts):
    """A pipeline of that class, with None for every part that is not given."""
    kind = getattr(diffusers, name)
    needed = [one.name for one in inspect.signature(kind).parameters.values() if one.default is one.empty]
    pipe = kind(**{**dict.fromkeys(needed), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **parts})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents(pipe, **arguments):
    options = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
    return pipe(**arguments, **options, generator=torch.manual_seed(1))[0]


def klein(name="Flux2KleinPipeline", width=7680, **parts):
    torch.manual_seed(0)
    sizes = {"in_channels": 16, "num_single_layers": 1, "axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": False}
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8, 8, 8, 8), norm_num_groups=2, latent_channels=4)
    model = diffusers.Flux2Transformer2DModel(**HEADS, **sizes, joint_attention_dim=width)
    return pipeline(name, transformer=model, vae=vae, **parts)


def krea(**parts):
    torch.manual_seed(0)
    sizes = {"in_channels": 16, "num_key_value_heads": 1, "intermediate_size": 16, "axes_dims_rope": (8, 4, 4)}
    text = {"text_intermediate_size": 16, "num_layerwise_text_blocks": 0, "num_refiner_text_blocks": 1}
    return pipeline("Krea2Pipeline", transformer=diffusers.Krea2Transformer2DModel(**HEADS, **sizes, **text), **parts)


def test_flux_2_klein(oracles):
    pipe = klein(text_encoder=oracles.model("qwen3_deep"), tokenizer=qwen_tokenizer())
    ours = triptych.combine("flux2_klein", oracles.load("qwen3_deep"), convention="diffusers", pad_to=ROWS)
    arguments = ours.for_diffusers(pipe, PROMPTS)
    expected, _ = pipe.encode_prompt([*PROMPTS, ""], max_sequence_length=ROWS)
    assert_close(arguments["prompt_embeds"], expected[:2])
    assert_close(arguments["negative_prompt_embeds"], expected[[2, 2]])
    theirs = latents(pipe, prompt_embeds=expected[:2], negative_prompt_embeds=expected[[2, 2]])
    assert_close(latents(klein(), **arguments), theirs, 1e-3)
    for unguided in (klein(is_distilled=True), klein("Flux2KleinKVPipeline")):
        assert list(ours.for_diffusers(unguided, PROMPTS)) == ["prompt_embeds"]
    with pytest.raises(TriptychError, match="width 12288, and flux2_klein gives 7680"):
        ours.for_diffusers(klein(width=12288), PROMPTS)
    with pytest.raises(TriptychError, match="has another text encoder"):
        ours.for_diffusers(klein("Flux2Pipeline"), PROMPTS)


def test_the_larger_klein_has_the_convention_too(shallow, oracles):
    encoder = triptych.load(shallow.path("qwen3_8b"), tokenizer=oracles.load("qwen3_deep").tokenizer)
    ours = triptych.combine("flux2_klein", encoder, convention="diffusers", pad_to=16)
    assert ours.for_diffusers(klein(width=12288), LONG)["prompt_embeds"].shape == (1, 16, 12288)


def test_krea_2(oracles):
    """Its own padding lies before the template's end. Masked rows count for nothing, so only the others must agree."""
    pipe = krea(text_encoder=oracles.model("qwen3_vl"), tokenizer=qwen_tokenizer())
    ours = triptych.combine("krea2", oracles.load("qwen3_vl"), convention="diffusers", pad_to=ROWS)
    arguments = ours.for_diffusers(pipe, PROMPTS)
    for index, (expected, mask) in enumerate(zip(*pipe.encode_prompt(PROMPTS, max_sequence_length=ROWS), strict=True)):
        assert_close(arguments["prompt_embeds"][index][arguments["prompt_embeds_mask"][index]], expected[mask])
    theirs = latents(pipe, prompt=PROMPTS[0], negative_prompt="blurry", max_sequence_length=ROWS)
    assert_close(latents(krea(), **ours.for_diffusers(pipe, PROMPTS[0], "blurry")), theirs, 1e-3)
    as_in_comfy = triptych.combine("krea2", oracles.load("qwen3_vl")).for_diffusers(pipe, "a fox", "a big blur")
    expected = latents(krea(), **ours.for_diffusers(pipe, "a fox", "a big blur"))
    assert_close(latents(krea(), **as_in_comfy), expected, 1e-3)
    with pytest.raises(TriptychError, match="text_encoder_select_layers"):
        ours.for_diffusers(krea(text_encoder_select_layers=range(1, 13)), "a fox")


@pytest.mark.parametrize(("target", "key", "make"), [("flux2_klein", "qwen3_deep", klein), ("krea2", "qwen3_vl", krea)])
def test_the_usual_length_is_the_pipelines(oracles, target, key, make):
    rows = inspect.signature(make().__call__).parameters["max_sequence_length"].default
    usual, fixed = (triptych.combine(target, oracles.load(key), convention="diffusers", pad_to=n) for n in (None, rows))
    for prompt in PROMPTS:
        assert usual.tokenize(prompt, Controls("plain")) == fixed.tokenize(prompt, Controls("plain"))


def test_mochi(oracles):
    model = diffusers.MochiTransformer3DModel(**HEADS, pooled_projection_dim=16, time_embed_dim=16)
    pipe = pipeline("MochiPipeline", transformer=model, text_encoder=oracles.model("t5"), tokenizer=t5_tokenizer())
    arguments = triptych.combine("mochi", oracles.load("t5"), convention="diffusers").for_diffusers(pipe, PROMPTS)
    names = [sign + name for sign in ("", "negative_") for name in ("prompt_embeds", "prompt_attention_mask")]
    assert list(arguments) == names
    for name, expected in zip(names, pipe.encode_prompt(PROMPTS), strict=True):
        assert_close(arguments[name], expected)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("WanVACEPipeline", "WanVACE"),
        ("WanAnimatePipeline", "WanAnimate"),
        ("ChronoEditPipeline", "ChronoEdit"),
        ("SkyReelsV2Pipeline", "SkyReelsV2"),
        ("AnyFlowPipeline", "AnyFlow"),
        ("AnyFlowFARPipeline", "AnyFlowFAR"),
    ],
)
def test_wans_relatives(oracles, name, model):
    with torch.device("meta"):  # it only has to be there
        transformer = getattr(diffusers, f"{model}Transformer3DModel")()
    pipe = pipeline(name, transformer=transformer, text_encoder=oracles.model("umt5"), tokenizer=t5_tokenizer())
    arguments = combined(oracles, "wan").for_diffusers(pipe, "a  fox &amp; a dog")
    expected = pipe.encode_prompt("a  fox &amp; a dog", do_classifier_free_guidance=False, max_sequence_length=512)
    assert_close(arguments["prompt_embeds"], expected[0])


def test_other_unets(oracles):
    blocks = {"down_block_types": ("CrossAttnDownBlockMotion",), "up_block_types": ("CrossAttnUpBlockMotion",)}
    motion = diffusers.UNetMotionModel(block_out_channels=(32,), cross_attention_dim=768, **blocks)
    ours = combined(oracles, "sd15")
    expected = ours.for_diffusers(build("sd15"), "a fox")
    arguments = ours.for_diffusers(pipeline("AnimateDiffPipeline", unet=motion), "a fox")
    assert arguments.keys() == expected.keys() and all(arguments[name].equal(expected[name]) for name in expected)
    consistency = pipeline("LatentConsistencyModelPipeline", unet=unet(768), requires_safety_checker=False)
    assert list(ours.for_diffusers(consistency, "a fox")) == ["prompt_embeds"]
    with pytest.raises(TriptychError, match="takes no negative prompt"):
        ours.for_diffusers(consistency, "a fox", "blurry")


@pytest.mark.parametrize(
    ("name", "target", "reason"),
    [
        ("QwenImageEditPipeline", "qwen_image", "the picture too"),
        ("QwenImageEditPlusPipeline", "qwen_image", "the picture too"),
        ("QwenImageEditInpaintPipeline", "qwen_image", "the picture too"),
        ("BlipDiffusionPipeline", "sd15", "the picture too"),
        ("ZImageOmniPipeline", "z_image", "around its input pictures"),
        ("VisualClozeGenerationPipeline", "flux", "around its input pictures"),
        ("KolorsPipeline", "sdxl", "another text encoder"),
        ("StableDiffusionLatentUpscalePipeline", "sd15", "another output"),
        ("MarigoldDepthPipeline", "sd15", "takes no prompt_embeds"),
    ],
)
def test_a_pipeline_that_makes_other_embeddings_is_refused_before_any_pass(oracles, passes, name, target, reason):
    pipe = pipeline(name, **{"unet" if target.startswith("sd") else "transformer": denoiser(target)})
    with pytest.raises(TriptychError, match=f"This {name} .*{reason}"):
        combined(oracles, target).for_diffusers(pipe, "a fox")
    assert not passes


def test_a_users_own_pipeline(oracles):
    class Looking(diffusers.QwenImagePipeline):
        def encode_prompt(self, prompt, image=None): ...

    class Wrapped(diffusers.QwenImagePipeline):
        def __call__(self, **arguments): ...

    ours, parts = combined(oracles, "qwen_image"), build("qwen_image").components
    with pytest.raises(TriptychError, match="the picture too"):
        ours.for_diffusers(Looking(**parts), "a fox")
    assert "negative_prompt_embeds" in ours.for_diffusers(Wrapped(**parts), "a fox", "blurry")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("QwenImageImg2ImgPipeline", "qwen_image"),
        ("QwenImageLayeredPipeline", "qwen_image"),
        ("FluxKontextPipeline", "flux"),
    ],
)
def test_a_picture_that_only_the_denoiser_sees_is_no_obstacle(oracles, name, target):
    ours = combined(oracles, target, pad_to=16)
    arguments = ours.for_diffusers(pipeline(name, transformer=denoiser(target)), "a fox")
    assert arguments["prompt_embeds"].equal(ours.for_diffusers(build(target), "a fox")["prompt_embeds"])


def test_modular_pipelines(oracles):
    def modular(blocks):
        blocks.sub_blocks.pop("text_encoder")
        pipe = blocks.init_pipeline()
        pipe.update_components(transformer=denoiser("qwen_image"))
        return pipe

    ours = combined(oracles, "qwen_image")
    assert "prompt_embeds" in ours.for_diffusers(modular(diffusers.QwenImageAutoBlocks()), "a fox", "blurry")
    with pytest.raises(TriptychError, match="the picture too"):
        ours.for_diffusers(modular(diffusers.QwenImageEditAutoBlocks()), "a fox")
