"""Random-weight files of the real width and vocabulary, but shallow and thin, in ComfyUI's folder layout."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import random_files
from support.sparse import LAST_ROWS, save_sparse
from support.store import is_lent, lend

REVISION = 3  # raise it when the same row of FILES gives other bytes, so that stored files are written anew

_CLIP, _T5 = {"depth": 3, "ffn": 256}, {"depth": 3, "ffn": 256, "inner": 128, "heads": 2}
_LLM = {"depth": 4, "ffn": 128, "inner": 512, "kv_inner": 256}
_DEEP = {"ffn": 32, "inner": 128, "kv_inner": 128}  # for targets that take the outputs of late blocks
# name: (model, sizes, how it is stored, seed)
FILES = {
    "l": ("CLIP-L", _CLIP, "F16", 0),
    "l_other": ("CLIP-L", _CLIP, "F16", 1),
    "l_fp32": ("CLIP-L", _CLIP, "F32", 0),
    "l_scaled": ("CLIP-L", _CLIP, "scaled", 0),
    "l_long": ("CLIP-L", {**_CLIP, "positions": 248}, "F16", 0),
    "l_unprojected": ("CLIP-L", {**_CLIP, "flags": (), "projection": 0}, "F16", 0),
    "g": ("CLIP-G", _CLIP, "F16", 0),
    "t5": ("T5-XXL", _T5, "F16", 0),
    "t5_fp32": ("T5-XXL", _T5, "F32", 0),
    "t5_bf16": ("T5-XXL", _T5, "BF16", 0),
    "t5_fp8": ("T5-XXL", _T5, "F8_E4M3", 0),
    "t5_e5m2": ("T5-XXL", _T5, "F8_E5M2", 0),
    "t5_scaled": ("T5-XXL", _T5, "scaled", 0),
    "t5_q5": ("T5-XXL", {**_T5, "inner": 256, "heads": 4}, "Q5_K", 0),
    "umt5": ("UMT5-XXL", _T5, "scaled", 0),
    "llava": ("LLaVA-Llama-3", _LLM, "BF16", 0),
    "llama": ("Llama-3.1-8B", _LLM, "BF16", 0),
    "qwen2": ("Qwen2.5-VL-7B", {**_LLM, "inner": 1024, "kv_inner": 512}, "BF16", 0),
    "qwen3": ("Qwen3-4B", _LLM, "BF16", 0),
    "qwen3_deep": ("Qwen3-4B", {**_DEEP, "depth": 28}, "BF16", 0),
    "qwen3_8b": ("Qwen3-8B", {**_DEEP, "depth": 28}, "BF16", 0),
    "qwen3_06b": ("Qwen3-0.6B", {"depth": 2}, "BF16", 0),
    "qwen3_vl": ("Qwen3-VL-4B", {**_DEEP, "depth": 36}, "BF16", 0),
}
# These differ from "t5" and "l" in storage or shape, which a part of the vocabulary shows as well as the whole.
# A sparse file has other values, so "l_unprojected", which is compared with "l", is not among them.
_VARIANTS = {"t5_fp32", "t5_fp8", "t5_e5m2", "l_fp32", "l_scaled", "l_long"}
_TABLES = ("embed_tokens.weight", "shared.weight", "token_embedding.weight")
_LARGE = 8 << 20  # bytes


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _write(path, key, model):
    """Most tables are sparse. UMT5 keeps every row that its stand-in vocabulary, T5's, can reach."""
    _, _, kind, seed = FILES[key]
    if model.vocab <= 50_000 and key not in _VARIANTS:
        random_files.write(path, model, kind, seed)
        return
    first_rows = 32_128 if model.kind == "umt5" else 8192
    small = random_files.write(path.with_stem("small"), replace(model, vocab=first_rows + LAST_ROWS), kind, seed)
    state = load_file(small)
    if model.kind == "qwen3_vl_text":
        state = random_files.as_qwen3_vl(state, model.width)
    table = next(name for name in state if name.endswith(_TABLES))
    save_sparse(path, state, {table: model.vocab})
    del state  # Windows cannot remove a mapped file
    small.unlink()
    if (config := path.with_name("config.json")).exists():
        config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": model.vocab}))


