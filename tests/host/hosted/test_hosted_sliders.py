"""Sliders and strengths on a hosted CLIP, against our own encoders and against hooks on stock's model."""

import copy
import json
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import hosted_kinds
from comfy_host import run
from support.checks import assert_close, error
from support.ggufs import write_vector
from support.hosted import lenient, restart, stock, switched, thin
from support.parity import WEIGHTED, assert_same, both, encode, lora
from support.shallow import randn
from triptych import TriptychError


def slider(shallow, width, blocks=(1, 2), size=0.5):
    """Its name and its vectors."""
    vectors = {n: randn(width, seed=n) * size for n in blocks}
    return write_vector(shallow.folder("control_vectors") / f"w{width}-{len(blocks)}.gguf", vectors).name, vectors


def steered(clip, name, weight=1.0, keep_norm=True):
    return run("TriptychApplySlider", clip=clip, name=name, weight=weight, keep_norm=keep_norm)[1]


def blocks_of(clip):
    """The largest encoder's."""
    lists = [one for name, one in clip.cond_stage_model.named_modules() if name.endswith((".model.layers", ".block"))]
    return lists[0]


@contextmanager
def hooked(clip, vectors, keep_norm, seen=slice(None)):
    def steer(vector, output):
        x, *rest = output
        moved = x + vector
        if keep_norm:
            moved = moved * x[:, seen].norm() / moved[:, seen].norm()
        return moved.to(x.dtype), *rest

    with ExitStack() as stack:
        for n, vector in vectors.items():
            stack.enter_context(blocks_of(clip)[n].register_forward_hook(lambda _, __, out, v=vector: steer(v, out)))
        yield


@pytest.mark.parametrize("weights", ["streamed", "stock"])
def test_qwen3_equals_our_own(new_comfy, shallow, weights):
    with thin("z_image") as (kind, names):
        (folder := shallow.folder("text_encoders") / f"own {weights}").mkdir()
        (folder / "model.safetensors").hardlink_to(folder.parent / names[0])
        config = {"model_type": "qwen3", "hidden_size": 2560, "vocab_size": 151936, "num_attention_heads": 2}
        (folder / "config.json").write_text(json.dumps(config | {"head_dim": 32, "rope_theta": 1e6}))
        own, clip = run("TriptychLoadEncoder", name=folder.name)[0], hosted_kinds.ours(kind, names, weights)
        (name, _), plain = slider(shallow, 2560, (1, 7, 30)), encode(clip, "a red fox")
        for weight, keep_norm in ((1.0, True), (1.0, False), (-2.0, True)):
            encoder = run("TriptychApplySlider", encoder=own, name=name, weight=weight, keep_norm=keep_norm)[0]
            ours, hosted = (
                run("TriptychCombine", target="z_image", llm=encoder)[0],
                steered(clip, name, weight, keep_norm),
            )
            for text in ("a red fox", "a red fox in deep snow"):  # the second may use the prefix cache
                assert_same(encode(hosted, text), encode(ours, text))
            assert error(encode(hosted, "a red fox")[0][0], plain[0][0]) > 1e-2
        restart()
        again = steered(hosted_kinds.ours(kind, names, weights), name, -2.0)
        assert_same(encode(again, "a red fox"), encode(ours, "a red fox"))
        assert again.stats.hits and not again.stats.passes
        assert_same(
            encode(run("TriptychCombine", target="z_image", llm=run("TriptychSplitCLIP", clip=again)[3])[0]),
            encode(ours),
        )
        assert_same(encode(clip, "a red fox"), plain)

        if weights == "streamed":
            made = [
                run("TriptychMakeSlider", toward="dark", away="lit", name=f"from {key}", **{key: one})[0]
                for key, one in (("encoder", encoder), ("clip", again))
            ]
            assert_close(*(torch.stack(list(one.directions.values())) for one in made), 1e-3)


