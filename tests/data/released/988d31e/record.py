"""Wrote this folder, with commit 988d31e as `triptych`. The files stand for users' own, so never write them anew.

    PYTHONPATH=PARENT_OF_THAT_CHECKOUT python record.py COMFYUI

Run it with ComfyUI's Python. Its sources are the first release's files, in the folder above. All weights are random.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIRST = HERE.parent
sys.path[:1] = [str(HERE.parents[2]), str(HERE.parents[3] / "testbed")]

from safetensors.torch import save_file  # noqa: E402

import comfy_host  # noqa: E402
import triptych  # noqa: E402
from support import interface  # noqa: E402

IDS = [[3, 17, 9, 30, 5, 1]]
ENCODERS = {  # file: (source, dtype, shard size)
    "t5_fp8.safetensors": ("t5.safetensors", "fp8_scaled", None),
    "t5_folder/model.safetensors": ("t5.gguf", "bf16", 30_000),
    "t5_flax/flax_model.msgpack": ("t5.safetensors", "fp16", None),
    **{f"t5_{kind}.gguf": ("t5.safetensors", kind, None) for kind in ("q8_0", "q5_1", "q4_0", "mxfp4")},
    "umt5.gguf": ("umt5_shards/umt5-00001-of-00002.gguf", "fp16", None),
    "llama.safetensors": ("llama.gguf", "fp16", None),
    "llama_shards/llama.gguf": ("llama.safetensors", "q5_0", 12_000),
    "qwen3.gguf": ("qwen3_shards/flax_model.msgpack.index.json", "q4_1", None),
    "falcon.gguf": ("falcon.gguf", "bf16", None),
    "clip.gguf": ("clip.safetensors", "fp16", None),
}
SETS = {  # folder: the arguments after `triptych encode`, for a command that is run in the folder above
    "t5": "--prompts captions.csv --column Caption --encoder encoders/t5.safetensors "
    "--slider sliders/t5-time__night.gguf@0.5",
    "clip": "--prompts captions --encoder encoders/clip.safetensors --syntax a1111 --weighting a1111 --max-length 20",
    "llama": "--prompts captions.txt --encoder encoders/llama.gguf --template dog{} --layer -2 --dtype bf16",
}


def write_encoders():
    numbers, tokens = {}, {}
    for name, (source, dtype, shard_size) in ENCODERS.items():
        first, *_ = triptych.load(FIRST / "encoders" / source).save(HERE / "encoders" / name, dtype, shard_size)
        name, encoder = first.relative_to(FIRST).as_posix(), triptych.load(first)
        tokens[name], numbers[name] = encoder.tokenize("a red fox at night"), encoder.hidden_states(IDS)
    save_file(numbers, HERE / "numbers.safetensors")
    return tokens


def write_sets():
    sets = {f"{HERE.name}/sets/{name}": arguments for name, arguments in SETS.items()}
    for folder, arguments in sets.items():
        command = [sys.executable, "-m", "triptych.cli", "encode", *arguments.split(), "-o", folder]
        subprocess.run(command, cwd=FIRST, check=True)
    return sets


def main(comfy):
    files = {"ids": IDS, "encoders": write_encoders(), "sets": write_sets()}
    with tempfile.TemporaryDirectory() as scratch:
        comfy_host.boot(comfy, scratch, "--cpu")
        described = {
            "nodes": {name: interface.node(name) for name in triptych.NODE_CLASS_MAPPINGS},
            "calls": {call: interface.parameters(call) for call in (*interface.CALLS, *interface.LATER_CALLS)},
            "commands": interface.commands(),
        }
    for name, value in (("files.json", files), ("interface.json", described)):
        (HERE / name).write_text(json.dumps(value, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
