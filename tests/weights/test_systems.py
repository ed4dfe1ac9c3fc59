"""Habits of operating systems: permissions that change under a run, and Windows' treatment of arguments."""

import os
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import typer

import triptych
from support.checks import assert_same_result, error, run_cli
from support.simulated import FAKE, GIB, Budget
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.engine.runtime import Runtime
from triptych.model_management import CPU
from triptych.walking import walk

has_ctime = pytest.mark.skipif(os.name == "nt", reason="Windows has no time of the last change")


@pytest.fixture
def path(tiny, tmp_path):
    path = shutil.copy(tiny.folder("clip") / "model.safetensors", tmp_path / "clip.safetensors")
    time.sleep(0.02)  # ctime advances in ticks
    return path


def encode(pipeline, prompt, device=CPU, **more):
    return pipeline.encode_tokens(pipeline.tokenize(prompt, Controls()), Runtime(device, **more), Overrides())


def test_chmod_stops_nothing_before_or_during_an_encode(path, passes):
    pipeline = triptych.combine("raw", triptych.load(path))
    first = encode(pipeline, "a fox")
    path.chmod(0o640)
    assert_same_result(encode(pipeline, "a fox"), first)
    passes.clear()
    encode(pipeline, "a fox")
    assert passes == []  # the cache works again
    assert_same_result(encode(pipeline, "a fox", cached=False, tick=lambda done, total: path.chmod(0o644)), first)


@has_ctime
@pytest.mark.parametrize("device", [CPU, FAKE], ids=["cpu", "kept on a device"])
def test_an_edit_that_only_ctime_shows_never_gives_old_output(path, device):
    encoder, memory = triptych.load(path), Budget(8 * GIB)
    pipeline, before = triptych.combine("raw", encoder), path.stat()
    old = encode(pipeline, "a fox", device, memory=memory)
    name = next(name for name in encoder.checkpoint.weights if name.endswith("0.mlp.fc2.weight"))
    ((offset, _),) = encoder.checkpoint.weights[name].stored.extents
    with open(path, "r+b") as file:  # at the tensor's start, far from the sample in its middle
        file.seek(offset)
        file.write(torch.full((16,), 3.0).numpy().tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fresh = encode(triptych.combine("raw", triptych.load(shutil.copy(path, path.with_stem("copy")))), "a fox")
    assert error(fresh.cond, old.cond) > 0.01
    for handle in (pipeline, triptych.combine("raw", triptych.load(path))):
        assert_same_result(encode(handle, "a fox", device, memory=memory), fresh)


def test_windows_does_not_expand_arguments(capsys, monkeypatch, tmp_path):
    """There, typer takes on the shell's job unless it is told not to."""
    monkeypatch.setenv("FOX", "dog")
    monkeypatch.chdir(tmp_path)
    as_on_windows = SimpleNamespace(**{**vars(os), "name": "nt"})
    monkeypatch.setattr(sys.modules[typer.core.__name__], "os", as_on_windows)
    status, _, err = run_cli(capsys, "inspect", "$FOX.safetensors")
    assert status == 1 and "$FOX.safetensors is not there" in err


def test_a_drive_on_which_windows_follows_no_links_is_still_listed(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/clip.safetensors").touch()

    def refuse(path, strict=False):
        raise OSError(22, "The volume does not contain a recognized file system")

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "resolve", refuse)
        found = [(folder, files) for folder, _, files in walk(tmp_path)]
    assert found == [(tmp_path, []), (tmp_path / "inner", ["clip.safetensors"])]
