"""llama.cpp's programs, from the PATH or from the folder in TRIPTYCH_LLAMA_CPP (by default ~/llama.cpp)."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file


def program(name):
    folder = Path(os.environ.get("TRIPTYCH_LLAMA_CPP", "~/llama.cpp")).expanduser()
    found = shutil.which(name, path=folder / "bin") or shutil.which(name, path=folder) or shutil.which(name)
    if found is None:
        pytest.skip(f"{name} is not installed: micromamba create -p ~/llama.cpp -c conda-forge llama.cpp")
    return found


def run(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def encode(model, text, *options):
    """The ids, to which this program adds no end token, and [1, tokens, width] after the final norm.

    llama-embedding prints the same numbers, but on a busy machine it exits before it has printed them all.
    """
    exact = ("--embedding", "--pooling", "none", "--embd-normalize", -1, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    small = ("-c", 256, "-t", 1, "--no-warmup", "-fit", "off")
    with tempfile.TemporaryDirectory() as folder:
        run(
            "llama-debug",
            "-m",
            model,
            "-p",
            text,
            "--save-logits",
            "--logits-output-dir",
            folder,
            *exact,
            *small,
            *options,
        )
        ids = np.fromfile(next(Path(folder).glob("*-tokens.bin")), np.int32)
        states = np.fromfile(next(Path(folder).glob("*-embeddings.bin")), np.float32)
    return torch.from_numpy(ids).long()[None], torch.from_numpy(states).view(1, len(ids), -1)


# Qwen's vocabulary is ComfyUI's own, and the converter refuses a stand-in.
_WITH_NO_VOCABULARY = """
import sys
sys.path[:0] = [{source!r}, {source!r} + "/gguf-py"]
import conversion.qwen, convert_hf_to_gguf
conversion.qwen.Qwen3_5TextModel.set_vocab = lambda self: None
convert_hf_to_gguf.main()
"""


def converter_source():
    """The folder of convert_hf_to_gguf.py: TRIPTYCH_LLAMA_CPP_SOURCE, by default ~/llama-src."""
    folder = Path(os.environ.get("TRIPTYCH_LLAMA_CPP_SOURCE", "~/llama-src")).expanduser()
    return folder if (folder / "convert_hf_to_gguf.py").is_file() else None


def convert(state, config, path, *options):
    """Write what llama.cpp's own converter makes of a model folder with this state and config.json."""
    script = _WITH_NO_VOCABULARY.format(source=str(converter_source()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file({key: tensor.contiguous() for key, tensor in state.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
        command = [sys.executable, "-c", script, folder, "--outfile", path, *(options or ("--outtype", "f32"))]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
