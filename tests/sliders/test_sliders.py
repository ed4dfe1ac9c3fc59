"""Control vectors, against a forward hook on transformers' models."""

import gguf
import pytest
import torch
import transformers as hf

import triptych
from night_slider import night_log_odds
from support import llama_cpp
from support.checks import assert_close, assert_same_result, error, padded_batch, run_cli
from support.ggufs import write_vector
from support.shallow import randn
from support.tiny import reference, text_model
from triptych import TriptychError
from triptych.sliders.making import SUBJECTS

IDS, MASK = padded_batch()


def directions(width, seed=0):
    return {n: randn(width, seed=seed + n) for n in (1, 2)}


def hooked(model, added, keep_norm, ids, mask):
    inner = text_model(model)
    blocks = inner.block if hasattr(inner, "block") else getattr(inner, "encoder", inner).layers

    def steer(vector, output):
        x = output[0] if isinstance(output, tuple) else output
        moved = x + vector
        if keep_norm:
            before, after = ((rows * mask[..., None]).norm(dim=(1, 2), keepdim=True) for rows in (x, moved))
            moved = moved * before / after
        return (moved, *output[1:]) if isinstance(output, tuple) else moved

    hooks = [blocks[n].register_forward_hook(lambda _, __, out, v=v: steer(v, out)) for n, v in added.items()]
    try:
        return reference(model, ids, mask)
    finally:
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize("keep_norm", [True, False])
@pytest.mark.parametrize("name", ["clip", "t5", "llama"])
def test_chained_vectors_match_a_forward_hook(tiny, tmp_path, name, keep_norm):
    encoder = triptych.load(tiny.folder(name))
    first, second = directions(encoder.architecture.width), {2: randn(encoder.architecture.width, seed=9)}
    steered = encoder.steer(write_vector(tmp_path / "a.gguf", first), 0.7, keep_norm)
    steered = steered.steer(write_vector(tmp_path / "b.gguf", second), -2, keep_norm)
    total = {1: 0.7 * first[1], 2: 0.7 * first[2] - 2 * second[2]}
    assert_close(steered.hidden_states(IDS, MASK), hooked(tiny.model(name), total, keep_norm, IDS, MASK))
    assert_close(encoder.hidden_states(IDS, MASK), reference(tiny.model(name), IDS, MASK))


def test_the_baseline_is_steered_and_the_cache_knows(tiny, tmp_path):
    encoder, added = triptych.load(tiny.folder("clip")), directions(64)
    path = write_vector(tmp_path / "a.gguf", added)
    ids = torch.tensor([encoder.tokenize("a fox"), [49406] + [49407] * 3])
    for weight in (0, 1, 2):
        z, empty = hooked(tiny.model("clip"), {n: weight * v for n, v in added.items()}, True, ids, torch.ones(2, 4))
        z[2] = empty[2] + 1.5 * (z[2] - empty[2])
        assert_close(triptych.combine("raw", encoder.steer(path, weight)).encode("a (fox:1.5)").cond[0], z)


@pytest.mark.parametrize("keep_norm", [True, False])
def test_shortcuts_stay_exact(shallow, tmp_path, keep_norm):
    def steered(encoder):
        return encoder.steer(write_vector(tmp_path / "a.gguf", directions(encoder.architecture.width)), 1, keep_norm)

    clip_l = steered(triptych.load(shallow.path("l")))
    ids = clip_l.tokenize("a fox")
    pooled = clip_l.hidden_states([ids + [49407] * 73])[:, 3]
    for target in ("flux", "sd3"):
        assert_close(triptych.combine(target, clip_l, stand_in="zeros").encode("a fox").pooled[:, :768], pooled)
    llama = steered(triptych.load("HuggingFaceTB/SmolLM2-135M-Instruct"))
    out = triptych.combine("raw", llama, template="Describe it:\n{}").encode("a fox")
    assert_close(out.cond, llama.hidden_states([llama.tokenize("Describe it:\na fox")])[:, -2:])
    umt5 = steered(triptych.load(shallow.path("umt5")))
    ids = umt5.tokenize("a fox")
    whole = umt5.hidden_states([ids + [0] * 20], [[1] * len(ids) + [0] * 20])
    assert_close(triptych.combine("wan", umt5).encode("a fox").cond[:, : len(ids)], whole[:, : len(ids)])


@pytest.fixture
def sets(tmp_path):
    names = ("mood__debias", "mood__dark", "mood__light", "tone__warm")
    vectors = {name: directions(256, 10 * seed) for seed, name in enumerate(names)}
    for name, added in vectors.items():
        write_vector(tmp_path / f"my-t5:3b-{name}.gguf", added)
    write_vector(tmp_path / "another-mood__dark.gguf", directions(64))
    return vectors


