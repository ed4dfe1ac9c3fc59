"""LoRAs, layers and blends in the library and on the command line, against transformers on weights changed here."""

import copy
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from support.checks import assert_close, assert_same_result, error, padded_batch, run_cli
from support.ggufs import write_vector
from support.shallow import randn
from support.tiny import MODELS, randomise, reference
from triptych import TriptychError
from triptych.encoders.compare import yardsticks
from triptych.engine.cache import CACHE
from triptych.sliders import files

IDS, _ = padded_batch()


def version(tiny, name, seed):
    """Another model of the same shape, and its folder."""
    model = randomise(MODELS[name](), seed)
    model.save_pretrained(folder := tiny.base / f"{name}-{seed}")
    return model, folder


def mixed(model, other, amount):
    model = copy.deepcopy(model)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.lerp_(theirs, amount)
    return model


def with_lora(model, path, strength, seed=0):
    """Writes a LoRA as ComfyUI extracts one, of every weight, and gives the model with it merged in."""
    model, tensors = copy.deepcopy(model), {}
    for number, (name, weight) in enumerate(model.named_parameters(), 100 * seed):
        stem, _, leaf = f"text_encoders.any.transformer.{name}".rpartition(".")
        if weight.ndim == 2 and "relative_attention_bias" not in name:
            up, down = randn(len(weight), 2, seed=number) / 8, randn(2, weight.shape[1], seed=-number) * weight.std()
            tensors |= {f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down}
            weight += strength * up @ down
        else:
            tensors[f"{stem}.diff_b" if leaf == "bias" else f"{stem}.diff"] = diff = (
                randn(*weight.shape, seed=number) / 9
            )
            weight += strength * diff
    save_file(tensors, path)
    return model


@pytest.mark.parametrize("name", ["clip", "t5", "qwen2"])
def test_random_chains(tiny, tmp_path, name):
    """A saved chain is the same again. Each side of a blend has a chain of its own."""
    choices, versions = random.Random(name), [version(tiny, name, seed) for seed in (1, 2)]

    def chain(length):
        model, folder = choices.choice(versions)
        encoder = triptych.load(folder)
        for _ in range(length):
            amount = choices.uniform(-0.2, 1.2)
            if choices.random() < 0.5:
                model = with_lora(model, tmp_path / "lora.safetensors", amount, choices.randrange(9))
                encoder = encoder.lora(tmp_path / "lora.safetensors", amount)
            else:
                other_model, other = chain(length - 2)
                model, encoder = mixed(model, other_model, amount), encoder.blend(other, amount)
        return model, encoder

    for container, layer in (("safetensors", None), ("gguf", -2), ("msgpack", -3)):
        model, encoder = chain(4)
        encoder = encoder if layer is None else encoder.at_layer(layer)
        assert_close(encoder.hidden_states(IDS), expected := reference(model, IDS, layer=layer))
        (saved,) = encoder.save(tmp_path / f"chain.{container}", "fp32")
        assert_close(triptych.load(saved).hidden_states(IDS), expected)


@pytest.mark.parametrize("name", ["t5", "llama"])
@pytest.mark.parametrize("file, dtype", [("a.gguf", "q4_1"), ("a.safetensors", "fp8_scaled")])
def test_quantised_files_on_either_side(tiny, tmp_path, name, file, dtype):
    """Llama's GGUF has its rows in another order."""
    plain, (quantised,) = (
        triptych.load(tiny.folder(name)),
        triptych.load(version(tiny, name, 1)[1]).save(tmp_path / file, dtype),
    )
    (decoded,) = triptych.load(quantised).save(tmp_path / "decoded.safetensors", "fp32")
    other = copy.deepcopy(tiny.model(name))
    other.load_state_dict(load_file(decoded), strict=False)
    expected = reference(with_lora(mixed(tiny.model(name), other, 0.3), tmp_path / "lora.safetensors", 1), IDS)
    for blend in (plain.blend(triptych.load(quantised), 0.3), triptych.load(quantised).blend(plain, 0.7)):
        changed = blend.lora(tmp_path / "lora.safetensors")
        assert_close(changed.hidden_states(IDS), expected)
        (saved,) = changed.save(tmp_path / "saved.gguf", "fp32", overwrite=True)
        assert_close(triptych.load(saved).hidden_states(IDS), expected)


def test_pefts_dora_and_embedding_lora(tiny, tmp_path):
    model, tensors = copy.deepcopy(tiny.model("qwen3")), {}
    table, layer = model.model.embed_tokens.weight, model.model.layers[1].mlp.up_proj.weight
    a, b, up, down, lengths = randn(4, 300), randn(64, 4) / 4, randn(96, 4) / 4, randn(4, 64) / 8, randn(96) / 9 + 1
    for module, ending, tensor in (
        *(("embed_tokens", f"lora_embedding_{side}", one) for side, one in (("A", a), ("B", b))),
        *(("layers.1.mlp.up_proj", f"lora_{side}.weight", one) for side, one in (("A", down), ("B", up))),
        ("layers.1.mlp.up_proj", "lora_magnitude_vector", lengths),
    ):
        tensors[f"base_model.model.model.{module}.{ending}"] = tensor
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8}))
    table += 2 * (b @ a).T
    layer.copy_(torch.nn.functional.normalize(layer + 2 * up @ down, dim=1) * lengths[:, None])
    assert_close(triptych.load(tiny.folder("qwen3")).lora(tmp_path).hidden_states(IDS), reference(model, IDS))


