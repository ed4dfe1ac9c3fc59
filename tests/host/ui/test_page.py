"""What a user sees: badges and their pop-ups, and Triptych's own nodes."""

import pytest
import torch
from safetensors.torch import save_file

from comfy_queue import node
from support.page import CHROMIUM
from support.page_server import QWEN

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
PROMPT = "a (red:1.4) fox asleep in the (snow:0.7), 狐"
MARKUP = "<img src=x onerror=window.hacked=1>"
REPORT, WRONG_FILE, LOST = "CLIP-L, 3 blocks, F16", "clip_g.safetensors holds CLIP-G", "these weights were lost"
COMPUTED = r"^\d+(\.\d+)? s$"
HAS_LIGHT_TEXT = "getComputedStyle(badgeOf('loader').firstChild).color.match(/[0-9]+/)[0] > 128"
FIELDS = [f"{part}_{name}" for part in ("clip_l", "clip_g", "t5", "llm") for name in ("text", "strength")]
# The canvas has no elements, so there it is the rows that the node draws.
SEEN_FIELDS = """(names) => {
  const node = titled("encode");
  if (LiteGraph.vueNodesMode) {
    const { innerText } = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
    return names.filter((name) => innerText.includes(name));
  }
  return node.widgets.filter((one) => (node.isWidgetRowVisible ?? node.isWidgetVisible).call(node, one))
    .map(({ name }) => name).filter((name) => names.includes(name));
}"""


def build(page, text, **more):
    page.build(
        loader=("TriptychLoadClipL", [0, 100], {"name": "clip_l.safetensors"}),
        combine=("TriptychSD3", [0, 350], {"clip_l": ["loader", 0]}),
        stock=("CLIPTextEncode", [370, 100], {"clip": ["combine", 0], "text": text}),
        output=("PreviewAny", [3000, 0], {"source": ["stock", 0]}),
        **more,
    )


def cached(entry):
    """The types of the nodes that ComfyUI did not run."""
    nodes = next(data["nodes"] for kind, data in entry["status"]["messages"] if kind == "execution_cached")
    return {entry["prompt"][2][node]["class_type"] for node in nodes}


def popup(page):
    return page.browser.locator(".triptych-popup:popover-open")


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


def test_a_badge_and_its_popup(either_page):
    page, mouse = either_page, either_page.browser.mouse
    page.browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    text = f"{PROMPT} (a:2) (b:0.1) fog:1.4, " + "fox " * 400
    inspect = ("TriptychInspect", [790, 0], {"clip": ["combine", 0], "text": text})
    build(page, f"<lora:x:1> ({MARKUP}:1,2)", inspect=inspect)
    page.run()
    page.shows("loader", REPORT, badge="^F16$")
    page.shows("stock", '"<lora:x:1>" is read as text', MARKUP, badge="^2 notices: Use a Load LoRA node")
    assert page.browser.locator(".triptych-badge img").count() == 0 and page.ask("window.hacked") is None
    assert popup(page).count() == 0

    page.badge("loader").hover()
    assert REPORT in popup(page).inner_text()
    mouse.move(500, 700)
    assert popup(page).count() == 0
    page.badge("stock").click()
    mouse.move(500, 700)
    popup(page).get_by_text("Copy").click()
    assert MARKUP in page.ask("() => navigator.clipboard.readText()")
    for theme in ("light", "dark"):
        page.setting("Comfy.ColorPalette", theme)
        page.until(f"(isDark) => ({HAS_LIGHT_TEXT}) === isDark", theme == "dark")
        assert 4.5 <= page.contrast() <= 21
    mouse.click(500, 700)
    assert popup(page).count() == 0

    page.browser.locator(".triptych-chunk:visible").first.hover(position={"x": 20, "y": 10})
    mouse.wheel(0, 200)
    page.until("viewOf('inspect').scrollTop > 0")
    assert page.ask("app.canvas.ds.scale") == 1
    page.badge("loader").hover()
    mouse.wheel(0, 200)
    page.until("app.canvas.ds.scale < 1")
    page.shows("stock", MARKUP)  # the badge has stayed on its node


