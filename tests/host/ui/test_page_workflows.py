"""A run leaves every example, and the most used of the official templates, looking and saving as it did."""

import itertools
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from comfy_queue import node
from support.page import CHROMIUM
from support.page_server import JUNK, QWEN
from support.server import EXAMPLES

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
PAGES_OWN_NODES = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
FIX_SEEDS = """() => {
  const widgets = everyNode(app.rootGraph).flatMap((node) => node.widgets ?? []);
  for (const widget of widgets) if (widget.value === "randomize") widget.value = "fixed";
}"""
# In Nodes 2.0, ComfyUI itself puts a bar that says "Error" under any node that has failed.
CLEAR_COMFYUIS_ERROR = """async () => {
  const stores = document.querySelector("#vue-app").__vue_app__.config.globalProperties.$pinia._s;
  stores.get("executionError").clearExecutionStartErrors();
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
}"""
HAS_BADGE = """(kind) => app.canvas.graph.nodes.some((node) => badgeOn(node)?.dataset.kind === kind)"""


def templates_folder(comfy):
    folder = next(Path(comfy).glob(".venv/**/site-packages/comfyui_workflow_templates_json/templates"), None)
    if folder is None:
        pytest.skip("this ComfyUI lacks the package comfyui-workflow-templates-json")
    return folder


def most_used_templates(folder, server):
    """The ten most used templates that have a text encoder, and whose nodes this ComfyUI all has."""
    index, known = json.loads((folder / "index.json").read_bytes()), server.ask("/object_info").keys()
    uses = {one["name"]: one.get("usage", 0) for group in index for one in group["templates"]}

    def opens(path):
        workflow = json.loads(path.read_bytes())
        subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
        types = {one["type"] for graph in (workflow, *subgraphs) for one in graph["nodes"]}
        has_loader = any("CLIPLoader" in name or "TextEncoderLoader" in name for name in types)
        return has_loader and types <= {*known, *PAGES_OWN_NODES, *(one["id"] for one in subgraphs)}

    paths = (folder / f"{name}.json" for name in sorted(uses, key=uses.get, reverse=True))
    return list(itertools.islice(filter(opens, paths), 10))


def text_side(graph, is_faulty):
    """The loaders and encode nodes of a graph under their own ids, with a mistake in each prompt.

    Triptych's loaders of single encoders keep their files. All others get one thin encoder, or a web page if it is
    faulty, and every encode node of stock's is run as CLIP Text Encode, since some need a VAE and pictures.
    """
    file, side = JUNK if is_faulty else QWEN, {}
    for key, one in graph.items():
        kind, inputs = one["class_type"], one["inputs"]
        if kind == "TriptychLoadCLIP":
            side[key] = node(kind, **inputs | {"clip_name": file})
        elif kind.startswith("TriptychLoad"):
            side[key] = node(kind, **inputs | ({"name": JUNK} if is_faulty else {}))
        elif kind == "TriptychSplitCLIP":
            side |= {key: node(kind, clip=["whole", 0]), "whole": node("ShallowStockCLIP")}
        elif kind == "TriptychPromptWeights":
            side |= {key: node(kind, **inputs | {"model": ["tiny", 0]}), "tiny": node("TinyZImage")}
        elif kind.startswith("Triptych"):
            side[key] = node(kind, **inputs | ({"text": "a fox <lora:x:1>"} if "text" in inputs else {}))
        elif "CLIPLoader" in kind or "TextEncoderLoader" in kind:
            side[key] = node("CLIPLoader", clip_name=file, type="lumina2")
    loader = next(key for key, one in side.items() if "Load" in one["class_type"])
    for key, one in graph.items():
        kind, clip = one["class_type"], one["inputs"].get("clip")
        if clip and not kind.startswith(("Triptych", "Lora", "TextGenerate")):
            side[key] = node("CLIPTextEncode", clip=clip if clip[0] in side else [loader, 0], text="a fox <lora:x:1>")
    encodes = [key for key, one in side.items() if one["class_type"].endswith("Encode")]
    return side | {f"show {key}": node("PreviewAny", source=[key, 0]) for key in encodes}


@contextmanager
def running_only(page, change):
    """Inside the block, the server gets `change(graph)` in place of the graph that the page sends."""

    def forward(route):
        sent = route.request.post_data_json
        route.continue_(post_data=json.dumps({**sent, "prompt": change(sent["prompt"])}))

    with page.browser.route("**/api/prompt", forward):
        yield


def overlapping(layout):
    def overlap(a, b):
        return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))

    return [(a, b) for a, b in itertools.combinations(layout, 2) if overlap(layout[a]["box"], layout[b]["box"])]


def test_a_notice_and_an_error_change_no_node(either_page, new_served):
    page = either_page
    page.setting("Triptych.ReplaceLoaders", True)
    templates = most_used_templates(templates_folder(new_served), page.server)
    assert len(templates) == 10 and "image_z_image_turbo" in [path.stem for path in templates]
    for path in (*EXAMPLES, *templates):
        page.load(json.loads(path.read_bytes()))
        page.ask(FIX_SEEDS)
        layout, saved = page.ask("layout()"), page.ask("app.rootGraph.serialize()")
        assert path in templates or overlapping(layout) == [], path.stem
        for kind, is_faulty in (("notice", False), ("error", True)):
            with running_only(page, lambda graph, is_faulty=is_faulty: text_side(graph, is_faulty)):
                status = page.run()["status"]
            assert status["status_str"] == ("error" if is_faulty else "success"), (path.stem, status)
            page.until(HAS_BADGE, kind)
            page.screenshot(f"{path.stem}, {page.style}, {kind}")
            if is_faulty:
                assert path in templates or overlapping(page.ask("layout()")) == [], path.stem
                page.ask(CLEAR_COMFYUIS_ERROR)
                assert page.ask(HAS_BADGE, kind)
            assert page.ask("layout()") == layout, (path.stem, kind)
            assert page.ask("app.rootGraph.serialize()") == saved, (path.stem, kind)
        page.close_other_workflows()


def test_the_z_image_templates_loader_keeps_its_size_inside_its_subgraph(either_page, new_served):
    page = either_page
    page.setting("Triptych.ReplaceLoaders", True)
    page.load(json.loads((templates_folder(new_served) / "image_z_image_turbo.json").read_bytes()))
    page.ask(
        "() => { const box = app.graph.nodes.find((n) => n.subgraph); app.canvas.openSubgraph(box.subgraph, box) }"
    )
    page.settle()
    layout = page.ask("layout()")
    with running_only(page, lambda graph: text_side(graph, is_faulty=False)):
        page.run()
    page.until("badgeOn(app.canvas.graph.nodes.find((node) => node.type === 'CLIPLoader'))")
    page.until(HAS_BADGE, "notice")
    assert page.ask("layout()") == layout