def test_only_the_changed_encoder_runs_and_nothing_is_stale(shallow, tmp_path, passes):
    path = shutil.copyfile(shallow.path("l_other"), tmp_path / "other.safetensors")
    clip_l, other, clip_g = (triptych.load(one) for one in (shallow.path("l"), path, shallow.path("g")))
    lora, seen = shallow.folder("loras") / shallow.lora(), []
    triptych.combine("sdxl", clip_l, clip_g).encode("a fox")
    changes = [
        lambda: clip_l.blend(other, 0.3),
        lambda: clip_l.blend(other, 0.4),
        lambda: clip_l.blend(other.lora(lora), 0.4),
        lambda: clip_l.lora(lora).blend(other, 0.4),
        lambda: clip_l.blend(other, 0.4).lora(lora),
        lambda: clip_l.blend(other, 0.4).lora(lora, 0.5),
        lambda: clip_l.at_layer(-3),
    ]
    for change in changes:
        passes.clear()
        seen.append(triptych.combine("sdxl", change(), clip_g).encode("a fox"))
        assert [part for part, *_ in passes] == ["clip_l"]
    assert all(error(seen[0].cond, later.cond) > 1e-3 for later in seen[1:])
    passes.clear()
    CACHE.forget()  # as after a restart
    for change, first in zip(changes, seen, strict=True):
        assert_same_result(triptych.combine("sdxl", change(), clip_g).encode("a fox"), first)
    assert passes == []

    shutil.copyfile(shallow.path("l"), path)
    with pytest.raises(TriptychError, match="other.safetensors changed on disk"):
        triptych.combine("sdxl", changes[0](), clip_g).encode("a fox")
    same = triptych.combine("sd15", clip_l.blend(triptych.load(path), 0.3)).encode("a fox")
    assert_same_result(same, triptych.combine("sd15", clip_l).encode("a fox"))
    with pytest.raises(TriptychError, match="is the file being converted"):
        clip_l.blend(triptych.load(path)).save(path, overwrite=True)


def test_sliders_and_compare_honour_all_three(tiny, tmp_path):
    (other_model, folder), plain = version(tiny, "clip", 1), triptych.load(tiny.folder("clip"))
    model = with_lora(mixed(tiny.model("clip"), other_model, 0.25), tmp_path / "lora.safetensors", 0.5)
    model.save_pretrained(tmp_path / "merged")
    changed = plain.blend(triptych.load(folder), 0.25).lora(tmp_path / "lora.safetensors", 0.5).at_layer(-2)
    ours, whole = (
        files.read(triptych.make_slider(one, "red", "dog", tmp_path / "a.gguf", overwrite=True))
        for one in (changed, triptych.load(tmp_path / "merged"))
    )
    assert list(ours) == [1] and list(whole) == [1, 2]
    assert_close(ours[1], whole[1])

    ids = torch.tensor([plain.tokenize("a fox")])
    first, second = reference(tiny.model("clip"), ids), reference(model, ids, layer=-2)
    comparison = triptych.compare(plain, changed, "a fox")
    assert comparison.error == pytest.approx(float((second - first).norm() / first.norm()), rel=1e-4)
    assert (
        len(comparison.blocks) == 2
        and "with 25% of clip-1/model.safetensors, with a LoRA, with layer -2" in comparison.other
    )

    slider = write_vector(tmp_path / "b.gguf", {1: randn(64)})
    steered = plain.steer(slider, 2).blend(plain.steer(slider, -1), 0.25)
    assert_close(steered.hidden_states(IDS), plain.steer(slider, 1.25).hidden_states(IDS))


def test_compare_gives_the_scale_of_common_formats(tmp_path):
    real = triptych.load("google/flan-t5-base")
    (path,) = real.save(tmp_path / "a.safetensors", "bf16")
    comparison = triptych.compare(real, path)
    path.unlink()
    assert comparison.error == pytest.approx(yardsticks.T5.errors["bf16"], rel=0.02)
    assert "on Flan-T5-Base: fp16 0.077% < bf16 0.77% < THIS 0.772% < Q8_0 0.99%" in str(comparison)


