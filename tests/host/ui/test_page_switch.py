"""The switch on the page: every kind of loader, what the nodes say that it did, and Settings > Triptych."""

import json
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from test_page import COMPUTED, LOST

from support.checks import error
from support.page import CHROMIUM
from support.page_server import GGUF_PACK, furnished

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
SWITCHES = ("Triptych.ReplaceLoaders", "Triptych.ReplaceGgufLoaders")
LOADERS = {
    "checkpoint": ("CheckpointLoaderSimple", {"ckpt_name": "thin_sdxl.safetensors"}, 1),
    "linked": ("CLIPLoader", {"clip_name": ["name", 0], "type": "stable_diffusion"}, 0),
    "gguf": ("CLIPLoaderGGUF", {"clip_name": "t5.gguf", "type": "mochi"}, 0),
}


@contextmanager
def settings_dialog(page):
    page.command("Comfy.ShowSettingsDialog")
    page.browser.get_by_role("dialog").get_by_text("Triptych", exact=True).first.dispatch_event("click")
    yield page.browser.get_by_role("dialog")
    page.browser.keyboard.press("Escape")


def build(page, loaders):
    nodes = {"name": ("AnyText", [0, 620], {"text": "thin_clip_l.safetensors"})}
    for row, title in enumerate(loaders):
        kind, values, output = LOADERS[title]
        nodes[title] = (kind, [0, 210 * row], values)
        nodes[f"{title} text"] = ("CLIPTextEncode", [360, 240 * row], {"clip": [title, output], "text": "a red fox"})
        nodes[f"{title} saved"] = ("SaveValue", [3000, 200 * row], {"value": [f"{title} text", 0]})
    nodes["empty"] = ("EmptyImage", [3000, 700], {"width": 8, "height": 8})
    page.build(**nodes, picture=("SaveImage", [3400, 700], {"images": ["empty", 0]}))


def results(entry, loaders=LOADERS):
    """By the loader's title."""
    titles = {key: one["_meta"]["title"] for key, one in entry["prompt"][2].items()}
    saved = {titles[key]: output["path"][0] for key, output in entry["outputs"].items() if "path" in output}
    return {title: torch.load(saved[f"{title} saved"], weights_only=False)[0][0] for title in loaders}


def assert_alike(ours, stocks):
    for title in LOADERS:  # ComfyUI-GGUF decodes in 16 bits
        assert error(ours[title], stocks[title]) < (5e-3 if title == "gguf" else 1e-4), title


@pytest.mark.skipif(not GGUF_PACK.is_dir(), reason=f"there is no {GGUF_PACK}")
def test_every_loader_and_then_a_restart(page, new_served, shallow, tmp_path):
    build(page, LOADERS)
    expected = results(page.run())
    page.settle()
    page.shows_nothing("checkpoint")

    page.setting(SWITCHES[0], True)
    page.run()
    page.shows("gguf", "Left alone", "a setting of their own", badge="^stock$")
    page.setting(SWITCHES[1], True)
    page.set("checkpoint text", "text", "a dog")
    page.run()
    page.shows("checkpoint", "CLIP-L + CLIP-G", "thin_sdxl.safetensors", badge="^Triptych$")
    page.shows("checkpoint text", "CLIP-L + CLIP-G: ", " s on cpu, weights streamed from the file", badge=COMPUTED)
    page.shows("gguf", "T5-XXL, for Mochi", "t5.gguf")
    page.shows("linked text", "CLIP-L: nothing has changed")
    page.set("checkpoint text", "text", "a red fox")
    assert_alike(results(entry := page.run()), expected)
    page.shows("checkpoint text", "CLIP-L + CLIP-G: cache hit")
    graph = entry["prompt"][2]
    with Image.open(sorted((page.server.base / "output").glob("*.png"))[-1]) as picture:
        assert "riptych" not in json.dumps([picture.text, graph, page.ask("app.rootGraph.serialize()")])

    page.setting("Triptych.ShowReports", False)
    page.set("linked text", "text", "a (red:1.3 fox")
    page.run()
    page.shows("linked text", LOST)
    page.shows_nothing("linked")
    page.setting("Triptych.ShowReports", True)

    page.menu("linked", "Run this loader without Triptych")
    page.run()
    page.shows("linked [stock]", "Left alone: its title holds [stock]")
    page.shows_nothing("linked text")
    page.menu("linked [stock]", "Run this loader with Triptych")
    page.run()
    page.shows("linked text", LOST)
    page.setting(SWITCHES[0], False)  # with no run
    for title in ("linked", "linked text", "checkpoint"):
        page.shows_nothing(title)
    page.shows("gguf", "t5.gguf")

    with furnished(new_served, tmp_path, shallow, earlier=page.server) as server:
        server.ask("/settings", dict.fromkeys(SWITCHES, True))
        assert_alike(results(entry := server.queue(graph)), expected)
        messages = server.ask(f"/triptych/messages/{entry['prompt'][1]}")["nodes"]
        assert [messages[key]["badge"] for key in graph if "text" in graph[key]["_meta"]["title"]] == ["cached"] * 3


