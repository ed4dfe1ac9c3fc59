"""Our own nodes, and the sharing of a GPU on a simulated one."""

import math
import os
import shutil
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from comfy_host import ROOT, our_clip, run
from support.checks import assert_close, error, needs_links
from support.parity import SD3, assert_same, both, encode, lora
from support.store import lend
from triptych import TriptychError


def load(name, kind="TriptychLoadEncoder", **more):
    return run(kind, name=name, **{"device": "auto", "precision": "auto", **more})[0]


def documented_inputs(page):
    """The names in the first column of a help page's table of inputs."""
    table = page.partition("\n| Input |")[2].partition("\n\n")[0]
    return {name.strip(" `") for row in table.splitlines()[2:] for name in row.split("|")[1].split(",")}


def test_declarations(comfy):
    """tests/host/test_released_nodes.py holds the ids and the order of inputs."""
    for name, kind in triptych.NODE_CLASS_MAPPINGS.items():
        inputs = {**kind.INPUT_TYPES()["required"], **kind.INPUT_TYPES().get("optional", {})}
        assert kind.DESCRIPTION and all(options["tooltip"] for _, options in inputs.values())
        page = (ROOT / "web/docs" / f"{name}.md").read_text("utf-8")
        assert page.startswith(f"# {triptych.NODE_DISPLAY_NAME_MAPPINGS[name]}\n")
        assert documented_inputs(page) == set(inputs), name


def test_names_from_the_hosts_folders(comfy, shallow, tmp_path):
    import folder_paths

    state = {f"text_encoders.clip_l.transformer.{key}": tensor for key, tensor in load_file(shallow.path("l")).items()}
    save_file(state, shallow.folder("checkpoints") / "all in one.safetensors")
    (tmp_path / "sub ö").mkdir()
    lend(shallow.path("l"), tmp_path / "sub ö/L.SAFETENSORS")
    paths, extensions = folder_paths.folder_names_and_paths["text_encoders"]
    with mock.patch.dict(folder_paths.folder_names_and_paths, text_encoders=([*paths, str(tmp_path)], extensions)):
        gguf = shallow.name("t5_q5")
        offered = triptych.NODE_CLASS_MAPPINGS["TriptychLoadClipL"].INPUT_TYPES()["required"]["name"][0]
        assert {"checkpoints:all in one.safetensors", "sub ö/L.SAFETENSORS", gguf} <= set(offered)
        for name in ("checkpoints:all in one.safetensors", "sub ö\\L.SAFETENSORS"):
            assert load(name, "TriptychLoadClipL").name == "CLIP-L"


@needs_links
def test_a_folder_that_links_to_itself_is_listed_once(comfy, tmp_path):
    import folder_paths

    (tmp_path / "a.safetensors").touch()
    (tmp_path / "loop").symlink_to(tmp_path, target_is_directory=True)
    _, extensions = folder_paths.folder_names_and_paths["text_encoders"]
    with mock.patch.dict(folder_paths.folder_names_and_paths, text_encoders=([str(tmp_path)], extensions)):
        offered = triptych.NODE_CLASS_MAPPINGS["TriptychLoadClipL"].INPUT_TYPES()["required"]["name"][0]
    assert [name for name in offered if name.endswith("a.safetensors")] == ["a.safetensors"]


def test_refusals(comfy, shallow):
    for name, kind, message in (
        (shallow.name("l"), "TriptychLoadClipG", "the Triptych Load CLIP-L node.*holds CLIP-L, not CLIP-G"),
        (shallow.name("umt5"), "TriptychLoadT5XXL", "wan.*UMT5-XXL, not T5-XXL"),
        ("google/flan-t5-small", "TriptychLoadEncoder", "not in models/text_encoders"),
        ("../loras/all.safetensors", "TriptychLoadEncoder", "not a name inside"),
        (str(shallow.path("l")), "TriptychLoadEncoder", "not a name inside"),
    ):
        with pytest.raises(TriptychError, match=message):
            load(name, kind)
    encoder = load(shallow.name("l"))
    for kind, inputs, message in (
        ("TriptychSD3", {"clip_g": encoder}, "Connect the encoder to clip_l"),
        ("TriptychSaveEncoder", {"encoder": encoder, "name": "../x", "format": "GGUF Q8_0"}, "not a name inside"),
        ("TriptychMakeSlider", {"encoder": encoder, "toward": "a", "away": "b", "name": "C:\\x"}, "not a name inside"),
        ("TriptychCombine", {"target": "raw", "clip_l": encoder, "template": "../../a.json#b"}, "must lie in"),
        ("TriptychEncode", {"clip": object(), "text": "a"}, "not connected to a text encoder"),
    ):
        with pytest.raises(TriptychError, match=message):
            run(kind, **inputs)