def test_inside_a_subgraph(either_page):
    page = either_page
    build(page, "a fox")
    page.ask("""() => {
      const { node, subgraph } = app.graph.convertToSubgraph(new Set(["loader", "combine", "stock"].map(titled)));
      Object.assign(node, { title: "box", pos: [500, 200] });
      for (const [title, name] of [["loader", "name"], ["stock", "text"]]) {
        if (node.widgets.some((widget) => widget.name === name)) continue;
        const slot = titled(title).inputs.find((input) => input.name === name);
        subgraph.addInput(name, slot.type).connect(slot, titled(title));
      }
    }""")
    page.set("box", "text", "a (red:1.3 fox")
    page.run()
    page.shows("box", REPORT, "stock", LOST, badge="^Match the bracket")
    page.ask("() => { app.canvas.openSubgraph(titled('box').subgraph, titled('box')) }")
    page.shows("stock", LOST)
    page.ask("() => { app.canvas.setGraph(app.rootGraph) }")
    page.set("box", "text", "a fox")
    page.shows("box", REPORT, without=[LOST])
    page.set("box", "name", "clip_g.safetensors")
    page.run()
    page.shows("box", "loader", WRONG_FILE)
    assert WRONG_FILE in popup(page).inner_text()


def test_encodes_fields_for_single_encoders_show_on_request_or_when_in_use(either_page):
    page = either_page

    def sees(*names):
        page.until(f"([all, names]) => ({SEEN_FIELDS})(all).join() === names.join()", [FIELDS, names])

    page.build(text=("PrimitiveString", [0, 100], {}), encode=("TriptychEncode", [370, 0], {"text": "a fox"}))
    sees()
    if page.style == "classic":
        page.menu("encode", "Show Advanced")
    else:
        page.browser.get_by_test_id("advanced-inputs-button").click()
    sees(*FIELDS)
    page.set("encode", "t5_strength", 0.5)
    page.ask("() => { titled('text').connect(0, titled('encode'), titled('encode').findInputSlot('clip_g_text')) }")
    page.ask("() => { titled('encode').showAdvanced = false }")
    sees("clip_g_text", "t5_strength")

    saved = page.ask("app.rootGraph.serialize()")
    assert saved["nodes"][1]["widgets_values"] == ["a fox", "comfy", "comfy", "", 1, "", 1, "", 0.5, "", 1]
    saved["nodes"][1]["widgets_values"][3] = "an owl"  # as an earlier release saved it
    saved["nodes"][1].pop("widgets_values_named", None)
    page.load(saved)
    sees("clip_l_text", "clip_g_text", "t5_strength")
    sent = page.ask("async () => (await app.graphToPrompt()).output[titled('encode').id].inputs")
    assert [sent[name] for name in FIELDS] == ["an owl", 1, ["1", 0], 1, "", 0.5, "", 1]


def test_generation_shows_its_speed_whatever_the_seed_does(page):
    page.ask("""() => {
      window.shares = [];
      app.api.addEventListener("progress", ({ detail }) => shares.push(detail.value / detail.max));
    }""")
    system = "You turn short ideas into long and vivid prompts for an image model. Idea:"
    page.build(
        loader=("TriptychLoadCLIP", [0, 100], {"clip_name": QWEN, "type": "lumina2"}),
        length=("PrimitiveInt", [0, 450], {"value": 3}),
        write=("TextGenerate", [370, 100], {"clip": ["loader", 0], "max_length": ["length", 0]}),
        output=("PreviewAny", [3000, 0], {"source": ["write", 0]}),
    )
    page.ask("() => { titled('length').widgets[1].value = 'increment' }")  # it changes after each run, as a seed does
    page.set("write", "prompt", f"{system} a fox")
    page.run()
    page.shows("write", "Wrote 3 tokens, at ", "System prompt: not reused", badge=r"^[\d.]+ tokens/s$")
    shares = page.ask("shares")
    assert len(shares) > 1 and shares == sorted(shares) and page.ask("widgetOf('length', 'value').value") == 4
    page.set("write", "prompt", f"{system} an owl")
    page.run()
    page.shows("write", "Wrote 4 tokens", "System prompt: the first 19 tokens were reused")


