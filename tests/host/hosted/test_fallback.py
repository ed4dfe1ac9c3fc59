"""Stock is the fallback: whichever of our steps fails, and whatever was done before, the result is stock's."""

import os
import pkgutil
import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import hosted_kinds
import kind_parity
from comfy_host import run
from kind_parity import LIMIT, Step, error
from support import hosted
from support.parity import encode

# What fails, and what the node must then say. With None, it only costs a notice.
STEPS = {
    "host.hosted.files.opening:open_files": "own loader runs this encoder",
    "host.hosted.streaming.skeleton:build": "own loader runs this encoder",
    "host.hosted.streaming.operations:MetaOperations.Linear.__init__": "own loader runs this encoder",
    "host.hosted.model:HostedModel.__init__": "own loader runs this encoder",
    "host.hosted.naming:describe": "own loader runs this encoder",
    "host.hosted.clip:HostedPatcher.use_patches": "own loader runs this encoder",
    "host.hosted.code:_Walk": "is not cached",
    "host.hosted.cache_key:digest": "is not cached",
    "host.clip.patches:_content": "is not cached",
    "host.hosted.request:LoadRequest.verify": "was held by ComfyUI",
    "host.hosted.model:exact_arithmetic": "was held by ComfyUI",
    "engine.cache:Cache.get": "was held by ComfyUI",
    "engine.cache:Cache.put": "was held by ComfyUI",
    "host.hosted.model:choose_route": "was held by ComfyUI",
    "host.hosted.shortcuts.applying:shortcuts": "was held by ComfyUI",
    "host.hosted.shortcuts.prefix_cache:_signature": "shortcut",
    "host.hosted.streaming.weights:Streaming.tensor": "was held by ComfyUI",
    "engine.runner:Runner.run": "was held by ComfyUI",
    "engine.linear:Weights.matmul": "was held by ComfyUI",
    "weights.weight:Weight.tiles": "was held by ComfyUI",
    "host.clip.patches:HostPatches.apply": "was held by ComfyUI",
    "host.hosted.clip:prompt_notices": None,
    "host.clip.binding:note_lora": None,
    "host.ui.messages:show_on_node": None,
}
GRAPH = (Step(), Step(change="lora"), Step("generate", seed=1), Step(text="a boat", change="clip skip"))


@contextmanager
def failing(name):
    module, path = name.split(":")
    owner, _, attribute = path.rpartition(".")
    found = pkgutil.resolve_name(f"triptych.{module}:{owner}" if owner else f"triptych.{module}")
    with hosted.lenient(), mock.patch.object(found, attribute, side_effect=RuntimeError("made to fail")) as failure:
        yield failure


def test_each_step_fails_in_turn(new_comfy):
    from triptych.host.hosted.shortcuts import agreement

    with hosted.thin("lumina2") as (kind, names):
        expected, lora = kind_parity.stock_results(kind, names, GRAPH)
        for name, said in STEPS.items():
            with kind_parity.empty_cache(), mock.patch.dict(agreement._verdicts, clear=True):
                with failing(name) as failure, hosted.logged() as notices:
                    clip = hosted.switched(kind, names)
                    results = [kind_parity.take(kind, clip, step, lora)[0] for step in GRAPH]
                assert failure.called and (said in " ".join(notices) if said else not notices), (name, notices)
                for step, result in zip(GRAPH, results, strict=True):
                    assert error(result, expected[step]) <= LIMIT, (name, step)
            kind_parity.release()


def test_what_other_packs_changed_reaches_the_fallback(comfy):
    def changed(clip):
        layers = clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers
        with torch.inference_mode():
            layers[0].mlp.fc2.weight.data[5].mul_(30)
        layers[1].mlp.register_forward_hook(lambda module, inputs, out: -out)
        clip.cond_stage_model.clip_l.enable_attention_masks = True
        clip.patcher.add_object_patch("clip_l.transformer.text_model.final_layer_norm", torch.nn.Tanh())
        return clip

    with hosted.thin("sd15") as (kind, names):
        expected = encode(changed(hosted_kinds.stock(kind, names)))
        for name in ("engine.runner:Runner.run", "host.hosted.request:LoadRequest.verify"):
            clip = changed(hosted_kinds.ours(kind, names, "streamed"))
            with failing(name):
                assert error(encode(clip), expected) <= LIMIT and clip.stats.weights == "stock"
            assert error(encode(clip), expected) <= LIMIT
            assert clip.stats.weights == ("stock" if "Runner" in name else "streamed")  # a failed route is not retried


def test_a_route_that_has_failed_is_not_tried_again_and_its_result_is_cached(new_comfy):
    with hosted.pair("lumina2") as (ours, stock), failing("engine.runner:Runner.run") as failure:
        for prompt, passes in (("a fox", 1), ("a dog", 1), ("a fox", 0)):
            assert error(encode(ours, prompt), encode(stock, prompt)) <= LIMIT
            assert ours.stats.passes == passes and "made to fail" in ours.stats.notices[0]
    assert failure.call_count == 1


