"""Triptych, ComfyUI-GGUF and llama.cpp on the same Qwen3 GGUF of each type: 64 rows through blocks of the real size.

COMFY/.venv/bin/python benchmarks/gguf_peers.py FOLDER COMFY PACK LLAMA_CPP_BIN [TYPE...] [--rounds 3] [--depth 2]

A first run also writes the files and finds each one's error, against transformers in float32 on the decoded weights.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import _testbed  # noqa: F401
import comfy_host
from contestant import into_page_cache

TEXT = ("RedFoxInTheSnow" * 5)[:64]


def ours(path):
    encoder = sys.modules["triptych"].load(path, device="cpu")
    return encoder.hidden_states


def comfyui_gguf(path, architecture):
    """What its CLIPLoaderGGUF does, but with the sizes of the reduced file, and every block's output computed."""
    import comfy.sd
    import nodes

    loader = nodes.NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]
    sizes = {"num_hidden_layers": architecture.depth, "vocab_size": architecture.vocab}
    options = {"custom_operations": sys.modules[loader.__module__].GGMLOps, "qwen3_4b_model_config": sizes}
    states = loader().load_data([str(path)])
    clip = comfy.sd.load_text_encoder_state_dicts(states, None, comfy.sd.CLIPType.FLUX2, options)
    return lambda ids: clip.cond_stage_model.qwen3_4b.transformer(ids, dtype=torch.float32)[0]


def llama_cpp(folder, program, path, *arguments):
    command = [folder / program, "-m", path, "-t", torch.get_num_threads(), *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise SystemExit(f"{program} failed on {path.name}:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def llama_cpp_seconds(folder, path):
    """After its own warm-up. Without `-embd` it would run the last block's second half on one row only."""
    out = llama_cpp(folder, "llama-bench", path, "-p", len(TEXT), "-n", 0, "-r", 1, "-embd", 1, "-o", "json")
    return json.loads(out)[0]["avg_ns"] / 1e9


def llama_cpp_states(folder, path, ids):
    every_row = ("--embedding", "--pooling", "none", "--embd-normalize", -1, "-c", 256, "--no-warmup", "-fit", "off")
    with tempfile.TemporaryDirectory() as out:
        llama_cpp(folder, "llama-debug", path, "-p", TEXT, "--save-logits", "--logits-output-dir", out, *every_row)
        assert np.fromfile(next(Path(out).glob("*-tokens.bin")), np.int32).tolist() == ids[0].tolist()
        return torch.from_numpy(np.fromfile(next(Path(out).glob("*-embeddings.bin")), np.float32)).view(*ids.shape, -1)


def in_float32(architecture, state, ids):
    from transformers import AutoConfig, Qwen3Model

    from triptych.encoders.models.config_json import to_config

    state = {name.removeprefix("model."): tensor for name, tensor in state.items()}
    config = AutoConfig.for_model(**to_config(architecture))
    return Qwen3Model.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)(ids).last_hidden_state


def seconds(encode, ids):
    began = time.perf_counter()
    encode(ids)
    return time.perf_counter() - began


def measure(arguments, kind, result):
    import random_gguf

    architecture, ids = random_gguf.model(arguments.depth), torch.tensor([random_gguf.ids_of(TEXT)])
    path, fp16_path = (arguments.folder / f"qwen3_{arguments.depth}_{name}.gguf" for name in (kind, "F16"))
    for name, file in ((kind, path), ("F16", fp16_path)):
        if not file.exists():
            random_gguf.write(file, arguments.depth, name)
        into_page_cache(file)
    encode, fp16, pack = ours(path), ours(fp16_path), comfyui_gguf(path, architecture)
    states = {"ours": encode(ids), "ComfyUI-GGUF": pack(ids)}  # also their warm-up
    if "errors" not in result:
        states["llama.cpp"] = llama_cpp_states(arguments.llama_cpp, path, ids)
        exact = in_float32(architecture, random_gguf.float32_state(arguments.depth, kind), ids)
        result["errors"] = {who: ((found - exact).norm() / exact.norm()).item() for who, found in states.items()}
        if not result["errors"]["ours"] < 1e-4:
            raise SystemExit(f"Triptych's result for {kind} is wrong: {result['errors']}")
    result["rounds"] = []
    for number in range(arguments.rounds):
        before, spent, after = seconds(fp16, ids), seconds(encode, ids), seconds(fp16, ids)
        times = {"our fp16": (before + after) / 2, "ours": spent}
        if number < arguments.peer_rounds:
            times |= {"llama.cpp": llama_cpp_seconds(arguments.llama_cpp, path), "ComfyUI-GGUF": seconds(pack, ids)}
        result["rounds"].append(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "comfy", "pack", "llama_cpp"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("types", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=3, help="the peers take most of the time")
    parser.add_argument("--depth", type=int, default=2)
    arguments = parser.parse_args()
    (arguments.folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
    comfy_host.boot(arguments.comfy, arguments.folder, "--cpu")
    comfy_host.add_nodes(arguments.pack)
    comfy_host.import_pack()
    from random_gguf import SCALES

    saved = arguments.folder / f"gguf_{arguments.depth}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for kind in arguments.types or ("F16", *SCALES):
        with torch.inference_mode():
            measure(arguments, kind, results.setdefault(kind, {}))
        print(kind, results[kind], flush=True)
        saved.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
