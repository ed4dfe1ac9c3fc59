"""ComfyUI's quantised formats and generation, on random weights of the real width. Rounds are interleaved.

COMFY/.venv/bin/python benchmarks/quantised.py COMFY FOLDER [PART...] [--llama-cpp BIN] [--rounds 3]

`whole` writes 16 GB to FOLDER. Each part removes its files afterwards.
"""

import argparse
import json
import logging
import os
import random
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_cases
import hosted_kinds
from contestant import into_page_cache, resident_bytes, watch_memory
from gguf_peers import llama_cpp
from hosted_cases import encode, full_width, prompt
from kind_parity import LIMIT, error, release
from report import ratios, short, spread, table

FORMATS = ("", "fp8", "int8_convrot", "mxfp8", "nvfp4_awq", "w4a4", "w4a8")
SMALL_VOCABULARY = 259  # as in random_gguf.py, so that the logits count for as little as in the whole model
GIB = 1 << 30


@contextmanager
def written(kind):
    import folder_paths

    with hosted_kinds.thin(kind) as names:
        try:
            for path in hosted_kinds.paths(kind, folder_paths.models_dir):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                into_page_cache(path)
            yield names
        finally:
            release()
            hosted_kinds.remove(kind)


def forget():
    from triptych.engine.cache import CACHE
    from triptych.model_management import release_freed_memory

    CACHE.forget()
    release_freed_memory()


def timed(work, *arguments, clock=time.perf_counter):
    began = clock()
    result = work(*arguments)
    return clock() - began, result


@torch.inference_mode()
def generate(clip, ids, length):
    key = clip.cond_stage_model.clip_name
    generated = clip.generate({key: [[(token, 1.0) for token in ids]]}, do_sample=False, max_length=length)
    assert len(generated) == length


def ids_of(seed, count):
    return random.Random(seed).choices(range(3, SMALL_VOCABULARY), k=count)


def formats(options):
    """A new prompt of 64 tokens through four blocks of Qwen3-4B"""
    clips, times, worst = {}, {}, 0
    with ExitStack() as stack:
        for format in FORMATS:
            kind = full_width("z_image", 4, format)
            names = stack.enter_context(written(kind))
            clips[format] = [load(kind, names) for load in (hosted_kinds.ours, hosted_kinds.stock)]
            for clip in clips[format]:
                clip.clip_layer(-1)  # so that both compute every block
                encode(clip, "warm")
        for seed in range(options.rounds):
            for format, pair in clips.items():
                forget()
                (ours, result), (stock, expected) = (timed(encode, clip, prompt(seed, 56)) for clip in pair)
                assert result[0][0].shape[1] == 64
                times.setdefault(format, []).append((ours, stock))
                worst = max(worst, error(result, expected))
    rows, plain = [], [ours for ours, _ in times[""]]
    for format, pairs in times.items():
        ours, stock = zip(*pairs, strict=True)
        rows.append([format or "bf16", spread(ours), spread(ratios(ours, plain)), spread(ratios(stock, ours))])
    table(["Format", "Ours, s", "Over our bf16 time", "Times as fast as stock"], rows)
    print(f"Largest error of a token: {worst:.0e}")
    assert worst <= LIMIT


def generation(options):
    """Tokens a second through twelve blocks of Qwen3-4B, and the private memory that generating adds"""
    import random_gguf

    random_gguf.write(gguf := options.folder / "generation.gguf", 12, "Q8_0")
    rows = []
    for format in ("int8_convrot", "nvfp4_awq", ""):
        kind, ours, peers = full_width("z_image", 12, format, vocab_size=SMALL_VOCABULARY), [], []
        with written(kind) as names:
            clip = hosted_kinds.ours(kind, names)
            forget()
            added = watch_memory()
            for seed in range(options.rounds):
                few, many = (timed(generate, clip, ids_of(seed + 10 * length, 2), length)[0] for length in (2, 18))
                ours.append(16 / (many - few))
                if options.llama_cpp and format == "int8_convrot":
                    out = llama_cpp(options.llama_cpp, "llama-bench", gguf, "-p", 0, "-n", 16, "-r", 1, "-o", "json")
                    peers.append(json.loads(out)[0]["avg_ts"])
            against = [spread(peers), spread(ratios(ours, peers))] if peers else ["", ""]
            rows.append([format or "bf16", spread(ours), *against, short(added() / GIB, 2)])
    gguf.unlink()
    table(["Format", "Ours", "llama.cpp, Q8_0", "Ours over llama.cpp", "Added, GiB"], rows)


def system_prompt(options):
    """Seconds to the first token, for an idea of 20 tokens behind a system prompt of 500, on four blocks in int8"""
    rows = []
    for name in ("z_image", "qwen35_9b"):
        kind = full_width(name, 4, "int8_convrot", vocab_size=SMALL_VOCABULARY)
        with written(kind) as names:
            clip, unknown, known = hosted_kinds.ours(kind, names), [], []
            generate(clip, ids_of(0, 20), 1)
            for seed in range(options.rounds):
                forget()
                for number, times in enumerate((unknown, known)):
                    times.append(timed(generate, clip, ids_of(seed, 500) + ids_of(1000 + number, 20), 1)[0])
        rows.append([name, spread(unknown), spread(known), spread(ratios(known, unknown))])
    table(["Model", "A new system prompt", "A known one", "Share"], rows)


def short_prompts(options):
    """Processor seconds for twenty prompts of eight words on the whole Qwen3-0.6B, and the memory of a long one"""
    kind, times = full_width("anima", 28), {hosted_kinds.ours: [], hosted_kinds.stock: []}
    with written(kind) as names:
        clips, added = {load: load(kind, names) for load in times}, []
        for clip in clips.values():
            encode(clip, "warm")
        for _ in range(options.rounds):
            for load, clip in clips.items():
                forget()
                each = [timed(encode, clip, prompt(seed, 8), clock=time.process_time)[0] for seed in range(20)]
                times[load].append(sum(each))
        for clip in clips.values():
            forget()
            watch = watch_memory()
            encode(clip, prompt(0, 3000))
            added.append(str(watch() >> 20))
    rows = [["Twenty short prompts, s", *map(spread, times.values())], ["3,000 tokens, added MiB", *added]]
    table(["", "Ours", "Stock"], rows)


def whole(options):
    """Ours alone on the whole Qwen3-VL-32B in nvfp4, and one pass of it counted on a simulated GPU"""
    import kernel_count

    kind = full_width("minimax", hosted_cases.REAL_DEPTH["minimax"], "nvfp4_awq")
    with written(kind) as names:
        forget()
        private, resident = watch_memory(), watch_memory(resident_bytes)
        load, clip = timed(hosted_kinds.ours, kind, names)
        seconds, _ = timed(encode, clip, prompt(0, 45))
        print(f"Load {load:.1f} s, a prompt of 45 words {seconds:.1f} s.")
        print(f"Added at most {private() / GIB:.2f} GiB of private memory, {resident() / GIB:.2f} with mapped pages.")
        print(kernel_count.of_one_pass(clip, rows=64))


PARTS = {part.__name__: part for part in (formats, generation, system_prompt, short_prompts, whole)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(TRIPTYCH_CACHE_DIR="off", TQDM_DISABLE="1")
    hosted_kinds.start(options.comfy, options.folder)
    comfy_host.import_pack()
    logging.getLogger().setLevel(logging.WARNING)
    for part in options.parts or PARTS:
        print(f"\n{PARTS[part].__doc__}\n", flush=True)
        PARTS[part](options)
