"""The pack in a real server."""

import torch
from safetensors.torch import load_file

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


def test_examples_and_sampling(served, shallow, tmp_path):
    with serving(served, tmp_path / "with", shallow) as server:
        assert len(EXAMPLES) == 5
        for example in EXAMPLES:
            assert example.with_suffix(".jpg").exists()
            graph = as_graph(example, server)
            outputs = server.run(encoder_part(graph))
            assert any(key.startswith("show") and "pooled_output" in str(outputs[key]) for key in outputs), example.name
            server.queue(graph)  # it validates; its diffusion model is only a placeholder
        graph = encoder_part(as_graph(next(path for path in EXAMPLES if path.stem == "sd3"), server))
        (clip,) = (key for key, node in graph.items() if node["class_type"] == "TriptychSD3")
        ours, stock = latent(server, graph, clip), latent(server, {}, "stock")
        assert_close(ours, stock)
        assert error(latent(server, graph, clip, "a dog"), stock) > 0.01

        server.run(graph)
        (swapped := server.base / "models/text_encoders/clip_l.safetensors").unlink()
        swapped.symlink_to(shallow.path("l_other"))
        entry = server.queue(graph)
        cached = next(data["nodes"] for kind, data in entry["status"]["messages"] if kind == "execution_cached")
        assert {graph[key]["class_type"] for key in cached} == {"TriptychLoadClipG", "TriptychLoadT5XXL"}
        report = next(
            out["text"][0] for key, out in entry["outputs"].items() if graph[key]["class_type"] == "TriptychEncode"
        )
        assert ["cache hit" in line for line in report.splitlines()] == [False, True, True]
    with serving(served, tmp_path / "without", shallow, with_pack=False) as server:
        assert server.ask("/object_info/TriptychSD3") == {}
        assert torch.equal(latent(server, {}, "stock"), stock)
