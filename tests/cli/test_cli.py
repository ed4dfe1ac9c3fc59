"""The command line."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import triptych
from support.checks import assert_close, assert_same_result, run_cli
from support.oracles import SIZES, oracles_in
from support.tiny import reference


def test_the_default_encoder(tmp_path, capsys):
    status, out, err = run_cli(capsys, "encode", "Hello world", "-o", tmp_path / "a.safetensors")
    assert status == 0 and "google/flan-t5-small" in err and "cond: [1, 3, 512]" in out
    expected = reference(hf.T5EncoderModel.from_pretrained("google/flan-t5-small"), torch.tensor([[8774, 296, 1]]))
    assert_close(load_file(tmp_path / "a.safetensors")["cond"], expected)


def test_every_control_reaches_the_encoders(sd3, shallow, tmp_path, capsys):
    encoders = [word for name in ("t5", "l", "g") for word in ("--encoder", shallow.path(name))]
    options = ["--syntax", "a1111", "--weighting", "a1111", "--text", "t5=a=狐", "--strength", "clip_g=0.5"]
    options += ["--max-length", "6", "--embeddings", shallow.embeddings(), "--target", "sd3", *encoders]
    prompt = "[a] embedding:all fox in snow"
    status, _, err = run_cli(capsys, "encode", prompt, *options, "-o", tmp_path / "a.safetensors")
    expected = sd3.encode(prompt, "a1111", "a1111", {"t5": "a=狐"}, {"clip_g": 0.5}, 6)
    assert status == 0 and err.count('Notice: Use English words instead. T5-XXL cannot read "狐"') == 1
    assert_close(load_file(tmp_path / "a.safetensors")["cond"], expected.cond)
    assert "a:0.909091 | embedding:all" in run_cli(capsys, "encode", prompt, *options, "--tokens")[1]


def test_errors_are_one_line(tiny, tmp_path, capsys):
    model = shutil.copy(tiny.folder("clip") / "model.safetensors", tmp_path)
    for arguments, message in (
        ([], "either a prompt"),
        (["a", "--encoder", tmp_path / "[red]gone.gguf"], "[red]gone.gguf is not there"),
        (["a", "--encoder", model, "--encoder", model], "need a --target"),
        (["a", "--encoder", model, "--strength", "0.5"], "must start with"),
        (["a", "--encoder", model, "-o", model], "already exists"),
        (["a", "--encoder", model, "-o", Path(model, "below a file")], "could not be written"),
        (["--prompts", tmp_path / "gone.txt", "--encoder", model, "-o", tmp_path / "out"], "could not be read"),
    ):
        status, _, err = run_cli(capsys, "encode", *arguments)
        assert status == 1 and message in err and len(err.strip().splitlines()) == 1


def test_the_version(capsys):
    assert run_cli(capsys, "--version")[:2] == (0, f"triptych {triptych.__version__}\n")


@pytest.fixture(scope="module")
def checkpoint(store):
    """Both CLIPs under the names of an SD3 checkpoint."""

    def write(folder):
        states = {key: load_file(oracles_in(store).path(key)) for key in ("l", "g")}
        named = {f"text_encoders.clip_{key}.transformer.{name}": t for key in states for name, t in states[key].items()}
        save_file(named, folder / "both.safetensors")

    return store.folder("two-clips", (SIZES["l"], SIZES["g"]), write) / "both.safetensors"


@pytest.mark.parametrize(
    ("target", "beside", "expected"),
    [
        ("sdxl", [], ["l", "g"]),
        ("sdxl_refiner", [], ["g"]),
        ("sd3", ["t5"], ["l", "g", "t5"]),
        ("flux", ["t5"], ["l", "t5"]),
        ("sdxl", ["l12"], ["l12", "g"]),  # a file of its own takes the place of the checkpoint's
    ],
)
def test_a_checkpoint_gives_the_encoders_that_the_target_needs(
    store, checkpoint, tmp_path, capsys, target, beside, expected
):
    oracles, output = oracles_in(store), tmp_path / "a.safetensors"
    files = [f"--encoder={path}" for path in (checkpoint, *map(oracles.path, beside))]
    status, _, err = run_cli(capsys, "encode", "a fox", "--target", target, *files, "-o", output)
    assert status == 0, err
    separate = triptych.combine(target, *map(oracles.load, expected))
    assert_same_result(triptych.Conditioning.load(output), separate.encode("a fox"))


def test_a_checkpoint_that_cannot_be_taken_whole_names_the_way_out(checkpoint, tmp_path, capsys):
    for arguments, message in (
        (["encode", "a", "--encoder", checkpoint], "=SOURCE, or give encode a --target"),
        (["convert", checkpoint, tmp_path / "a.gguf"], "=SOURCE"),
        (["encode", "a", "--encoder", checkpoint, "--target", "wan"], "wan has no free place"),
        (["encode", "a", "--encoder", checkpoint, "--target", "flux"], "flux needs T5-XXL"),
    ):
        status, _, err = run_cli(capsys, *arguments)
        assert status == 1 and message in err


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_a_missing_vocabulary_names_the_option(tiny, tmp_path, capsys, name):
    with pytest.raises(triptych.TriptychError, match="with tokenizer=.*no vocabulary"):
        triptych.load(tiny.folder(name)).tokenize("fox")
    command = ["encode", "fox", "--encoder", tiny.folder(name)]
    assert "--tokenizer" in run_cli(capsys, *command)[2]
    Tokenizer(models.WordLevel({"?": 0, "fox": 7}, unk_token="?")).save(str(tmp_path / "words.json"))
    assert "cond: [1, 1, 64]" in run_cli(capsys, *command, "--tokenizer", tmp_path / "words.json")[1]
