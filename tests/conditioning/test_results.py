"""Saved results, and the notice for prompts that encode_many reads as plain text."""

import pytest
import torch
from safetensors.torch import save_file

import triptych
from support.checks import assert_same_result, run_cli
from support.interface import RELEASED
from triptych import Conditioning, TriptychError


@pytest.fixture
def raw(tiny):
    return triptych.combine("raw", triptych.load(tiny.folder("clip")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_result_comes_back(sd3, raw, tmp_path, dtype):
    path = tmp_path / "résultat.safetensors"
    for result in (sd3.encode("a (狐"), raw.encode("a fox")):
        result.save(path, dtype)
        loaded = Conditioning.load(str(path))
        path.write_bytes(bytes(path.stat().st_size))  # the result must not depend on the file any longer
        assert (loaded.target, loaded.notices) == (result.target, result.notices)
        assert loaded.tensors.keys() == result.tensors.keys()
        for name, tensor in result.tensors.items():
            assert loaded.tensors[name].dtype == tensor.dtype
            assert loaded.tensors[name].equal(tensor.to(dtype).to(tensor.dtype))


def test_files_that_record_no_target(sd3, tmp_path):
    result = sd3.encode("a fox")
    save_file(result.tensors, path := tmp_path / "old.safetensors")
    with pytest.raises(TriptychError, match="Give Conditioning.load a target"):
        Conditioning.load(path).to_diffusers()
    assert Conditioning.load(path, "sd3").to_diffusers()["prompt_embeds"].equal(result.cond)
    row = Conditioning.load(RELEASED / "640b061/sets/clip/dog.safetensors")
    assert any(row.cond[0].equal(one["cond"]) for one in triptych.EncodedSet(RELEASED / "640b061/sets/clip"))


def test_the_command_lines_file(raw, tiny, tmp_path, capsys):
    run_cli(capsys, "encode", "a (fox", "--encoder", tiny.folder("clip"), "-o", tmp_path / "a.safetensors")
    loaded, expected = Conditioning.load(tmp_path / "a.safetensors"), raw.encode("a (fox")
    assert_same_result(loaded, expected)
    assert loaded.notices == expected.notices != []


def test_what_is_no_saved_result(raw, tiny, tmp_path):
    raw.encode("a fox").save(whole := tmp_path / "a.safetensors")
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-9])
    for arguments, message in (
        ([tmp_path / "gone"], "is not there"),
        ([tmp_path], "Name a result's file"),
        ([tmp_path / "cut"], "is damaged"),
        ([tiny.folder("clip") / "model.safetensors"], "no tensor named cond"),
        ([whole, "flux"], "encoded for raw, not flux"),
        ([whole, "flax"], "Unknown target"),
        ([None], "is a file"),
    ):
        with pytest.raises(TriptychError, match=message):
            Conditioning.load(*arguments)


def test_encode_many_says_where_it_differs_from_encode(shallow, caplog):
    pipeline = triptych.combine("sd15", triptych.load(shallow.path("l")), embeddings=shallow.embeddings())
    differing = ["a (red:1.5) fox", "a (red) fox", "a \\(red\\) fox", "embedding:all", "a fox <|endoftext|> b"]
    alike = ["a fox", "", "a [red] fox :)", "1 < 2"]
    results = list(pipeline.encode_many(iter([*alike, *differing])))
    assert caplog.text.count("default syntax") == 1 and "Prompt 5: " in caplog.text
    for prompt, result in zip([*alike, *differing], results, strict=True):
        is_noticed = any("default syntax" in notice for notice in result.notices)
        is_same = torch.allclose(result.cond, pipeline.encode(prompt).cond, atol=1e-3)
        assert is_noticed == (prompt in differing) == (not is_same), prompt


def test_a_syntax_that_was_named_or_is_the_conventions_gets_no_notice(raw, shallow):
    diffusers = triptych.combine("sd15", triptych.load(shallow.path("l")), convention="diffusers")
    prompts = ["a (red:1.5) fox"]
    for results in (
        raw.encode_many(prompts, "plain"),
        raw.encode_many(prompts, "a1111"),
        diffusers.encode_many(prompts),
    ):
        assert next(results).notices == []
