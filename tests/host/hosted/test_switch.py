"""The switch, which runs stock's loaders as ours."""

import json
from unittest import mock

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hosted_kinds
import random_files
from comfy_host import run
from support import hosted
from support.checks import assert_close
from support.page import CHROMIUM, opened
from support.server import serving
from support.store import lend

SAMPLING = {"seed": 1, "steps": 2, "cfg": 4.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
SOCKETS = {"model": ["model", 0], "positive": ["yes", 0], "negative": ["no", 0], "latent_image": ["empty", 0]}
WORKFLOW = {
    "loader": ("CLIPLoader", [0, 0], {"clip_name": "whole_l.safetensors", "type": "sd3"}),
    "yes": ("CLIPTextEncode", [400, 0], {"clip": ["loader", 0], "text": "a (red:1.3) fox"}),
    "no": ("CLIPTextEncode", [400, 300], {"clip": ["loader", 0], "text": ""}),
    "model": ("TinySD3", [0, 500], {}),
    "empty": ("EmptySD3LatentImage", [0, 600], {"width": 64, "height": 64, "batch_size": 1}),
    "sample": ("KSampler", [800, 0], {**SAMPLING, **SOCKETS}),
    "save": ("SaveLatent", [800, 500], {"samples": ["sample", 0], "filename_prefix": "latent"}),
}
INTO_A_SUBGRAPH = """() => {
  app.graph.convertToSubgraph(new Set(["loader", "no"].map(titled))).node.title = "box";
  titled("sample").widgets.find((widget) => widget.name === "control_after_generate").value = "fixed";
}"""


def saved_latent(server, outputs):
    """The sampler's result, and the graph that its file carries."""
    (name,) = (output["latents"][0]["filename"] for output in outputs.values() if "latents" in output)
    with safe_open(server.base / "output" / name, "pt") as file:
        return file.get_tensor("latent_tensor"), file.metadata()


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the path or in CHROMIUM")
def test_a_stock_workflow_in_the_browser_and_after_a_restart(new_served, server, shallow, tmp_path, monkeypatch):
    whole = random_files.write(tmp_path / "whole_l.safetensors", random_files.architecture("CLIP-L"))
    lend(whole, link := server.base / "models/text_encoders" / whole.name)
    with opened(server) as page:
        try:
            page.build(**WORKFLOW)
            page.ask(INTO_A_SUBGRAPH)
            entries = set(server.cache.rglob("*"))
            expected, stock_metadata = saved_latent(server, page.run()["outputs"])
            assert set(server.cache.rglob("*")) == entries  # it is off by default

            page.ask("() => app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
            page.browser.get_by_role("dialog").get_by_text("Triptych", exact=True).first.click()
            with page.browser.expect_response(lambda response: "/settings" in response.url):
                page.browser.locator('[id="Triptych.ReplaceLoaders"]').click()
            page.browser.keyboard.press("Escape")
            latent, metadata = saved_latent(server, page.run()["outputs"])
            page.shows("box", "CLIP-L, for SD3", "whole_l.safetensors")
        finally:
            page.setting("Triptych.ReplaceLoaders", False)
            link.unlink()
    assert_close(latent, expected)
    assert (
        metadata["prompt"] == stock_metadata["prompt"] and "Triptych" not in metadata["prompt"] + metadata["workflow"]
    )

    monkeypatch.setenv("TRIPTYCH_REPLACE_LOADERS", "1")
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(cache := server.cache))
    graph = json.loads(metadata["prompt"])
    with serving(new_served, tmp_path / "second", shallow) as server:
        lend(whole, server.base / "models/text_encoders" / whole.name)
        entries = set(cache.glob("*.entry"))
        assert_close(saved_latent(server, server.run(graph))[0], expected)
        assert entries and set(cache.glob("*.entry")) == entries
        next(node for node in graph.values() if node["inputs"].get("text"))["inputs"]["text"] = "a dog"
        server.run(graph)
        assert set(cache.glob("*.entry")) > entries
    whole.unlink()


def test_the_setting_reaches_api_clients(served, server):
    graph = {
        "1": {"class_type": "TripleCLIPLoader", "inputs": {f"clip_name{n}": "junk.safetensors" for n in (1, 2, 3)}},
        "2": {"class_type": "PreviewAny", "inputs": {"source": ["1", 0]}},
    }
    junk, settings = (
        server.base / "models/text_encoders/junk.safetensors",
        server.base / "user/default/comfy.settings.json",
    )
    junk.write_text("<html>Not found</html>")
    before, errors = settings.read_bytes() if settings.exists() else b"{}", []
    settings.parent.mkdir(exist_ok=True)
    try:
        for on in (False, True, False):
            settings.write_text(json.dumps({"Triptych.ReplaceLoaders": on}))
            errors.append(dict(server.queue(graph)["status"]["messages"])["execution_error"])
    finally:
        settings.write_bytes(before)
        junk.unlink()
    assert ["is a web page" in error["exception_message"] for error in errors] == [False, True, False]


def test_which_loaders_are_switched(comfy, shallow):
    import nodes

    def own_attributes():
        return {name: dict(vars(kind)) for name, kind in nodes.NODE_CLASS_MAPPINGS.items() if "CLIPLoader" in name}

    class OtherPacks(nodes.CLIPLoader):
        RELATIVE_PYTHON_MODULE = "custom_nodes.other"

    with hosted.thin("sd3") as (kind, names), hosted.switch_on():
        hosted_kinds.stock(kind, names)  # ComfyUI notes its own things on a class at its first use
    before = own_attributes()
    with hosted.thin("sd3") as (kind, names):
        inputs = {"clip_name": names[0], "type": "sd3"}
        with mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, OtherLoader=OtherPacks), hosted.switch_on():
            clips = [
                hosted_kinds.stock(kind, names),
                run("CLIPLoader", **inputs)[0],
                run("DualCLIPLoader", clip_name1=names[0], clip_name2=names[2], type="flux", device="cpu")[0],
                run("OtherLoader", **inputs)[0],
            ]
            assert isinstance(nodes.CLIPLoader().load_clip(**inputs), tuple)  # as other packs call it
        clips.append(run("CLIPLoader", **inputs)[0])
    assert [type(clip).__name__ for clip in clips] == ["HostedCLIP"] * 3 + ["CLIP"] * 2
    assert own_attributes() == before


