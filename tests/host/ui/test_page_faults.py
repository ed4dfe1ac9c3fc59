"""Sequences in which a page can be loud or untrue. Each runs with both kinds of node."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file
from test_page import COMPUTED, LOST, MARKUP, REPORT, WRONG_FILE, build, popup

import diffusion_headers
from comfy_queue import node
from support.page import CHROMIUM
from support.page_server import QWEN

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
FINE_TUNE = "ViT-L-14-TEXT-detail-improved-hiT-GmP-TE-only-HF.safetensors"


@contextmanager
def queue_held(server, name):
    """Nothing that is queued inside the block starts before its end."""
    server.submit({"gate": node("Gate", name=name)})
    try:
        yield
    finally:
        (server.base / "input" / name).touch()


@contextmanager
def on_a_gpu(server):
    server.run({"1": node("SimulatedGpu", is_on=True)})
    try:
        yield
    finally:
        server.run({"1": node("SimulatedGpu", is_on=False)})


def two_prompts(page, first, second, **loading):
    page.build(
        loader=("TriptychLoadCLIP", [0, 100], {"clip_name": QWEN, "type": "lumina2", **loading}),
        first=("CLIPTextEncode", [370, 100], {"clip": ["loader", 0], "text": first}),
        gate=("PreviewAny", [3000, 0], {"source": ["first", 0]}),
        second=("CLIPTextEncode", [370, 370], {"clip": ["loader", 0], "text": second}),
        output=("PreviewAny", [3000, 300], {"source": ["second", 0]}),
    )


def test_prompts_that_were_encoded_with_an_earlier_one(either_page):
    page, totals = either_page, lambda: either_page.server.ask("/triptych/cache")
    texts = {"first": f"a fox in {page.style}", "second": f"an owl in {page.style}"}
    with on_a_gpu(page.server):
        two_prompts(page, *texts.values(), weights="auto" if page.style == "classic" else "stock")  # a new load
        page.settle()
        nodes, before = page.ask("layout()"), totals()
        page.run()
        page.until("['first', 'second'].some((title) => badgeOf(title)?.innerText === 'encoded earlier')")
        ran, waited = sorted(texts, key=lambda title: page.badge(title).inner_text())  # ComfyUI picks their order
        page.shows(ran, "held by ComfyUI", "Also encoded 1 upcoming prompt", badge=COMPUTED)
        page.shows(waited, "encoded with an earlier prompt", without=["cache hit"])
        assert totals() | {"entries": 0, "bytes": 0} == before | {
            "entries": 0,
            "bytes": 0,
            "calls": before["calls"] + 2,
        }
        assert page.ask("layout()") == nodes and "Also encod" not in page.browser.locator("body").inner_text()

        for text in ("a dog", texts[waited]):
            page.set(waited, "text", text)
            page.run()
        page.shows(waited, "cache hit", badge="^cached$")
        page.shows(ran, "nothing has changed", badge="^unchanged$", without=["Also encod"])
        assert totals()["hits"] > before["hits"] and totals()["seconds_saved"] > before["seconds_saved"]

    own_tab = page.ask("app.extensionManager.workflow.activeWorkflow.filename")
    two_prompts(page, *texts.values())  # another workflow, with the same ids
    page.settle()
    assert page.browser.locator(".triptych-badge").count() == 0
    page.browser.locator(".workflow-tabs").get_by_text(own_tab, exact=True).click()
    page.shows(waited, "cache hit")


def test_a_corrected_error_does_not_come_back_from_another_tab(either_page):
    page = either_page
    build(page, "a (red:1.3 fox")
    page.set("loader", "name", "clip_g.safetensors")
    page.run()
    page.shows("loader", WRONG_FILE)
    with page.second_tab() as other:
        other.shows("loader", WRONG_FILE)
        build(other, "<lora:x:1>")  # first, since leaving a workflow overwrites the draft that both tabs share
        page.set("loader", "name", "clip_l.safetensors")
        page.run()
        page.shows("loader", REPORT)
        other.run()
        other.shows("stock", "Load LoRA", without=[LOST])
    page.reload()
    page.shows("loader", REPORT, without=[WRONG_FILE])
    page.shows("stock", LOST, without=["Load LoRA"])


def test_a_message_goes_once_its_nodes_inputs_differ(either_page):
    page = either_page
    build(page, "a (red:1.3 fox")
    page.run()
    page.shows("stock", LOST)
    page.set("loader", "name", "clip_g.safetensors")
    for title in ("loader", "combine", "stock"):
        page.shows_nothing(title)
    page.run()
    page.shows("loader", WRONG_FILE, badge="^Choose clip_l.safetensors")
    assert WRONG_FILE in popup(page).inner_text()  # by itself
    page.command("Comfy.Undo")
    page.shows("loader", REPORT, without=[WRONG_FILE])
    assert popup(page).count() == 0

    page.command("Comfy.Redo")
    page.shows("loader", WRONG_FILE)
    page.set("loader", "name", FINE_TUNE)  # which it names too
    page.shows_nothing("loader")
    page.run()
    page.shows("stock", LOST)
    page.browser.locator("textarea:visible").first.press_sequentially(")")
    page.shows_nothing("stock")
    page.set("loader", "name", "clip_g.safetensors")  # a later run has ended that error
    page.shows_nothing("loader")


def test_a_misfit_goes_once_another_diffusion_model_is_chosen(page):
    zeros = {key: torch.zeros(shape).half() for key, shape in diffusion_headers.model_for("anima")[1].items()}
    save_file(zeros, page.server.base / "models/diffusion_models/anima.safetensors")
    page.build(
        loader=("TriptychLoadCLIP", [0, 100], {"clip_name": QWEN, "type": "lumina2"}),
        model=("UNETLoader", [0, 450], {"unet_name": "anima.safetensors"}),
        text=("CLIPTextEncode", [370, 100], {"clip": ["loader", 0]}),
        guider=("BasicGuider", [790, 100], {"model": ["model", 0], "conditioning": ["text", 0]}),
        output=("PreviewAny", [3000, 0], {"source": ["text", 0]}),
    )
    page.run()
    page.shows("loader", "anima.safetensors is Anima")
    page.set("model", "unet_name", "z_image_turbo_bf16.safetensors")
    page.shows_nothing("loader")


def test_a_run_that_is_queued_to_the_front(either_page):
    page, b, c = either_page, f"b in {either_page.style} (red:1.3", f"c in {either_page.style} <lora:x:1>"
    build(page, b)
    with queue_held(page.server, page.style):
        first = page.queue()["prompt_id"]
        page.set("stock", "text", c)
        second = page.queue("Comfy.QueuePromptFront")["prompt_id"]
    page.server.wait_for(first)
    assert list(page.server.ask("/history?max_items=2")) == [second, first]
    page.settle()
    page.shows("stock", "Load LoRA", "computed in", without=[LOST])
    page.set("stock", "text", b)
    page.shows("stock", LOST, "computed in", without=["Load LoRA"])


def test_loader_and_prompt_agree_and_a_collapsed_loader_shows_its_notice(either_page):
    page = either_page
    two_prompts(page, f"a hare in {page.style}", "", weights="stock", precision="bf16")
    page.run()
    page.shows("loader", "with weights streamed from the file", badge="^Set weights or precision to auto")
    page.shows("first", "weights streamed from the file", badge=COMPUTED)

    page.set("loader", "precision", "auto")
    page.set("loader", "type", "stable_diffusion")
    page.set("loader", "weights", "auto")
    page.run()
    page.ask("() => { titled('loader').collapse() }")
    page.until("boxOf(titled('loader')).height < 60")
    page.shows("loader", "is Qwen3-4B", badge="^Set type to ")
    page.badge("loader").hover()
    advice, cause = popup(page).locator(".triptych-notice").inner_text().split(". ")
    assert "lumina2 for Z-Image" in advice and "stable_diffusion" in cause


def test_views_take_the_room_and_stay_out_of_the_side_panel(either_page):
    page, mouse = either_page, either_page.browser.mouse
    comparing = {"reference": ["a", 0], "other": ["b", 0], "prompts": MARKUP}
    page.build(
        a=("TriptychLoadClipL", [-900, 0], {"name": "clip_l.safetensors"}),
        b=("TriptychLoadClipL", [-900, 300], {"name": FINE_TUNE}),
        clip=("TriptychSD3", [-500, 0], {"clip_l": ["a", 0]}),
        inspect=("TriptychInspect", [0, 0], {"clip": ["clip", 0], "text": "a fox"}),
        compare=("TriptychCompare", [450, 0], comparing),
    )
    page.run()
    page.view_shows("inspect", "CLIP-L: 4 tokens")
    page.view_shows("compare", "Output: error", "Error after each block", MARKUP[:20])
    assert page.browser.locator(".triptych-column").count() == 3 and not page.ask("window.hacked")
    for title in ("inspect", "compare"):
        height, corner = page.ask("(title) => [viewOf(title).offsetHeight, boxOf(titled(title)).toJSON()]", title)
        mouse.move(corner["right"] - 4, corner["bottom"] - 4)
        mouse.down()
        mouse.move(corner["right"] - 4, corner["bottom"] + 116, steps=3)
        mouse.up()
        page.until("([title, least]) => viewOf(title).offsetHeight >= least", [title, height + 110])
    assert page.ask("viewOf('compare').scrollHeight === viewOf('compare').clientHeight")  # so no label is cut

    page.ask("() => { app.canvas.deselectAll(); app.canvas.selectItems([titled('inspect')]) }")
    page.browser.get_by_role("button", name="Toggle properties panel").first.click()
    panel = page.browser.get_by_test_id("properties-panel")
    panel.get_by_text("syntax").first.wait_for()
    assert not {"view", "triptych_report"} & set(panel.inner_text().split())
    page.browser.get_by_role("button", name="Toggle properties panel").last.click()


def test_make_slider_shows_no_toast(either_page):
    page, name = either_page, f"quiet {either_page.style[0]}"
    page.build(
        loader=("TriptychLoadClipL", [0, 100], {}),
        make=("TriptychMakeSlider", [370, 100], {"encoder": ["loader", 0], "name": name, "overwrite": True}),
        apply=("TriptychApplySlider", [790, 100], {}),
    )
    page.ask("""() => {
      window.hadToast = false;
      const look = () => { hadToast ||= /Update requested|definitions updated/.test(document.body.textContent) };
      (window.watcher = new MutationObserver(look)).observe(document.body, { childList: true, subtree: true });
    }""")
    page.run()
    page.until("(file) => widgetOf('apply', 'name').options.values.includes(file)", f"{name}.gguf")
    page.run()
    page.settle()
    page.shows("make", badge="^saved$")
    assert page.ask("() => { watcher.disconnect(); return hadToast }") is False
