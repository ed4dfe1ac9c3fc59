"""Hub ids, against a stand-in for the hub's client."""

import shutil

import huggingface_hub
import pytest

import triptych


def test_only_one_encoder_of_a_diffusers_repository_is_fetched(tiny, tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "local"
    shutil.copytree(tiny.folder("clip"), remote / "text_encoder")
    shutil.copytree(tiny.folder("t5"), remote / "text_encoder_2")
    for name in ("text_encoder_2/model.fp16.safetensors", "text_encoder_2/pytorch_model.bin", "whole.safetensors"):
        (remote / name).touch()

    def listed(folder):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))

    def download(repo, name):
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, local / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: listed(remote))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(triptych.TriptychError, match="clip_l in text_encoder, t5 in text_encoder_2"):
        triptych.load("maker/model")
    assert triptych.load("maker/model", part="t5").architecture.width == 256
    assert [name for name in listed(local) if "config" not in name] == ["text_encoder_2/model.safetensors"]


def test_without_a_connection(monkeypatch):
    def unreachable(repo):
        raise ConnectionError

    triptych.load("google/flan-t5-small")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert triptych.load("google/flan-t5-small").tokenize("Hello world") == [8774, 296, 1]
    with pytest.raises(triptych.TriptychError, match="no file or folder here, and could not be fetched"):
        triptych.load("maker/model")
