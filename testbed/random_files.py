"""Encoder files with random weights, at any size up to the real one. The host tests use them too."""

import json
import zlib
from functools import cache, partial
from math import prod
from pathlib import Path

import numpy as np
import torch

from random_values import normal_bytes
from triptych.configs.known_models import KNOWN
from triptych.encoders.architecture import Architecture
from triptych.encoders.gguf import metadata as gguf_metadata
from triptych.encoders.models import config_json
from triptych.encoders.models.families import FAMILIES
from triptych.encoders.models.layouts import written_rules
from triptych.tokenizers import formats
from triptych.tokenizers.shipped import t5_vocabulary
from triptych.weights.containers import gguf_file, safetensors_file
from triptych.weights.containers.contents import PendingTensor
from triptych.weights.tensors import DTYPES

_CLIP = {"family": FAMILIES["clip"], "flags": ("projected",), "positions": 77}
_T5 = {"family": FAMILIES["t5"], "depth": 24, "inner": 4096, "heads": 64, "buckets": 32}
_LLAMA = {"family": FAMILIES["llama"], "depth": 32, "inner": 4096, "kv_inner": 1024}
SIZES = {
    "CLIP-L": {**_CLIP, "depth": 12, "projection": 768},
    "CLIP-G": {**_CLIP, "depth": 32, "projection": 1280},
    "T5-XXL": {**_T5, "flags": ("gated",)},
    "UMT5-XXL": {**_T5, "flags": ("bias_per_block", "gated")},
    "Llama-3.1-8B": _LLAMA,
    "LLaVA-Llama-3": _LLAMA,
    "Qwen2.5-VL-7B": {**_LLAMA, "depth": 28, "inner": 3584, "kv_inner": 512, "flags": ("qkv_bias",)},
    "Qwen3-4B": {**_LLAMA, "depth": 36, "head_size": 128, "flags": ("qk_norm",)},
    "Qwen3-8B": {**_LLAMA, "depth": 36, "head_size": 128, "flags": ("qk_norm",)},
    "Qwen3-0.6B": {**_LLAMA, "depth": 28, "inner": 2048, "head_size": 128, "flags": ("qk_norm",)},
    "Qwen3-VL-4B": {**_LLAMA, "depth": 36, "head_size": 128, "flags": ("deepstack", "qk_norm")},
}
_POOL = 4_194_301  # a prime, so that no two rows of a matrix are alike


