"""What other packs do to a hosted CLIP never gives a wrong result, now or from the cache."""

import dataclasses
import json
import os
import shutil
from contextlib import ExitStack
from types import FunctionType
from unittest import mock

import pytest
import torch
from test_hosted import clip_lora

import hosted_kinds
import kind_parity
from comfy_host import our_clip
from support import hosted
from support.checks import error
from support.parity import assert_same, compare, encode, lora, text
from support.processors import quickest_at
from triptych import TriptychError

NO_RAM = "DefaultCPUAllocator: can't allocate memory"


def decoder_of(clip):
    return clip.cond_stage_model.gemma2_2b.transformer.model


def changed_config(clip, stack):
    stack.enter_context(mock.patch.object(decoder_of(clip).config, "rope_theta", 5.0))


def changed_method(clip, stack):
    kind = type(decoder_of(clip).layers[0].mlp)
    if not hasattr(kind, "is_changed"):
        forward = torch.no_grad()(lambda self, x, forward=kind.forward: -forward(self, x) + 1)
        stack.enter_context(mock.patch.multiple(kind, forward=forward, is_changed=True, create=True))


def changed_function(clip, stack):
    import comfy.text_encoders.llama as llama

    stack.enter_context(mock.patch.object(llama, "apply_rope", lambda q, k, freqs_cis: (q, k)))


def changed_torch(clip, stack):
    stack.enter_context(mock.patch.object(torch.nn.functional, "rms_norm", lambda x, *_, **__: x.tanh()))


def hook_on_all_modules(clip, stack):
    def hook(module, inputs, out):
        return out.flip(-1) if type(module).__name__ == "MLP" else out

    if not torch.nn.modules.module._global_forward_hooks:
        stack.enter_context(torch.nn.modules.module.register_module_forward_hook(hook))


def changed_tokenizer(clip, stack):
    stack.enter_context(mock.patch.object(clip.tokenizer.gemma2_2b, "pad_token", 5))
    stack.enter_context(mock.patch.object(clip.tokenizer.gemma2_2b, "start_token", 7))


CHANGES = (changed_config, changed_method, changed_function, changed_torch, hook_on_all_modules, changed_tokenizer)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_for_one_call(new_comfy, change):
    with hosted.pair("lumina2") as clips:
        plain = compare(clips, text("a fox"))
        with ExitStack() as stack:
            for clip in clips:
                change(clip, stack)
            assert error(compare(clips, text("a fox"))[0][0], plain[0][0]) > 0.01
            is_code = change not in (changed_config, changed_tokenizer)
            assert any("is not cached" in n and "test_hosted_cache.py" in n for n in clips[0].stats.notices) == is_code
            compare(clips, text("a fox at night"))
        compare(clips, text("a fox at night"))
    hosted.restart()
    with hosted.pair("lumina2") as clips:
        compare(clips, text("a fox"))
        assert clips[0].stats.passes == 0


def in_a_copy(weight):
    copy = weight.to(torch.float32)
    copy += 1


def through_numpy(weight):
    weight.detach().cpu().numpy()[5] = 2


def put_back(weight):
    backup = weight.to(torch.float32)
    weight.zero_()
    weight.copy_(backup)


def after_an_encode(weight):
    row = weight[5]
    yield
    row.fill_(3)


WRITES = {
    "a row": (lambda weight: weight.data[5].copy_(torch.ones(())), True),
    "a view of a view": (lambda weight: weight.T[:, 5:9].data.mul_(9), True),
    "some rows": (lambda weight: weight.data[5:9].fill_(0.5), True),
    "a chunk": (lambda weight: weight.chunk(2)[1].zero_(), True),
    "out=": (lambda weight: torch.mul(weight, 3, out=weight), True),
    "init": (lambda weight: torch.nn.init.constant_(weight, 0.1), True),
    "numpy": (through_numpy, True),
    "a view that is kept": (after_an_encode, True),
    "a copy": (in_a_copy, False),
    "a clone": (lambda weight: weight.clone().zero_(), False),
    "a backup": (put_back, False),
    "a look": (lambda weight: weight[5].sum(), False),
}


def test_writes_to_a_parameter_and_to_its_copies(comfy):
    with hosted.thin("sd15") as (kind, names), torch.inference_mode():
        plain = encode(hosted_kinds.ours(kind, names), "a fox")
        for name, (write, changes) in WRITES.items():
            clips = hosted_kinds.ours(kind, names), hosted_kinds.stock(kind, names)
            for clip in clips:
                steps = write(clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers[0].mlp.fc2.weight)
                for _ in steps if write is after_an_encode else ():
                    encode(clip, "a fox")
            assert (error(compare(clips, text("a fox"))[0][0], plain[0][0]) > 0.001) == changes, name
            assert bool(clips[0].stats.passes) == changes, name


def test_moving_the_model_reads_and_changes_nothing(new_comfy):
    from triptych.weights.weight import Weight

    with hosted.pair("wan") as clips:
        compare(clips, encode)
        with mock.patch.object(Weight, "tiles") as read:
            clips[0].cond_stage_model.to("cpu")
            compare(clips, encode)
        assert not read.called


