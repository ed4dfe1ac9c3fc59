"""The panels' places and sizes, and what stays on them after a reload or a refused run."""

import pytest
from test_page import LOST, REPORT, build

from comfy_queue import node
from support.page import CHROMIUM

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
THREE = "<lora:x:1> (aspect 16:9) (red:1,2)"
ON_ITS_NODE = """(title) => {
  const [node, box, { ds, canvas }] = [titled(title), panelOf(title).getBoundingClientRect(), app.canvas];
  const corner = canvas.getBoundingClientRect();
  const [left, top] = [0, 1].map((axis) => (node.pos[axis] + ds.offset[axis]) * ds.scale + [corner.x, corner.y][axis]);
  const [right, bottom] = [left + node.size[0] + 1, top + node.size[1] + 8];
  return box.left >= left && box.right <= right && box.top > top && box.bottom <= bottom;
}"""
SAVED_SIZE = "(title) => [...app.rootGraph.serialize().nodes.find((node) => node.title === title).size]"


def test_a_reload_after_a_run_and_during_one(page):
    build(page, "a (red:1.3 fox", gate=("Gate", [700, 0], {"name": "page gate", "value": ["stock", 0]}))
    page.ask("() => { app.extensionManager.workflow.activeWorkflow.changeTracker.checkState() }")
    try:
        page.press_run()
        page.shows("stock", LOST)
        page.pause(1000)  # the page saves its drafts after a pause
        page.reload()
        page.shows("stock", LOST)
    finally:
        (gate := page.server.base / "input/page gate").touch()
    page.shows("loader", REPORT)
    page.set("stock", "text", THREE)
    page.run()
    page.pause(1000)
    page.reload()
    page.shows("stock", "Load LoRA")
    gate.unlink()


def test_places_and_sizes(either_page):
    page = either_page
    build(page, THREE)
    page.pause(500)  # Nodes 2.0 settles on its own sizes first
    box = page.browser.locator("textarea:visible").last
    height, sizes = box.bounding_box()["height"], [page.ask(SAVED_SIZE, title) for title in ("loader", "stock")]
    page.run()
    page.shows("stock", "Load LoRA", "weight 9", "(red:1.2)")
    for title in ("loader", "stock"):  # the mouse has not moved
        page.browser.wait_for_function(ON_ITS_NODE, arg=title, timeout=2000)
    assert box.bounding_box()["height"] >= height - 2
    page.screenshot(f"three notices {page.style}")

    page.set("loader", "name", "clip_g.safetensors")
    page.run()
    page.shows("loader", "Error:")
    tall = page.ask("titled('loader').size[1]")
    assert [page.ask(SAVED_SIZE, title) for title in ("loader", "stock")] == sizes
    page.set("loader", "name", "clip_l.safetensors")
    page.run()
    page.shows("loader", REPORT)
    page.browser.wait_for_function(f"titled('loader').size[1] < {tall}", timeout=2000)
    assert [page.ask(SAVED_SIZE, title) for title in ("loader", "stock")] == sizes

    if page.style == "classic":  # the user drags the node's corner
        corner = "[0, 1].map((i) => titled('stock').pos[i] + titled('stock').size[i] + app.canvas.ds.offset[i] - 3)"
        x, y = page.ask(corner)
        page.browser.mouse.move(x, y)
        page.browser.mouse.down()
        page.browser.mouse.move(x + 40, y + 30, steps=4)
        page.pause(200)
        page.browser.mouse.up()
        assert page.ask(SAVED_SIZE, "stock") == pytest.approx([sizes[1][0] + 40, sizes[1][1] + 30], abs=4)

    page.set("loader", "name", "clip_g.safetensors")
    page.ask("""() => {
      const { node } = app.graph.convertToSubgraph(new Set([titled("loader")]));
      node.title = "box";
      node.setSize([140, node.size[1]]);
    }""")
    page.run()
    page.shows("box", "Error:")
    page.browser.wait_for_function("panelOf('box').offsetWidth > 240", timeout=2000)