def test_the_toggle_for_fast_arithmetic(page):
    def run():
        return results(page.run(), ["checkpoint"])["checkpoint"]

    page.setting(SWITCHES[0], True)
    build(page, ["checkpoint"])
    page.set("checkpoint text", "text", "a quick hare")
    exact = run()
    page.shows("checkpoint text", "float32 arithmetic", badge=COMPUTED)

    with settings_dialog(page) as dialog:
        toggle = dialog.get_by_role("switch", name="Use the CPU's quickest arithmetic")
        assert not toggle.is_checked()
        with page.browser.expect_response(lambda one: "/settings" in one.url and one.request.method == "POST"):
            toggle.click()
    fast = run()
    page.settle()
    page.shows("checkpoint text", " arithmetic", badge=COMPUTED)
    if "bf16" in page.ask("badgeOf('checkpoint text').textContent"):  # not every CPU has anything quicker
        assert 1e-4 < error(fast, exact) < 5e-2
    else:
        assert torch.equal(fast, exact)

    page.setting("Triptych.Fast", False)
    assert torch.equal(run(), exact)
    page.shows("checkpoint text", badge="^cached$")


def test_the_settings_dialog(page):
    server, place = page.server, page.server.cache
    page.browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.setting(SWITCHES[0], True)
    build(page, ["checkpoint"])
    for text in ("a hen", "a cat", "a hen"):
        page.set("checkpoint text", "text", text)
        page.run()
    (place / "mine.txt").touch()
    page.setting("Triptych.DiskCacheMiB", 1)
    assert 0 < server.ask("/triptych/cache")["bytes"] <= 1 << 20
    page.setting("Triptych.DiskCacheMiB", 2048)
    page.setting("Triptych.DiskCache", False)
    before = set(place.iterdir())
    page.set("checkpoint text", "text", "a new prompt")
    page.run()
    for headers in ({"Origin": "http://elsewhere.invalid"}, {"Sec_Fetch_Site": "same-site"}):
        with pytest.raises(AssertionError, match="403"):
            server.ask("/triptych/cache/empty", {"folder": "."}, **headers)
    with pytest.raises(AssertionError, match="40[45]"):
        server.ask("/triptych/cache/empty")
    assert set(place.iterdir()) == before

    with settings_dialog(page) as dialog:
        dialog.get_by_text("(overridden by the variable TRIPTYCH_STREAM_WEIGHTS=0)").wait_for()
        dialog.get_by_text("does not round the decoded weights").wait_for()
        dialog.get_by_text(str(place)).wait_for()
        figures, text = server.ask("/triptych/cache"), dialog.inner_text()
        assert figures["hits"] and figures["seconds_saved"] > 0 and "Nothing new is kept on disk" in text
        assert f"{figures['hits']} cache hit" in text and f" in {figures['calls']} prompts" in text
        dialog.get_by_role("button", name="Empty").click()
        dialog.get_by_text("0 results, 0.0 MiB").wait_for()
        assert [file.name for file in place.iterdir()] == ["mine.txt"]
        page.setting("Triptych.DiskCache", True)
        dialog.get_by_text("Nothing new is kept on disk").wait_for(state="detached")

        dialog.get_by_role("button", name="Make the report").click()
        report = dialog.locator(".triptych-doctor").text_content()
        assert "ComfyUI 0." in report and "GFLOP/s" in report
        dialog.get_by_role("button", name="Copy", exact=True).click()
        assert page.ask("() => navigator.clipboard.readText()").splitlines() == report.splitlines()
    page.set("checkpoint text", "text", "a hen")
    page.run()
    page.shows("checkpoint text", badge=COMPUTED)