def architecture(model, **changes):
    known = KNOWN[model]
    measured = Architecture(**{"width": known.width, "ffn": known.ffn, "vocab": known.vocab, **SIZES[model], **changes})
    heads = {"num_attention_heads": measured.inner // 128} if known.config else {}
    return config_json.settle(measured, {**known.config, **heads}, model)


def _cycled(pool, item, size, seed):
    """`size` bytes of the pool, from an item that the seed picks."""
    start = seed % (len(pool) // item) * item
    while size:
        piece = pool[start : start + size]
        yield piece.tobytes()
        start, size = 0, size - len(piece)


def _spread(model, name):
    role, shape = model.parameters[name].role, model.shape(name)
    if role != "matrix":
        return {"table": (0.0, 0.5), "bias": (0.0, 0.05)}.get(role, (1.0, 0.1))
    return 0.0, shape[1] ** -0.5 / (8 if name.endswith("Attention.q.weight") else 1)  # T5 does not scale its scores


@cache
def _blocks(kind, deviation):
    import gguf

    if kind == "Q8_0":
        values = normal_bytes(_POOL, 0.0, deviation, torch.float32).view(np.float32)[: 131_063 * 32]
        return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), 34, 32
    blocks = np.random.default_rng(0).integers(0, 256, (16_381, 176), dtype=np.uint8)  # the library cannot make Q5_K
    blocks[:, :4] = np.array([deviation / 450, deviation / 450 * 15.5], np.float16).view(np.uint8)
    return blocks.ravel(), 176, 256


def _constant(name, tensor, dtype):
    data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return PendingTensor(name, dtype, tuple(tensor.shape), len(data), lambda: [data])


def _nvfp4(stem, shape, deviation, seed):
    """Any bytes are codes, whose levels deviate by about 3. The blocks' scales lie from 1 to 2."""
    seeded, (rows, columns) = torch.Generator().manual_seed(0), shape
    tensors = [
        _constant(f"{stem}weight_scale_2", torch.tensor(deviation / 4.4), "F32"),
        _constant(f"{stem}comfy_quant", torch.tensor(list(b'{"format": "nvfp4"} '), dtype=torch.uint8), "U8"),
    ]
    for name, dtype, width, span in (
        ("", "U8", columns // 2, (0, 256)),
        ("_scale", "F8_E4M3", columns // 16, (56, 64)),
    ):
        pool = torch.randint(*span, (65521,), generator=seeded, dtype=torch.uint8).numpy()
        pieces = partial(_cycled, pool, 1, rows * width, seed)
        tensors.append(PendingTensor(f"{stem}weight{name}", dtype, (rows, width), rows * width, pieces))
    return tensors


def pending_tensors(model, name, key, kind, seed):
    shape, (mean, deviation) = model.shape(name), _spread(model, name)
    seed = zlib.crc32(f"{name}{seed}".encode())
    matrix = model.parameters[name].role == "matrix"
    if kind in ("Q8_0", "Q5_K") and (matrix or name == model.embeddings):
        pool, item, elements = _blocks(kind, deviation)
        size = prod(shape) // elements * item
        return [PendingTensor(key, kind, shape, size, partial(_cycled, pool, item, size, seed))]
    if kind == "nvfp4" and matrix and not (shape[0] % 128 or shape[1] % 64):
        return _nvfp4(key.removesuffix("weight"), shape, deviation, seed)
    scales = []
    if kind == "scaled" and matrix:
        scale = deviation / 80 * (1 + seed % 8 / 16)
        scales = [_constant(key.removesuffix("weight") + "scale_weight", torch.tensor(scale), "F32")]
        kind, deviation = "F8_E4M3", 80.0
    kind = {"scaled": "F16", "nvfp4": "F16", "Q8_0": "F32", "Q5_K": "F32"}.get(kind, kind)
    item = DTYPES[kind].itemsize
    pieces = partial(_cycled, normal_bytes(_POOL, mean, deviation, DTYPES[kind]), item, prod(shape) * item, seed)
    return [PendingTensor(key, kind, shape, prod(shape) * item, pieces), *scales]


def write(path, model, kind="F16", seed=0):
    """`kind` is a safetensors dtype, `scaled` (fp8), nvfp4, Q8_0 or Q5_K. UMT5 gets T5's vocabulary."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    container = path.suffix[1:]
    rules = written_rules(model, container)
    tensors = [
        tensor for name in model.parameters for tensor in pending_tensors(model, name, rules[name].key, kind, seed)
    ]
    if kind == "scaled":
        tensors.append(PendingTensor("scaled_fp8", "F8_E4M3", (0,), 0, list))
    if model.kind == "umt5":
        vocabulary = torch.frombuffer(bytearray(t5_vocabulary().serialised()[1]), dtype=torch.uint8)
        tensors.append(_constant("spiece_model", vocabulary, "U8"))
    if model.part == "llm":
        path.with_name("config.json").write_text(json.dumps(config_json.to_config(model)))
    unfinished = path.with_suffix(".part")
    if container == "gguf":
        gguf_file.write(unfinished, tensors, {**gguf_metadata.to_gguf(model), **formats.to_gguf(t5_vocabulary())})
    else:
        safetensors_file.write(unfinished, tensors, {})
    unfinished.replace(path)
    return path


def as_qwen3_vl(state, width):
    """The published file's names, and the two tensors of its vision tower by which it is known."""
    state = {key.replace("model.", "model.language_model.", 1): tensor for key, tensor in state.items()}
    tower = {"deepstack_merger_list.0.norm.weight": (4096,), "merger.linear_fc2.weight": (width, 4096)}
    return state | {f"model.visual.{key}": torch.zeros(shape, dtype=torch.bfloat16) for key, shape in tower.items()}


def write_llama_vocabulary(folder, comfy):
    """A stand-in for Llama 3's tokenizer.json, which may not be shared: Qwen's words, with Llama's control ids."""
    from transformers import AutoTokenizer

    qwen = AutoTokenizer.from_pretrained(Path(comfy, "comfy/text_encoders/qwen25_tokenizer"))
    data = json.loads(qwen.backend_tokenizer.to_str())
    vocab = {token: index for token, index in data["model"]["vocab"].items() if index < 128000}
    displaced = next(token for token, index in vocab.items() if index == 882)
    vocab[displaced], vocab["user"] = vocab["user"], 882
    merges = [pair for pair in data["model"]["merges"] if all(token in vocab for token in (*pair, "".join(pair)))]
    data["model"] |= {"vocab": vocab, "merges": list(map(" ".join, merges))}
    words = data["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    data["normalizer"], words["Regex"] = None, words["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    names = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    data["added_tokens"] = [
        {"id": 128000 + n, "content": f"<|{names.get(n, f'reserved_{n}')}|>", **flags} for n in range(256)
    ]
    start = "<|begin_of_text|>"
    single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    data["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {start: {"id": start, "ids": [128000], "tokens": [start]}},
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(data), encoding="utf-8")