def test_unlike_encoders_say_why(tiny, shallow):
    for first, second, why in (
        (shallow.path("l"), shallow.path("g"), "l.safetensors is CLIP-L and g.safetensors is CLIP-G"),
        (shallow.path("t5"), shallow.path("umt5"), "is T5-XXL and .* is UMT5-XXL"),
        (shallow.path("l"), shallow.path("l_long"), "has 77 positions and l_long.safetensors has 248"),
        (shallow.path("qwen3"), shallow.path("qwen3_deep"), "has 4 blocks and .* has 28"),
        (tiny.folder("clip"), tiny.folder("clip_gelu"), "has 1 attention heads and .* has 4"),
    ):
        with pytest.raises(TriptychError, match=f"cannot be blended: .*{why}"):
            triptych.load(first).blend(triptych.load(second))
    clip_l = triptych.load(shallow.path("l"))
    for message, call in {
        "is not one": lambda: clip_l.blend("other.safetensors"),
        "amount of a blend": lambda: clip_l.blend(clip_l, float("nan")),
        r"layers -1 \(the last\) to -3": lambda: clip_l.at_layer(-4),
        'not "0"': lambda: clip_l.at_layer(0),
    }.items():
        with pytest.raises(TriptychError, match=message):
            call()
    lacking = clip_l.blend(triptych.load(shallow.path("l_unprojected")))
    assert triptych.combine("sd3", lacking).encode("a").notices == []
    with pytest.raises(TriptychError, match="l_unprojected.safetensors lacks a text_projection"):
        triptych.combine("hidream", lacking)


def test_what_is_not_used_gets_a_notice(shallow):
    clip_l, t5 = triptych.load(shallow.path("l")), triptych.load(shallow.path("t5"))
    sd3 = triptych.combine("sd3", clip_l)
    for out, notice in (
        (triptych.combine("flux", clip_l.at_layer(-2), stand_in="zeros").encode("a"), "only its pooled vector"),
        (triptych.combine("sd15", clip_l.at_layer(-2), clip_skip=3).encode("a"), "a later setting"),
        (sd3.encode("a", texts={"clip_l": " "}), "Clear clip_l_text to use the main text. It holds only spaces"),
        (
            triptych.combine("sd3", t5).encode("a", texts={"t5": "\n\u200b"}),
            "Clear t5_text to use the main text. It holds only spaces",
        ),
        (sd3.encode("a", strengths={"t5": 0.5}), "t5_strength is not used"),
        (sd3.encode("a", strengths={"llm": 0}), "llm_strength is not used"),
    ):
        assert any(notice in one for one in out.notices), out.notices
    assert_same_result(sd3.encode("a fox", texts={"clip_l": " "}), sd3.encode(""))
    assert triptych.combine("sd15", clip_l.at_layer(2), clip_skip=2).encode("a").notices == []


@pytest.mark.parametrize("target, key", [("flux", "t5"), ("flux", "l"), ("sdxl", "g"), ("hunyuan_video", "l")])
def test_the_error_names_the_stand_in_that_would_do(shallow, target, key):
    encoder = triptych.load(shallow.path(key))
    for stand_in in ("stock", "empty"):
        with pytest.raises(TriptychError, match="set stand_in to zeros"):
            triptych.combine(target, encoder, stand_in=stand_in)
    assert triptych.combine(target, encoder, stand_in="zeros").encode("a fox").cond.ndim == 3


def test_the_command_line(shallow, tmp_path, capsys):
    l_path, other, g_path, lora = *map(shallow.path, ("l", "l_other", "g")), shallow.folder("loras") / shallow.lora()
    changed = triptych.load(l_path).blend(triptych.load(other), 0.3).lora(lora, 0.5).at_layer(-3)
    options = ["--blend", f"clip_l={other}@0.3", "--lora", f"clip_l={lora}@0.5", "--encoder-layer", "clip_l=-3"]
    encode = ["encode", "a fox", "--target", "sdxl", "--encoder", l_path, "--encoder", g_path]
    own = ["--encoder-precision", "clip_g=bf16", "--encoder-device", "clip_g=cpu"]
    assert run_cli(capsys, *encode, *options, *own, "-o", tmp_path / "a.safetensors")[0] == 0
    expected = triptych.combine("sdxl", changed, triptych.load(g_path, precision="bf16")).encode("a fox")
    assert_close(load_file(tmp_path / "a.safetensors")["cond"], expected.cond)

    assert (
        run_cli(capsys, "convert", l_path, tmp_path / "b.safetensors", "--dtype", "fp32", "--no-measure", *options)[0]
        == 0
    )
    assert_close(triptych.load(tmp_path / "b.safetensors").hidden_states(IDS), changed.hidden_states(IDS))
    assert "The two give the same" in run_cli(capsys, "compare", tmp_path / "b.safetensors", l_path, *options)[1]
    for wrong, advice in (
        (["--blend", other], "Say which encoder the blend is for"),
        (["--encoder-layer", "clip_l=last"], "Write it like clip_l=-2"),
        (["--device", "clip_l=cpu"], "write --encoder-device clip_l=cpu"),
        (["--encoder-device", "t5=cpu"], "t5, which is not loaded"),
        (["--encoder-precision", "clip_l=fp7"], "Unknown precision"),
    ):
        assert advice in run_cli(capsys, *encode, *wrong)[2]

    (tmp_path / "set.txt").write_text("a fox\n")
    as_set = ["encode", "--prompts", tmp_path / "set.txt", "--encoder", l_path, "-o", tmp_path / "set", "--blend"]
    assert "1 encoded" in run_cli(capsys, *as_set, other)[1] and "1 already done" in run_cli(capsys, *as_set, other)[1]
    assert run_cli(capsys, *as_set, f"{other}@0.6")[0] == 1
