"""What a user sees. Screenshots are left in pytest's temporary folder."""

import pytest

from support.page import CHROMIUM, opened
from support.server import serving

PROMPT = "a (red:1.4) fox asleep in the (snow:0.7), 狐"
MARKUP = "<img src=x onerror=window.hacked=1>"
FIND = "app.graph.nodes.findLast(node => node.type == '{}')"


def set_widget(page, kind, name, value):
    page.evaluate(
        f"([name, value]) => {FIND.format(kind)}.widgets.find(w => w.name == name).value = value", [name, value]
    )


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
def test_from_the_template_browser_to_an_error(new_served, shallow, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with serving(new_served, tmp_path / "server", shallow) as server, opened(server) as page:
        page.get_by_text("comfyui-triptych").first.click()  # the first visit opens the template browser
        page.get_by_text("sd3", exact=True).first.click()
        page.wait_for_function(f"!!{FIND.format('TriptychSD3')}")
        # Keep the encoder part, and give both encode nodes an output.
        page.evaluate(
            "app.graph.nodes.filter(n => !/^Triptych|^CLIPText/.test(n.type)).forEach(n => app.graph.remove(n))"
        )
        for kind in ("TriptychEncode", "CLIPTextEncode"):
            page.evaluate(
                "() => { app.graph.add(Object.assign(LiteGraph.createNode('PreviewAny'), {pos: [3000, 0]})) }"
            )
            page.evaluate(f"() => {{ {FIND.format(kind)}.connect(0, {FIND.format('PreviewAny')}, 0) }}")
        page.evaluate(
            "() => { Object.assign(app.canvas.ds, {scale: 0.95, offset: [50, 90]}); app.canvas.draw(true, true) }"
        )

        set_widget(page, "TriptychInspect", "text", PROMPT)
        set_widget(page, "TriptychEncode", "text", "a (red:1,2) fox")
        set_widget(page, "CLIPTextEncode", "text", "smile :) (blurry:1.4)")
        page.get_by_test_id("queue-button").click()
        expect(page.locator(".triptych-token", has_text="red ×1.4")).to_have_count(3)
        expect(page.locator(".triptych-unreadable").first).to_have_text("狐")
        expect(page.locator(".triptych-notice", has_text='Write "(red:1.2)"')).to_be_visible()
        expect(page.get_by_text("these weights were lost")).to_be_visible()  # on stock's node
        expect(page.get_by_text("T5-XXL, 3 blocks, F16")).to_be_visible()
        saved = page.evaluate(f"{FIND.format('TriptychInspect')}.serialize().widgets_values")
        assert saved == [PROMPT, "comfy"]  # the report is not stored in the workflow
        page.screenshot(path=tmp_path / "tokens.png")

        set_widget(page, "TriptychInspect", "text", f"[{MARKUP}]")
        page.get_by_test_id("queue-button").click()
        expect(page.locator(".triptych-notice", has_text=MARKUP)).to_be_visible()
        assert page.locator(".triptych-panel img").count() == 0 and page.evaluate("window.hacked") is None

        page.mouse.dblclick(1400, 300)
        page.get_by_role("dialog").locator("input").first.fill("Triptych Load Encoder")
        page.get_by_role("dialog").get_by_text("Triptych Load Encoder").first.click()
        page.wait_for_function(f"!!{FIND.format('TriptychLoadEncoder')}")
        page.mouse.move(1400, 310)
        page.mouse.click(1400, 300, delay=100)  # the new node follows the pointer until it is put down

        set_widget(page, "TriptychLoadClipG", "name", "clip_l.safetensors")
        page.get_by_test_id("queue-button").click()
        expect(page.locator(".triptych-error", has_text="clip_l.safetensors holds CLIP-L")).to_be_visible()
        page.screenshot(path=tmp_path / "error.png")
