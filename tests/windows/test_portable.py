"""The registry's archive in ComfyUI's portable build, with its log in cp1252 and models with names in other scripts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import comfy_host
from comfy_queue import node
from support import archive
from support.checks import assert_close, error
from support.open_files import assert_released
from support.portable import portable_copy
from support.server import serving

INSTALLED = comfy_host.installations()
pytestmark = pytest.mark.skipif(not INSTALLED, reason="no ComfyUI in COMFYUI_PATH or under ~/comfy")

PROMPT = "a (red:1.3) fox in a café"
_SYS_PATH = """
import sys
class SysPath:
    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_NODE = "run", "test", (), True
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    def run(self):
        return {"ui": {"program": [sys.executable], "isolated": [sys.flags.isolated]}}
NODE_CLASS_MAPPINGS = {"SysPath": SysPath}
"""


@pytest.fixture(scope="module")
def server(shallow, tmp_path_factory):
    """One server for all of these tests, since it starts slowly."""
    folder = tmp_path_factory.mktemp("portable")
    newest = max(INSTALLED, key=lambda path: [int(part) for part in comfy_host.version(path).split(".")[:2]])
    comfy = portable_copy(newest, folder / "Téléchargements (1)" / "ComfyUI_windows_portable")
    archive.unpack(comfy / "custom_nodes/comfyui-triptych")
    (comfy / "custom_nodes/sys_path.py").write_text(_SYS_PATH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPTYCH_CACHE_DIR", str(folder / "кэш"))
        with serving(comfy, comfy, shallow, with_pack=False) as server:
            yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def models(server, tmp_path):
    """A new folder under models/text_encoders."""
    (folder := server.base / "models/text_encoders" / f"模型 {tmp_path.name}").mkdir()
    return folder


def encoded(server, graph, text=PROMPT):
    """(cond, pooled) from the graph's node "clip", and Triptych's messages about that run."""
    added = {"text": node("CLIPTextEncode", clip=["clip", 0], text=text), "save": node("SaveValue", value=["text", 0])}
    entry = server.queue(graph | added)
    assert entry["status"]["status_str"] == "success", entry["status"]
    ((cond, extras),) = torch.load(entry["outputs"]["save"]["path"][0])
    return (cond, extras["pooled_output"]), str(server.ask(f"/triptych/messages/{entry['prompt'][1]}"))


def assert_same(ours, stock):
    for one, expected in zip(ours, stock, strict=True):
        assert_close(one, expected)


def sd3(clip_l):
    options = {"device": "auto", "precision": "auto"}
    return {
        "l": node("TriptychLoadClipL", name=clip_l, **options),
        "g": node("TriptychLoadClipG", name="clip_g.safetensors", **options),
        "t5": node("TriptychLoadT5XXL", name="t5xxl_fp16.safetensors", **options),
        "clip": node("TriptychSD3", clip_l=["l", 0], clip_g=["g", 0], t5xxl=["t5", 0]),
    }


def test_it_runs_on_the_embedded_python(server):
    seen = server.run({"1": node("SysPath")})["1"]
    assert "python_embeded" in seen["program"][0] and seen["isolated"] == [1]


def test_the_sd3_nodes_give_stocks_result_and_let_go_of_their_files(server, models, shallow):
    path = shutil.copy(shallow.path("l"), models / "лиса.safetensors")
    graph = sd3(f"{models.name}/{path.name}")
    stock, _ = encoded(server, {"clip": node("ShallowStockCLIP")})
    assert_same(encoded(server, graph)[0], stock)
    assert_released(models, server.pid)
    shutil.copy(shallow.path("l_other"), path)
    assert error(encoded(server, graph)[0][1], stock[1]) > 0.01


def test_the_switch_gives_stocks_result_and_lets_go_of_its_files(server, models):
    def load(name, is_on):
        server.ask("/settings", {"Triptych.ReplaceLoaders": is_on})
        return encoded(server, {"clip": node("CLIPLoader", clip_name=name, type="stable_diffusion")})

    (name,) = server.run({"1": node("ThinFiles", kind="sd15")})["1"]["names"]
    stock, _ = load(name, False)
    path = shutil.copy(models.parent / name, models / "лиса.safetensors")
    ours, said = load(str(path.relative_to(models.parent)), True)
    assert_same(ours, stock)
    assert "weights streamed" in said
    assert_released(models, server.pid)
    save_file({key: -tensor for key, tensor in load_file(models.parent / name).items()}, path)
    assert error(load(str(path.relative_to(models.parent)), True)[0][0], stock[0]) > 0.01


def test_a_saved_encoder_can_be_saved_again_after_it_was_used(server, shallow):
    def save(source):
        options = {"name": "狐", "format": "safetensors, same precision", "shard_gb": 0, "overwrite": True}
        server.run({"l": sd3(source)["l"], "save": node("TriptychSaveEncoder", encoder=["l", 0], **options)})

    shutil.copy(shallow.path("l_other"), server.base / "models/text_encoders/other.safetensors")
    for source in ("clip_l.safetensors", "other.safetensors"):
        save(source)
        expected, _ = encoded(server, sd3(source))
        assert_same(encoded(server, sd3("狐.safetensors"))[0], expected)


def test_a_notice_in_another_script_reaches_the_log(server):
    _, said = encoded(server, sd3("clip_l.safetensors"), "a 狐 in snow")
    log = (server.base / "log.txt").read_text("cp1252")
    assert 'T5-XXL cannot read "狐"' in said
    assert r'T5-XXL cannot read "\u72d0"' in log and "Logging error" not in log
