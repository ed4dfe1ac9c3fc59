"""`comfy` syntax gives stock's tokens, weights and word ids."""

import json
import os
import re

import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from support.checks import assert_close
from support.parity import LONG, SD3, WEIGHTED, both, encode
from support.recorded import RECORDED, sample

PIECES = [
    *"((()))::\\ ,.-19\n\t<[é狐🦊İßﬁ\u00a0\u200b▁",
    ":1.2)",
    "\\(",
    "\\)",
    "'s",
    "fox",
    " Fox",
    "</s>",
    "<extra_id_0>",
]
PIECES += [
    "<|endoftext|>",
    " embedding:all ",
    " embedding:all, ",
    " embedding:gone ",
    "(old oak tree) " * 9,
    "a red fox " * 12,
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.sampled_from(PIECES) | st.text(max_size=4), max_size=24).map("".join)


def plain(tokens):
    def comparable(token):
        return token.tolist() if torch.is_tensor(token) else token

    return {key: [[(comparable(t[0]), *t[1:]) for t in chunk] for chunk in chunks] for key, chunks in tokens.items()}


def test_any_text(new_comfy, shallow):
    ours, stock = both(shallow)

    @settings(
        max_examples=1500, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(TEXTS)
    @example("(embedding:all<x embedding:,all, y embedding: all z:1.2)embedding:only_l")
    @example("((a) :) (b:1_0) (:2) () (c: 2 )")
    def check(text):
        assume(not re.search(r"(?i)\0[\1\2]|nan|inf", text))  # stock's own escape marks, and the listed difference
        expected = plain(stock.tokenize(text, return_word_ids=True))
        for key, chunks in plain(ours.tokenize(text, return_word_ids=True)).items():
            assert chunks == expected[key], key

    check()


def test_what_packs_read_on_the_tokenizer(comfy, shallow):
    ours, stock = (clip.tokenizer for clip in both(shallow))
    for name in ("clip_l", "clip_g", "t5xxl"):
        a, b = getattr(ours, name), getattr(stock, name)
        for attribute in ("tokens_start", "max_length", "pad_to_max_length", "end_token", "pad_token", "start_token"):
            assert getattr(a, attribute) == getattr(b, attribute)
        assert a.tokenizer("a + b")["input_ids"] == b.tokenizer("a + b")["input_ids"]
        assert a.untokenize(a.tokenize_with_weights(WEIGHTED)[0]) == b.untokenize(b.tokenize_with_weights(WEIGHTED)[0])


CASES = [
    ("sd3", SD3, f"{WEIGHTED} embedding:all"),
    ("sd3", ("g",), LONG),
    ("sd15", ("l",), LONG),
    ("sdxl", ("l", "g"), WEIGHTED),
    ("flux", ("l", "t5_scaled"), WEIGHTED),
    ("chroma", ("t5",), WEIGHTED),
    ("ltxv", ("t5_bf16",), WEIGHTED),
    ("wan", ("umt5",), WEIGHTED),
]
PROMPTS = [
    WEIGHTED,
    LONG,
    "smile :) (red:1.4) fox ",
    "It's 3.5°C — naïve ﬁsh, 狐 🦊\n",
    "a </s> <|endoftext|> (b (c:2) d",
]


def test_the_recorded_figures_are_stocks(new_comfy, shallow):
    """With TRIPTYCH_RECORD=1 this writes them anew."""
    fresh = {"tokens": {}, "outputs": []}
    for target, files, prompt in CASES:
        stock = both(shallow, target, files)[1]
        ((cond, extras),) = encode(stock, prompt)
        pooled = None if extras["pooled_output"] is None else sample(extras["pooled_output"])
        case = {"target": target, "files": files, "prompt": prompt, "shape": list(cond.shape)}
        fresh["outputs"].append({**case, "cond": sample(cond), "pooled": pooled})
        for one in PROMPTS if files == SD3 else ():
            tokens = stock.tokenize(one, return_word_ids=True)
            fresh["tokens"][one] = {key: [[list(t) for t in chunk if t[2]] for chunk in tokens[key]] for key in tokens}
    if os.environ.get("TRIPTYCH_RECORD"):
        RECORDED.write_text(json.dumps(fresh) + "\n")
    held = json.loads(RECORDED.read_text())
    assert held["tokens"] == fresh["tokens"]
    for old, new in zip(held["outputs"], fresh["outputs"], strict=True):
        assert_close(torch.tensor(old["cond"]), torch.tensor(new["cond"]))
