"""What a user sees, in one server and one browser."""

import pytest
import torch
from safetensors.torch import save_file

import random_files
from support.page import CHROMIUM
from support.store import lend

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
PROMPT = "a (red:1.4) fox asleep in the (snow:0.7), 狐"
MARKUP = "<img src=x onerror=window.hacked=1>"
REPORT, WRONG_FILE, LOST = "CLIP-L, 3 blocks, F16", "Error: clip_g.safetensors", "these weights were lost"
PAPER = "() => getComputedStyle(document.querySelector('.triptych-content')).backgroundColor"
PAPERS = {"light": "rgb(246, 246, 246)", "dark": "rgb(30, 30, 30)"}
ONLY_COLOR_SCHEME = """(theme) => {
  for (const marked of document.querySelectorAll(".dark-theme")) marked.classList.remove("dark-theme");
  document.documentElement.style.colorScheme = document.body.style.colorScheme = theme;
}"""


def build(page, text, **more):
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {"name": "clip_l.safetensors"}),
        combine=("TriptychSD3", [0, 330], {"clip_l": ["loader", 0]}),
        stock=("CLIPTextEncode", [350, 0], {"clip": ["combine", 0], "text": text}),
        output=("PreviewAny", [3000, 0], {"source": ["stock", 0]}),
        **more,
    )


def cached(entry):
    """The types of the nodes that ComfyUI did not run."""
    nodes = next(data["nodes"] for kind, data in entry["status"]["messages"] if kind == "execution_cached")
    return {entry["prompt"][2][node]["class_type"] for node in nodes}


def test_from_the_template_browser_to_a_new_node(page):
    browser = page.browser
    page.ask("() => { app.extensionManager.command.execute('Comfy.BrowseTemplates') }")
    browser.get_by_text("comfyui-triptych").first.click()
    browser.get_by_text("sd3", exact=True).first.click()
    browser.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'sd3'")
    page.ask("app.graph.nodes.filter(n => !/^Triptych/.test(n.type)).forEach(n => app.graph.remove(n))")
    page.look_at_origin(0.8)
    page.set("Triptych Inspect", "text", PROMPT)
    page.run()
    page.shows("Triptych Inspect", "red ×1.4", 'T5-XXL cannot read "狐"')
    assert browser.locator(".triptych-token", has_text="red ×1.4").count() == 3
    assert browser.locator(".triptych-token", has_text="狐").all_text_contents() == ["狐"] * 3
    page.shows("Triptych Load T5-XXL", "T5-XXL, 3 blocks, F16")
    assert page.ask("titled('Triptych Inspect').serialize().widgets_values") == [PROMPT, "comfy"]

    browser.mouse.dblclick(1400, 300)
    browser.get_by_role("dialog").locator("input").first.fill("Triptych Load Encoder")
    browser.get_by_role("dialog").get_by_text("Triptych Load Encoder").first.click()
    browser.wait_for_function("!!titled('Triptych Load Encoder')")
    browser.mouse.move(1400, 310)
    browser.mouse.click(1400, 300, delay=100)  # the new node follows the pointer until it is put down


def test_a_scripts_answer_survives_the_garbage_collector(page):
    script = """async (value) => {
      await new Promise((resolve) => setTimeout(resolve));
      const collect = (more) => queueMicrotask(() => { gc(); if (more) collect(more - 1) });
      collect(3);
      return value;
    }"""
    assert page.ask(script, 7) == 7
    with pytest.raises(AssertionError, match="on purpose"):
        page.ask("async () => { throw new Error('on purpose') }")


def test_a_fault_then_its_correction(either_page):
    page = either_page
    build(page, "a (red:1.3 fox")
    page.run()
    page.shows("loader", REPORT)
    page.shows("stock", LOST)
    height = page.ask("titled('stock').size[1]")

    page.set("loader", "name", "clip_g.safetensors")
    page.run()
    page.shows("loader", WRONG_FILE, "Triptych Load CLIP-G")
    assert REPORT not in page.text("loader")
    page.set("loader", "name", "clip_l.safetensors")
    assert "TriptychLoadClipL" in cached(page.run())
    page.shows("loader", REPORT)
    assert "Error" not in page.text("loader")
    page.shows("stock", LOST)

    page.set("stock", "text", f"a blue fox in {page.style}")  # which the cache does not have
    page.run()
    page.shows("stock", " s on cpu, weights streamed")
    assert "Notice" not in page.text("stock") and page.ask("titled('stock').size[1]") < height

    page.set("stock", "text", f"<lora:x:1> (aspect 16:9) ({MARKUP}:1,2)")
    page.run()
    page.shows("stock", '"<lora:x:1>" is read as text', r'write "\(aspect 16:9\)"', MARKUP)
    assert page.browser.locator(".triptych-panel img").count() == 0 and page.ask("window.hacked") is None

    page.set("stock", "text", "embedding:../x")  # our error, in stock's node
    page.run()
    page.shows("stock", "Error:", "points outside")


