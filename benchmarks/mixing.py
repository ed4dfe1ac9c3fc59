"""What a new blend or LoRA strength on CLIP-L costs, beside a new prompt. SD3 on random weights of the real size.

COMFY/.venv/bin/python benchmarks/mixing.py COMFY FOLDER [--rounds 3]

It writes 12 GB to FOLDER, and removes them afterwards. Each time is that of all the nodes that would run again.
"""

import argparse
import os
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

import _testbed  # noqa: F401
import comfy_host
from comfy_host import run
from contestant import into_page_cache, resident_bytes, watch_memory

FILES = {"l": ("CLIP-L", 0), "other": ("CLIP-L", 1), "g": ("CLIP-G", 0), "t5": ("T5-XXL", 0)}
RANK = 32


def write_files(models):
    import random_files

    for name, (model, seed) in FILES.items():
        path = models / f"text_encoders/{name}.safetensors"
        into_page_cache(random_files.write(path, random_files.architecture(model), seed=seed))
    clip_l, lora = random_files.architecture("CLIP-L"), {}
    for name in (name for name in clip_l.parameters if "_proj.weight" in name or "mlp.fc" in name):
        if name.endswith("weight"):
            (rows, columns), stem = clip_l.shape(name), f"text_encoder.{name.removesuffix('.weight')}"
            lora[f"{stem}.lora_up.weight"] = torch.randn(rows, RANK).half() / 50
            lora[f"{stem}.lora_down.weight"] = torch.randn(RANK, columns).half() / 50
    (models / "loras").mkdir()
    save_file(lora, models / "loras/lora.safetensors")


def measure(rounds):
    clip_l, other, clip_g, t5 = (run("TriptychLoadEncoder", name=f"{name}.safetensors")[0] for name in FILES)

    def sd3(own):
        return run("TriptychSD3", clip_l=own, clip_g=clip_g, t5xxl=t5)[0]

    plain, second = sd3(clip_l), sd3(other)
    cases = {
        "new prompt": lambda share: plain,
        "plain CLIP-L alone": lambda share: sd3(run("TriptychEncoderLayer", encoder=clip_l, layer=-1)[0]),
        "blend amount": lambda share: sd3(run("TriptychBlendEncoders", encoder=clip_l, other=other, amount=share)[0]),
        "LoRA strength": lambda share: sd3(
            run("TriptychEncoderLoRA", encoder=clip_l, lora_name="lora.safetensors", strength=share)[0]
        ),
        "stock's merge ratio": lambda share: run("CLIPMergeSimple", clip1=plain, clip2=second, ratio=share)[0],
    }
    seconds, added = defaultdict(list), defaultdict(list)
    run("CLIPTextEncode", clip=plain, text="a warm-up")
    for number in range(1, rounds + 1):
        for name, clip_for in cases.items():
            ended, began = watch_memory(resident_bytes), time.perf_counter()
            run("CLIPTextEncode", clip=clip_for(number / (rounds + 1)), text=f"{number} red foxes under an old oak")
            seconds[name].append(time.perf_counter() - began)
            added[name].append(ended())
    for name in cases:
        shares = [own / whole for own, whole in zip(seconds[name], seconds["new prompt"], strict=True)]
        print(
            f"{name}: {statistics.median(seconds[name]):.2f} s, {min(shares):.3f} to {max(shares):.3f} of a new "
            f"prompt, at most {max(added[name]) / 2**30:.2f} GiB more memory, with mapped pages"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    (base := arguments.folder.resolve() / "mixing").mkdir(parents=True)
    os.environ["TRIPTYCH_CACHE_DIR"] = str(base / "cache")
    try:
        comfy_host.boot(arguments.comfy, base, "--cpu")
        comfy_host.add_nodes("nodes_model_merging")
        comfy_host.import_pack()
        write_files(base / "models")
        measure(arguments.rounds)
    finally:
        shutil.rmtree(base)
