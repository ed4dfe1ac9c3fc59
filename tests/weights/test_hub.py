"""Hub ids. The hub is a folder here; the cache, and the client's reading of it, are the real ones."""

import errno
import os
import shutil
import socket
import time
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest

import triptych
from triptych import TriptychError


def listed(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


class Hub:
    """Serves `remote` as maker/model."""

    def __init__(self, folder, monkeypatch):
        self.remote, self.repository = folder / "remote", folder / "cache/models--maker--model"
        self.commit, self.asked = "0" * 40, 0
        self.full_at = self.changes_at = None  # the file at whose download the disk is full, or a new commit comes
        self.real = {
            "model_info": huggingface_hub.model_info,
            "hf_hub_download": partial(huggingface_hub.hf_hub_download, cache_dir=folder / "cache"),
        }
        self.monkeypatch = monkeypatch
        self.remote.mkdir()
        look_in_cache = partial(huggingface_hub.snapshot_download, cache_dir=folder / "cache")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", look_in_cache)
        for name in self.real:
            monkeypatch.setattr(huggingface_hub, name, getattr(self, name))

    @property
    def local(self):
        return self.repository / "snapshots" / self.commit

    def model_info(self, repo, timeout):
        self.asked += 1
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in listed(self.remote)])

    def hf_hub_download(self, repo, name):
        if name == self.full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name == self.changes_at:
            self.commit = "1" * 40
        (self.repository / "refs").mkdir(parents=True, exist_ok=True)
        (self.repository / "refs/main").write_text(self.commit)
        (self.local / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.remote / name, self.local / name)
        return str(self.local / name)

    def move_to(self, port):
        """From here on, the real client talks to a socket of the test's."""
        for name, call in self.real.items():
            self.monkeypatch.setattr(huggingface_hub, name, call)
        self.monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", f"http://127.0.0.1:{port}")
        self.monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


def test_only_one_encoder_of_a_diffusers_repository_is_fetched(tiny, hub):
    shutil.copytree(tiny.folder("clip"), hub.remote / "text_encoder")
    shutil.copytree(tiny.folder("t5"), hub.remote / "text_encoder_2")
    for name in ("text_encoder_2/model.fp16.safetensors", "text_encoder_2/pytorch_model.bin", "whole.safetensors"):
        (hub.remote / name).touch()
    assert triptych.load("maker/model", subfolder="text_encoder_2").architecture.part == "t5"
    assert [name for name in listed(hub.local) if "config" not in name] == ["text_encoder_2/model.safetensors"]
    with pytest.raises(TriptychError, match="clip_l in text_encoder, t5 in text_encoder_2"):
        triptych.load("maker/model")  # and not the one that happens to be here
    for part in ("t5", "clip_l"):
        assert triptych.load("maker/model", part=part).architecture.part == part


def test_one_file_of_several_can_be_named(tiny, hub):
    (hub.remote / "encoders").mkdir()
    for name, model in (
        ("clip_l.safetensors", "clip"),
        ("t5.safetensors", "t5"),
        ("encoders/t5 [b].safetensors", "t5"),
    ):
        shutil.copy(tiny.folder(model) / "model.safetensors", hub.remote / name)
    with pytest.raises(TriptychError, match="Name one, as in maker/model/clip_l.safetensors"):
        triptych.load("maker/model")
    with pytest.raises(TriptychError, match="has no t6.safetensors: it holds clip_l.safetensors"):
        triptych.load("maker/model/t6.safetensors")
    assert triptych.load("maker/model/encoders/t5 [b].safetensors").architecture.part == "t5"
    assert listed(hub.local) == ["encoders/t5 [b].safetensors"]
    triptych.load("maker/model/t5.safetensors")
    with pytest.raises(TriptychError, match="Name one"):
        triptych.load("maker/model")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("remote/encoders/t5.safetensors", "other/t5.safetensors", "a/b/../../t5.safetensors"):
        with pytest.raises(TriptychError, match="is not there"):
            triptych.load(path)
    assert hub.asked == 0


def test_a_full_disk_is_named_and_the_download_can_be_finished(tiny, hub):
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)
    hub.full_at = "model.safetensors"
    with pytest.raises(TriptychError, match="No space left on device.*free space") as raised:
        triptych.load("maker/model")
    assert "Check the name" not in str(raised.value)
    hub.full_at = None
    assert triptych.load("maker/model").architecture.part == "t5"


def test_weights_are_not_parted_from_their_config_by_a_new_commit(tiny, hub):
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)
    hub.changes_at = "model.safetensors"
    with pytest.raises(TriptychError, match="was changed on the hub during its download"):
        triptych.load("maker/model")
    assert listed(hub.local) == ["model.safetensors"]
    assert triptych.load("maker/model").architecture.part == "t5"
    assert listed(hub.local) == ["config.json", "model.safetensors"]


def test_weights_that_another_program_fetched_get_their_config(tiny, hub):
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)
    hub.hf_hub_download("maker/model", "model.safetensors")
    triptych.load("maker/model")
    assert "config.json" in listed(hub.local)


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "silent"])
@pytest.mark.parametrize("vocabulary", [True, False], ids=["whole", "no vocabulary"])
def test_a_downloaded_model_opens_at_once_when_the_hub_is_unreachable(tiny, hub, silent, vocabulary):
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)
    if vocabulary:
        (hub.remote / "spiece.model").touch()
    triptych.load("maker/model")
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        if silent:
            unreachable.listen()
        hub.move_to(unreachable.getsockname()[1])
        began = time.monotonic()
        assert triptych.load("maker/model").architecture.part == "t5"
        assert time.monotonic() - began < 5
        if silent and vocabulary:
            unreachable.setblocking(False)
            with pytest.raises(BlockingIOError):  # nobody called
                unreachable.accept()
        if not silent:
            with pytest.raises(TriptychError, match="no file or folder here, and could not be fetched"):
                triptych.load("maker/other")
