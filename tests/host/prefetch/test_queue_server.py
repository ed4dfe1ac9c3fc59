"""A mixed queue in a real server on a simulated GPU, with the switch on, against each job alone with the switch off."""

import time

import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

import hosted_kinds
from comfy_queue import node
from kind_parity import LIMIT, error
from support.queued import IDEAS, both, enhanced
from support.server import serving


def saving(graph):
    """With nodes that write their values to files, in the place of the Keep nodes."""
    saves = {name: node("SaveValue", value=one["inputs"]["value"]) for name, one in graph.items() if "keep" in name}
    return graph | saves


def values_of(entry):
    assert entry["status"]["status_str"] == "success", entry["status"]
    return {name: torch.load(out["path"][0]) for name, out in entry["outputs"].items() if "path" in out}


def write_picture(server, name, seed):
    Image.fromarray((hosted_kinds.image(seed)[0] * 255).byte().numpy()).save(server.base / "input" / name)
    return node("LoadImage", image=name)


def write_lora(server, encoder, stem):
    with safe_open(server.base / "models/text_encoders" / encoder, "pt") as file:
        rows, columns = file.get_slice(f"{stem}.weight").get_shape()
    seeded = torch.Generator().manual_seed(0)
    factors = {"up": torch.randn(rows, 4, generator=seeded), "down": torch.randn(4, columns, generator=seeded) / 20}
    lora = {f"text_encoders.qwen3_4b.transformer.{stem}.lora_{side}.weight": one for side, one in factors.items()}
    (server.base / "models/loras").mkdir(exist_ok=True)
    save_file(lora, server.base / "models/loras/style.safetensors")


def test_every_job_of_a_mixed_queue_gives_what_it_gives_alone(new_served, shallow, tmp_path):
    with serving(new_served, tmp_path, shallow) as server:

        def loader(kind):
            names = server.run({"files": node("ThinFiles", kind=kind)})["files"]["names"]
            return hosted_kinds.stock_node(hosted_kinds.KINDS[kind], names)

        def with_lora(graph):
            strengths = {"lora_name": "style.safetensors", "strength_model": 0.0, "strength_clip": 1.0}
            lora = node("LoraLoader", model=["model", 0], clip=["clip", 0], **strengths)
            graph["yes"]["inputs"]["clip"] = ["lora", 1]
            return graph | {"model": node("TinySD3"), "lora": lora}

        def shown(run):
            return str(server.ask(f"/triptych/messages/{run}")["nodes"])

        first, second = loader("z_image"), loader("krea2")
        write_lora(server, first["inputs"]["clip_name"], "model.layers.1.self_attn.v_proj")
        jobs = {
            "texts": both(first, IDEAS[0]) | {"gate": node("Gate", name="replaced", value=["yes", 0])},
            "cancelled": both(first, "never asked for"),
            "faulty": both(first, "a fox embedding:"),
            "noticed": both(first, "a fox <lora:style:1>"),
            "lora": with_lora(both(first, IDEAS[1])),
            "same lora": with_lora(both(first, IDEAS[2])),
            "no lora": both(first, IDEAS[1]),
            "enhanced": enhanced(second, IDEAS[0], 1, write_picture(server, "one.png", 1)),
            "replaced image": enhanced(second, IDEAS[1], 2, write_picture(server, "two.png", 2)),
            "other seed": enhanced(second, IDEAS[0], 3),
        }
        jobs["enhanced"]["gate"] = node("Gate", name="swapped", value=["yes", 0])
        server.ask("/settings", {"Triptych.ReplaceLoaders": True})
        server.submit({"any": node("SimulatedGpu"), "gate": node("Gate", name="queued")})
        runs = {name: server.submit(saving(graph)) for name, graph in jobs.items()}
        (server.base / "input/queued").touch()

        def wait_until_shown(name, text):
            deadline = time.monotonic() + 120
            while text not in shown(runs[name]):
                assert time.monotonic() < deadline, shown(runs[name])
                time.sleep(0.1)

        wait_until_shown(
            "texts", "4 upcoming prompts"
        )  # its other one, the cancelled, the noticed and the one with no LoRA
        server.ask("/queue", {"delete": [runs.pop("cancelled")]})
        (server.base / "input/replaced").touch()
        wait_until_shown("enhanced", "held by ComfyUI")
        write_picture(server, "two.png", 4)
        (server.base / "input/swapped").touch()

        entries = {name: server.wait_for(run) for name, run in runs.items()}
        assert "embedding:" in str(entries.pop("faulty")["status"]["messages"][-1][1]["exception_message"])
        assert "<lora" in shown(runs["noticed"]) and "<lora" not in shown(runs["texts"])
        assert "encoded earlier" in shown(runs["no lora"]) and "encoded earlier" not in shown(runs["lora"])
        server.ask("/settings", {"Triptych.ReplaceLoaders": False})
        results = {name: values_of(entry) for name, entry in entries.items()}
        for name, result in results.items():
            assert error(result, values_of(server.queue(saving(jobs[name])))) <= LIMIT, name
        assert error(results["lora"], results["no lora"]) > 100 * LIMIT


def test_clearing_the_queue_frees_its_results(new_served, shallow, tmp_path):
    with serving(new_served, tmp_path, shallow) as server:
        names = server.run({"files": node("ThinFiles", kind="z_image")})["files"]["names"]
        clip = node("TriptychLoadCLIP", clip_name=names[0], type="lumina2")
        server.submit({"gpu": node("SimulatedGpu"), "gate": node("Gate", name="queued")})
        first = saving(both(clip, IDEAS[0])) | {"gate": node("Gate", name="cleared", value=["yes", 0])}
        runs = [server.submit(graph) for graph in (first, *(saving(both(clip, idea)) for idea in IDEAS[1:]))]
        (server.base / "input/queued").touch()
        while "upcoming" not in str(server.ask(f"/triptych/messages/{runs[0]}")):
            assert not server.ask(f"/history/{runs[0]}")
            time.sleep(0.1)
        server.ask("/queue", {"clear": True})
        (server.base / "input/cleared").touch()
        assert server.run({"1": node("PrefetchedBytes")})["1"]["bytes"] == [0]
