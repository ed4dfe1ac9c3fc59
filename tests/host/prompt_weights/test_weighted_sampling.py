"""Triptych Prompt Weights through stock's KSampler, on tiny random models, against a dense reference."""

import ast
import copy
import logging
import types
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from dense_reference import (
    encode,
    encode_once,
    model_of,
    pair_of,
    reference,
    sample,
    stock_clip,
    weighted,
    weights_by_key,
)
from test_packs import PACKS

import hosted_kinds
import tiny_diffusion
from comfy_host import add_nodes, run
from support.checks import assert_close, error
from support.shallow import randn
from tiny_diffusion import MODELS
from triptych import TriptychError

# "red" comes twice and "color" is in some templates, but only the places in brackets count.
POSITIVE, NEGATIVE = "a red fox with a red color in deep snow", "a grey cat with a grey coat in heavy rain"
WEIGHTS = {"red": 1.5, "color": -0.5, "deep snow": 0.25}, {"heavy rain": -1.0, "cat": 2.0}
NEGATIVE_WEIGHTS = {"red": -1.5, "deep snow": -0.5}, {"heavy rain": -1.0}
ON_T5 = ("flux", "wan", "wan22", "wan_i2v", "wan_camera", "wan_vace", "anima")


def typed(text, weights):
    for phrase, weight in weights.items():
        text = text.replace(phrase, f"({phrase}:{weight})", 1)
    return text


def with_values(conditioning, **values):
    return [[rows, entries | values] for rows, entries in conditioning]


def check(name, method="values", media="text", change=lambda one: one, before=None, after=None, offset=0, **more):
    """`change` is done to each conditioning, and `before` and `after` to the model around the node."""
    model, clip = pair_of(name)
    before, after = before or (lambda one: one), after or (lambda one: one)
    texts = POSITIVE, more.pop("negative", NEGATIVE)
    prompts = list(zip(texts, NEGATIVE_WEIGHTS if name in ON_T5 else WEIGHTS, strict=True))
    plain = [change(encode_once(clip, text, media)) for text, _ in prompts]
    keys = [weights_by_key(name, clip, *prompt, media, offset) for prompt in prompts]
    expected = reference(name, after(before(model)), *plain, keys, method, **more)
    ours, our_clip = weighted(before(model), clip, method=method)
    conditionings = [change(encode(our_clip, typed(*prompt), media)) for prompt in prompts]
    assert_close(sample(name, after(ours), *conditionings, **more), expected, 2e-5)
    assert error(sample(name, after(before(model)), *plain, **more), expected) > 2e-4  # the weights matter


@pytest.mark.parametrize("name", MODELS)
def test_each_family_equals_the_reference(new_comfy, name):
    check(name, batch=1 if name == "h3" else 2)


@pytest.mark.parametrize("name", ["qwen_image", "wan"])
def test_older_comfyui_too(comfy, name):
    check(name)


@pytest.mark.parametrize("name", ["z_image", "krea2", "qwen_image", "flux2", "h3", "ltx2"])
def test_bias(new_comfy, name):
    check(name, "bias")


def test_bias_adds_to_the_models_own_mask(new_comfy):
    def masked(conditioning):
        return with_values(conditioning, attention_mask=(torch.arange(conditioning[0][0].shape[1]) != 2).long()[None])

    check("qwen_image", "bias", change=masked)


@pytest.mark.parametrize("name", ["z_image", "krea2", "qwen_image", "klein", "h3", "ltx2", "flux", "wan", "anima"])
def test_a_prompt_with_no_weights_is_bit_identical(new_comfy, name):
    model, clip = pair_of(name)
    texts = [r"a fox :) \(asleep\), 16:9", "a (red:1.2) (fox:0)" if name in ON_T5 else ""]  # T5's are stock's own
    ours, our_clip = weighted(model, clip)
    expected = sample(name, model, *(encode(clip, text) for text in texts))
    assert torch.equal(sample(name, ours, *(encode(our_clip, text) for text in texts)), expected)
    assert not ours.hook_patches and ours.object_patches == model.object_patches and not model.wrappers


