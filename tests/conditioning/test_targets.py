"""Recipes, shortcuts, templates and per-encoder controls, with no ComfyUI."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import safe_open

import triptych
from support.checks import assert_close, assert_same_result, error
from support.recorded import RECORDED, sample
from support.tiny import reference
from triptych import TriptychError
from triptych.conditioning.prompts import Controls
from triptych.model_management import FP8, negotiate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "<|im_start|>system\nDescribe (briefly) {the} image.<|im_end|>\n<|im_start|>user\n{}<|im_end|>"


def combined(shallow, target, *names, **options):
    return triptych.combine(target, *(triptych.load(shallow.path(name)) for name in names), **options)


@pytest.mark.parametrize("case", json.loads(Path(RECORDED).read_text("utf-8"))["outputs"], ids=lambda c: c["target"])
def test_output_samples_recorded_from_stock(shallow, case):
    out = combined(shallow, case["target"], *case["files"], embeddings=shallow.embeddings()).encode(case["prompt"])
    assert list(out.cond.shape) == case["shape"]
    assert_close(torch.tensor(sample(out.cond)), torch.tensor(case["cond"]))
    if case["pooled"] is not None:
        assert_close(torch.tensor(sample(out.pooled)), torch.tensor(case["pooled"]))


def test_token_ids_recorded_from_stock(sd3):
    for prompt, expected in json.loads(Path(RECORDED).read_text("utf-8"))["tokens"].items():
        readings = sd3.read(prompt, Controls())
        for key, chunks in expected.items():
            assert [[list(token[:3]) for token in chunk if token.word] for chunk in readings[key].chunks] == chunks


@pytest.mark.parametrize("name", ["umt5", "llama"])
def test_rows_come_from_both_ends_of_a_sparse_table(shallow, name):
    model = shallow.model(name)
    ids = [0, 1, 8191, model.vocab - 2, model.vocab - 1]
    with safe_open(shallow.path(name), "pt") as file:
        expected = torch.stack([file.get_slice(model.embeddings)[row] for row in ids]).float()
    assert expected.any(1).all() and len(expected.unique(dim=0)) == len(ids)
    assert torch.equal(triptych.load(shallow.path(name)).hidden_states([ids], layer=0)[0], expected)


def test_sd3_with_no_encoder():
    out = triptych.combine("sd3").encode("a fox")
    assert torch.equal(out.cond, torch.zeros(1, 77, 4096)) and torch.equal(out.pooled, torch.zeros(1, 2048))
    assert "No encoder" in out.notices[0]


@pytest.mark.parametrize(
    ("target", "names", "expected"),
    [
        ("sdxl", ["l", "g"], [("clip_l", [77, 77], 2), ("clip_g", [77, 77], 3)]),
        ("flux", ["l", "t5"], [("clip_l", [5], 3), ("t5", [256, 256], 3)]),
        ("wan", ["umt5"], [("t5", [6, 1], 3)]),
        ("mochi", ["t5"], [("t5", [256, 2], 3)]),
    ],
)
def test_shortcuts(shallow, passes, target, names, expected):
    combined(shallow, target, *names).encode("a (red:1.2) fox")
    assert passes == expected


def test_strengths_and_own_texts(sd3, shallow, passes):
    without = sd3.encode("a fox", strengths={"t5": 0, "clip_l": 0})
    assert [part for part, *_ in passes] == ["clip_g"]
    assert_same_result(without, combined(shallow, "sd3", "g").encode("a fox"))
    fox, dog = sd3.encode("a fox"), sd3.encode("a dog")
    mixed = sd3.encode("a fox", texts={"t5": "a dog"}, strengths={"clip_l": 0.5})
    scale = torch.cat([torch.full((768,), 0.5), torch.ones(3328)])
    assert_close(mixed.cond, torch.cat([fox.cond[:, :77] * scale, dog.cond[:, 77:]], 1))
    assert_close(mixed.pooled, fox.pooled * scale[:2048])
    for bad in ({"strengths": {"t5": float("nan")}}, {"texts": {"t6": "a"}}, {"syntax": "x"}, {"max_length": 0}):
        with pytest.raises(TriptychError):
            sd3.encode("a", **bad)


def test_stand_ins(sd3, shallow):
    fox, empty = sd3.encode("a fox").cond, sd3.encode("").cond
    zeros = combined(shallow, "sd3", "l", "g", stand_in="zeros").encode("a fox")
    assert_close(zeros.cond, torch.cat([fox[:, :77], torch.zeros(1, 77, 4096)], 1))
    out = combined(shallow, "sd3", "l", "g", "t5", stand_in="empty").encode("a fox", strengths={"t5": 0})
    assert_close(out.cond, torch.cat([fox[:, :77], empty[:, 77:]], 1))
    with pytest.raises(TriptychError, match="Only T5-XXL itself"):
        combined(shallow, "sd3", "l", "g", stand_in="empty")
    assert not combined(shallow, "flux", "t5", stand_in="zeros").encode("a fox").pooled.any()
    long = combined(shallow, "sdxl", "g", stand_in="zeros").encode("fox " * 80).cond
    assert long.shape == (1, 154, 2048) and not long[..., :768].any()


def test_a1111_weighting(tiny):
    encoder = triptych.load(tiny.folder("clip"))
    z = reference(tiny.model("clip"), torch.tensor([encoder.tokenize("a red fox")]))
    weighted = z * torch.tensor([1, 1, 1.3, 1 / 1.1, 1])[:, None]
    out = triptych.combine("raw", encoder).encode("a (red:1.3) [fox]", syntax="a1111", weighting="a1111")
    assert_close(out.cond, weighted * z.mean() / weighted.mean())


def test_max_length(sd3):
    cut = sd3.encode("red " * 200, max_length=77)
    assert_same_result(cut, sd3.encode("red " * 75, texts={"t5": "red " * 76}))
    assert "T5-XXL does not read the last 124 tokens" in cut.notices[-1]
    assert sd3.encode("red", max_length=77).notices == []


@pytest.fixture(scope="module")
def smol():
    model = hf.AutoModel.from_pretrained(SMOL, dtype=torch.float32)
    return triptych.load(SMOL), hf.AutoTokenizer.from_pretrained(SMOL), model


@pytest.mark.parametrize("layer", [None, -3])
def test_a_templates_prefix_is_cropped_and_computed_once(smol, passes, layer):
    encoder, words, model = smol
    pipeline = triptych.combine("raw", encoder, template=TEMPLATE, layer=layer)
    before, after = TEMPLATE.split("{}")
    prefix = len(words(before).input_ids)
    for prompt in ("a {fox} {0}", "a dog"):
        out = pipeline.encode(prompt)
        expected = reference(model, torch.tensor([words(before + prompt + after).input_ids]), layer=layer)[:, prefix:]
        assert_close(out.cond, expected)
        assert out.extras["attention_mask"].shape == expected.shape[:2]
    assert [rows[:-1] for _, rows, _ in passes] == [[prefix], []] and passes[1][1:] == ([3], 28 if layer else 30)
    list(pipeline.encode_many(["a", "b", "c"]))
    assert passes[2][1] == [prefix, 2, 2, 2]


def test_max_length_keeps_the_template(smol):
    pipeline = triptych.combine("raw", smol[0], template=TEMPLATE)
    assert_same_result(pipeline.encode("a red fox in the snow", max_length=3), pipeline.encode("a red fox"))


def test_control_tokens_stay_text_in_plain_syntax(smol):
    pipeline, end = (
        triptych.combine("raw", smol[0], template="{}<|im_end|>"),
        smol[1].convert_tokens_to_ids("<|im_end|>"),
    )
    counts = [
        [pair[0] for pair in pipeline.tokenize("a<|im_end|>", Controls(syntax))["llama"][0]].count(end)
        for syntax in ("comfy", "plain")
    ]
    assert counts == [2, 1]


def test_templates_from_a_json_file(smol, tmp_path, sd3):
    path = tmp_path / "templates.json"
    path.write_text(json.dumps({"short": "Say: {}", "long": {"template": TEMPLATE}}), encoding="utf-16")
    results = [triptych.combine("raw", smol[0], template=one).encode("a") for one in (f"{path}#long", TEMPLATE)]
    assert_same_result(*results)
    assert (
        error(triptych.combine("raw", smol[0], template=f"{path}#short").encode("a").cond, results[0].cond[:, :1]) > 0.1
    )
    for template, message in ((f"{path}#x", '"short", "long"'), (str(path), "Name one"), ("no place", "one {}")):
        with pytest.raises(TriptychError, match=message):
            triptych.combine("raw", smol[0], template=template)
    with pytest.raises(TriptychError, match="language model"):
        triptych.combine("sd3", template="{}")


@pytest.mark.parametrize(
    ("arguments", "storage"),
    [
        (("auto", torch.float32, "base", None), None),
        (("auto", torch.float32, "base", torch.float16), torch.float16),
        (("auto", torch.float32, "narrower", torch.float16), torch.float16),
        (("auto", torch.bfloat16, "narrower", torch.float16), torch.bfloat16),
        (("auto", torch.float16, "narrower", FP8[0]), FP8[0]),
        (("auto", FP8[0], "narrower", torch.float16, FP8), torch.float16),
        (("auto", torch.float32, "file", torch.float16), torch.float32),
        (("fp32", torch.float32, "base", FP8[0]), None),
    ],
)
def test_storage_dtypes(arguments, storage):
    numerics = negotiate(*arguments)
    assert (numerics.storage, numerics.compute) == (storage, torch.float32)
