"""The command line on streams in cp1252, which is what pipes have on a Western Windows."""

import io
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import triptych
from support.checks import assert_close, command, run_cli

PROMPT = "a café, 狐 🦊"


class Stream(io.TextIOWrapper):
    def __init__(self, is_console):
        super().__init__(io.BytesIO(), "cp1252", write_through=True)
        self.is_console = is_console

    def isatty(self):
        return self.is_console


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copy(tiny.folder("clip") / "model.safetensors", tmp_path / "模型.safetensors")


@pytest.mark.parametrize("is_console", [False, True], ids=["pipe", "console"])
def test_every_command_prints_what_it_can_and_escapes_the_rest(model, tmp_path, capsys, monkeypatch, is_console):
    def run(*arguments):
        stream = Stream(is_console)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            status = run_cli(capsys, *arguments)[0]
        return status, stream.buffer.getvalue().decode("cp1252")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(tmp_path / "狐"))
    (tmp_path / "狐.txt").write_text(f"{PROMPT}\n\na dog", "utf-8")
    for arguments, expected_status, words in (
        (["--help"], 0, "conditioning"),
        (["encode", "--help"], 0, "caption set"),
        (["encode", "--狐"], 2, r"--\u72d0"),
        (["encode", PROMPT, "--encoder", model, "--tokens"], 0, "café"),
        (["encode", "embedding:狐", "--encoder", model], 0, r"\u72d0"),
        (["encode", "--prompts", "狐.txt", "--encoder", model, "-o", "set"], 0, r"Notice: \u72d0.txt"),
        (["inspect", model], 0, r"\u6a21\u578b"),
        (["inspect", "狐.gguf"], 1, r"\u72d0.gguf is not there"),
        (["convert", model, "狐.safetensors", "--dtype", "fp16"], 0, r"Wrote \u72d0.safetensors"),
        (["compare", model, "狐.safetensors", "--prompt", PROMPT], 0, r"a café, \u72d0 \U0001f98a"),
        (["slider", "--toward", "夜", "--away", "noon", "--encoder", model, "-o", "狐.gguf"], 0, r"\u72d0.gguf"),
        (["cache", "info"], 0, r"\u72d0: "),
    ):
        status, said = run(*arguments)
        assert status == expected_status and words in said, (arguments, said)
        assert r"\u25" not in said and r"\u28" not in said  # no bar or spinner is drawn with letters that it lacks


def test_a_prompt_reaches_a_new_process_whole(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    arguments = command("encode", PROMPT, "--encoder", model, "-o", "狐.safetensors")
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, cwd=tmp_path)
    assert done.returncode == 0 and rb"Wrote \u72d0.safetensors" in done.stdout, done.stderr
    (expected,) = triptych.combine("raw", triptych.load(model)).encode_many([PROMPT])
    assert_close(load_file(tmp_path / "狐.safetensors")["cond"], expected.cond)