@pytest.mark.parametrize("name", ["flux", "wan", "anima"])
def test_on_t5_other_weights_stay_stocks_beside_a_negative_one(new_comfy, name):
    model, clip = pair_of(name)
    ours, our_clip = weighted(model, clip)
    plain = "a (big:1.3) fox in deep snow"
    expected = reference(name, model, encode(clip, plain), None, [weights_by_key(name, clip, plain, {"deep": -1})])
    assert_close(sample(name, ours, encode(our_clip, "a (big:1.3) fox in (deep:-1) snow")), expected, 2e-5)


def references(*shapes, **more):
    return lambda one: with_values(one, reference_latents=[randn(1, *shape) for shape in shapes], **more)


def test_pictures(new_comfy):
    check("qwen_image", media="image", change=references((16, 1, 4, 8), (16, 1, 5, 5)))
    check("krea2", media="image", change=references((16, 1, 4, 8), reference_latents_method="index_timestep_zero"))
    check("krea2", change=references((16, 1, 4, 8)))  # which this model ignores
    check("klein", change=references((128, 2, 3)))
    check("flux", change=references((16, 5, 7)))
    keyframes = [{"resolved_frame_index": 0, "latent": randn(1, 24, 1, 4, 6)}]
    check("h3", media="image", change=lambda one: with_values(one, minimax_keyframes=keyframes))
    check("h3", media="video")
    seen = SimpleNamespace(penultimate_hidden_states=randn(1, 257, 1280))
    check("wan_i2v", change=lambda one: with_values(one, clip_vision_output=seen))


def test_z_images_reference_pictures_come_before_the_text(new_comfy):
    check("z_image", change=references((16, 4, 8)), offset=32)
    seen = SimpleNamespace(last_hidden_state=randn(1, 36, 8), image_sizes=[(3, 96, 96)])
    captions = [randn(1, rows, 2560) for rows in (40, 3, 2)]
    omni = references((16, 4, 8), (16, 6, 6), reference_latents_text_embeds=captions, clip_vision_outputs=[seen])
    # Stock cannot batch prompts that have a caption behind the text. Those of unequal length run apart.
    check("z_image_omni", change=omni, offset=64 + 32, negative="a grey cat in heavy rain")


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("wan", [(16, 2, 32, 32)]), ("anima", [(16, 1, 32, 64)]), ("ltx2", [(128, 4, 16, 16), (8, 5, 16)])],
)
def test_an_image_with_as_many_tokens_as_the_text_has_rows(new_comfy, name, shapes):
    check(name, shapes=shapes)


def test_a_lora(new_comfy):
    import comfy.sd

    key = "diffusion_model.layers.0.attention.qkv"
    lora = {f"{key}.lora_up.weight": 0.2 * randn(768, 4), f"{key}.lora_down.weight": 0.2 * randn(4, 256)}

    def with_lora(model):
        patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)
        assert patched.patches
        return patched

    check("z_image", before=with_lora)
    check("z_image", after=with_lora)


def test_a_controlnet(new_comfy):
    import comfy.controlnet
    import comfy.ldm.flux.controlnet
    import comfy.ops

    net = comfy.ldm.flux.controlnet.ControlNetFlux(
        operations=comfy.ops.disable_weight_init, dtype=torch.float32, **MODELS["flux"].sizes
    )
    control = comfy.controlnet.ControlNet(tiny_diffusion.randomise(net), load_device=torch.device("cpu"))
    picture = hosted_kinds.image(0, height=48, width=80)

    def controlled(one):
        return run("ControlNetApply", conditioning=one, control_net=control, image=picture, strength=0.8)[0]

    check("flux", change=controlled)