def test_a_replaced_file_and_a_linked_name_load_again(new_served, server):
    folder, settings = server.base / "models/text_encoders", server.base / "user/default/comfy.settings.json"
    whole = random_files.write(folder / "swapped.safetensors", random_files.architecture("CLIP-L"))
    graph = {
        "name": {"class_type": "AnyText", "inputs": {"text": whole.name}},
        "typed": {"class_type": "CLIPLoader", "inputs": {"clip_name": whole.name, "type": "sd3"}},
        "linked": {"class_type": "CLIPLoader", "inputs": {"clip_name": ["name", 0], "type": "sd3"}},
    }
    for loader in ("typed", "linked"):
        graph[f"{loader} text"] = {"class_type": "CLIPTextEncode", "inputs": {"clip": [loader, 0], "text": "a fox"}}
        graph[f"{loader} shown"] = {"class_type": "PreviewAny", "inputs": {"source": [f"{loader} text", 0]}}

    def shown(on):
        settings.write_text(json.dumps({"Triptych.ReplaceLoaders": on}))
        entry = server.queue(graph)
        messages = server.ask(f"/triptych/messages/{entry['prompt'][1]}")["nodes"]
        assert messages.keys() == ({"typed", "linked", "typed text", "linked text"} if on else set())
        assert entry["outputs"]["typed shown"] == entry["outputs"]["linked shown"]
        return entry["outputs"]["typed shown"]

    before = settings.read_bytes() if settings.exists() else b"{}"
    settings.parent.mkdir(exist_ok=True)
    try:
        first = shown(True)
        assert shown(True) == first
        save_file({key: -tensor for key, tensor in load_file(whole).items()}, other := folder / "other.part")
        other.replace(whole)
        assert shown(True) != first
        shown(False)
    finally:
        settings.write_bytes(before)
        whole.unlink()
