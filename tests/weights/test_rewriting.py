"""Nothing that an earlier conversion left changes a later one, and a finished one is not lost."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

import triptych
from support.checks import assert_close, padded_batch
from support.tiny import reference
from triptych import TriptychError, atomic

IDS, _ = padded_batch()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("file", ["model.safetensors", "a.gguf", "flax_model.msgpack"])
@pytest.mark.parametrize(("before", "after"), [(100_000, None), (None, 100_000), (50_000, 200_000), (None, None)])
def test_another_model_under_the_same_name(tiny, tmp_path, file, before, after):
    triptych.load(tiny.folder("llama31")).save(tmp_path / file, "fp32", before)
    (tmp_path / f"other-00001-of-00002{Path(file).suffix}.txt").write_text("mine")
    held, second = names(tmp_path), triptych.load(tiny.folder("qwen3"))
    with pytest.raises(TriptychError, match="already exists"):
        second.save(tmp_path / file, "fp32", after)
    assert names(tmp_path) == held
    paths = second.save(tmp_path / file, "fp32", after, overwrite=True)
    assert names(tmp_path) == sorted([*(path.name for path in paths), held[-1]])
    expected = reference(tiny.model("qwen3"), IDS)
    assert_close(triptych.load(tmp_path).hidden_states(IDS), expected)
    if file == "model.safetensors":
        assert_close(reference(hf.AutoModel.from_pretrained(tmp_path), IDS), expected)


def test_a_config_that_differs_only_in_a_setting_is_replaced(tiny, tmp_path):
    triptych.load(tiny.folder("llama")).save(tmp_path / "model.safetensors")
    scaled, expected = triptych.load(tiny.folder("llama31")), reference(tiny.model("llama31"), IDS)
    scaled.save(tmp_path / "model.safetensors", overwrite=True)
    assert_close(reference(hf.AutoModel.from_pretrained(tmp_path), IDS), expected)

    config = json.loads((tmp_path / "config.json").read_text())  # as the first release wrote it
    config |= {"rope_scaling": None, "rope_factors": scaled.architecture.rope_factors}
    (tmp_path / "config.json").write_text(json.dumps(config))
    scaled.save(tmp_path / "model.safetensors", overwrite=True)
    assert_close(reference(hf.AutoModel.from_pretrained(tmp_path), IDS), expected)


@pytest.mark.parametrize("name", ["t5_with_decoder", "clip_full"])
def test_the_models_own_config_stays(tiny, tmp_path, name):
    own = (tiny.folder(name) / "config.json").read_bytes()
    (tmp_path / "config.json").write_bytes(own)
    triptych.load(tiny.folder(name)).save(tmp_path / "model.safetensors")
    assert (tmp_path / "config.json").read_bytes() == own


def test_scaled_fp8_gets_no_config_by_which_transformers_would_misread_it(tiny, tmp_path):
    triptych.load(tiny.folder("llama")).save(tmp_path / "model.safetensors")
    triptych.load(tiny.folder("t5")).save(tmp_path / "model.safetensors", "fp8_scaled", overwrite=True)
    assert names(tmp_path) == ["model.safetensors"]


def test_the_source_and_folders_are_never_replaced(tiny, tmp_path):
    paths = triptych.load(tiny.folder("llama")).save(tmp_path / "a.safetensors", shard_size=100_000)
    with pytest.raises(TriptychError, match="being converted"):
        triptych.load(paths[0]).save(tmp_path / "a.safetensors", overwrite=True)
    (tmp_path / "b.gguf").mkdir()
    with pytest.raises(TriptychError, match="is a folder"):
        triptych.load(paths[0]).save(tmp_path / "b.gguf", overwrite=True)
    assert names(tmp_path) == sorted([*(path.name for path in paths), "b.gguf"])


_STALLED = """
import sys, pathlib, triptych.atomic
destination = pathlib.Path(sys.argv[1])
with triptych.atomic.staging(destination) as stage:
    stage.add(destination).write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_conversions_files_are_cleared_and_a_running_ones_are_not(tiny, tmp_path):
    encoder = triptych.load(tiny.folder("llama"))
    command = [sys.executable, "-c", _STALLED, tmp_path / "other.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as running:
        running.stdout.readline()
        unfinished = names(tmp_path)
        assert unfinished
        (old := tmp_path / f"0123456789abcdef{atomic.UNFINISHED}").write_text("as the first release left it")
        os.utime(old, (0, 0))
        encoder.save(tmp_path / "x.safetensors")
        assert names(tmp_path) == [*unfinished, "x.safetensors"]
        running.kill()
    encoder.save(tmp_path / "y.safetensors")
    assert names(tmp_path) == ["x.safetensors", "y.safetensors"]


@pytest.fixture
def scanner(monkeypatch):
    """Imitates Windows: `scanner(locked)` makes each rename fail for which `locked(source, target)` is true."""
    rename = os.replace
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)

    def hold(locked):
        def replace(source, target):
            if locked(source, target):
                raise PermissionError(13, "The file is being used by another process")
            rename(source, target)

        monkeypatch.setattr(os, "replace", replace)

    return hold


def test_a_virus_scanners_brief_lock_is_waited_out(tiny, tmp_path, scanner):
    tries = []
    scanner(lambda source, target: tries.append(source) or tries.count(source) <= 5)
    (path,) = triptych.load(tiny.folder("llama")).save(tmp_path / "a.safetensors")
    atomic.write_bytes(tmp_path / "small", b"all")
    assert_close(triptych.load(path).hidden_states(IDS), reference(tiny.model("llama"), IDS))
    assert (tmp_path / "small").read_bytes() == b"all" and len(tries) == 12


def test_a_lock_that_lasts_leaves_the_earlier_set_whole(tiny, tmp_path, scanner):
    paths = triptych.load(tiny.folder("llama")).save(tmp_path / "a.safetensors", shard_size=100_000)
    held = {path.name: path.read_bytes() for path in paths}
    scanner(lambda source, target: source == paths[2])
    with pytest.raises(TriptychError, match="used by another process"):
        triptych.load(tiny.folder("qwen2")).save(tmp_path / "a.safetensors", shard_size=100_000, overwrite=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == held


def test_a_disk_with_too_little_room_is_refused_at_once(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TriptychError, match="needs .* has 2 KiB free"):
        triptych.load(tiny.folder("llama")).save(tmp_path / "a.gguf", progress=pytest.fail)