def test_inside_a_subgraph(either_page):
    page = either_page
    build(page, "a fox")
    page.ask("""() => {
      const { node, subgraph } = app.graph.convertToSubgraph(new Set(["loader", "combine", "stock"].map(titled)));
      Object.assign(node, { title: "box", pos: [700, 0] });
      for (const [title, name] of [["loader", "name"], ["stock", "text"]]) {
        if (node.widgets.some((widget) => widget.name === name)) continue;
        const slot = titled(title).inputs.find((input) => input.name === name);
        subgraph.addInput(name, slot.type).connect(slot, titled(title));
      }
    }""")
    page.run()
    page.shows("box", REPORT)

    def look_inside(title, *texts):
        page.ask("() => { app.canvas.openSubgraph(titled('box').subgraph, titled('box')) }")
        page.shows(title, *texts)
        page.ask("() => { app.canvas.setGraph(app.rootGraph) }")

    page.set("box", "text", "a (red:1.3 fox")
    page.run()
    page.shows("box", "stock", LOST)
    look_inside("stock", LOST)
    page.set("box", "name", "clip_g.safetensors")
    page.run()
    page.shows("box", "loader", WRONG_FILE)
    look_inside("loader", WRONG_FILE)
    page.set("box", "name", "clip_l.safetensors")
    page.set("box", "text", "a fox")
    page.run()
    page.shows("box", REPORT)
    assert page.browser.locator(".triptych-error:visible, .triptych-notice:visible").count() == 0
    look_inside("loader", REPORT)


def test_both_themes_and_scrolling(either_page):
    page = either_page
    text = f"{PROMPT} (a:2) (b:0.1) fog:1.4, " + "fox " * 200
    build(page, "(smile, :3)", inspect=("TriptychInspect", [700, 0], {"clip": ["combine", 0], "text": text}))
    page.run()  # before the error, which ends a run early
    page.ask(
        """() => {
          const node = Object.assign(LiteGraph.createNode("TriptychLoadClipG"), { title: "wrong", pos: [350, 330] });
          app.graph.add(node);
          node.widgets[0].value = "clip_l.safetensors";
          const output = Object.assign(LiteGraph.createNode("PreviewAny"), { pos: [3000, 300] });
          app.graph.add(output);
          node.connect(0, output, 0);
        }"""
    )
    page.run()
    page.shows("wrong", "Error:")
    page.shows("inspect", "CLIP-L")
    assert page.text("inspect").startswith("Notice:")
    for theme in ("light", "dark"):
        page.setting("Comfy.ColorPalette", theme)
        page.browser.wait_for_function(f"({PAPER})() === '{PAPERS[theme]}'")
        page.screenshot(f"{theme} {page.style}")
        assert 4.5 <= page.contrast() <= 21
    for theme in ("light", "dark"):  # as newer pages mark their palettes
        page.ask(ONLY_COLOR_SCHEME, theme)
        page.browser.wait_for_function(f"({PAPER})() === '{PAPERS[theme]}'")
    page.reload()
    page.browser.locator(".triptych-chunk:visible").first.hover(position={"x": 20, "y": 10})
    page.browser.mouse.wheel(0, 200)
    page.browser.wait_for_function("panelOf('inspect').firstChild.scrollTop > 0")
    assert page.ask("app.canvas.ds.scale") == 1


def test_a_bypassed_make_slider_means_no_slider(page):
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {}),
        make=("TriptychMakeSlider", [350, 0], {"encoder": ["loader", 0], "name": "bypassed"}),
        apply=("TriptychApplySlider", [700, 0], {"encoder": ["loader", 0], "slider": ["make", 0]}),
        output=("PreviewAny", [3000, 0], {"source": ["apply", 0]}),
    )
    page.run()
    page.shows("apply", "bypassed.gguf x 1")
    page.set("apply", "name", "bypassed.gguf")
    page.ask("() => { titled('make').mode = 4 }")
    page.run()
    page.shows("apply", "No slider")
    page.shows("make")
    (page.server.base / "models/control_vectors/bypassed.gguf").unlink()


