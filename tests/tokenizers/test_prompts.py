"""Prompt syntax and notices."""

import math
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import triptych
from support.checks import lint
from triptych import TriptychError
from triptych.conditioning import view
from triptych.conditioning.prompts import Controls
from triptych.tokenizers.syntax import MAX_CHARACTERS, SYNTAXES, parse


def notices(pipeline, prompt, syntax="comfy"):
    return view.token_view(pipeline.encoders, pipeline.read(prompt, Controls(syntax)))["notices"]


def words(pipeline, prompt, syntax="comfy"):
    """What CLIP-L reads, as the token view spells it."""
    lines = view.as_text(view.token_view(pipeline.encoders, pipeline.read(prompt, Controls(syntax)))).splitlines()
    return lines[1].split(" | ")[1:-1]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (red:1.3 fox", 'unmatched, so these weights were lost: "red:1.3"'),
        ("smile :) (red:1.4) fox", 'unmatched, so these weights were lost: "red:1.4"'),
        ("a red:1.3) fox", 'lost: "red:1.3"'),
        ("a (red fox", "unmatched"),
        ("(red:1,2)", 'Write "(red:1.2)"'),
        ("（red：1.3）", 'Write "(red:1.3)"'),
        ("(red：1.3)", 'Write "(red:1.3)"'),
        ("a fox (aspect 16:9)", r'"\(aspect 16:9\)" to keep it as text. "(aspect 16:9)" is read as weight 9'),
        ("a BREAK b", "Triptych Encode node with a1111 syntax. BREAK is read as text here"),
        ("[red] fox", 'Write "(red:0.9)" to weaken it. "[red]" is read as text here'),
        ("[a:b:0.5]", "not as a schedule"),
        ("<lora:x:0.8>", "Load LoRA"),
        ("a fox embedding:", "read as text: no name follows"),
        ("embedding:gone fox", '"embedding:gone" is left out'),
        ("embedding:sd2 fox", '"sd2" fits no connected encoder'),
        ("a 狐 and 🦊", 'T5-XXL cannot read "狐", "🦊"'),
        ("a <|endoftext|> b", "control token"),
        ("a </s> b", "control token"),
        ("a <|eot_id|> b", "control token"),
    ],
    ids=lambda value: value[:24],
)
def test_notices(sd3, prompt, expected):
    (notice,) = notices(sd3, prompt)
    assert expected in notice


def test_an_encode_returns_and_logs_its_notices(sd3, caplog):
    first, second = sd3.encode("(red:1,2) " + "fox " * 200).notices
    assert 'Write "(red:1.2)"' in first and "damaged image edges" in second
    assert first in caplog.text and second in caplog.text


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "a (red:1.2) fox, ((snow)), (blurry:-1), (1990:1.1), (style2:1), (a (b:0.5) c:2)",
        r"artist \(style\), \(16:9\), 16:9, at 10:30, smile :)",
        "café, it's 3.5 - a coffee break; “quoted”",
        "embedding:all, embedding:styles/only_l (embedding:only_l:1.1) embedding:styles\\only_l.pt",
    ],
)
def test_clean_prompts_get_none(sd3, prompt):
    assert sd3.encode(prompt).notices == []


def test_notices_follow_the_syntax(sd3):
    assert notices(sd3, "[red] BREAK (fox:1.2)", "a1111") == notices(sd3, "(a [b BREAK embedding:x", "plain") == []
    assert "schedule" in notices(sd3, "[a:b:0.5]", "a1111")[0]
    (notice,) = lint("(red:1.2)", "comfy", weights=False)
    assert "takes no weights" in notice and "Triptych Prompt Weights" in notice


