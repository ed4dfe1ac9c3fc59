"""Thin random encoders of the real widths, each as a file and as transformers' model and tokenizer."""

import gzip
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from tokenizers.pre_tokenizers import ByteLevel

import comfy_host
import random_files
import triptych
from support.sparse import LAST_ROWS, save_sparse
from triptych.encoders.checkpoint import Checkpoint

DATA = Path(triptych.__file__).parent / "tokenizers/data"
_T5 = {"depth": 1, "ffn": 32, "inner": 64, "heads": 1}
_LLM = {"depth": 2, "ffn": 32, "inner": 128, "kv_inner": 128}
SIZES = {
    "l": ("CLIP-L", {"depth": 3, "ffn": 32}),
    "l12": ("CLIP-L", {"depth": 12, "ffn": 32}),  # sd-scripts asks SDXL's for its hidden state 11
    "g": ("CLIP-G", {"depth": 3, "ffn": 32}),
    "t5": ("T5-XXL", _T5),
    "umt5": ("UMT5-XXL", {**_T5, "depth": 2}),  # its second block tells it from T5
    "qwen2": ("Qwen2.5-VL-7B", _LLM),
    "qwen3": ("Qwen3-4B", _LLM),
    "qwen3_deep": ("Qwen3-4B", {**_LLM, "depth": 28}),  # for targets that take the outputs of late blocks
    "qwen3_vl": ("Qwen3-VL-4B", {**_LLM, "depth": 36}),
}
# What Qwen3's chat template gives for one user's turn.
_QWEN3_TURN = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
_QWEN3_TURN += "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '' }}"


class _FileRows(torch.nn.Module):
    """An embedding table that stays in its file."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, ids):
        return self.table[ids].float()


def _empty_model(key, model):
    sizes = {"vocab_size": model.vocab, "hidden_size": model.width, "num_hidden_layers": model.depth}
    sizes["intermediate_size"] = model.ffn
    if model.part.startswith("clip"):
        own = {"hidden_act": "gelu" if key == "g" else "quick_gelu", "num_attention_heads": model.width // 64}
        return hf.CLIPTextModelWithProjection(hf.CLIPTextConfig(**sizes, **own, projection_dim=model.width))
    if model.part == "t5":
        sizes = {"vocab_size": model.vocab, "d_model": model.width, "d_ff": model.ffn, "num_layers": model.depth}
        sizes |= {"num_heads": 1, "d_kv": 64, "feed_forward_proj": "gated-gelu"}
        return hf.T5EncoderModel(hf.T5Config(**sizes)) if key == "t5" else hf.UMT5EncoderModel(hf.UMT5Config(**sizes))
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    if key == "qwen3_vl":
        sizes["rope_parameters"] |= {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        return hf.Qwen3VLTextModel(hf.Qwen3VLTextConfig(**sizes))
    return hf.Qwen2Model(hf.Qwen2Config(**sizes)) if key == "qwen2" else hf.Qwen3Model(hf.Qwen3Config(**sizes))


def _write(path, model):
    """Of a big table, the first 32,128 rows and the last have values."""
    if model.vocab < 50_000:
        random_files.write(path, model)
        return
    small = random_files.write(path.with_stem("small"), replace(model, vocab=32_128 + LAST_ROWS))
    save_sparse(path, load_file(small), {model.embeddings: model.vocab})
    small.unlink()
    if (config := path.with_name("config.json")).exists():
        config.write_text(config.read_text().replace(str(32_128 + LAST_ROWS), str(model.vocab)))


def qwen_vocabulary():
    for comfy in comfy_host.installations():
        if (folder := Path(comfy, "comfy/text_encoders/qwen25_tokenizer")).exists():
            return folder
    pytest.skip("Qwen's vocabulary is read from a ComfyUI, and none is installed")


@cache
def clip_tokenizer(pad="<|endoftext|>", **more):
    with gzip.open(DATA / "bpe_simple_vocab_16e6.txt.gz", "rt", encoding="utf-8") as lines:
        merges = [tuple(line.split()) for line in islice(lines, 1, 48895)]
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{x}</w>" for x in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad, model_max_length=77, **more)


@cache
def t5_tokenizer():
    pieces = SentencePieceProcessor(model_file=str(DATA / "spiece.model"))
    scored = [(pieces.id_to_piece(n), pieces.get_score(n)) for n in range(pieces.get_piece_size())]
    return hf.T5Tokenizer(vocab=scored, extra_ids=0)


@cache
def qwen_tokenizer():
    return hf.Qwen2Tokenizer.from_pretrained(qwen_vocabulary(), chat_template=_QWEN3_TURN)


class Oracles:
    def __init__(self, store):
        self.store, self.model, self.load = store, cache(self._model), cache(self._load)

    def architecture(self, key):
        return random_files.architecture(SIZES[key][0], **SIZES[key][1])

    def path(self, key):
        model = self.architecture(key)
        folder = self.store.folder(f"oracle-{key}", SIZES[key], lambda to: _write(to / "model.safetensors", model))
        return folder / "model.safetensors"

    def _load(self, key):
        return triptych.load(self.path(key), tokenizer=qwen_vocabulary() if key.startswith("qwen") else None)

    def arguments(self, *keys):
        """For the command line."""
        named = ["--tokenizer", qwen_vocabulary()] if keys[0].startswith("qwen") else []
        return [*named, *(word for key in keys for word in ("--encoder", self.path(key)))]

    def _model(self, key):
        architecture = self.architecture(key)
        with torch.device("meta"):
            model = _empty_model(key, architecture)
        with safe_open(self.path(key), "pt") as file:
            state = {name.removeprefix("model."): file.get_tensor(name) for name in architecture.parameters}
        model.set_input_embeddings(_FileRows(state.pop(architecture.embeddings.removeprefix("model."))))
        model.load_state_dict({name: tensor.float() for name, tensor in state.items()}, assign=True)
        if architecture.part == "llm":
            model.rotary_emb = type(model.rotary_emb)(model.config)
        elif architecture.part != "t5":
            model.text_model.embeddings.position_ids = torch.arange(77)[None]
        return model.eval().requires_grad_(False)

    def unprojected(self, key):
        """A CLIP as CLIPTextModel, whose first output is its rows."""
        return self.model(key).text_model


def hash_no_weights(monkeypatch):
    """A set records a hash of its encoders' weights, which takes seconds for tables of gigabytes, even of holes."""
    monkeypatch.setattr(Checkpoint, "content_digest", lambda checkpoint: checkpoint.bundle.label)


@cache
def oracles_in(store):
    return Oracles(store)