def test_sets(tiny, tmp_path, sets):
    encoder = triptych.load(tiny.folder("t5"))
    total = {n: sets["mood__debias"][n] + 0.5 * sets["mood__dark"][n] + sets["tone__warm"][n] for n in (1, 2)}
    by_file = encoder.steer(tmp_path / "my-t5:3b-mood__dark.gguf", 0.5).steer(tmp_path / "my-t5:3b-tone__warm.gguf")
    for steered in (encoder.steer(tmp_path, select="mood:dark:0.5, tone:warm:1"), by_file):
        assert_close(steered.hidden_states(IDS, MASK), hooked(tiny.model("t5"), total, True, IDS, MASK))


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ("", {"select": "size:big:1"}, 'axis "size".*mood:dark, mood:light, tone:warm'),
        ("", {"select": "mood:grim:1"}, 'direction "grim".*mood:dark'),
        ("", {"select": "mood:dark:much"}, "not a number"),
        ("", {"select": "mood:dark:nan"}, "not a number"),
        ("", {}, "axis:direction:weight.*mood:dark"),
        ("another-mood__dark.gguf", {}, "width 64.*width 256"),
        ("my-t5:3b-tone__warm.gguf", {"weight": float("inf")}, "not a number"),
        ("gone.gguf", {}, "not there"),
    ],
)
def test_errors_list_what_exists(tiny, tmp_path, sets, file, arguments, message):
    with pytest.raises(TriptychError, match=message):
        triptych.load(tiny.folder("t5")).steer(tmp_path / file, **arguments)


def test_the_slider_command(tiny, tmp_path, capsys):
    source, path = tiny.folder("clip"), tmp_path / "night.gguf"
    make = ["slider", "--encoder", source, "--away", "at noon", "-o", path, "--toward"]
    assert run_cli(capsys, *make, "at night")[0] == run_cli(capsys, *make, "at night")[0] == 0
    assert "already exists" in run_cli(capsys, *make, "at dusk")[2]
    assert "alike" in run_cli(capsys, *make, "At Noon")[2]
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert [(t.name, t.data.shape) for t in reader.tensors] == [("direction.1", (64,)), ("direction.2", (64,))]
    run_cli(capsys, "encode", "a", "--encoder", source, "--slider", f"{path}@2", "-o", tmp_path / "out.safetensors")
    from safetensors.torch import load_file

    plain, steered = (triptych.combine("raw", e) for e in (triptych.load(source), triptych.load(source).steer(path, 2)))
    assert_close(load_file(tmp_path / "out.safetensors")["cond"], steered.encode("a").cond)
    assert error(steered.encode("a").cond, plain.encode("a").cond) > 0.01
    assert_same_result(next(steered.encode_many(["a", "a much longer prompt"])), steered.encode("a"))


@pytest.mark.parametrize("name", ["clip", "flan-t5-small"])
def test_a_sliders_directions_add_up_to_the_gap_between_its_sides(tiny, tmp_path, name):
    if name == "clip":
        source, model, words = tiny.folder(name), tiny.model(name), slice(1, -1)
    else:
        source, words = f"google/{name}", slice(-1)
        model = hf.T5EncoderModel.from_pretrained(source)
        model.encoder.final_layer_norm = torch.nn.Identity()  # leaves the last block's own output
    encoder = triptych.load(source)

    def mean_by_block(phrase):
        outputs = (
            text_model(model)(input_ids=torch.tensor([encoder.tokenize(f"{one} {phrase}")]), output_hidden_states=True)
            for one in SUBJECTS
        )
        return torch.stack([torch.cat(out.hidden_states[1:])[:, words].mean(1) for out in outputs]).mean(0)

    with torch.no_grad():
        gap = mean_by_block("at night") - mean_by_block("at noon")
    reader = gguf.GGUFReader(triptych.make_slider(encoder, "at night", "at noon", tmp_path / "night.gguf"))
    assert_close(torch.stack([torch.tensor(tensor.data) for tensor in reader.tensors]).cumsum(0), gap[1:], 1e-3)


def test_a_slider_moves_unseen_prompts_on_real_flan_t5_base(tmp_path):
    odds = night_log_odds(tmp_path, [-2, 0, 2])
    assert (odds.diff(dim=0) > 0).all()
    assert odds.mean(1).tolist() == pytest.approx([-3.90, 0.03, 3.39], abs=0.02)  # the table in docs/sliders.md


def test_steering_equals_llama_cpps_on_a_real_model(tmp_path):
    llama_cpp.program("llama-debug")
    encoder, text = triptych.load("HuggingFaceTB/SmolLM2-135M-Instruct"), "A red fox sleeps under an old oak."
    slider = triptych.make_slider(encoder, "at night", "at noon", tmp_path / "night.gguf")
    (model,) = encoder.save(tmp_path / "model.gguf", "fp32")
    (ids, plain), (_, steered) = (llama_cpp.encode(model, text, *more) for more in ((), ("--control-vector", slider)))
    model.unlink()
    assert_close(encoder.steer(slider, keep_norm=False).hidden_states(ids), steered)
    assert error(steered, plain) > 0.2
