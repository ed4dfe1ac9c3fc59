"""The pack in a real server."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import comfy_host
from comfy_queue import node
from support import archive
from support.checks import assert_close, error
from support.parity import WEIGHTED
from support.server import EXAMPLES, as_graph, encoder_part, serving


def latent(server, graph, clip, prompt=WEIGHTED):
    """Stock's KSampler on a tiny random SD3 model."""
    sampling = {"seed": 1, "steps": 2, "cfg": 4.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sampling |= {"model": ["model", 0], "positive": ["yes", 0], "negative": ["no", 0], "latent_image": ["empty", 0]}
    added = {
        "model": ("TinySD3", {}),
        "stock": ("ShallowStockCLIP", {}),
        "yes": ("CLIPTextEncode", {"clip": [clip, 0], "text": prompt}),
        "no": ("CLIPTextEncode", {"clip": [clip, 0], "text": ""}),
        "empty": ("EmptySD3LatentImage", {"width": 64, "height": 64, "batch_size": 1}),
        "sample": ("KSampler", sampling),
        "save": ("SaveLatent", {"samples": ["sample", 0], "filename_prefix": "latent"}),
    }
    outputs = server.run(graph | {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in added.items()})
    return load_file(server.base / "output" / outputs["save"]["latents"][0]["filename"])["latent_tensor"]


def sd3_example(server):
    """Its text side, and the id of the node that gives the CLIP."""
    graph = encoder_part(as_graph(next(path for path in EXAMPLES if path.stem == "sd3"), server))
    (clip,) = (key for key, node in graph.items() if node["class_type"] == "TriptychSD3")
    return graph, clip


@pytest.mark.parametrize(
    "example", [path for path in EXAMPLES if path.stem != "prompt_weights"], ids=lambda path: path.stem
)
def test_example(served, server, example):
    assert example.with_suffix(".jpg").exists()
    graph = as_graph(example, server)
    if example.stem == "z_image_slider":
        if comfy_host.version(served) == "0.3.64":
            pytest.skip("this ComfyUI has no Z-Image")
        thin = server.run({"thin": {"class_type": "ThinFiles", "inputs": {"kind": "z_image"}}})
        (graph["1"]["inputs"]["clip_name"],) = thin["thin"]["names"]
    outputs = server.run(encoder_part(graph))
    assert any(key.startswith("show") and "pooled_output" in str(outputs[key]) for key in outputs)
    server.queue(graph)  # it validates; its diffusion model is only a placeholder


def test_the_example_of_prompt_weights(new_served, server):
    """Its text side needs a diffusion model, so the whole of it runs, on a tiny one."""
    (example,) = (path for path in EXAMPLES if path.stem == "prompt_weights")
    assert example.with_suffix(".jpg").exists()
    graph = as_graph(example, server)
    server.queue(graph)  # it validates
    ids = {one["class_type"]: key for key, one in graph.items()}
    (encoder,) = server.run({"1": node("ThinFiles", kind="z_image")})["1"]["names"]
    graph[ids["TriptychLoadCLIP"]]["inputs"]["clip_name"] = encoder
    graph[ids["EmptySD3LatentImage"]]["inputs"] |= {"width": 64, "height": 64}
    graph[ids["UNETLoader"]] = node("TinyZImage")
    graph[ids["SaveImage"]] = node("SaveLatent", samples=[ids["KSampler"], 0], filename_prefix="latent")
    latents = []
    for text in ("a red fox", "a (red:1) fox", "a (red:-1) fox"):
        graph[ids["CLIPTextEncode"]]["inputs"]["text"] = text
        (saved,) = server.run(graph)[ids["SaveImage"]]["latents"]
        latents.append(load_file(server.base / "output" / saved["filename"])["latent_tensor"])
    assert torch.equal(latents[1], latents[0]) and error(latents[2], latents[0]) > 1e-3


def test_the_examples_are_found():
    assert {"sd3", "sd3_without_t5", "slider", "wan"} <= {path.stem for path in EXAMPLES}


def test_only_a_swapped_file_is_loaded_and_encoded_again(served, server, shallow):
    graph, _ = sd3_example(server)
    swapped = server.base / "models/text_encoders/swapped.safetensors"
    shutil.copy(shallow.path("l"), swapped)  # Windows could not remove a link to a file that another test has mapped
    (loader,) = (node["inputs"] for node in graph.values() if node["class_type"] == "TriptychLoadClipL")
    loader["name"] = swapped.name
    try:
        server.run(graph)
        swapped.unlink()
        shutil.copy(shallow.path("l_other"), swapped)
        entry = server.queue(graph)
    finally:
        swapped.unlink()
    cached = next(data["nodes"] for kind, data in entry["status"]["messages"] if kind == "execution_cached")
    assert {graph[key]["class_type"] for key in cached} == {"TriptychLoadClipG", "TriptychLoadT5XXL"}
    (encode,) = (key for key, node in graph.items() if node["class_type"] == "TriptychEncode")
    assert ["cache hit" in line for line in entry["outputs"][encode]["text"][0].splitlines()] == [False, True, True]


def test_sampling_gives_stocks_latent(served, server):
    graph, clip = sd3_example(server)
    ours, stock = latent(server, graph, clip), latent(server, {}, "stock")
    assert_close(ours, stock)
    assert error(latent(server, graph, clip, "a dog"), stock) > 0.01


def test_stock_is_the_same_without_the_pack(new_served, server, shallow, tmp_path):
    latent(server, *sd3_example(server))
    stock = latent(server, {}, "stock")
    with serving(new_served, tmp_path / "without", shallow, with_pack=False) as plain:
        assert plain.ask("/object_info/TriptychSD3") == {}
        assert torch.equal(latent(plain, {}, "stock"), stock)


_WITHOUT = """import sys


class Refusing:
    def find_spec(self, name, path, target=None):
        if name in {absent!r}:
            raise ModuleNotFoundError(name)


sys.meta_path.insert(0, Refusing())
"""


def test_the_registrys_archive_runs_without_the_command_lines_packages(served, server, shallow, tmp_path, monkeypatch):
    expected, offered = latent(server, {}, "stock"), server.ask("/object_info")
    pack = archive.unpack(tmp_path / "comfyui-triptych")
    assert not {"bulk", "cli", "docs", "tests"} & {path.name for path in pack.iterdir()}
    # The other packages of requirements-cli.txt come with transformers.
    (tmp_path / "sitecustomize.py").write_text(_WITHOUT.format(absent=("chardet", "ftfy", "ijson")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TRIPTYCH_REPLACE_LOADERS", "1")
    with serving(served, tmp_path / "server", shallow, with_pack=False, packs=[pack]) as installed:
        assert installed.ask("/object_info").keys() == offered.keys()
        assert any(script.endswith("/triptych.js") for script in installed.ask("/extensions"))
        assert_close(latent(installed, *sd3_example(installed)), expected)
        (name,) = installed.run({"1": node("ThinFiles", kind="sd15")})["1"]["names"]
        graph = {
            "clip": node("CLIPLoader", clip_name=name, type="stable_diffusion"),
            "text": node("CLIPTextEncode", clip=["clip", 0], text="a fox"),
            "show": node("PreviewAny", source=["text", 0]),
        }
        run = installed.submit(graph)
        assert installed.wait_for(run)["status"]["status_str"] == "success"
        assert "weights streamed" in str(installed.ask(f"/triptych/messages/{run}"))