def test_one_line_does_not_make_a_large_node_grow(either_page):
    page = either_page
    build(page, "a fox")
    page.ask("() => { titled('stock').setSize([420, 260]) }")
    page.pause(500)
    height = page.ask("titled('stock').size[1]")
    page.run()
    page.shows("stock", "CLIP-L: ")
    page.browser.wait_for_function(ON_ITS_NODE, arg="stock", timeout=2000)
    assert page.ask("titled('stock').size[1]") == pytest.approx(height, abs=1)


def test_a_refused_run_takes_outdated_text_away(page):
    build(
        page,
        "a fox",
        other=("TriptychLoadClipG", [700, 0], {}),
        shown=("PreviewAny", [3000, 300], {"source": ["other", 0]}),
    )
    page.run()
    page.set("loader", "name", "clip_g.safetensors")
    page.run()
    page.shows("loader", "Error:")
    page.set("loader", "name", "clip_l.safetensors")
    page.ask("() => { for (const title of ['combine', 'other']) titled(title).disconnectOutput(0) }")
    assert page.press_run().status == 400
    page.shows("loader")
    page.browser.keyboard.press("Escape")


def test_a_slider_in_a_subgraph_whose_socket_is_not_connected(page):
    made = node(
        "TriptychMakeSlider", encoder=["1", 0], toward="at night", away="at noon", name="chosen", overwrite=True
    )
    page.server.run(
        {"1": node("TriptychLoadClipL", name="clip_l.safetensors", device="auto", precision="auto"), "2": made}
    )
    page.ask("() => app.refreshComboInNodes()")
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {}),
        make=("TriptychMakeSlider", [350, 0], {"encoder": ["loader", 0], "name": "linked", "overwrite": True}),
        apply=(
            "TriptychApplySlider",
            [700, 0],
            {"encoder": ["loader", 0], "slider": ["make", 0], "name": "chosen.gguf"},
        ),
        output=("PreviewAny", [3000, 0], {"source": ["apply", 0]}),
    )
    page.ask("() => { app.graph.convertToSubgraph(new Set([titled('apply')])).node.title = 'box' }")
    page.run()
    page.shows("box", "linked.gguf x 1")
    page.ask("() => { app.graph.remove(titled('make')) }")
    page.run()
    page.shows("box", "chosen.gguf x 1")
    for name in ("chosen", "linked"):
        (page.server.base / f"models/control_vectors/{name}.gguf").unlink()


def test_a_saved_encoder_is_listed_at_once(page):
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {"name": "clip_l.safetensors"}),
        save=("TriptychSaveEncoder", [350, 0], {"encoder": ["loader", 0], "name": "listed"}),
    )
    page.run()
    page.browser.wait_for_function("titled('loader').widgets[0].options.values.includes('listed.safetensors')")
    (page.server.base / "output/clip/listed.safetensors").unlink()


def test_combine_names_only_the_targets_that_would_work(page):
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {"name": "clip_l.safetensors"}),
        combine=("TriptychCombine", [350, 0], {"clip_l": ["loader", 0], "target": "flux"}),
        output=("PreviewAny", [3000, 0], {"source": ["combine", 0]}),
    )
    page.run()
    page.shows("combine", "flux needs T5-XXL", "is enough for: sd15, sd3, hidream.")


def test_the_bar_of_generate_text_only_rises(page):
    (name,) = page.server.run({"1": node("ThinFiles", kind="anima")})["1"]["names"]
    page.ask("""async () => {
      await app.refreshComboInNodes();
      window.shares = [];
      app.api.addEventListener("progress", ({ detail }) => shares.push(detail.value / detail.max));
    }""")
    page.build(
        loader=("TriptychLoadCLIP", [0, 0], {"clip_name": name}),
        write=("TextGenerate", [350, 0], {"clip": ["loader", 0], "prompt": "a fox", "max_length": 12}),
        output=("PreviewAny", [3000, 0], {"source": ["write", 0]}),
    )
    page.run()
    page.shows("write", "Qwen3-0.6B: ", " s on cpu")
    shares = page.ask("shares")
    assert len(shares) > 1 and shares == sorted(shares)