def test_a_loader_notices_a_changed_file(comfy, shallow):
    changed = triptych.NODE_CLASS_MAPPINGS["TriptychLoadClipL"].IS_CHANGED
    path = shutil.copy2(shallow.path("l"), shallow.folder("text_encoders") / "swapped.safetensors")
    before, stat = changed(name=path.name, device="auto"), path.stat()
    assert changed(name=path.name, device="auto") == before
    shutil.copyfile(shallow.path("l_other"), path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert changed(name=path.name) != before
    path.unlink()
    assert math.isnan(changed(name=path.name))


def test_encode(comfy, shallow):
    ours, stock = (lora(shallow.lora())(clip) for clip in both(shallow))
    conditioning, report = run("TriptychEncode", clip=ours, text="a (fox:1,2)", t5_text="a dog", llm_strength=1.0)
    texts = {"clip_l": "a (fox:1,2)", "clip_g": "a (fox:1,2)", "t5xxl": "a dog"}
    assert_same(conditioning, run("CLIPTextEncodeSD3", clip=stock, empty_padding="empty_prompt", **texts)[0])
    assert (
        "T5-XXL: 4 tokens in 1 chunk, cpu, F16 weights, float32 arithmetic" in report and 'Write "(fox:1.2)"' in report
    )
    conditioning, report = run("TriptychEncode", clip=ours, text="a (fox:1,2)", t5_strength=0)
    assert conditioning[0][0].shape[1] == 77 and report.count("cache hit") == 2 and "T5-XXL: left out" in report
    assert "fox:1.21" in run("TriptychInspect", clip=ours, text="((fox:1.1))", syntax="a1111")[0]


def test_sliders(comfy, shallow):
    encoder = load(shallow.name("l"))
    (made,) = run(
        "TriptychMakeSlider", encoder=encoder, toward="at night", away="at noon", name="l-time__night", overwrite=True
    )
    assert made.path == shallow.folder("control_vectors") / "l-time__night.gguf"
    expected = triptych.combine("sd15", triptych.load(shallow.path("l")).steer(made.path, 2)).encode("a fox").cond
    for inputs in ({"name": made.name}, {"name": "none", "slider": made}, {"name": "none", "select": "time:night:1"}):
        steered, _ = run("TriptychApplySlider", encoder=encoder, weight=2.0, keep_norm=True, **inputs)
        (clip,) = run("TriptychCombine", target="sd15", clip_l=steered)
        assert_close(encode(clip, "a fox")[0][0], expected)
    assert error(encode(our_clip("sd15", shallow.name("l")), "a fox")[0][0], expected) > 0.01
    with pytest.raises(TriptychError, match="slider"):
        run("CLIPSave", clip=clip, filename_prefix="steered")


def test_sharing_a_simulated_gpu(comfy, shallow):
    import comfy.model_management as management

    from triptych.host.memory import ResidentPatcher

    def registered():
        return [held.model for held in management.current_loaded_models if isinstance(held.model, ResidentPatcher)]

    management.unload_all_models()
    device, free = torch.device("cpu", 1), [8 << 30]
    with ExitStack() as patches:
        for name, value in (
            ("text_encoder_device", device),
            ("get_torch_device", device),
            ("get_all_torch_devices", [device]),
        ):
            patches.enter_context(mock.patch.object(management, name, return_value=value, create=True))
        free_memory = lambda dev=None, torch_free_too=False: (free[0], 0) if torch_free_too else free[0]  # noqa: E731
        patches.enter_context(mock.patch.object(management, "get_free_memory", free_memory))
        asked = patches.enter_context(mock.patch.object(management, "free_memory", wraps=management.free_memory))
        clip = our_clip("sd3", *map(shallow.name, SD3))
        first = encode(clip, "a")
        residents = [patcher.model.resident() for patcher in registered()]
        assert len(residents) == 3 and all(0 < resident.held <= resident.size for resident in residents)
        assert [patcher.loaded_size() for patcher in registered()] == [resident.size for resident in residents]
        management.unload_all_models()
        assert registered() == [] and not any(resident.held for resident in residents)
        asked.reset_mock()
        free[0] = 1 << 30
        encode(clip, "b")  # streams
        free[0] = 0
        assert_same(encode(clip, "a"), first)  # a cache hit
        assert registered() == [] and not asked.called
        encode(clip, "c")
        assert asked.call_count == 3 and all(call.args[0] < 1 << 30 for call in asked.call_args_list)
        free[0] = 8 << 30
        encode(clip, "d")
        assert len(registered()) == 3
        del clip, residents
        assert not any(held.model is None and held.real_model() for held in management.current_loaded_models)
        assert registered() == []
