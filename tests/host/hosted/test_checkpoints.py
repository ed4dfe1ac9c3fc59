"""Load Checkpoint under the switch, against the same node with the switch off."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import thin_checkpoints
from comfy_host import run
from comfy_queue import node
from support import hosted
from support.checks import error
from support.parity import WEIGHTED, assert_same, encode
from support.queued import IDEAS, on_a_small_gpu, sampled


@contextmanager
def checkpoint(shallow, kind):
    with hosted.thin(kind):
        name = thin_checkpoints.write(kind)
        yield name
        (shallow.folder("checkpoints") / name).unlink()


def both(name):
    """The node's outputs with the switch on, and off."""
    with hosted.switch_on():
        ours = run("CheckpointLoaderSimple", ckpt_name=name)
    return ours, run("CheckpointLoaderSimple", ckpt_name=name)


@pytest.mark.parametrize("kind", ["sd15", "sdxl", "sd3"])
def test_its_clip_is_streamed_and_cached(comfy, shallow, kind):
    with checkpoint(shallow, kind) as name, hosted.logged() as notices:
        (model, ours, _), (stock_model, stocks, _) = both(name)
        assert type(model.model) is type(stock_model.model)
        assert all(key.endswith("logit_scale") for key in ours.patcher.hosted.skeleton.real_parameters())
        expected = encode(stocks, WEIGHTED)
        assert_same(encode(ours, WEIGHTED), expected)
        assert ours.stats.passes and ours.stats.weights == "streamed"
        hosted.restart()
        ours = both(name)[0][1]
        assert_same(encode(ours, WEIGHTED), expected)
        assert not ours.stats.passes
        with mock.patch("triptych.host.hosted.request.LoadRequest.wants_stock", return_value=True):
            assert_same(encode(ours, "a dog"), encode(stocks, "a dog"))
        assert ours.stats.weights == "stock" and notices == []


def test_a_lora_on_the_weights_that_stock_cuts_or_turns(comfy, shallow):
    layer = "lora_te2_text_model_encoder_layers_0_self_attn_k_proj"
    lora = shallow.lora("for clip g", stems={layer: (1280, 1280), "lora_te2_text_projection": (1280, 1280)})
    path = shallow.folder("loras") / lora
    save_file(
        load_file(path) | {f"{layer.replace('_k_', '_v_')}.diff_b": torch.ones(1280)}, path.with_stem("with bias")
    )
    with checkpoint(shallow, "sdxl") as name:
        ours, stocks = both(name)
        plain, inputs = (
            encode(stocks[1]),
            {"lora_name": "with bias.safetensors", "strength_model": 0, "strength_clip": 1},
        )
        ours, stocks = (run("LoraLoader", model=model, clip=clip, **inputs)[1] for model, clip, _ in (ours, stocks))
        assert_same(result := encode(ours), encode(stocks))
        assert error(result[0][1]["pooled_output"], plain[0][1]["pooled_output"]) > 0.01
        saved, expected = ours.get_sd(), getattr(stocks, "state_dict_for_saving", stocks.get_sd)()
        key = "clip_g.transformer.text_projection.weight"
        assert error(saved[key].float(), expected[key].float()) < 1e-3


def test_with_no_encoder_inside_it_is_stocks(comfy, shallow):
    with checkpoint(shallow, "sd15") as name:
        path = shallow.folder("checkpoints") / name
        save_file(
            {key: one.clone() for key, one in load_file(path).items() if "diffusion_model" in key},
            bare := path.with_stem("bare"),
        )
        (model, clip, _), _ = both(bare.name)
        bare.unlink()
        assert clip is None and model is not None


def test_its_queued_prompts_are_encoded_while_it_is_on_the_gpu(new_comfy, shallow):
    with checkpoint(shallow, "sdxl") as name:
        stocks = run("CheckpointLoaderSimple", ckpt_name=name)[1]
        loader = node("CheckpointLoaderSimple", ckpt_name=name)
        graphs = [
            sampled({"all": loader, "yes": node("CLIPTextEncode", clip=["all", 1], text=text)}, "yes") for text in IDEAS
        ]
        with hosted.switch_on(), on_a_small_gpu() as gpu:
            done = gpu.queue.run(*graphs)
        assert gpu.evictions == 1
        assert [job.messages["yes"]["badge"] for job in done[1:]] == ["encoded earlier"] * 3
        for job, text in zip(done, IDEAS, strict=True):
            assert_same(job.values["yes"][0], encode(stocks, text))
