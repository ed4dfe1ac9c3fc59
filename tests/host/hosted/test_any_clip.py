"""Triptych Encode and Inspect on a CLIP with ComfyUI's tokenizer: stock's own, and Triptych Load CLIP's."""

import pytest
from safetensors.torch import save_file

import hosted_kinds
from comfy_host import run
from support.parity import WEIGHTED, assert_same, encode
from support.shallow import randn
from support.stock import mapped_weights, shared_stock
from triptych import TriptychError


def notices(clip, text, **more):
    report = run("TriptychInspect", clip=clip, text=text, **more)[0]
    return [line for line in report.splitlines() if line.startswith("Notice: ")]


def test_stocks_clip(comfy, shallow):
    shallow.embeddings()
    clip = shared_stock("sd3", *map(shallow.name, ("l", "g", "t5")))
    conditioning, report = run("TriptychEncode", clip=clip, text="a (red:1.3) fox")
    assert_same(conditioning, encode(clip, "a (red:1.3) fox"))
    assert sorted(report.splitlines()) == ["CLIP-G: 5 tokens", "CLIP-L: 5 tokens", "T5-XXL: 6 tokens"]

    for syntax, text, same in (("a1111", "a ((red:2):1.5)", "a (red:3)"), ("plain", "a (red:2)", r"a \(red:2\)")):
        assert_same(run("TriptychEncode", clip=clip, text=text, syntax=syntax)[0], encode(clip, same))
    texts = {"clip_l": "a fox", "clip_g": "an oak, " * 30, "t5xxl": "a dog"}
    own = run("TriptychEncode", clip=clip, text="a fox", clip_g_text=texts["clip_g"], t5_text="a dog")[0]
    assert_same(own, run("CLIPTextEncodeSD3", clip=clip, empty_padding="empty_prompt", **texts)[0])
    report = run("TriptychEncode", clip=clip, text="a", weighting="a1111", llm_strength=0.5, llm_text="b")[1]
    assert all(part in report for part in ("llm_strength is not used", "llm_text is not used"))
    with pytest.raises(TriptychError, match="Set weighting to comfy"):
        run("TriptychEncode", clip=clip, text="a (red:1.3) fox", weighting="a1111")
    assert "| red:1.2 | 狐 |" in run("TriptychInspect", clip=clip, text="(red:1.2) 狐")[0]


def test_one_mistake_gets_one_notice(comfy, shallow):
    save_file({"clip_l": randn(1, 768), "t5": randn(2, 4096)}, shallow.embeddings() / "l_and_t5.safetensors")
    clip = shared_stock("sd3", *map(shallow.name, ("l", "g", "t5")))
    for prompt, expected in (
        ("<lora:x:1>", "Load LoRA"),
        ("fog:1.4", 'Write "(fog:1.4)"'),
        ("a 狐", 'T5-XXL cannot read "狐"'),
        ("a </s> b", "control token"),
        ("embedding:gone", "no such file"),
        ("embedding:sd2", "fits no connected encoder"),
        ("fox,embedding:all", "Put a space before the embedding"),
        ("blurry, only_l", 'Write "embedding:only_l"'),
        ("embedding:l_and_t5", "gives nothing to"),
    ):
        (notice,) = notices(clip, prompt)
        assert expected in notice
    assert notices(clip, f"{WEIGHTED}, embedding:all (embedding:only_l:1.1) embedding:styles/only_l") == []


@pytest.mark.parametrize(("name", "expected"), [("sd15", "fox:1.2 | 狐"), ("z_image", "this model takes no weights")])
def test_a_hosted_clip(new_comfy, name, expected):
    kind, text = hosted_kinds.KINDS[name], "a (fox:1.2) 狐 <lora:x:1>"
    with hosted_kinds.thin(kind) as names, mapped_weights():
        ours = hosted_kinds.ours(kind, names)
        conditioning, report = run("TriptychEncode", clip=ours, text=text)
        assert_same(conditioning, encode(hosted_kinds.stock(kind, names), text))
        again = run("TriptychEncode", clip=ours, text=text)[1]
        assert "streamed" in report and "cache hit" in again and again.count("Load LoRA") == 1
        view = run("TriptychInspect", clip=ours, text=text)[0]
        assert expected in view and "\ufffd" not in view
