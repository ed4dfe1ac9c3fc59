"""Hub ids. The hub is a folder here; the cache, and the client's reading of it, are the real ones."""

import errno
import hashlib
import os
import shutil
import socket
import time
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

import triptych
from support.checks import assert_close, run_cli
from support.oracles import oracles_in
from support.tiny import reference
from triptych import TriptychError


def listed(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


class Hub:
    """Serves `remote` as maker/model, and the folders in `revisions` as its other branches."""

    def __init__(self, folder, monkeypatch):
        self.remote, self.repository = folder / "remote", folder / "cache/models--maker--model"
        self.commit, self.asked = "0" * 40, 0
        self.revisions = {}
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

    def branch(self, name):
        """A new branch's folder."""
        self.revisions[name] = self.remote.with_name(hashlib.sha1(name.encode()).hexdigest())
        return self.revisions[name]

    def _at(self, revision):
        """The files of a branch or a commit, and that commit."""
        if revision is None:
            return self.remote, self.commit
        folder = {**self.revisions, **{folder.name: folder for folder in self.revisions.values()}}[revision]
        return folder, folder.name

    def model_info(self, repo, revision, timeout):
        self.asked += 1
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in listed(self._at(revision)[0])])

    def hf_hub_download(self, repo, name, revision=None):
        if name == self.full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name == self.changes_at:
            self.commit = "1" * 40
        folder, commit = self._at(revision)
        ref, file = self.repository / "refs" / (revision or "main"), self.repository / "snapshots" / commit / name
        for path in (ref, file):
            path.parent.mkdir(parents=True, exist_ok=True)
        if revision != commit:
            ref.write_text(commit)
        if not file.exists():
            shutil.copy(folder / name, file)
        return str(file)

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


IDS = torch.tensor([[5, 9, 200, 1]])


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_revision_has_its_own_weights_and_config(tiny, hub, revision):
    shutil.copytree(tiny.folder("clip"), hub.remote, dirs_exist_ok=True)
    commit = shutil.copytree(tiny.folder("clip_gelu"), hub.branch(revision)).name  # only its config names gelu
    for chosen, model in ((None, "clip"), (revision, "clip_gelu"), (commit, "clip_gelu"), (None, "clip")):
        encoder = triptych.load("maker/model", revision=chosen)
        assert_close(encoder.hidden_states(IDS), reference(tiny.model(model), IDS))


def test_a_revision_has_its_own_vocabulary_and_is_not_fetched_twice(tiny, hub):
    for folder, word in ((hub.remote, "new"), (hub.branch("old"), "old")):
        shutil.copytree(tiny.folder("llama"), folder, dirs_exist_ok=True)
        shutil.copytree(tiny.folder("llama"), folder / "copy")
        Tokenizer(models.WordLevel({"?": 0, word: 7}, unk_token="?")).save(str(folder / "tokenizer.json"))
    assert triptych.load("maker/model").tokenize("old") == [0]
    assert triptych.load("maker/model", subfolder="copy", tokenizer="maker/model", revision="old").tokenize("old") == [
        7
    ]
    assert triptych.load("maker/model", revision="old").tokenize("old") == [7]
    asked = hub.asked
    assert triptych.load("maker/model", revision="old").tokenize("old") == [7] and hub.asked == asked


def test_a_wrong_revision_is_an_error_even_when_the_main_branch_is_here(tiny, hub):
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)
    triptych.load("maker/model")
    for source, revision, message in (
        ("maker/model", "v9", 'Check the name, the revision "v9"'),
        ("maker/model", "", "a branch, a tag or a commit"),
        ("maker/model", 3, "a branch, a tag or a commit"),
        (hub.remote, "main", "is for a hub id"),
    ):
        with pytest.raises(TriptychError, match=message):
            triptych.load(source, revision=revision)


def test_every_command_takes_a_revision(tiny, hub, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.folder("t5"), hub.remote, dirs_exist_ok=True)  # which none of these commands may take
    shutil.copytree(tiny.folder("clip"), hub.branch("a"))
    shutil.copytree(tiny.folder("clip_gelu"), hub.branch("b"))

    def run(*arguments, status=0):
        found, out, err = run_cli(capsys, *arguments)
        assert found == status, out + err
        return out + err

    ids = torch.tensor([[49406, 320, 49407]])
    for words in (
        ["maker/model", "--revision", "a"],
        ["clip_l=maker/model/model.safetensors", "--revision", "maker/model=a", "--revision", "b"],
        ["maker/model", "--blend", "maker/model", "--revision", "a"],
        [tiny.folder("clip"), "--blend", "maker/model", "--revision", "maker/model=a"],
    ):
        run("encode", "a", "-o", "a.safetensors", "--encoder", *words)
        assert_close(load_file("a.safetensors")["cond"], reference(tiny.model("clip"), ids))
    assert "CLIP" in run("inspect", "maker/model", "--revision", "a")
    run("convert", "maker/model", "copy.safetensors", "--revision", "b")
    assert_close(triptych.load("copy.safetensors").hidden_states(ids), reference(tiny.model("clip_gelu"), ids))
    run("slider", "--toward", "night", "--away", "noon", "-o", "s.gguf", "--encoder", "maker/model", "--revision", "a")
    triptych.load(tiny.folder("clip")).steer("s.gguf")
    compare = ["compare", "maker/model", "maker/model", "--prompt", "a", "--revision", "a"]
    assert "same numbers" in run(*compare) and "same numbers" not in run(*compare, "--other-revision", "b")
    assert not hub.local.exists()
    for words, message in (
        ([tiny.folder("clip"), "--revision", "a"], "no encoder here has"),
        (["maker/model", "--revision", "maker/typo=a"], "no encoder here has"),
        (["maker/model", "--revision", "a", "--revision", "b"], "OWNER/NAME=REVISION"),
    ):
        assert message in run("inspect", *words, status=1)


def test_a_repository_gives_a_target_its_encoders_and_again_offline(store, hub, capsys, monkeypatch):
    for folder, key, config in (
        ("text_encoder", "l", '{"model_type": "clip_text_model"}'),
        ("text_encoder_2", "t5", '{"model_type": "t5"}'),
    ):
        (hub.remote / folder).mkdir()
        (hub.remote / folder / "config.json").write_text(config, "utf-8")
        if key == "l":  # the T5 has no weights, so it must not be asked for
            shutil.copy(oracles_in(store).path(key), hub.remote / folder)
    command = ["encode", "a fox", "--encoder", "maker/model", "--target", "sd15"]
    assert "cond: [1, 77, 768]" in run_cli(capsys, *command)[1]
    monkeypatch.setattr(hub, "_at", None)  # every call to the hub now fails
    assert "cond: [1, 77, 768]" in run_cli(capsys, *command)[1]