def test_the_one_node_loader(page, shallow):
    """ComfyUI builds CLIP-L only at its real depth."""

    def write(folder):
        random_files.write(folder / "whole_l.safetensors", random_files.architecture("CLIP-L"))

    folder = page.server.base / "models/text_encoders"
    lend(shallow.store.folder("whole_l", "F16", write) / "whole_l.safetensors", folder / "whole_l.safetensors")
    (folder / "junk.safetensors").write_text("<html>Not found</html>")
    try:
        page.build(
            loader=("TriptychLoadCLIP", [0, 0], {"clip_name": "whole_l.safetensors"}),
            stock=("CLIPTextEncode", [350, 0], {"clip": ["loader", 0], "text": "a (red:1.3 fox"}),
            output=("PreviewAny", [3000, 0], {"source": ["stock", 0]}),
        )
        page.run()
        page.shows("stock", LOST)
        page.set("loader", "clip_name", "junk.safetensors")
        page.run()
        page.shows("loader", "Error: junk.safetensors")
        page.set("loader", "clip_name", "whole_l.safetensors")
        page.set("stock", "text", "a blue fox")
        page.run()
        page.shows("loader", "whole_l.safetensors, F16")
        assert "Error" not in page.text("loader") and "Notice" not in page.text("stock")
    finally:
        for name in ("whole_l", "junk"):
            (folder / f"{name}.safetensors").unlink()


def test_compare_draws_its_chart(page, shallow):
    other = page.server.base / "models/text_encoders/other_l.safetensors"
    lend(shallow.path("l_other"), other)
    try:
        page.build(
            a=("TriptychLoadClipL", [0, 0], {"name": "clip_l.safetensors"}),
            b=("TriptychLoadClipL", [0, 330], {"name": other.name}),
            compare=("TriptychCompare", [350, 0], {"reference": ["a", 0], "other": ["b", 0], "prompts": MARKUP}),
        )
        page.run()
    finally:
        other.unlink()
    page.shows("compare", "Output: error", "Error after each block", MARKUP[:20])
    assert page.browser.locator(".triptych-chart > div").count() == 3 and not page.ask("window.hacked")


def test_other_tabs(either_page):
    page = either_page
    build(page, "a (red:1.3 fox")
    page.run()
    first = page.ask("app.extensionManager.workflow.activeWorkflow.filename")
    build(page, "a blue fox")  # the same node ids, in another tab
    page.shows("stock")
    page.browser.locator(".workflow-tabs").get_by_text(first, exact=True).click()
    page.shows("stock", LOST)
    assert "TriptychLoadClipL" in cached(page.run())
    page.shows("loader", REPORT)
    page.shows("stock", LOST)


def test_a_reload(page):
    build(page, "a (red:1.3 fox")
    page.run()
    page.pause(1000)  # the page saves its drafts after a pause
    page.reload()
    page.browser.wait_for_function("app.extensionManager.workflow.activeWorkflow?.activeState?.nodes.length === 4")
    assert {"TriptychLoadClipL", "CLIPTextEncode"} <= cached(page.run())
    for is_new_style in (True, False):
        page.setting("Comfy.VueNodes.Enabled", is_new_style)
        page.shows("loader", REPORT)
        page.shows("stock", LOST)


def test_the_settings_dialog_shows_the_doctors_report(page):
    browser = page.browser
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.ask("() => app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    browser.get_by_role("dialog").get_by_text("Triptych", exact=True).dispatch_event("click")
    browser.get_by_role("button", name="Make the report").click()
    report = browser.get_by_label("Triptych's report").input_value()
    assert "ComfyUI 0." in report and "GFLOP/s" in report
    browser.get_by_role("button", name="Copy", exact=True).click()
    assert page.ask("() => navigator.clipboard.readText()").splitlines() == report.splitlines()
    browser.keyboard.press("Escape")


def test_an_embedding_that_is_added_after_its_notice(page):
    build(page, "a embedding:on_the_page")
    page.run()
    page.shows("stock", "no such file")
    (file := page.server.base / "models/embeddings/on_the_page.safetensors").parent.mkdir(exist_ok=True)
    save_file({"clip_l": torch.ones(2, 768)}, file)
    assert "CLIPTextEncode" not in cached(page.run())
    page.browser.wait_for_function("!panelOf('stock').textContent.includes('Notice')")
    file.unlink()


def test_saving_under_a_taken_name_and_after_deleting(page):
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {"name": "clip_l.safetensors"}),
        save=("TriptychSaveEncoder", [350, 0], {"encoder": ["loader", 0], "name": "clip_l"}),
    )
    page.run()
    page.shows("save", "Error", "is already in")
    page.set("save", "name", "from_the_page")
    file = page.server.base / "output/clip/from_the_page.safetensors"
    for delete_afterwards in (True, False, True):
        assert page.run()["status"]["status_str"] == "success" and file.exists()
        page.shows("save", file.name)
        if delete_afterwards:
            file.unlink()
