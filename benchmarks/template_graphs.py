"""The official templates as the graphs that ComfyUI's page submits, for the scripts that measure shares of their use.

.venv/bin/python benchmarks/template_graphs.py COMFY FOLDER      writes FOLDER/templates.json; it needs Chromium

A template is taken if this ComfyUI has all its nodes, and a text-encoder loader or a checkpoint feeds a CLIP input.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from importlib import metadata, resources
from pathlib import Path

import _testbed  # noqa: F401
import comfy_host

PACKAGE = "comfyui-workflow-templates-json"
_PAGE_NODES = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
_TO_GRAPH = """async (workflow) => {
  await app.loadGraphData(workflow, true, false, "template", {showMissingNodesDialog: false, skipAssetScans: true});
  const { output } = await app.graphToPrompt();
  await new Promise((resolve) => setTimeout(resolve)); // Chromium can lose an answer given amid Vue's updates
  return output;
}"""


def read(folder):
    """{"version": of the package, "templates": [{"name", "usage", "graph"}], "usage_left_out": for lack of nodes}"""
    return json.loads((folder / "templates.json").read_bytes())


def _workflows():
    folder = resources.files("comfyui_workflow_templates_json") / "templates"
    index = json.loads((folder / "index.json").read_bytes())
    for entry in {one["name"]: one for group in index for one in group["templates"]}.values():
        workflow = json.loads((folder / f"{entry['name']}.json").read_bytes())
        subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
        nodes = [node for graph in (workflow, *subgraphs) for node in graph["nodes"]]
        if any(socket.get("type") == "CLIP" for node in nodes for socket in node.get("inputs", ())):
            yield entry, workflow, {node["type"] for node in nodes} - {one["id"] for one in subgraphs} - _PAGE_NODES


def write(comfy, folder):
    from playwright.sync_api import sync_playwright

    comfy_host.import_pack()
    import gpu_comfy

    templates, left_out = [], 0
    with (
        tempfile.TemporaryDirectory() as base,
        gpu_comfy.serving(comfy, Path(base), ["--cpu"], time.monotonic() + 3600, page=True) as server,
        sync_playwright() as playwright,
    ):
        arguments = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        page, known = browser.new_page(viewport={"width": 400, "height": 300}), server.ask("/object_info")
        page.request.post(f"{server.url}/settings", data={"Comfy.TutorialCompleted": True})
        page.goto(server.url)
        page.wait_for_function("window.app?.vueAppReady && !!LiteGraph.registered_node_types.KSampler", timeout=120_000)
        page.evaluate("app.canvas.stopRendering()")
        for entry, workflow, types in _workflows():
            if types - known.keys():
                left_out += entry.get("usage", 0)
                continue
            graph = page.evaluate(_TO_GRAPH, workflow)
            templates.append({"name": entry["name"], "usage": entry.get("usage", 0), "graph": graph})
            print(entry["name"], file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    content = {"version": metadata.version(PACKAGE), "templates": templates, "usage_left_out": left_out}
    (folder / "templates.json").write_text(json.dumps(content), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write(options.comfy.resolve(), options.folder)
