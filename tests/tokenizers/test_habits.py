"""Prompts that are misread get one notice each, and clean prompts get none."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from support.checks import lint

MISTAKES = [
    ("a (red:1.3 fox", 'lost: "red:1.3"'),
    ("(smile, :3)", 'Write "(smile, :3:1.1)" to keep the face. "(smile, :3)" is read as weight 3'),
    ("1girl, (open mouth, >:0)", "weight 0, not as a face"),
    ("fog:1.4", 'Write "(fog:1.4)"'),
    ("a lake, thick fog:1.4, dawn", 'Write "(fog:1.4)"'),
    ("(fog:1.4, rain:1.2)", 'Write "(fog:1.4)"'),
    ("(red:1.2:1.3) fox", "has two weights"),
    ("(red: 1.2 : 0.8)", "has two weights"),
    ("embeddings:bad_hands", 'Write "embedding:bad_hands"'),
    ("fox, Embedding:bad_hands", 'Write "embedding:bad_hands"'),
    ("embedding：bad_hands", 'Write "embedding:bad_hands"'),
    ("(red:1.3 fox)", 'Write "(red:1.3)"'),
    ("（red：1.3) fox", 'Write "(red:1.3)"'),
    ("(red:1..3)", 'Write "(red:1.3)"'),
    ("(red:1.3,) fox", 'Write "(red:1.3)"'),
    ("(red;1.3)", 'Write "(red:1.3)"'),
    ("(red, 1.3)", 'Write "(red:1.3)"'),
    ("(red):1.3 fox", 'Write "(red:1.3)"'),
    ("a (red fox)1.3, snow", 'Write "(red fox:1.3)"'),
    ("a (red fox)++ in snow", 'Write "(red fox:1.21)"'),
    ("a (red fox)-, snow", 'Write "(red fox:0.9)"'),
    ("a red++ fox", 'Write "(red:1.21)"'),
    ("1.3::red fox::, snow", 'Write "(red fox:1.3)"'),
    ("{{{best quality}}}, fox", 'Write "(best quality:1.16)"'),
    ("fox::2 snow", 'Write "(fox:2)"'),
    ("(aspect 16:10)", r'"\(aspect 16:10\)" to keep it as text. "(aspect 16:10)" is read as weight 10'),
    ("(red:13)", "weight 13"),
    ("saber_(fate), sword", r'Write "saber_\(fate\)"'),
    ("a fox --ar 16:9 --v 6.1 --style raw", "Midjourney"),
    ("a __animals/wild__ in snow", "wildcard"),
    ("a {red|grey} fox", "choice"),
    ("a cat AND a dog", "Conditioning (Combine)"),
    *(
        (text, "comfyui-prompt-control")
        for text in ("<a> AND a castle", "rain AND Tokyo", "a cat,AND\n(a dog)", "[a:b:0.5]")
    ),
    ("<lora:fox_(v2):0.8>", "Load LoRA"),
    ("<embed:bad_hands>", 'Write "embedding:bad_hands"'),
    ("a fox <segment:face,0.5>", "SwarmUI"),
    ("[fox:dog:0.5]", "schedule"),
    ("[fox:10]", "schedule"),
    ("[fox|dog]", "schedule"),
    ("a [[red]] fox", 'Write "(red:0.9)"'),
    ("a fox\nNegative prompt: blurry\nSteps: 20, Sampler: Euler a, CFG scale: 7", "another tool's settings"),
]
CLEAN = [
    "(smile, :3:1.1), (fog:1.4), (fog: 1.4 ), (red :1.2), (snow,:1.2), ((red):1.3), (cat:3), smile, :3",
    "50mm, f:1.4, aperture:2.8, 2.35:1, at 10:30, (f/1.8), (SD 1.5), C++, std::vector, a well-lit room -- warm",
    r"saber \(fate\), saber_\(fate\), a fox (Vulpes vulpes), https://example.com:8080",
    'a sign that says "BLACK AND WHITE". Keep the face AND the hair. Use warm light.',
    '{"bbox": [40, 50, 90, 350], "colors": ["red", "blue"], "scale":1.5, "a": {"b": {"c": 1}}}',
    "[Verse 1]\nsnow is falling\n[instrumental]\n[Chorus] la la\n[SPEECH]: hello [00:03] [cite: 31]",
]


@pytest.mark.parametrize(("prompt", "expected"), MISTAKES, ids=lambda value: ascii(value)[1:24])
def test_one_mistake_gets_one_notice(prompt, expected):
    (notice,) = lint(prompt, "comfy", weights=True)
    assert expected in notice


def test_the_advised_spellings_are_clean():
    notices = [lint(prompt, "comfy", weights=True)[0] for prompt, _ in MISTAKES]
    advised = [spelling for notice in notices for spelling in re.findall(r'[Ww]rite "(.*?)"', notice)]
    assert len(advised) > 20
    assert [notice for spelling in advised for notice in lint(spelling, "comfy", weights=True)] == []


@pytest.mark.parametrize("prompt", ["a (red:1.3 fox", "a (red:1.3) fox", "（red：1.3）"])
def test_a_weight_on_a_model_that_takes_none(prompt):
    (notice,) = lint(prompt, "comfy", weights=False)
    assert "takes no weights" in notice


def test_two_mistakes_get_two():
    assert len(lint("<lora:x:1> a (red:1.3 fox", "comfy", weights=True)) == 2
    assert len(lint("fog:1.4, (smile, :3)", "a1111", weights=True)) == 2


@pytest.mark.parametrize("syntax", ["comfy", "a1111"])
def test_clean_prompts_get_none(syntax):
    assert [lint(prompt, syntax, weights=True) for prompt in CLEAN] == [[]] * len(CLEAN)


def test_a_model_without_weights():
    assert lint("a poster (16:9), opening at (10:30), [red], :) (", "comfy", weights=False) == []
    (notice,) = lint("a (red:1.2) fox", "comfy", weights=False)
    assert "takes no weights" in notice


def template_prompts(folder):
    """The texts of encode nodes, of subgraphs, which promote them, and of the text nodes that feed them."""
    for path in folder.rglob("*.json"):
        workflow = json.loads(path.read_text("utf-8"))
        if not isinstance(workflow, dict) or "nodes" not in workflow:
            continue
        subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
        nodes = [node for graph in (workflow, *subgraphs) for node in graph["nodes"]]
        holders = {"PrimitiveString", "PrimitiveStringMultiline", *(subgraph["id"] for subgraph in subgraphs)}
        if any("TextEncode" in node["type"] for node in nodes):
            for node in nodes:
                if "TextEncode" in node["type"] or node["type"] in holders:
                    yield from (value for value in node.get("widgets_values") or () if isinstance(value, str))


def test_the_official_templates_get_none():
    package = importlib.util.find_spec("comfyui_workflow_templates_json")
    if package is None:
        pytest.skip("the package comfyui-workflow-templates-json is not installed")
    prompts = {text for text in template_prompts(Path(package.origin).parent) if " " in text}
    assert len(prompts) > 100
    assert [notice for text in prompts for notice in lint(text, "comfy", weights=True)] == []


def test_and_after_a_bracket():
    assert any("AND is read as text" in notice for notice in lint("[blurry] AND a castle", "a1111", True))
    assert len(lint("[blurry] AND a castle", "comfy", True)) == 2