def test_where_we_differ_from_stock(sd3):
    assert words(sd3, "(red:nan)") == ["red:1.1", "::1.1", "nan:1.1"]
    assert sd3.encode("(theme:infinity) (a:1e999)").cond.isfinite().all()
    assert words(sd3, "fox embedding:")[-1] == ":"
    vectors = ["embedding:all"] * 2
    assert words(sd3, "fox,embedding:all") == ["fox", ",", *vectors]
    assert words(sd3, "embedding:all,embedding:all") == [*vectors, ",", *vectors]
    assert words(sd3, "embedding:all,embedding:gone") == [*vectors, ","]
    assert "gone" in words(sd3, "fox,embedding:gone")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("(" * 2000 + "a" + ")" * 2000, "limit of 100"),
        ("a red fox " * 20_000, "limit is 65,536"),
        ("1 " * 9000, "limit of 8,192 tokens"),
        ("(a:1e38)", "so large"),
        ("(a:1e300)", "so large"),
        ("embedding:../loras/x", "points outside"),
        ("embedding:/etc/passwd", "points outside"),
        ("a \ud800", "broken character"),
        (None, "must be text"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_refusals(sd3, prompt, message):
    with pytest.raises(TriptychError, match=message):
        sd3.encode(prompt)


def test_a_damaged_embedding(tiny, tmp_path):
    (tmp_path / "text.safetensors").write_text("<html>")
    torch.save({"emb_params": torch.full((1, 64), torch.nan)}, tmp_path / "nan.pt")
    torch.save({"emb_params": torch.ones(1, 64), "code": time.sleep}, tmp_path / "code.pt")
    for name in ("text", "nan", "code"):
        with pytest.raises(TriptychError, match=f"The embedding {name}"):
            triptych.combine("raw", triptych.load(tiny.folder("clip")), embeddings=tmp_path).encode(f"embedding:{name}")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (b (c:1.5):2) [d]", [("a ", 1), ("b ", 2), ("c", 3), (" ", 1), ("d", 1 / 1.1)]),
        (r"\(a\) \[b\] c) d]", [("(a) [b] c) d]", 1)]),
        ("((a", [("a", 1.21)]),
        ("(a [b) c]", [("a ", 1.1), ("b", 1), (" c", 1 / 1.1)]),
        ("(a:1.2.3)", [("a:1.2.3", 1.1)]),
    ],
)
def test_a1111_syntax(prompt, expected):
    assert [(s.text, s.weight) for s in parse(prompt, "a1111")] == [(t, pytest.approx(w)) for t, w in expected]


def test_break_starts_a_clip_chunk(sd3):
    broken, dog = (sd3.tokenize(prompt, Controls("a1111")) for prompt in ("a fox BREAK a dog", "a dog"))
    assert broken["g"][1:] == dog["g"]
    assert broken["t5xxl"] == sd3.tokenize("a fox a dog", Controls())["t5xxl"]


def test_plain_syntax_is_all_text(sd3):
    tokens = sd3.tokenize("(a:2) </s> <|endoftext|> embedding:all", Controls("plain"))
    assert {weight for chunks in tokens.values() for _, weight in chunks[0]} == {1.0}
    assert [[token for token, _ in tokens[key][0]].count(end) for key, end in (("g", 49407), ("t5xxl", 1))] == [1, 1]


def test_the_token_view_runs_no_encoder(sd3, passes):
    shown = view.token_view(sd3.encoders, sd3.read("(<b>:1.5) 狐 embedding:only_l " + "fox " * 70, Controls()))
    clip_l, clip_g, t5 = ([cell for chunk in one["chunks"] for cell in chunk["tokens"]] for one in shown["encoders"])
    assert [len(one["chunks"]) for one in shown["encoders"]] == [2, 2, 1] and passes == []
    assert {"text": "b ", "weight": 1.5, "kind": "word"} in clip_l
    assert {"text": "狐 ", "weight": 1.0, "kind": "word", "count": 3} in clip_l
    assert {"text": "狐", "weight": 1.0, "kind": "unreadable"} in t5
    assert [cell["kind"] for cell in (*clip_l, *clip_g) if "only_l" in cell["text"]] == ["embedding"] * 3 + [
        "ignored"
    ] * 3


PIECES = [*"()[]:\\ ,.-1e9\n<>|{}\0狐", ":1.2)", "nan", "inf", "BREAK", "embedding:", "all", "</s>", "fox"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join), st.sampled_from(SYNTAXES))
def test_any_text_gives_finite_weights_or_an_error(sd3, text, syntax):
    try:
        tokens = sd3.tokenize(text, Controls(syntax))
    except TriptychError:
        return
    assert all(math.isfinite(weight) for chunks in tokens.values() for chunk in chunks for _, weight in chunk)
    assert all(len(chunk) == 77 for chunk in tokens["l"])


@settings(max_examples=15)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join), st.sampled_from(SYNTAXES[:2]))
def test_time_is_linear_up_to_the_limit(sd3, unit, syntax):
    """At 65,536 characters a quadratic step takes minutes."""
    began = time.process_time()
    try:
        sd3.tokenize(unit * (MAX_CHARACTERS // len(unit)), Controls(syntax))
    except TriptychError as error:
        assert "limit" in str(error) or "outside" in str(error)
    assert time.process_time() - began < 4
