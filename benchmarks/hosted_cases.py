"""Kinds of encoder at their real width and a chosen depth, and prompts for them. Runs inside ComfyUI."""

import random
from dataclasses import replace

import torch

import _testbed  # noqa: F401
import hosted_kinds
import thin_models as m

REAL_DEPTH = {"z_image": 36, "qwen_image": 28, "ltx2": 48, "wan": 24, "minimax": 50}
REAL_DEPTH |= {"qwen3vl_8b": 36, "qwen35_9b": 32, "anima": 28, "sd3": 24}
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
    """Vision towers are whole. LTX-2's projection has a column for each block that is there."""
    kind = hosted_kinds.KINDS[name]
    label = "_".join(["full", name, str(depth), quant, *map(str, changes.values())])
    if name == "sd3":  # always whole
        return replace(kind, files=m.WHOLE_SD3)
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
