"""Kinds of encoder at their real width and a chosen depth, prompts for them, and a ComfyUI to run them in."""

import argparse
import logging
import os
import random
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_kinds
import thin_models as m
from kind_parity import release
from measuring import into_page_cache

REAL_DEPTH = {"z_image": 36, "qwen_image": 28, "ltx2": 48, "wan": 24, "minimax": 50}
REAL_DEPTH |= {"qwen3vl_8b": 36, "qwen35_9b": 32, "anima": 28, "sd3": 24, "sd3_nodes": 24}
SMALL_VOCABULARY = 259  # as in random_gguf.py, so that the logits count for as little as in a whole large model
_WORDS = ("red", "snow", "light", "tree", "old", "window", "boat", "sky", "blue", "night", "rain", "street", "small")
_DECODER_CONFIGS = {
    "z_image": "llama.Qwen3_4BConfig",
    "qwen_image": "llama.Qwen25_7BVLI_Config",
    "ltx2": "llama.Gemma3_12B_Config",
    "minimax": "llama.Qwen3VL_32BConfig",
    "qwen3vl_8b": "llama.Qwen3VL_8BConfig",
    "qwen35_9b": "qwen35.QWEN35_MODELS.qwen35_9b",
    "anima": "llama.Qwen3_06BConfig",
}


def full_width(name, depth, quant="", **changes):
    """CLIPs and vision towers are whole. LTX-2's projection has a column for each block that is there."""
    kind = hosted_kinds.KINDS[name]
    label = "_".join(["full", name, str(depth), quant, *map(str, changes.values())])
    clip_l, clip_g, t5 = m.WHOLE_CLIP_L, m.WHOLE_CLIP_G, m.t5_xxl(depth)
    own = {
        "sd15": [clip_l],
        "sdxl_refiner": [clip_g],
        "sdxl": [clip_l, clip_g],
        "sd3": [clip_l, clip_g, t5],
        "sd3_t5": [t5],
    }
    if name in own:
        return replace(kind, files=tuple(own[name]))
    if name == "wan":
        sizes = {"num_layers": depth, "d_model": 4096, "d_ff": 10240, "num_heads": 64}
        return replace(kind, files=(m.umt5_xxl(label, **sizes),))
    known_by = {"model.layers.49.self_attn.q_proj.weight": (8192, 5120)} if name == "minimax" and depth < 50 else {}
    sizes = {_DECODER_CONFIGS[name]: {"num_hidden_layers": depth, **changes}}
    files = [replace(kind.files[0], name=label, sizes=sizes, unused=known_by, quant=quant, banded=bool(quant))]
    if name == "ltx2":
        if 34 < depth < 48:
            raise ValueError("Stock takes a Gemma 3 of 35 to 47 blocks for Gemma 4. Choose another depth.")
        files.append(m.ltx_checkpoint(label, 3840 * (depth + 1), video=4096, audio=2048))
    return replace(kind, files=tuple(files))


def _length(clip, text):
    """Rows that are not padding, where that is id 0."""
    (rows,) = next(iter(clip.tokenize(text).values()))
    return sum(token != 0 for token, _ in rows)


def prompt(seed, words):
    """Prompts of consecutive seeds differ from their first word on. Each word is one of Qwen's tokens."""
    return " ".join([_WORDS[seed % len(_WORDS)], *random.Random(seed).choices(_WORDS, k=words - 1)])


def prompt_of_length(clip, seed, tokens):
    """For LTX-2 and Wan, whose stand-in vocabulary cuts some words in pieces."""
    for words in range(tokens, 0, -1):
        if (missing := tokens - _length(clip, text := prompt(seed, words))) >= 0:
            return text + " a" * missing
    raise ValueError(f"No prompt has {tokens} tokens.")


@torch.inference_mode()
def encode(clip, text, image_seed=None):
    images = {} if image_seed is None else {"images": [hosted_kinds.image(image_seed, height=384, width=384)]}
    return clip.encode_from_tokens_scheduled(clip.tokenize(text, **images))


def ids_of(seed, count):
    return random.Random(seed).choices(range(3, SMALL_VOCABULARY), k=count)


@torch.inference_mode()
def generate(clip, ids, length):
    key = clip.cond_stage_model.clip_name
    generated = clip.generate({key: [[(token, 1.0) for token in ids]]}, do_sample=False, max_length=length)
    assert len(generated) == length


@contextmanager
def written(kind):
    """Gives the names of its files, which are in the page cache, and are removed afterwards."""
    import folder_paths

    with hosted_kinds.thin(kind) as names:
        try:
            for path in hosted_kinds.paths(kind, folder_paths.models_dir):
                into_page_cache(path)
            yield names
        finally:
            release()
            hosted_kinds.remove(kind)


def forget():
    from triptych.engine.cache import CACHE

    CACHE.forget()


def set_switch(is_on):
    os.environ["TRIPTYCH_REPLACE_LOADERS"] = str(int(is_on))
    sys.modules["triptych.host.hosted.switch"].on_prompt({})


def start(comfy, folder):
    """Boots ComfyUI on the CPU, with Triptych's nodes and no cache on the disk."""
    os.environ.update(TRIPTYCH_CACHE_DIR="off", TQDM_DISABLE="1")
    hosted_kinds.start(comfy, folder)
    comfy_host.add_nodes("nodes_lt_audio", "nodes_sd3")
    assert comfy_host.import_pack().NODE_CLASS_MAPPINGS
    logging.getLogger().setLevel(logging.ERROR)


def absolute(text):
    return Path(text).resolve()


def parser(description, parts):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("comfy", type=absolute)
    made.add_argument("folder", type=absolute)
    made.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(one.__name__ for one in parts)}")
    made.add_argument("--rounds", type=int, default=5)
    return made


def run_parts(options, parts):
    """Runs those that the command line names, or else all."""
    start(options.comfy, options.folder)
    by_name = {part.__name__: part for part in parts}
    for name in options.parts or by_name:
        print(f"\n{by_name[name].__doc__}", flush=True)
        with torch.no_grad():
            by_name[name](options)
