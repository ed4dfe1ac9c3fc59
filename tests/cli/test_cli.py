"""The command line, and the package as it is installed."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file

from comfy_host import ROOT
from support.checks import assert_close, run_cli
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
    assert status == 0 and err.count('Notice: T5-XXL cannot read "狐"') == 1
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


IMPORTS = """
import sys, triptych, triptych.cli
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["gguf", "msgpack", "google.protobuf"]))  # ComfyUI alone has none of these
assert triptych.combine("sd3").encode("a 狐").cond.shape == (1, 77, 4096)
triptych.combine("raw", triptych.load(sys.argv[1])).encode("a fox")
assert not {"transformers", "comfy", "jax", "ray"} & set(sys.modules)
"""


def test_installed_from_git_as_a_wheel_and_importing_only_what_is_needed(tiny, tmp_path, monkeypatch):
    """One test, because each build and each new process that imports torch takes seconds."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it could name the checkout

    def run(*arguments, cwd=tmp_path):
        done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    address = source
    if shutil.which("git"):  # without it, the wheel is built from the folder, as from a downloaded archive
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *step, cwd=source)
        address = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, address)
    # A new environment that borrows this one's dependencies. Only the outer one runs our editable install's hook.
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths(
        "venv" if sys.version_info >= (3, 11) else sysconfig.get_default_scheme(), {"base": tmp_path / "env"}
    )
    python, wheel = Path(paths["scripts"], "python"), next(tmp_path.glob("*.whl"))
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-compile", wheel)
    shutil.rmtree(source, ignore_errors=True)
    assert str(tmp_path / "env") in run(python, "-c", "import triptych; print(triptych.__file__)")
    assert (Path(paths["purelib"]) / "triptych/tokenizers/data/spiece.model").is_file()
    run(python, "-c", IMPORTS, tiny.folder("clip"))  # with CLIP's vocabulary, and the command below with T5's
    assert "cond: [1, 3, 512]" in run(Path(paths["scripts"], "triptych"), "encode", "Hello world")