def test_the_tokens_of_a_known_prompt_are_plain(comfy):
    with hosted.thin("wan") as (kind, names):
        encode(hosted_kinds.ours(kind, names), "a fox")
        hosted.restart()
        ours, stocks = (load(kind, names).tokenize("a fox") for load in (hosted_kinds.ours, hosted.stock))
        assert type(ours) is dict and json.dumps(ours) == json.dumps(stocks)


def test_a_smaller_lora_copied_over_the_one_in_use(comfy, shallow):
    original = shallow.folder("loras") / clip_lora(shallow)
    with hosted.pair("sd15") as (ours, stock):
        for clip in (ours, our_clip("sd15", hosted_kinds.paths(hosted_kinds.KINDS["sd15"], "")[0].name)):
            live = shutil.copyfile(original, original.with_name("shrinking.safetensors"))
            patched = lora(live.name)(clip)
            live.write_bytes(b"{}")  # in place, so that a mapping of it would now end the process
            assert len(encode(patched, "a new prompt")) == 1
            if clip is ours:
                assert_same(encode(patched, "a fox"), encode(lora(original.name)(stock), "a fox"))


def test_the_portable_builds_bare_file_names(new_comfy):
    """Its standard library is compiled with names such as dataclasses.py, and dataclasses make each config's repr."""
    import comfy.text_encoders.llama as llama

    wrapper = llama.Gemma2_2B_Config.__repr__
    assert wrapper.__globals__["__name__"] in (dataclasses.__name__, "reprlib")
    code = wrapper.__code__.replace(co_filename="dataclasses.py")
    bare = FunctionType(code, wrapper.__globals__, closure=wrapper.__closure__)
    with mock.patch.object(llama.Gemma2_2B_Config, "__repr__", bare), hosted.pair("lumina2") as clips:
        for passes in (1, 0):
            compare(clips, text("a fox"))
            assert (clips[0].stats.passes, clips[0].stats.notices) == (passes, [])


@pytest.mark.parametrize("weights", ["streamed", "stock"])
def test_another_packs_autocast_and_precision_reach_no_result(new_comfy, weights):
    with hosted.pair("wan", weights) as (ours, stock):
        expected = encode(stock)
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast("cpu", torch.bfloat16):
                assert_same(encode(ours), expected)
        finally:
            torch.set_float32_matmul_precision("highest")


def test_generation_with_little_memory(new_comfy):
    """With a LoRA, whose patched weights are kept for the length of the text."""
    from triptych.host.hosted.streaming import weights

    def keep(current, key, size, make, keep=weights.Pass.keep):
        return keep(current, key, size, mock.Mock(side_effect=RuntimeError(NO_RAM)))

    with hosted.thin("lumina2") as (kind, names):
        patch = lora(kind_parity.write_lora(kind, stock := hosted_kinds.stock(kind, names)))
        expected = hosted_kinds.use(kind, patch(stock), "generate", length=6)
        with mock.patch.object(weights.Pass, "keep", keep), hosted.lenient():
            ours = patch(hosted_kinds.ours(kind, names))
            assert hosted_kinds.use(kind, ours, "generate", length=6) == expected and ours.stats.weights == "streamed"
        short = mock.patch.object(weights.Weights, "matmul", side_effect=RuntimeError(NO_RAM))
        with short, pytest.raises(TriptychError, match="not enough free RAM"):
            hosted_kinds.use(kind, hosted_kinds.ours(kind, names, precision="fp32"), "generate")


def test_free_memory_empties_the_ram(served, server):
    def kept(rows):
        loader = {"name": "clip_l.safetensors", "device": "auto", "precision": "auto"}
        if rows:
            graph = {
                "load": ("TriptychLoadClipL", loader),
                "clip": ("TriptychCombine", {"target": "sd15", "clip_l": ["load", 0]}),
                "encode": ("CLIPTextEncode", {"clip": ["clip", 0], "text": "to be freed"}),
                "show": ("PreviewAny", {"source": ["encode", 0]}),
            }
            server.run({key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in graph.items()})
        return server.run({"1": {"class_type": "KeptBytes", "inputs": {"rows": rows}}})["1"]["kept"]

    assert all(kept(100))
    server.ask("/free", {"unload_models": True})
    assert all(kept(0))
    server.ask("/api/free", {"free_memory": True})
    assert kept(0) == [0, 0]


def test_the_switchs_fast_results_stay_apart_from_its_exact_ones(new_comfy):
    with hosted.thin("sd15") as (kind, names), quickest_at("BFloat16"):
        expected, results = encode(hosted.stock(kind, names))[0][0], []
        for is_fast in ("1", "0", "1"):
            with mock.patch.dict(os.environ, TRIPTYCH_FAST=is_fast):
                clip = hosted.switched(kind, names)
            results.append((error(encode(clip)[0][0], expected), clip.stats.arithmetic, clip.stats.is_hit))
            hosted.restart()
    fast, exact, known = results
    assert 1e-4 < fast[0] < 2e-2 and fast[1:] == ({"bf16"}, False)
    assert exact[0] < 1e-5 and exact[1:] == ({"float32"}, False)
    assert known == (fast[0], set(), True)
