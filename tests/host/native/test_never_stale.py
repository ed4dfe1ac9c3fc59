"""What a user does second: swap a file, delete a result, run again."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from comfy_host import run
from support.checks import error
from support.parity import SD3, assert_same, both, compare, encode, lora, node
from support.shallow import randn
from support.store import lend
from triptych import TriptychError

LAYER = "lora_te1_text_model_encoder_layers_0_mlp_fc1"


@contextmanager
def only_encoders_in(*folders):
    from triptych.host.files import folders as ours

    with mock.patch.object(ours, "roots", lambda kind: list(folders) if kind == "text_encoders" else []):
        yield


def load(name, kind="TriptychLoadEncoder"):
    return run(kind, name=name, device="auto", precision="auto")[0]


def test_a_lora_copied_over_does_not_poison_the_cache(comfy, shallow):
    first, second = (shallow.folder("loras") / shallow.lora(f"seed{n}", n, {LAYER: (256, 768)}) for n in (1, 2))
    live = shutil.copyfile(first, first.with_name("live.safetensors"))
    clips = both(shallow, "sd15", ["l"])
    loaded = lora(live.name)(clips[0])
    encode(loaded, "a fox")
    with open(live, "r+b") as file:  # in place, so that the mapped tensors change
        file.write(second.read_bytes())
    encode(loaded, "a dog")
    results = [compare(clips, lora(path.name), node("CLIPTextEncode", text="a dog")) for path in (first, second)]
    assert error(results[0][0][0], results[1][0][0]) > 0.01


def test_a_lora_that_changes_during_an_encode(new_comfy):
    from triptych.host.clip.patches import patches_for

    difference = torch.ones(4, 4)
    patches = patches_for("l.", {"l.w": [(1.0, ("diff", (difference,)), 1.0, None, None)]}, {})
    assert patches.digest and patches.apply("w", torch.zeros(4, 4), torch.float32).sum() == 16
    difference.numpy()[0, 0] = 2
    with pytest.raises(TriptychError, match="LoRA's file changed"):
        patches.apply("w", torch.zeros(4, 4), torch.float32)


def test_a_lora_that_changes_nothing(comfy, shallow):
    folder, clips = shallow.folder("loras"), both(shallow, "sd15", ["l"])
    zeros = {f"{LAYER}.lora_up.weight": torch.zeros(256, 4), f"{LAYER}.lora_down.weight": randn(4, 768)}
    save_file(zeros, folder / "untrained.safetensors")
    save_file({f"{LAYER}.diff": torch.zeros(256, 768)}, folder / "no difference.safetensors")
    idle = {
        "untrained.safetensors": "is empty",
        "no difference.safetensors": "is empty",
        shallow.lora("for sd2", stems={LAYER: (256, 1024)}): "another size",
        shallow.lora("for t5", stems={"lora_te3_encoder_block_0_layer_0_SelfAttention_v": (8, 8)}): "not loaded here",
    }

    def report(name, strength=1.0):
        return run("TriptychEncode", clip=lora(name, strength)(clips[0]), text="a fox")[1]

    for name, cause in idle.items():
        compare(clips, lora(name, 1.0), node("CLIPTextEncode", text="a fox"))
        again = report(name)
        assert "cache hit" in again and f'The LoRA "{name}" changes nothing' in again and cause in again
    for name in (shallow.lora(), shallow.lora("picture only", stems={"lora_unet_x": (4, 4)})):
        assert "Notice" not in report(name)
    assert "Notice" not in run("TriptychEncode", clip=clips[0], text="a fox")[1]


@pytest.mark.parametrize("longer", ["clip_l", "clip_g"])
def test_the_shorter_clip_is_padded_as_in_stocks_node(new_comfy, shallow, longer):
    ours, stock = both(shallow, "sdxl", SD3[:2])
    texts = {"clip_l": "a fox", "clip_g": "a fox", longer: "an old oak, " * 30}
    sizes = dict.fromkeys(("width", "height", "crop_w", "crop_h", "target_width", "target_height"), 0)
    ((cond, extras),) = run("CLIPTextEncodeSDXL", clip=stock, text_l=texts["clip_l"], text_g=texts["clip_g"], **sizes)[
        0
    ]
    conditioning, report = run("TriptychEncode", clip=ours, text="a fox", **{f"{longer}_text": texts[longer]})
    assert cond.shape[1] == 154 and "Notice" not in report
    assert_same(conditioning, [[cond, {"pooled_output": extras["pooled_output"]}]])


def test_new_loaders_start_on_a_file_that_fits(new_comfy, shallow, tmp_path):
    def start(kind):
        return triptych.NODE_CLASS_MAPPINGS[kind].INPUT_TYPES()["required"]["name"][1]["default"]

    (tmp_path / "a cut off.safetensors").touch()
    for name, key in (("b", "t5"), ("clip_g misnamed", "l")):
        lend(shallow.path(key), tmp_path / f"{name}.safetensors")
    with only_encoders_in(tmp_path):
        with pytest.raises(TriptychError, match=r"Put a CLIP-G file, such as clip_g.safetensors, in models/text_enc"):
            load("b.safetensors", "TriptychLoadClipG")
        lend(shallow.path("g"), tmp_path / "z.safetensors")
        starts = [start(f"TriptychLoad{kind}") for kind in ("ClipL", "ClipG", "T5XXL", "Encoder")]
        assert starts == [f"{name}.safetensors" for name in ("clip_g misnamed", "z", "b", "b")]
        with pytest.raises(
            TriptychError, match=r"^Choose z.safetensors here, or .* Triptych Load CLIP-L .* not CLIP-G"
        ):
            load("clip_g misnamed.safetensors", "TriptychLoadClipG")


def test_folders_are_walked_again_only_after_a_change(new_comfy, tmp_path):
    from triptych.host.files import folders, listings

    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.gguf").touch()
    for folder in (tmp_path, tmp_path / "deep"):
        os.utime(folder, (1, 1))
    with only_encoders_in(tmp_path), mock.patch.object(listings, "walk", wraps=listings.walk) as walk:
        assert folders.encoder_names() == folders.encoder_names() == ["deep/a.gguf"] and walk.call_count == 1
        (tmp_path / "deep/b.gguf").touch()
        assert folders.encoder_names() == ["deep/a.gguf", "deep/b.gguf"]


def test_sockets_are_named_as_on_the_node(new_comfy, shallow):
    t5 = load(shallow.name("t5"))
    with pytest.raises(TriptychError, match=r"Connect the encoder to t5xxl\. clip_l is connected to T5-XXL"):
        run("TriptychSD3", clip_l=t5)
    with pytest.raises(TriptychError, match=r"Connect the encoder to t5\."):
        run("TriptychCombine", target="sd3", llm=t5)


def test_a_vocabulary_and_a_template_file_count_as_changes(new_comfy, shallow, tmp_path):
    import folder_paths

    from triptych.host.files import folders

    lend(shallow.path("umt5"), tmp_path / "umt5.safetensors")
    with only_encoders_in(tmp_path), mock.patch.object(folder_paths, "input_directory", str(tmp_path)):
        for kind, inputs, file in (
            ("TriptychLoadEncoder", {"name": "umt5.safetensors"}, tmp_path / "umt5.spiece.model"),
            ("TriptychCombine", {"template": "t.json"}, folders.templates() / "t.json"),
        ):
            changed, seen = triptych.NODE_CLASS_MAPPINGS[kind].IS_CHANGED, []
            for content in ('{"a": "one {}"}', '{"a": "another {}"}'):
                file.write_text(content)
                seen += [changed(**inputs), changed(**inputs)]
            assert seen[0] == seen[1] != seen[2] == seen[3]


def test_saving_again(new_comfy, shallow, tmp_path):
    import folder_paths

    def save(key="l", name="twice", **more):
        run("TriptychSaveEncoder", encoder=load(shallow.name(key)), name=name, format="safetensors fp16", **more)
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "clip").iterdir()}

    with mock.patch.object(folder_paths, "output_directory", str(tmp_path)):
        written = save(shard_gb=0.05)
        assert len(written) > 2 and save(shard_gb=0.05) == written
        (tmp_path / "clip" / min(written)).unlink()
        restored = save(shard_gb=0.05)
        assert [name for name in written if restored[name] != written[name]] == [min(written)]
        with pytest.raises(TriptychError, match="already exists"):
            save("l_other", shard_gb=0.05)
        assert save(shard_gb=0.05) == restored
        with pytest.raises(TriptychError, match=r"^Choose another name. l.safetensors is already in .*text_encoders"):
            save("l_other", name="l", overwrite=True)
    shutil.rmtree(tmp_path / "clip")


def graph_of(**nodes):
    loader = {"name": "clip_l.safetensors", "device": "auto", "precision": "auto"}
    nodes = {"load": ("TriptychLoadClipL", loader), **nodes}
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


def run_on(server, graph):
    """The nodes that really ran, and what the page would be told."""
    entry = server.queue(graph)
    assert entry["status"]["status_str"] == "success", entry["status"]
    cached = next(data["nodes"] for kind, data in entry["status"]["messages"] if kind == "execution_cached")
    return graph.keys() - set(cached), server.ask(f"/triptych/messages/{entry['prompt'][1]}")["nodes"]


def test_an_embedding_that_arrives_later_is_used(served, server):
    graph = graph_of(
        clip=("TriptychCombine", {"target": "sd15", "clip_l": ["load", 0]}),
        encode=("CLIPTextEncode", {"clip": ["clip", 0], "text": "a embedding:later"}),
        show=("PreviewAny", {"source": ["encode", 0]}),
    )
    run_on(server, graph)
    ran, messages = run_on(server, graph)
    assert ran == set() and "no such file" in messages["encode"]["notices"][0]
    renamed = {"other" if key == "encode" else key: node for key, node in graph.items() if key != "show"}
    renamed["show"] = {"class_type": "PreviewAny", "inputs": {"source": ["other", 0]}}
    assert run_on(server, renamed)[1]["other"] == messages["encode"]  # ComfyUI reuses a result under any id

    before = server.run(graph)["show"]
    (file := server.base / "models/embeddings/later.safetensors").parent.mkdir(exist_ok=True)
    save_file({"clip_l": randn(2, 768)}, file)
    ran, messages = run_on(server, graph)
    assert "encode" in ran and not messages["encode"]["notices"] and server.run(graph)["show"] != before
    file.unlink()
    assert "no such file" in run_on(server, graph)[1]["encode"]["notices"][0]


def test_deleted_files_are_saved_again(new_served, server):
    saving = {"encoder": ["load", 0], "name": "again", "format": "safetensors fp16", "shard_gb": 0, "overwrite": False}
    making = {"encoder": ["load", 0], "name": "again", "toward": "night", "away": "noon", "overwrite": True}
    graph = graph_of(save=("TriptychSaveEncoder", saving), make=("TriptychMakeSlider", making))
    files = server.base / "output/clip/again.safetensors", server.base / "models/control_vectors/again.gguf"
    run_on(server, graph)
    slider = files[1].read_bytes()
    assert run_on(server, graph)[0] == set()
    for file in files:
        file.unlink()
    assert run_on(server, graph)[0] == {"save", "make"}
    assert load_file(files[0]) and files[1].read_bytes() == slider

    run_on(server, graph_of(make=("TriptychMakeSlider", {**making, "toward": "rain"})))
    assert files[1].read_bytes() != slider
    run_on(server, graph)  # back to the first, whose result ComfyUI may still hold
    assert files[1].read_bytes() == slider
    for file in files:
        file.unlink()


def test_two_sliders_of_one_name_and_a_file_that_is_replaced(new_served, server):
    def making(toward):
        return "TriptychMakeSlider", {
            "encoder": ["load", 0],
            "name": "one",
            "toward": toward,
            "away": "noon",
            "overwrite": True,
        }

    def comparing(key, **applying):
        return {
            f"apply {key}": (
                "TriptychApplySlider",
                {"encoder": ["load", 0], "name": "none", "weight": 1, "keep_norm": True, **applying},
            ),
            key: ("TriptychCompare", {"reference": ["load", 0], "other": [f"apply {key}", 0], "prompts": "a fox"}),
        }

    def output(messages, key):
        return messages[key]["report"][1]

    graph = graph_of(
        a=making("night"), b=making("rain"), **comparing("x", slider=["a", 0]), **comparing("y", slider=["b", 0])
    )
    _, together = run_on(server, graph)
    assert "Give each node a name of its own" in str([together[key]["notices"] for key in "ab"])
    assert output(together, "x") != output(together, "y")
    for key, toward in (("x", "night"), ("y", "rain")):
        run_on(server, graph_of(make=making(toward)))
        assert output(run_on(server, graph_of(**comparing(key, name="one.gguf")))[1], key) == output(together, key)

    graph = graph_of(make=making("night"), **comparing("x", name="one.gguf"))
    assert "TriptychApplySlider (node apply x) reads it by name" in run_on(server, graph)[1]["make"]["notices"][0]
    _, again = run_on(server, graph)
    assert output(again, "x") == output(together, "x") and not again["make"]["notices"]

    def saving(layer):
        inputs = {
            "encoder": ["layer", 0],
            "name": "in/use",
            "format": "safetensors fp16",
            "shard_gb": 0,
            "overwrite": True,
        }
        return {
            "layer": ("TriptychEncoderLayer", {"encoder": ["load", 0], "layer": layer}),
            "save": ("TriptychSaveEncoder", inputs),
        }

    reading = {"read": ("TriptychLoadClipL", {"name": "in\\use.safetensors", "device": "auto", "precision": "auto"})}
    run_on(server, graph_of(**saving(-2)))
    assert "(node read) reads it by name" in str(
        run_on(server, graph_of(**saving(-3), **reading))[1]["save"]["notices"]
    )
    shutil.rmtree(server.base / "output/clip/in")
    (server.base / "models/control_vectors/one.gguf").unlink()
