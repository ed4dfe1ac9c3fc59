"""Small stand-ins for vocabularies that real files carry inside them. Control tokens have their real ids."""

import base64
import io
import json
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

SPIECE_WORDS = 600
BPE_WORDS = 8_000
_CORPUS = """a red fox sleeps in deep snow under an old oak tree, next to a wooden sign that says "OPEN"
two grey cats watch the rain from the window of a small kitchen at night, soft light, sharp photograph
describe the image, then make the sky blue and add a boat on the quiet lake with golden leaves
You are a helpful assistant. The camera moves slowly while people walk through the busy market street.
very detailed painting of mountains, rivers, forests, bridges, horses, gardens, flowers, clouds and stars"""
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def _numbered(first, *tokens):
    return {token: first + index for index, token in enumerate(tokens)}


_GEMMA4 = {
    **_numbered(0, "<pad>", "<eos>", "<bos>"),
    **_numbered(98, "<|think|>"),
    **_numbered(100, "<|channel>", "<channel|>"),
    **_numbered(105, "<|turn>", "<turn|>"),
    **_numbered(255_999, "<|image>", "<|audio>"),
    **_numbered(258_880, "<|image|>", "<|audio|>", "<image|>", "<audio|>", "<|video|>"),
}
_GPT_OSS = {"<|endoftext|>": 199_999, **_numbered(200_005, "<|channel|>", "<|start|>", "<|end|>", "<|message|>")}
_LLAMA = {
    **_numbered(128_000, "<|begin_of_text|>", "<|end_of_text|>"),
    **_numbered(128_006, "<|start_header_id|>", "<|end_header_id|>"),
    **{"<|eot_id|>": 128_009, "<image>": 128_257},
}
_QWEN35 = {
    **_numbered(248_044, "<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    **_numbered(248_053, "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>"),
    **_numbered(248_068, "<think>", "</think>"),
}


@cache
def _spiece(pad, end, start, unknown):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=SPIECE_WORDS,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **{"pad_id": pad, "eos_id": end, "bos_id": start, "unk_id": unknown},
    )
    return model.getvalue()


def gemma():
    return _spiece(pad=0, end=1, start=2, unknown=3)


def umt5():
    return _spiece(pad=0, end=1, start=-1, unknown=2)


def jina():
    return _spiece(pad=1, end=2, start=0, unknown=3)


def tekken():
    """One token for each byte."""
    control = {"<unk>": 0, "<s>": 1, "</s>": 2, "[INST]": 3, "[/INST]": 4, "<pad>": 11}
    control |= {"[SYSTEM_PROMPT]": 17, "[/SYSTEM_PROMPT]": 18}
    data = {
        "config": {"default_num_special_tokens": 1000, "default_vocab_size": 1256},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)],
        "special_tokens": [{"rank": rank, "token_str": token} for token, rank in control.items()],
    }
    return json.dumps(data).encode()


@cache
def _common_words():
    """The start of Qwen's vocabulary, which every ComfyUI ships: (ids by token, merges)."""
    import comfy.sd1_clip

    folder = Path(comfy.sd1_clip.__file__).parent / "text_encoders/qwen25_tokenizer"
    words = {token: n for token, n in json.loads((folder / "vocab.json").read_bytes()).items() if n < BPE_WORDS - 100}
    merges = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()[1:BPE_WORDS]
    return words, [pair for pair in merges if pair.replace(" ", "") in words]


def _bpe(control, moved=None, start=None):
    """A tokenizer.json. Words whose ids are taken by `control` or `moved` get new ones."""
    words, merges = _common_words()
    fixed = control | (moved or {})
    taken, spare = set(fixed.values()), iter(range(len(words), BPE_WORDS))
    vocab = {token: next(spare) if n in taken else n for token, n in words.items()} | fixed
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _SPLIT}, "behavior": "Isolated", "invert": False}
    data = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": token, **flags} for token, n in control.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    if start:
        single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {start: {"id": start, "ids": [control[start]], "tokens": [start]}}
        template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
        data["post_processor"] = template
    return json.dumps(data).encode()


def gemma4():
    return _bpe(_GEMMA4)


def gpt_oss():
    return _bpe(_GPT_OSS)


def minimax_music():
    from comfy.ldm.minimax_music.prompt import SPECIAL_TOKEN_IDS

    return _bpe(SPECIAL_TOKEN_IDS)


def _lend(module, folder, vocabulary, config):
    """The module looks for its vocabulary beside its own file. A source snapshot may lack those big files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_bytes(vocabulary)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    path = SimpleNamespace(join=lambda *_: str(folder), dirname=os.path.dirname, realpath=os.path.realpath)
    return mock.patch(f"comfy.text_encoders.{module}.os", SimpleNamespace(path=path))


def lend_llama(base):
    start = "<|begin_of_text|>"
    vocabulary = _bpe(_LLAMA, {"user": 882}, start)
    config = {"bos_token": start, "add_bos_token": True, "eos_token": "<|end_of_text|>", "unk_token": None}
    return _lend("hunyuan_video", base / "llama_tokenizer", vocabulary, config)


def lend_qwen35(base):
    return _lend("qwen35", base / "qwen35_tokenizer", _bpe(_QWEN35), {})
