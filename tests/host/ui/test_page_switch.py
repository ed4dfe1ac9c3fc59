"""The switch on the page: every kind of loader, what the nodes say that it did, and Settings > Triptych."""

import json
from contextlib import ExitStack, contextmanager

import gguf
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from test_packs import PACKS

from comfy_queue import node
from support import ggufs
from support.checks import error
from support.page import CHROMIUM, opened
from support.server import serving

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
GGUF_PACK = PACKS / "ComfyUI-GGUF"
SWITCHES = ("Triptych.ReplaceLoaders", "Triptych.ReplaceGgufLoaders")
LOADERS = {
    "checkpoint": ("CheckpointLoaderSimple", {"ckpt_name": "thin_sdxl.safetensors"}, 1),
    "linked": ("CLIPLoader", {"clip_name": ["name", 0], "type": "stable_diffusion"}, 0),
    "gguf": ("CLIPLoaderGGUF", {"clip_name": "t5.gguf", "type": "mochi"}, 0),
}


@contextmanager
def furnished(comfy, base, shallow):
    """A server that has ComfyUI-GGUF, and builds thin encoders."""
    with serving(comfy, base, shallow, packs=[GGUF_PACK]) as server:
        for kind in ("sdxl", "mochi", "anima"):
            server.run({"1": node("ThinFiles", kind=kind)})
        server.run({"1": node("ThinCheckpoint", kind="sdxl")})
        state = load_file(base / "models/text_encoders/thin_t5xxl.safetensors")
        tensors = {key: tensor.float().numpy() for key, tensor in state.items() if "block.23" not in key}
        tensors |= {key: tensor.numpy() for key, tensor in state.items() if "block.23" in key or "shared" in key}
        for key in [key for key in tensors if ".SelfAttention." in key and "bias" not in key]:
            tensors[key] = gguf.quantize(tensors[key], ggufs.Type.Q8_0), ggufs.Type.Q8_0
        ggufs.write(base / "models/text_encoders/t5.gguf", "t5encoder", tensors)
        yield server