@pytest.mark.parametrize("name", ["lumina2", "gemma4_e2b", "qwen35_2b", "wan", "ltx2_dual_loader"])
def test_other_families(new_comfy, shallow, name):
    """Wan's and LTX-2's padding is masked, and left out by a shortcut."""
    with thin(name) as (kind, names):
        ours, stocks = switched(kind, names), stock(kind, names)
        if name == "ltx2_dual_loader":
            for clip in (ours, stocks):
                clip.set_tokenizer_option("gemma3_12b_min_length", 32)
        ((key, (tokens,)),) = stocks.tokenize("a red fox").items()
        module = next(stocks.cond_stage_model.children())
        file, vectors = slider(shallow, module.transformer.get_input_embeddings().weight.shape[1], (1,))
        seen = [row for row, (token, _) in enumerate(tokens) if token != module.special_tokens["pad"]]
        with hooked(stocks, vectors, True, seen if module.enable_attention_masks else slice(None)):
            assert_same(encode(steered(ours, file), "a red fox"), encode(stocks, "a red fox"))
        if name != "wan":
            made = run("TriptychMakeSlider", clip=ours, toward="dark", away="lit", name=name)[0]
            moved = run("TriptychApplySlider", clip=ours, slider=made)[1]
            assert error(encode(moved, "a red fox")[0][0], encode(ours, "a red fox")[0][0]) > 1e-3


@pytest.mark.parametrize("name, weights", [("anima", "streamed"), ("gemma4_e2b", "stock")])
def test_generation_is_steered_by_the_plain_sum(new_comfy, shallow, name, weights):
    from comfy import model_prefetch

    def generated(clip, text="a red fox"):
        return hosted_kinds.use(kind, clip, "generate", text, length=4)

    with thin(name) as (kind, names):
        ours, stocks = hosted_kinds.ours(kind, names, weights), stock(kind, names)
        file, vectors = slider(
            shallow, next(stocks.cond_stage_model.children()).transformer.model.config.hidden_size, size=9
        )
        plain, graphs, pop = generated(ours), [], model_prefetch.prefetch_queue_pop

        def watch(*args, **kwargs):
            graphs.append(not model_prefetch.args.disable_cuda_graphs)
            pop(*args, **kwargs)

        with mock.patch.object(model_prefetch, "prefetch_queue_pop", watch):
            first = generated(clip := steered(ours, file))
        assert graphs and not any(graphs[-20:]) and not model_prefetch.args.disable_cuda_graphs
        with hooked(stocks, vectors, keep_norm=False):
            assert first == generated(stocks) != plain
            assert generated(clip, "a red fox in snow") == generated(stocks, "a red fox in snow")
        assert generated(ours) == plain


def own_sd3(clip):
    clip_l, clip_g, t5, _ = run("TriptychSplitCLIP", clip=clip)
    return run("TriptychSD3", clip_l=clip_l, clip_g=clip_g, t5xxl=t5)[0]


@pytest.mark.parametrize("weights", ["streamed", "stock"])
def test_sd3(comfy, shallow, weights):
    with thin("sd3") as (kind, names):
        clip = hosted_kinds.ours(kind, names, weights)
        own = own_sd3(clip)
        encode(clip)
        for width in (768, 1280, 4096):  # each goes to the encoder that it fits, and only that one runs again
            clip, own = (steered(one, slider(shallow, width, (1,))[0]) for one in (clip, own))
            assert_same(encode(clip), encode(own))
            assert clip.stats.passes == 1
        for strengths in ({"clip_l": 0.5, "t5": -1.5}, {"t5": 0}, {"clip_g": 0}, {"clip_l": 0, "clip_g": 0}):
            inputs = {f"{part}_strength": value for part, value in strengths.items()}
            assert_same(*(run("TriptychEncode", clip=one, text=WEIGHTED, **inputs)[0] for one in (clip, own)))
            assert clip.stats.passes == 0
        assert_same(encode(clip), encode(own))


@pytest.mark.parametrize("name", ["sdxl", "chroma"])
def test_a_slider_made_of_a_clip_is_that_of_its_largest_encoder(new_comfy, shallow, name):
    with thin(name) as (kind, names):
        clip = hosted_kinds.ours(kind, names)
        encoder = [one for one in run("TriptychSplitCLIP", clip=clip) if one][-1]
        made = [
            run("TriptychMakeSlider", toward="dark", away="lit", name=f"{name} {number}", **source)[0].directions[1]
            for number, source in enumerate(({"encoder": encoder}, {"clip": clip}, {"clip": own_sd3(clip)}))
        ]
        assert_close(made[1], made[0])
        assert_close(made[2], made[0])