def test_an_input_that_fails_in_stock_too_leaves_the_route_as_it_was(new_comfy):
    with hosted.pair("lumina2") as (ours, stock):
        with pytest.raises(TypeError):
            ours.generate(ours.tokenize("a fox"), max_length="many")
        kind = hosted_kinds.KINDS["lumina2"]
        assert hosted_kinds.use(kind, ours, "generate") == hosted_kinds.use(kind, stock, "generate")
        assert (ours.stats.weights, ours.stats.notices) == ("streamed", [])


@pytest.mark.parametrize("name", ["engine.runner:Runner.run", "host.ui.messages:show_on_node"])
def test_under_the_tests_nothing_hides_a_bug_of_ours(new_comfy, name):
    strict = mock.patch.dict(os.environ, TRIPTYCH_STRICT="1")
    with hosted.pair("wan") as (ours, _), failing(name), strict, pytest.raises(RuntimeError, match="made to fail"):
        encode(ours)


def test_streaming_is_the_fallback_when_stock_fails(comfy):
    with hosted.pair("wan", "stock") as (ours, stock), failing("host.hosted.stock_clip:ignores_scales"):
        assert error(encode(ours), encode(stock)) <= LIMIT
        assert ours.stats.weights == "streamed" and "made to fail" in ours.stats.notices[0]


def test_triptych_load_clip_has_the_fallback_too(comfy):
    with hosted.thin("wan") as (kind, names), failing("host.hosted.streaming.skeleton:build"):
        assert error(encode(hosted_kinds.ours(kind, names)), encode(hosted.stock(kind, names))) <= LIMIT


def linear_layers(clip):
    return [module for module in clip.cond_stage_model.modules() if isinstance(module, torch.nn.Linear)]


def encoder_of(clip):
    return [module for module in clip.cond_stage_model.modules() if hasattr(module, "process_tokens")][-1]


def scratch_copy(clip):
    copy = linear_layers(clip)[2].weight.to(torch.float32)
    copy += 1


def negated(module, inputs, out):
    return -out


# Changes that stay on a model until it is loaded again.
CHANGES = (
    lambda clip: linear_layers(clip)[2].weight.data[5].copy_(torch.ones(())),
    lambda clip: linear_layers(clip)[3].weight.mul_(1.5),
    lambda clip: linear_layers(clip)[3].register_forward_hook(negated),
    lambda clip: setattr(encoder_of(clip), "enable_attention_masks", not encoder_of(clip).enable_attention_masks),
    lambda clip: clip.set_tokenizer_option("gemma2_2b_min_length", 40),
    scratch_copy,
)


def changed_class(stack):
    import comfy.clip_model
    import comfy.text_encoders.llama

    for kind in (comfy.text_encoders.llama.MLP, comfy.clip_model.CLIPMLP):
        halved = torch.no_grad()(lambda self, x, forward=kind.forward: forward(self, x) / 2)
        stack.enter_context(mock.patch.object(kind, "forward", halved))


@pytest.mark.parametrize(("name", "seed"), [("lumina2", 0), ("lumina2", 1), ("sd3_l_g", 2)])
def test_random_sequences(new_comfy, name, seed):
    """Each result is compared with that of a new stock CLIP, which has only had the changes that are in force."""
    draw, hits = random.Random(seed), 0
    texts = ("a red fox", "a red fox at night", "a (red:1.3) fox at dawn")
    with hosted.thin(name) as (kind, names), ExitStack() as packs, torch.inference_mode():
        lora = kind_parity.write_lora(kind, hosted_kinds.stock(kind, names))
        ours, changes = hosted.switched(kind, names), []
        for _ in range(30):
            action = draw.choice(("encode", "encode", "encode", "change", "class", "undo", "restart"))
            if action == "change":
                changes.append(draw.choice(CHANGES))
                ours.load_model()  # as stock, which would else change the weights of the last LoRA
                changes[-1](ours)
            elif action == "class":
                changed_class(packs)
            elif action == "undo":
                packs.close()
            elif action == "restart":
                packs.close()
                hosted.restart()
                weights = draw.choice(("auto", "stock"))
                ours, changes = hosted_kinds.ours(kind, names, weights), []
            step = Step(text=draw.choice(texts), change=draw.choice(("", "", "lora", "clip skip")))
            stock = hosted_kinds.stock(kind, names)
            for change in changes:
                change(stock)
            result, used = kind_parity.take(kind, ours, step, lora)
            assert error(result, kind_parity.take(kind, stock, step, lora)[0]) <= LIMIT, (action, step)
            hits += not used.stats.passes
    assert hits  # else it would say nothing about the cache


def test_a_file_that_stock_would_misread_still_stops_the_run(new_comfy, shallow):
    from safetensors.torch import save_file

    from triptych import TriptychError

    save_file({"decoder.conv_in.weight": torch.ones(2, 2)}, shallow.folder("text_encoders") / "a vae.safetensors")
    with hosted.thin("sd15"), hosted.switch_on(), pytest.raises(TriptychError, match="seems to be a VAE"):
        run("CLIPLoader", clip_name="a vae.safetensors", type="stable_diffusion")