def test_a_slider_is_used_only_while_make_slider_is_connected_and_runs(page):
    loader = node("TriptychLoadClipL", name="clip_l.safetensors", device="auto", precision="auto")
    made = node("TriptychMakeSlider", encoder=["1", 0], toward="night", away="noon", name="chosen", overwrite=True)
    page.server.run({"1": loader, "2": made})
    applying = {"encoder": ["loader", 0], "slider": ["make", 0], "name": "chosen.gguf"}
    page.build(
        loader=("TriptychLoadClipL", [0, 0], {}),
        make=("TriptychMakeSlider", [370, 0], {"encoder": ["loader", 0], "name": "linked", "overwrite": True}),
        apply=("TriptychApplySlider", [790, 0], applying),
        output=("PreviewAny", [3000, 0], {"source": ["apply", 0]}),
    )
    page.ask("() => { app.graph.convertToSubgraph(new Set([titled('apply')])).node.title = 'box' }")
    page.run()
    page.shows("box", "linked.gguf x 1")
    page.ask("() => { titled('make').mode = 4 }")  # bypassed
    page.shows_nothing("make")
    page.run()
    page.shows("box", "No slider")
    page.ask("() => { app.graph.remove(titled('make')) }")
    page.run()
    page.shows("box", "chosen.gguf x 1")


def test_a_message_goes_with_the_next_run_once_a_file_is_put_right(page):
    build(page, "a embedding:on_the_page")
    page.run()
    page.shows("stock", "no such file")
    (file := page.server.base / "models/embeddings/on_the_page.safetensors").parent.mkdir(exist_ok=True)
    save_file({"clip_l": torch.ones(2, 768)}, file)
    assert "CLIPTextEncode" not in cached(page.run())
    page.shows("stock", badge=COMPUTED)


def test_a_choice_in_braces_and_a_reroute_keep_their_messages(page):
    build(page, "a {red|grey} (fox:1.3", way=("Reroute", [370, 400], {}))
    page.ask("() => { titled('combine').connect(0, titled('way'), 0); titled('way').connect(0, titled('stock'), 0) }")
    page.run()
    page.shows("stock", LOST)
    page.set("loader", "precision", "fp32")
    page.shows_nothing("stock")


def test_saving_under_a_taken_name_and_then_a_free_one(page):
    page.build(
        loader=("TriptychLoadClipL", [0, 100], {"name": "clip_l.safetensors"}),
        save=("TriptychSaveEncoder", [370, 100], {"encoder": ["loader", 0], "name": "clip_l"}),
    )
    page.run()
    page.shows("save", "is already in", badge="^Choose another name")
    page.set("save", "name", "listed")
    page.run()
    page.shows("save", "listed.safetensors", badge="^saved$")
    page.until("widgetOf('loader', 'name').options.values.includes('listed.safetensors')")
    (page.server.base / "output/clip/listed.safetensors").unlink()


def test_from_the_template_browser_to_a_run(page):
    page.ask("() => { app.extensionManager.command.execute('Comfy.BrowseTemplates') }")
    page.browser.get_by_text("comfyui-triptych").first.click()
    page.browser.get_by_text("sd3", exact=True).first.click()
    page.until("app.extensionManager.workflow.activeWorkflow.filename === 'sd3'")
    page.ask("app.graph.nodes.filter(n => !/^Triptych/.test(n.type)).forEach(n => app.graph.remove(n))")
    page.set("Triptych Inspect", "text", PROMPT)
    page.run()
    page.view_shows("Triptych Inspect", "red ×1.4", 'T5-XXL cannot read "狐"')
    page.look_at_origin()  # from afar, ComfyUI draws no text
    page.browser.locator(".triptych-token").first.wait_for()
    assert page.browser.locator(".triptych-token", has_text="red ×1.4").count() == 3
    assert page.browser.locator(".triptych-token", has_text="狐").all_text_contents() == ["狐"] * 3
    page.shows("Triptych Load T5-XXL", "T5-XXL, 3 blocks, F16")
    assert page.ask("titled('Triptych Inspect').serialize().widgets_values") == [PROMPT, "comfy"]
