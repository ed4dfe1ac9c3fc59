"""Every kind of file, in folders whose names Windows' older functions and its code pages cannot take."""

import builtins
import errno
import os
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from support.checks import assert_close, padded_batch, run_cli
from support.shallow import randn
from support.tiny import reference
from support.tiny_vocabularies import byte_pairs, spiece
from triptych import EncodedSet
from triptych.engine.cache import CACHE

IDS, _ = padded_batch()
FOLDERS = {
    "other scripts": "Модели 模型 é 🦊",
    "punctuation": "100% [new] (1) #2 & 'more', a=b@c",
    "long": "/".join(["a long name " * 5 + "of a folder"] * 4),  # Windows' usual limit is 259 characters
}


@pytest.fixture(params=FOLDERS)
def folder(request, tmp_path):
    folder = tmp_path / FOLDERS[request.param]
    if os.name == "nt" and request.param == "long":
        folder = Path(rf"\\?\{folder}")  # this form has no limit, whatever the system's setting
    folder.mkdir(parents=True)
    return folder


@pytest.mark.parametrize("name", ["模型.safetensors", "模型.gguf", "模型.msgpack"])
def test_a_conversion_and_its_source(tiny, folder, capsys, name):
    torch.save(tiny.state("t5"), folder / "a.pt")
    status, _, err = run_cli(
        capsys, "convert", folder / "a.pt", folder / name, "--dtype", "fp32", "--shard-size", "3MB"
    )
    assert status == 0, err
    first = min(folder.glob("模型*"))
    assert_close(triptych.load(first).hidden_states(IDS), reference(tiny.model("t5"), IDS))


def test_vocabularies(tiny, folder):
    import sentencepiece

    (folder / "spiece.model").write_bytes(model := spiece())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode("a red fox", add_eos=True)
    assert triptych.load(tiny.folder("t5"), tokenizer=folder / "spiece.model").tokenize("a red fox") == expected
    llama, tokenizer = shutil.copytree(tiny.folder("llama"), folder / "llama"), byte_pairs()
    (llama / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    assert triptych.load(llama).tokenize("a red fox") == tokenizer.encode("a red fox").ids


def test_a_lora_a_slider_an_embedding_the_cache_and_a_result(tiny, folder, tmp_path, capsys, monkeypatch):
    def encode(place):
        stem = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"
        factors = {f"{stem}.lora_up.weight": randn(64, 4), f"{stem}.lora_down.weight": randn(4, 64)}
        model = shutil.copy(tiny.folder("clip") / "model.safetensors", place)
        save_file(factors, place / "стиль.safetensors")
        save_file({"emb_params": randn(2, 64)}, place / "лиса.safetensors")
        run_cli(capsys, "slider", "--toward", "night", "--away", "noon", "--encoder", model, "-o", place / "夜.gguf")
        monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(place / "cache"))
        options = ["--lora", place / "стиль.safetensors", "--slider", place / "夜.gguf", "--embeddings", place]
        for is_hit in (False, True):  # the second run replaces the first one's result
            CACHE.forget()
            status, out, err = run_cli(
                capsys, "encode", "a embedding:лиса", "--encoder", model, *options, "-o", place / "итог.safetensors"
            )
            assert (status, err, "cache hit" in out) == (0, "", is_hit)
        return load_file(place / "итог.safetensors")["cond"]

    (tmp_path / "plain").mkdir()
    assert_close(encode(folder), encode(tmp_path / "plain"))


@pytest.mark.parametrize("source", ["folder", "parquet"])
def test_a_caption_set(tiny, folder, capsys, source):
    captions = {"лиса": "a fox", "犬": "a dog"}
    if source == "parquet":
        with open(prompts := folder / "подписи.parquet", "wb") as file:
            pyarrow.parquet.write_table(pyarrow.table({"text": list(captions.values())}), file)
    else:
        (prompts := folder / "подписи").mkdir()
        for name, text in captions.items():
            (prompts / f"{name}.txt").write_text(text)
    arguments = ("encode", "--prompts", prompts, "--encoder", tiny.folder("clip"), "-o", folder / "набор")
    assert "2 encoded" in run_cli(capsys, *arguments)[1]
    assert "2 already done" in run_cli(capsys, *arguments)[1]
    pipeline = triptych.combine("raw", triptych.load(tiny.folder("clip")))
    for row, text in zip(EncodedSet(folder / "набор"), captions.values(), strict=True):
        assert_close(row["cond"], pipeline.encode(text).cond[0])


def test_a_caption_set_on_a_drive_where_windows_follows_no_links(tiny, tmp_path, capsys, monkeypatch):
    """Such as rclone's drives and some RAM disks."""

    def realpath(path, real=os.path.realpath, **options):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.EINVAL, "The volume does not contain a recognized file system")
        return real(path, **options)

    (tmp_path / "a.txt").write_text("a fox")
    arguments = ("encode", "--prompts", tmp_path / "a.txt", "--encoder", tiny.folder("clip"), "-o", tmp_path / "out")
    monkeypatch.setattr(os.path, "realpath", realpath)
    assert "1 encoded" in run_cli(capsys, *arguments)[1]
    assert "1 already done" in run_cli(capsys, *arguments)[1]


def test_a_plot(tiny, folder, capsys):
    assert run_cli(capsys, "compare", tiny.folder("clip"), tiny.folder("clip"), "--plot", folder / "图.png")[0] == 0
    assert (folder / "图.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("too_long", ["its name", "only its temporary name"])
def test_a_path_past_windows_limit_is_called_too_long(tiny, tmp_path, capsys, monkeypatch, too_long):
    """Unless long paths are turned on, Windows says that such a path does not exist. Wine has no limit."""

    def limited(call):
        def checked(*arguments, **options):
            for path in (one for one in arguments[:2] if isinstance(one, Path) and len(str(one)) > 259):
                names = (path, None, None) if call is not replace else (arguments[0], None, path)
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", *names)
            return call(*arguments, **options)

        return checked

    (folder := tmp_path / ("f" * (239 - len(str(tmp_path))))).mkdir()
    path = folder / "a.safetensors" if "temporary" in too_long else tmp_path / f"{'n' * 240}.safetensors"
    model, replace = tiny.folder("clip"), os.replace
    monkeypatch.setattr(os, "replace", limited(replace))
    monkeypatch.setattr(builtins, "open", limited(open))
    monkeypatch.setattr(Path, "write_bytes", limited(Path.write_bytes))
    for arguments in (("encode", "a fox", "--encoder", model, "-o", path), ("convert", model, path)):
        status, _, err = run_cli(capsys, *arguments)
        assert status == 1 and "too long" in err, err
    assert list(tmp_path.rglob("*")) == [folder]
