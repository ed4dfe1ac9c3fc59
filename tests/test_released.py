"""Each release's interface still holds, and its files still open. The record.py beside them wrote the data."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import triptych
from support import interface
from support.checks import assert_close, run_cli
from support.interface import RELEASED, RELEASES, recorded

FILES = interface.released("files.json")
NUMBERS = {
    key: value for folder in RELEASES.values() for key, value in load_file(folder / "numbers.safetensors").items()
}


@pytest.mark.parametrize(("release", "call", "old"), recorded("interface.json", "calls"))
def test_arguments_keep_their_names_places_and_defaults(release, call, old):
    new = interface.parameters(call)
    if call == "Pipeline.encode":  # None stands for the convention's syntax; test_sliders shows that it is still comfy
        old = [[name, kind, "None" if name == "syntax" else default] for name, kind, default in old]
    assert new[: len(old)] == old
    assert all(default is not None or kind.startswith("VAR_") for _, kind, default in new[len(old) :])


def test_a_result_keeps_its_attributes():
    out = triptych.combine("raw", triptych.load(RELEASED / "encoders/clip.safetensors")).encode("a (fox")
    assert out.cond.shape == (1, 5, 4) and out.pooled.shape == (1, 4) and list(out.extras) == ["attention_mask"]
    assert isinstance(out.notices[0], str) and out.notices[0] in out.report
    assert issubclass(triptych.TriptychError, Exception)


@pytest.mark.parametrize(("release", "name", "old"), recorded("interface.json", "commands"))
def test_commands_keep_their_arguments_and_flags(release, name, old):
    new = interface.commands()[name]
    count = len(old["arguments"])
    assert new["arguments"][:count] == old["arguments"]
    assert not any(required for _, required in new["arguments"][count:])
    assert {flag: new["flags"].get(flag) for flag in old["flags"]} == old["flags"]
    assert not any(new["flags"][flag]["required"] for flag in new["flags"].keys() - old["flags"].keys())


@pytest.mark.parametrize(("release", "name", "tokens"), recorded("files.json", "encoders"))
def test_converted_encoders(release, name, tokens):
    encoder = triptych.load(RELEASED / name)
    assert encoder.tokenize("a red fox at night") == tokens
    assert_close(encoder.hidden_states(FILES["ids"]), NUMBERS[name])


@pytest.mark.parametrize("keep_norm", [True, False])
@pytest.mark.parametrize(("release", "name", "encoder"), recorded("files.json", "sliders"))
def test_sliders(release, name, encoder, keep_norm):
    steered = triptych.load(RELEASED / encoder).steer(RELEASED / name, 1.5, keep_norm)
    assert_close(
        triptych.combine("raw", steered).encode(FILES["prompt"]).cond, NUMBERS[f"{name} keep_norm={keep_norm}"]
    )


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A copy, since a run writes to its set."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return tmp_path / "released"


def rows(folder):
    entries = map(json.loads, (folder / "manifest.jsonl").read_text("utf-8").splitlines())
    return [(entry["prompt"], entry["file"]) for entry in entries]


@pytest.mark.parametrize(("release", "name", "arguments"), recorded("files.json", "sets"))
def test_a_set_opens_whole_and_resumes_without_encoding_again(workplace, capsys, passes, release, name, arguments):
    place = f"sets/{name}" if release == "35d81a4" else name
    folder, original = workplace / place, RELEASED / place
    command, held = ["encode", *arguments.split(), "-o", folder], rows(original)
    opened = triptych.EncodedSet(folder)
    assert len(opened) == len(held)
    for row, (prompt, file) in zip(opened, held, strict=True):
        assert row["prompt"] == prompt
        assert row["cond"].flatten().equal(load_file(original / file)["cond"].flatten())
    status, out, err = run_cli(capsys, *command)
    assert status == 0 and f"0 encoded, {len(held)} already done" in out, out + err
    assert passes == [] and rows(folder) == held
    for _, file in held:  # the first release's rows get a checksum, and keep their tensors
        now, before = load_file(folder / file), load_file(original / file)
        assert now.keys() == before.keys() and all(now[key].equal(before[key]) for key in before)
        assert release == "35d81a4" or (folder / file).read_bytes() == (original / file).read_bytes()

    lost = held[0][1]
    (folder / lost).unlink()
    assert f"1 encoded, {len(held) - 1} already done" in run_cli(capsys, *command)[1]
    again, expected = load_file(folder / lost), load_file(original / lost)
    assert again.keys() == expected.keys()
    for key, tensor in expected.items():
        assert again[key].dtype == tensor.dtype
        assert_close(again[key], tensor)


def test_an_sd3_set_that_was_only_begun_is_finished(workplace, shallow, capsys):
    encoders = [f"--encoder={shallow.path(name)}" for name in ("l", "g", "t5")]
    command = ["encode", "--prompts", "captions.txt", "--target", "sd3", *encoders, "-o", "sets/sd3"]
    status, out, err = run_cli(capsys, *command)
    assert status == 0 and "2 encoded, 0 already done" in out, out + err