@contextmanager
def settings_dialog(page):
    page.ask("() => app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    page.browser.get_by_role("dialog").get_by_text("Triptych", exact=True).first.dispatch_event("click")
    yield page.browser.get_by_role("dialog")
    page.browser.keyboard.press("Escape")


def build(page):
    nodes = {"name": ("AnyText", [0, 620], {"text": "thin_clip_l.safetensors"})}
    for row, (title, (kind, values, output)) in enumerate(LOADERS.items()):
        nodes[title] = (kind, [0, 210 * row], values)
        nodes[f"{title} text"] = ("CLIPTextEncode", [360, 240 * row], {"clip": [title, output], "text": "a red fox"})
        nodes[f"{title} saved"] = ("SaveValue", [3000, 200 * row], {"value": [f"{title} text", 0]})
    nodes["empty"] = ("EmptyImage", [3000, 700], {"width": 8, "height": 8})
    page.build(**nodes, picture=("SaveImage", [3400, 700], {"images": ["empty", 0]}))


def results(entry):
    """By the loader's title."""
    titles = {key: one["_meta"]["title"] for key, one in entry["prompt"][2].items()}
    saved = {titles[key]: output["path"][0] for key, output in entry["outputs"].items() if "path" in output}
    return {title: torch.load(saved[f"{title} saved"], weights_only=False)[0][0] for title in LOADERS}


def assert_alike(ours, stocks):
    for title in LOADERS:  # ComfyUI-GGUF decodes in 16 bits
        assert error(ours[title], stocks[title]) < (5e-3 if title == "gguf" else 1e-4), title


@pytest.mark.skipif(not GGUF_PACK.is_dir(), reason=f"no ComfyUI-GGUF in {PACKS}")
def test_every_loader_then_the_settings_then_a_restart(new_served, shallow, tmp_path, monkeypatch):
    monkeypatch.delenv("TRIPTYCH_CACHE_DIR")
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path / "caches"))
    monkeypatch.setenv("TRIPTYCH_ENCODE_AHEAD", "0")
    with furnished(new_served, tmp_path / "comfy", shallow) as server, opened(server) as page:
        build(page)
        expected = results(page.run())
        page.shows("checkpoint")

        page.setting(SWITCHES[0], True)
        page.run()
        page.shows("gguf", "Left alone", "a setting of their own")
        page.setting(SWITCHES[1], True)
        page.set("checkpoint text", "text", "a dog")
        page.run()
        page.shows("checkpoint", "Triptych", "CLIP-L + CLIP-G", "thin_sdxl.safetensors")
        page.shows("checkpoint text", "CLIP-L + CLIP-G: ", " s on cpu, weights streamed from the file")
        page.shows("gguf", "T5-XXL, for Mochi", "t5.gguf")
        page.shows("linked text", "CLIP-L: nothing has changed")
        page.set("checkpoint text", "text", "a red fox")
        assert_alike(results(entry := page.run()), expected)
        page.shows("checkpoint text", "CLIP-L + CLIP-G: cache hit")
        graph = entry["prompt"][2]
        with Image.open(sorted((server.base / "output").glob("*.png"))[-1]) as picture:
            assert "riptych" not in json.dumps([picture.text, graph, page.ask("app.rootGraph.serialize()")])
        for theme in ("light", "dark"):
            page.setting("Comfy.ColorPalette", theme)
            page.screenshot(f"switch {theme}")

        page.setting("Triptych.ShowReports", False)
        page.set("linked text", "text", "a (red:1.3 fox")
        page.run()
        page.shows("linked text", "these weights were lost")
        page.shows("linked")
        assert " s on cpu" not in page.text("linked text")
        page.setting("Triptych.ShowReports", True)
        page.shows("linked text", " s on cpu")

        page.menu("linked", "Run this loader without Triptych")
        page.run()
        page.shows("linked [stock]", "Left alone: its title holds [stock]")
        page.shows("linked text")
        page.menu("linked [stock]", "Run this loader with Triptych")
        page.run()
        page.shows("linked text", "these weights were lost")
        page.setting(SWITCHES[0], False)  # with no run
        for title in ("linked", "linked text", "checkpoint"):
            page.shows(title)
        page.shows("gguf", "t5.gguf")
        page.setting(SWITCHES[0], True)

        with settings_dialog(page) as dialog:
            dialog.get_by_text("(overridden by the variable TRIPTYCH_ENCODE_AHEAD=0)").wait_for()
            dialog.get_by_text("does not round the decoded weights").wait_for()
            dialog.get_by_text(str(tmp_path / "caches")).wait_for()
            figures = server.ask("/triptych/cache")
            assert figures["hits"] >= 2 and figures["seconds_saved"] > 0 and figures["entries"] >= 5
            assert f"{figures['hits']} cache hits in {figures['calls']} prompts" in dialog.inner_text()
            page.screenshot("settings")
        settings = (server.base / "user/default/comfy.settings.json").read_bytes()
        kept = server.base / "models"

    with ExitStack() as stack:
        server = stack.enter_context(serving(new_served, tmp_path / "second", shallow, packs=[GGUF_PACK], models=kept))
        (server.base / "user/default").mkdir(exist_ok=True)
        (server.base / "user/default/comfy.settings.json").write_bytes(settings)
        for kind in ("sdxl", "mochi"):
            server.run({"1": node("ThinFiles", kind=kind)})
        page = stack.enter_context(opened(server))
        build(page)
        assert_alike(results(page.run()), expected)
        for title in LOADERS:
            page.shows(f"{title} text", "cache hit")

        place = tmp_path / "caches/triptych"
        (place / "mine.txt").touch()
        page.setting("Triptych.DiskCacheMiB", 1)
        assert 0 < server.ask("/triptych/cache")["bytes"] <= 1 << 20
        page.setting("Triptych.DiskCacheMiB", 100)
        page.setting("Triptych.DiskCache", False)
        before = set(place.iterdir())
        page.set("linked text", "text", "a new prompt")
        page.run()
        assert set(place.iterdir()) == before
        for headers in ({"Origin": "http://elsewhere.invalid"}, {"Sec_Fetch_Site": "same-site"}):
            with pytest.raises(AssertionError, match="403"):
                server.ask("/triptych/cache/empty", {"folder": "."}, **headers)
        with pytest.raises(AssertionError, match="40[45]"):
            server.ask("/triptych/cache/empty")
        assert set(place.iterdir()) == before
        with settings_dialog(page) as dialog:
            dialog.get_by_text("Nothing new is kept on disk").wait_for()
            dialog.get_by_role("button", name="Empty").click()
            dialog.get_by_text("0 results, 0.0 MiB").wait_for()
        assert [file.name for file in place.iterdir()] == ["mine.txt"]
        page.set("gguf text", "text", "a red fox ")
        page.run()
        page.shows("gguf text", " s on cpu")
        assert [error for error in page.script_errors if "triptych" in error] == []


def test_with_several_users_each_sees_only_their_own(new_served, shallow, tmp_path):
    with serving(new_served, tmp_path, shallow, "--multi-user") as server:
        first, second = (server.ask("/users", {"username": name}) for name in ("first", "second"))
        graph = {
            "1": node("TriptychLoadClipL", name="clip_l.safetensors", device="auto", precision="auto"),
            "2": node("TriptychSD3", clip_l=["1", 0]),
            "3": node("CLIPTextEncode", clip=["2", 0], text="a (secret:1.3 fox"),
            "4": node("PreviewAny", source=["3", 0]),
        }
        run = server.ask("/prompt", {"prompt": graph}, comfy_user=first)["prompt_id"]
        server.wait_for(run)
        assert "secret" in str(server.ask(f"/triptych/messages/{run}", comfy_user=first))
        for headers in ({"comfy_user": second}, {"comfy_user": "nobody"}, {}):
            assert server.ask(f"/triptych/messages/{run}", **headers)["nodes"] == {}
        assert server.ask("/triptych/overrides", comfy_user=second)["default_user_decides"]
