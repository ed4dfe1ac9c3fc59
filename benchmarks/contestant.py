"""Contestants' turns, each in a process of its own: load, then encode each step's prompt. A line of JSON in and out.

On Linux's CPU one process starts ComfyUI and is forked for every turn. Elsewhere it takes one turn, and ends.
"""

import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

import psutil

import _testbed  # noqa: F401
import comfy_host


def private_bytes():
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", None) or memory.rss - getattr(memory, "shared", 0)


def resident_bytes():
    """With the pages of mapped files."""
    return psutil.Process().memory_info().rss


def watch_memory(measure=private_bytes):
    """Gives a function that ends the watch, and returns the most memory that was added."""
    before = peak = measure()
    ended = threading.Event()

    def watch():
        nonlocal peak
        while not ended.wait(0.02):
            peak = max(peak, measure())

    def added():
        ended.set()
        return max(peak, measure()) - before

    threading.Thread(target=watch, daemon=True).start()
    return added


def disk_reads():
    """A system may drop a file's pages in the middle of a turn that began with them cached."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


def into_page_cache(path):
    with open(path, "rb", buffering=0) as file:
        buffer = bytearray(1 << 24)
        while file.readinto(buffer):
            pass


def forks(turn):
    return sys.platform == "linux" and not turn["gpu"]


def in_comfy(turn):
    if turn["who"] == "baseline":
        comfy_host.ROOT = Path(turn["baseline"])
    if turn["who"] != "stock":
        assert comfy_host.import_pack().NODE_CLASS_MAPPINGS
    load = comfy_host.stock_clip if turn["who"] == "stock" else comfy_host.our_clip

    def encode(clip, prompt):
        if isinstance(prompt, str):
            return comfy_host.run("CLIPTextEncode", clip=clip, text=prompt)[0][0][0]
        return comfy_host.run("CLIPTextEncodeSD3", clip=clip, empty_padding="empty_prompt", **prompt)[0][0][0]

    return lambda: load(turn["target"], *turn["files"]), encode


def in_transformers(turn):
    """As diffusers' SD3 pipeline calls it."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoTokenizer, CLIPTextModelWithProjection, T5EncoderModel

    device = "cuda" if turn["gpu"] else "cpu"
    comfy = Path(turn["comfy"], "comfy")

    def load():
        models = []
        for name, config in zip(turn["files"], turn["configs"], strict=True):
            kind = T5EncoderModel if config["model_type"] == "t5" else CLIPTextModelWithProjection
            state = load_file(Path(turn["base"], "models/text_encoders", name))
            config = AutoConfig.for_model(**config)
            models.append(kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float16))
        clip, t5 = (AutoTokenizer.from_pretrained(comfy / at) for at in ("sd1_tokenizer", "text_encoders/t5_tokenizer"))
        return [(model.to(device), words) for model, words in zip(models, (clip, clip, t5), strict=True)]

    @torch.inference_mode()
    def encode(models, prompt):
        for (model, words), length in zip(models, (77, 77, 256), strict=True):
            ids = words(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
            out = model(ids.input_ids.to(device), output_hidden_states=model is not models[2][0])[0].cpu()
        return out

    return load, encode


def take(turn):
    os.environ["TRIPTYCH_CACHE_DIR"] = turn["cache"]
    load, encode = in_transformers(turn) if turn["who"] == "transformers" else in_comfy(turn)
    import torch

    before, read, results = private_bytes(), disk_reads(), {}
    peak = [before]

    def watch():
        while True:
            peak[0] = max(peak[0], private_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    loaded = load()
    results["load"] = time.perf_counter() - began
    for step, prompt in turn["steps"].items():
        began = time.perf_counter()
        out = encode(loaded, prompt)
        results[step] = time.perf_counter() - began
        if turn["who"] != "transformers":
            results[f"{step} sample"] = out.flatten()[:: out.numel() // 61].tolist()
    results |= {"MiB before": before >> 20, "MiB peak": peak[0] >> 20, "MiB after": private_bytes() >> 20}
    results["MiB read"] = disk_reads() - read >> 20
    if turn["gpu"]:
        results["MiB VRAM"] = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps(results), flush=True)


def main():
    import torch

    turn, threads = json.loads(sys.stdin.readline()), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    comfy_host.boot(turn["comfy"], turn["base"], *([] if turn["gpu"] else ["--cpu"]))
    comfy_host.add_nodes("nodes_sd3")
    gc.freeze()  # a collection in a fork would otherwise copy every page of objects
    while forks(turn) and (child := os.fork()):
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise SystemExit(f"The turn ended with status {status}.")
        if not (line := sys.stdin.readline()):
            return
        turn = json.loads(line)
    torch.set_num_threads(threads)
    take(turn)
    os._exit(0)  # freeing a model object by object takes seconds


if __name__ == "__main__":
    main()