class Shallow:
    """`base` is this process's own, and tests may write there. The encoders in it are links into the store."""

    def __init__(self, base, store):
        self.base, self.store = Path(base), store

    def remove(self):
        shutil.rmtree(self.base, ignore_errors=True)

    def remove_large_files(self):
        """Those that tests wrote. The links into the store stay."""
        for path in self.base.rglob("*"):
            if not is_lent(path) and path.stat().st_size > _LARGE:
                with suppress(PermissionError):  # Windows cannot remove a mapped file
                    path.unlink()

    def folder(self, kind):
        (folder := self.base / "models" / kind).mkdir(parents=True, exist_ok=True)
        return folder

    def model(self, key):
        return random_files.architecture(FILES[key][0], **FILES[key][1])

    def name(self, key):
        """The file's name under text_encoders. It is written at first use."""
        model, (_, _, kind, _) = self.model(key), FILES[key]
        if model.part == "llm":
            name = f"{key}/model.safetensors"
        else:
            name = f"{key}.gguf" if kind.startswith("Q") else f"{key}.safetensors"
        if not (path := self.folder("text_encoders") / name).exists():
            recipe = REVISION, FILES[key]
            stored = self.store.folder(key, recipe, lambda folder: _write(folder / path.name, key, model))
            lend(stored / path.name, path)
            if model.part == "llm":
                shutil.copy(stored / "config.json", path.parent)
        return name

    def path(self, key):
        return self.folder("text_encoders") / self.name(key)

    def without_config(self, key):
        """The name of the same file in a folder that has no config.json."""
        folder = self.folder("text_encoders") / f"{key} bare"
        for file in self.path(key).parent.iterdir():
            if file.name != "config.json" and not (folder / file.name).exists():
                lend(file, folder / file.name)
        return f"{folder.name}/model.safetensors"

    def add_llama_vocabulary(self, key, comfy):
        """Put the stand-in for Llama 3's tokenizer.json beside a file."""
        if not (path := self.path(key).with_name("tokenizer.json")).exists():
            stored = self.store.folder(
                "llama_vocabulary", REVISION, lambda folder: random_files.write_llama_vocabulary(folder, comfy)
            )
            lend(stored / path.name, path)

    def embeddings(self):
        folder = self.folder("embeddings")
        if not (folder / "all.safetensors").exists():
            (folder / "styles").mkdir()
            torch.save({"string_to_param": {"*": randn(3, 768, seed=1)}}, folder / "styles/only_l.pt")
            save_file({"emb_params": randn(9, 1024, seed=2)}, folder / "sd2.safetensors")
            widths = {"clip_l": 768, "clip_g": 1280, "t5xxl": 4096}
            save_file({key: randn(2, width) for key, width in widths.items()}, folder / "all.safetensors")
        return folder

    def lora(self, name="all", seed=0, stems=None):
        """A kohya LoRA on some layers of all three SD3 encoders, or on the given {stem: (out, in)}."""
        stems = stems or {
            "lora_te1_text_model_encoder_layers_0_self_attn_q_proj": (768, 768),
            "lora_te1_text_model_encoder_layers_2_mlp_fc1": (256, 768),
            "lora_te2_text_model_encoder_layers_1_mlp_fc2": (1280, 256),
            "lora_te2_text_projection": (1280, 1280),
            "lora_te3_encoder_block_0_layer_0_SelfAttention_v": (128, 4096),
            "lora_te3_encoder_block_1_layer_1_DenseReluDense_wo": (4096, 256),
        }
        tensors = {}
        for index, (stem, (rows, columns)) in enumerate(stems.items()):
            tensors[f"{stem}.lora_up.weight"] = randn(rows, 4, seed=seed + index).half() / 4
            tensors[f"{stem}.lora_down.weight"] = randn(4, columns, seed=seed + index + 50).half() / 8
            tensors[f"{stem}.alpha"] = torch.tensor(2.0)
        if not (path := self.folder("loras") / f"{name}.safetensors").exists():
            save_file(tensors, path)
        return path.name