@pytest.mark.parametrize(
    "name, weights", [("kandinsky5", "streamed"), ("kandinsky5", "stock"), ("z_image", "streamed")]
)
def test_strength_of_a_language_model(new_comfy, shallow, name, weights):
    with thin(name) as (kind, names):
        clip = hosted_kinds.ours(kind, names, weights)
        ((cond, extras),) = encode(stock(kind, names), "a fox")
        for llm, clip_l in ((0.5, 1.0), (1.0, 1.0), (2.0, -1.0), (0.0, 1.0)):
            pooled = extras["pooled_output"]
            expected = [[cond * llm, {**extras, "pooled_output": None if pooled is None else pooled * clip_l}]]
            assert_same(
                run("TriptychEncode", clip=clip, text="a fox", llm_strength=llm, clip_l_strength=clip_l)[0], expected
            )


def test_strength_on_stocks_clip(comfy, shallow):
    for inputs in ({"t5_strength": 0.5, "clip_l_strength": 0}, {"t5_strength": 0}):
        assert_same(*(run("TriptychEncode", clip=clip, text="a fox", **inputs)[0] for clip in both(shallow)))
    assert "Clear t5_text" in run("TriptychEncode", clip=both(shallow)[1], text="a", t5_text="\t")[1]


def test_a_slider_is_never_lost(new_comfy, shallow):
    with thin("sd15") as (kind, names):
        plain, (name, _) = hosted_kinds.ours(kind, names), slider(shallow, 768, (1,))
        clip = steered(plain, name)
        own = run("TriptychCombine", target="sd15", clip_l=run("TriptychSplitCLIP", clip=clip)[0])[0]
        with lenient(), mock.patch("triptych.host.hosted.model.choose_route", side_effect=RuntimeError("broken")):
            assert_same(encode(clip), encode(own))  # stock's own public method is then the fallback
        assert "held by ComfyUI" in clip.stats.notices[-1]
        layers = shallow.lora("one", stems={"lora_te_text_model_encoder_layers_0_self_attn_v_proj": (768, 768)})
        assert_same(encode(lora(layers)(clip)), encode(steered(lora(layers)(plain), name)))
        for use in (
            clip.get_sd,
            lambda: copy.deepcopy(clip),
            lambda: run("CLIPMergeSimple", clip1=plain, clip2=clip, ratio=0.5),
            lambda: (clip.load_model(), clip.cond_stage_model.clip_l([[49406] + [49407] * 76])),
        ):
            with pytest.raises(TriptychError, match="would be lost"), torch.inference_mode():
                use()
        for other, file, message in (
            (plain, slider(shallow, 64)[0], "made for another model.*CLIP-L has width 768"),
            (stock(kind, names), name, "Load the CLIP with Triptych Load CLIP, or turn on"),
        ):
            with pytest.raises(TriptychError, match=message):
                steered(other, file)


def test_a_merge_of_hosted_clips_is_cached(new_comfy, shallow):
    with thin("sd3_l_t5") as (kind, names):
        layers = shallow.lora("one", stems={"lora_te_text_model_encoder_layers_0_self_attn_v_proj": (768, 768)})
        other = shallow.folder("text_encoders") / "copy.safetensors"
        other.write_bytes((other.parent / names[0]).read_bytes())

        def merged(load):
            return run(
                "CLIPMergeSimple",
                clip1=load(kind, names),
                clip2=lora(layers)(load(kind, [other.name, names[1]])),
                ratio=0.3,
            )[0]

        encode(hosted_kinds.ours(kind, names))
        for passes in (1, 0):  # CLIP-L alone, and then nothing
            assert_same(encode(ours := merged(hosted_kinds.ours)), encode(merged(stock)))
            assert ours.stats.passes == passes and not ours.stats.notices
            restart()