@pytest.mark.parametrize("first", [True, False], ids=["before the node", "after it"])
def test_another_attention_override_still_runs(new_comfy, first):
    def doubled(model):
        def override(attention, q, *args, **kwargs):
            return attention(2 * q, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return model

    model, clip = pair_of("qwen_image")
    ours, our_clip = weighted(doubled(model) if first else model, clip)
    actual = sample("qwen_image", ours if first else doubled(ours), encode(our_clip, typed(POSITIVE, WEIGHTS[0])))
    same = model.clone()  # doubles the queries by its weights
    norms = {key: (value,) for key, value in model.model_state_dict().items() if key.endswith("_q.weight")}
    same.add_patches({key: (value.clone(),) for key, (value,) in norms.items() if "norm" in key})
    keys = weights_by_key("qwen_image", clip, POSITIVE, WEIGHTS[0])
    assert_close(actual, reference("qwen_image", same, encode(clip, POSITIVE), None, [keys]), 2e-5)


@pytest.mark.parametrize("name", ["z_image", "wan"])
def test_weights_reach_no_other_prompt_and_leave_the_batch_whole(new_comfy, name):
    model, clip = pair_of(name)
    ours, our_clip = weighted(model, clip)
    positive, plain = encode(our_clip, "a (red:-1) fox"), encode(clip, "a red fox")
    keys = [weights_by_key(name, clip, "a red fox", {"red": -1}), {}]
    (zeroed,), (plain_zeroed,) = (run("ConditioningZeroOut", conditioning=one) for one in (positive, plain))
    for negative, plain_negative in ((encode(our_clip, "a red fox"), plain), (zeroed, plain_zeroed)):
        batches = []
        with model.model.diffusion_model.register_forward_pre_hook(lambda _, x: batches.append(len(x[0]))):  # noqa: B023
            actual = sample(name, ours, positive, negative)
        assert batches == [2, 2]
        assert_close(actual, reference(name, model, plain, plain_negative, keys), 2e-5)


def test_nodes_that_keep_the_rows_keep_their_weights(new_comfy):
    def multiplied(one):
        return run("ConditioningMultiply", conditioning=one, multiplier=0.5)[0]

    def in_turns(one):
        early, late = (
            run("ConditioningSetTimestepRange", conditioning=one, start=start, end=start + 0.5)[0] for start in (0, 0.5)
        )
        return run("ConditioningCombine", conditioning_1=early, conditioning_2=late)[0]

    for change in (multiplied, in_turns, copy.deepcopy):
        check("qwen_image", change=change)


def test_context_windows_and_skipped_blocks(new_comfy):
    add_nodes("nodes_context_windows", "nodes_slg")
    windows = {"context_schedule": "standard_static", "context_stride": 1, "closed_loop": False, "dim": 2}
    windows |= {"context_length": 2, "context_overlap": 1, "fuse_method": "pyramid", "freenoise": False}
    skipped = {"double_layers": "1", "scale": 2.0, "start_percent": 0.0, "end_percent": 1.0}
    check("wan", after=lambda model: run("ContextWindowsManual", model=model, **windows)[0], shapes=[(16, 3, 6, 10)])
    check("wan", after=lambda model: run("SkipLayerGuidanceDiT", model=model, **skipped)[0])


def test_a_compiled_model(new_comfy):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model, clip = weighted(*pair_of("qwen_image"))
    compiled = model.clone()
    set_torch_compile_wrapper(compiled, "eager", keys=["diffusion_model.transformer_blocks.0.attn"])
    for text in ("a (red:2) fox", "a red (fox:-1)"):
        assert_close(*(sample("qwen_image", one, encode(clip, text)) for one in (compiled, model)))


def test_the_node_twice_weights_once(new_comfy):
    model, clip = pair_of("z_image")
    results = []
    for model_and_clip in (weighted(model, clip), weighted(*weighted(model, clip, method="bias"))):
        results.append(sample("z_image", model_and_clip[0], encode(model_and_clip[1], "a (red:2) fox")))
    assert torch.equal(*results)


KJ_FILE = PACKS / "ComfyUI-KJNodes/nodes/model_optimization_nodes.py"


@pytest.mark.skipif(not KJ_FILE.exists(), reason="needs ComfyUI-KJNodes in ~/comfy-packs")
@pytest.mark.parametrize(
    ("method", "text"),
    [("values", "a (red:0.3) fox in (deep snow:-1)"), ("bias", "(a red:1.7) fox in (deep snow:-0.5)")],
)
def test_krea2_equals_kjnodes(new_comfy, method, text):
    """Only the pack's code for this node is run, since importing all of it would change ComfyUI for other tests."""
    from comfy.ldm.modules import attention

    tree = ast.parse(KJ_FILE.read_text("utf-8"))
    tree.body = [
        one
        for one in tree.body
        if any(word in ast.unparse(one)[:30].lower() for word in ("krea2", "_qwen_", "_find_sub"))
    ]
    names = {**vars(attention), "types": types, "logging": logging}
    exec(compile(tree, KJ_FILE, "exec"), names)
    model, clip = pair_of("krea2")
    with torch.inference_mode():
        theirs = names["Krea2PromptWeight"]().encode(clip, model, text, 1.0)
    ours, our_clip = weighted(model, clip, method=method)
    assert_close(sample("krea2", ours, encode(our_clip, text)), sample("krea2", *theirs), 2e-5)


def test_conditionings_that_have_lost_their_weights_are_refused(new_comfy):
    ours, clip = weighted(*pair_of("z_image"))
    heavy, light = encode(clip, "a (red:2) fox"), encode(clip, "a grey cat")
    for to, source in ((heavy, light), (light, heavy)):
        both = {"conditioning_to": to, "conditioning_from": source}
        for joined in (
            run("ConditioningConcat", **both),
            run("ConditioningAverage", **both, conditioning_to_strength=0.5),
        ):
            with pytest.raises(TriptychError, match="joined, averaged or changed"):
                sample("z_image", ours, *joined)


def test_a_model_that_cannot_apply_the_weights_is_refused(new_comfy):
    model, clip = pair_of("z_image")
    conditioning = encode(weighted(model, clip)[1], "a (red:2) fox")
    with pytest.raises(TriptychError, match="Connect the MODEL output of Triptych Prompt Weights"):
        sample("z_image", model, conditioning)
    with pytest.raises(TriptychError, match="encoded for Z-Image, but the model is Qwen-Image"):
        sample("qwen_image", weighted(*pair_of("qwen_image"))[0], conditioning)
    with pytest.raises(TriptychError, match="not the text encoder of Wan"):
        weighted(model_of("wan"), clip)
    with pytest.raises(TriptychError, match="Connect model to a loader"):
        weighted(model, None)
    with pytest.raises(TriptychError, match=r"does not know this kind of model \(LongCatImage\)"):
        weighted(tiny_diffusion.build("LongCatImage", MODELS["flux"].sizes), clip)


def refused(name, finding, change=lambda model: None):
    ours, clip = weighted(*pair_of(name))
    change(ours)
    with pytest.raises(TriptychError, match=finding):
        sample(name, ours, encode(clip, "a (red:-1) fox"))


@pytest.mark.parametrize("from_step", [0, 1])
def test_a_patch_that_puts_rows_before_the_text_is_refused(new_comfy, from_step):
    steps = []

    def prepend(inputs):
        steps.append(None)
        longer = {key: torch.cat([inputs[key][:, :2], inputs[key]], 1) for key in ("txt", "txt_ids")}
        return inputs | (longer if len(steps) > from_step else {})

    refused("flux", "0 attention layers read the text, and not 2", lambda one: one.set_model_post_input_patch(prepend))


def test_a_changed_model_is_refused(new_comfy):
    import comfy.conds
    import comfy.ldm.wan.model as wan
    import comfy.model_base

    forward = wan.WanT2VCrossAttention.forward
    with mock.patch.object(wan.WanT2VCrossAttention, "forward", lambda *args, **_: forward(*args)):  # no options
        refused("wan", "0 attention layers read the text, and not 2")

    def guided(layer, x, context, **options):  # as normalised attention guidance does, with another prompt
        return forward(layer, x, context, **options) - forward(layer, x, context.flip(1), **options)

    with mock.patch.object(wan.WanT2VCrossAttention, "forward", guided):
        refused("wan", "4 attention layers read the text, and not 2")

    for rows, finding in ((512, "padded in another way"), (256, "256 rows, and not 512")):

        def padded_at_the_end(model, cross_attn, rows=rows, **_):
            padded = torch.nn.functional.pad(cross_attn, (0, 0, 0, rows - cross_attn.shape[1]))
            return {"c_crossattn": comfy.conds.CONDRegular(padded)}

        with mock.patch.object(comfy.model_base.Flux2, "extra_conds", padded_at_the_end):
            refused("flux2", finding)

    encoder = stock_clip("z_image").cond_stage_model
    whole = encoder.encode_token_weights
    with mock.patch.object(encoder, "encode_token_weights", lambda tokens: (whole(tokens)[0][:, :-2], None)):
        refused("z_image", "gave 9 rows for 11 tokens")
