"""One contestant's turn, in a process of its own: load, then encode each step's prompt. Prints a line of JSON."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import psutil

import comfy_host


def private_bytes():
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", None) or memory.rss - getattr(memory, "shared", 0)


def disk_reads():
    """A system may drop a file's pages in the middle of a turn that began with them cached."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


def in_comfy(turn):
    comfy_host.boot(turn["comfy"], turn["base"], *([] if turn["gpu"] else ["--cpu"]))
    comfy_host.add_nodes("nodes_sd3")
    if turn["who"] == "ours":
        assert comfy_host.import_pack().NODE_CLASS_MAPPINGS
    load = comfy_host.our_clip if turn["who"] == "ours" else comfy_host.stock_clip

    def encode(clip, prompt):
        if isinstance(prompt, str):
            return comfy_host.run("CLIPTextEncode", clip=clip, text=prompt)[0][0][0]
        if isinstance(prompt, dict):
            return comfy_host.run("CLIPTextEncodeSD3", clip=clip, empty_padding="empty_prompt", **prompt)[0][0][0]
        return [encode(clip, one) for one in prompt][-1]

    return lambda: load(turn["target"], *turn["files"]), encode


def in_transformers(turn):
    """As diffusers' SD3 pipeline calls it or, for a list of captions, in float32 batches of stock's length."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoTokenizer, CLIPTextModelWithProjection, T5EncoderModel

    device, batched = "cuda" if turn["gpu"] else "cpu", turn["who"] == "batched"
    comfy = Path(turn["comfy"], "comfy")

    def load():
        models = []
        for name, config in zip(turn["files"], turn["configs"], strict=True):
            kind = T5EncoderModel if config["model_type"] == "t5" else CLIPTextModelWithProjection
            state = load_file(Path(turn["base"], "models/text_encoders", name))
            dtype = torch.float32 if batched else torch.float16
            models.append(
                kind.from_pretrained(None, config=AutoConfig.for_model(**config), state_dict=state, dtype=dtype)
            )
        clip, t5 = (AutoTokenizer.from_pretrained(comfy / at) for at in ("sd1_tokenizer", "text_encoders/t5_tokenizer"))
        return [(model.to(device), words) for model, words in zip(models, (clip, clip, t5), strict=True)]

    @torch.inference_mode()
    def encode(models, prompt):
        for batch in [prompt[at : at + 16] for at in range(0, len(prompt), 16)] if batched else [prompt]:
            for (model, words), length in zip(models, (77, 77, 77 if batched else 256), strict=True):
                ids = words(batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
                out = model(ids.input_ids.to(device), output_hidden_states=model is not models[2][0])[0].cpu()
        return out

    return load, encode


def as_command(turn):
    """`triptych encode --prompts`, files and manifest included."""
    import tempfile

    comfy_host.import_pack()
    from triptych.bulk import job, plan

    def encode(chosen, prompts):
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "captions.txt")).write_text("\n".join(prompts))
            assert job.run(chosen, source, None, Path(folder, "out"), chosen.encode, lambda *_: None).bad == 0

    folder, device = Path(turn["base"], "models/text_encoders"), "auto" if turn["gpu"] else "cpu"
    return lambda: plan.Plan(turn["target"], [{"source": folder / f, "device": device} for f in turn["files"]]), encode


def matrix_rate(device):
    """GFLOP/s on a 2048-cube float32 product, at best."""
    import torch

    square, times = torch.randn(2048, 2048, device=device), []
    for _ in range(8):
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times) / 1e9


def main(turn):
    os.environ["TRIPTYCH_CACHE_DIR"] = turn["cache"]
    kinds = {"ours": in_comfy, "stock": in_comfy, "command": as_command}
    load, encode = kinds.get(turn["who"], in_transformers)(turn)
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
        if out is not None and turn["who"] in ("ours", "stock"):
            results[f"{step} sample"] = out.flatten()[:: out.numel() // 61].tolist()
    results |= {"MiB before": before >> 20, "MiB peak": peak[0] >> 20, "MiB after": private_bytes() >> 20}
    results["MiB read"] = disk_reads() - read >> 20
    if turn["gpu"]:
        results["MiB VRAM"] = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps({**results, "GFLOP/s": matrix_rate("cuda" if turn["gpu"] else "cpu"), "torch": torch.__version__}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
