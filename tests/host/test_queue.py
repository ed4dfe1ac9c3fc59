"""Queued prompts are encoded with the running one. Each job must give what a stock CLIP gives for it alone."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import comfy_host
import comfy_queue
import hosted_kinds
from comfy_queue import kept, node
from kind_parity import LIMIT, error
from support import hosted

IDEAS = ["a red fox", "two grey cats in the rain", "an old boat at night, oil on linen", "snow"]
EXTRAS = ("nodes_primitive", "nodes_logic", "nodes_string", "nodes_textgen", "nodes_qwen", "nodes_mage")


@contextmanager
def queue(unnoticed=1e6):
    """Thin files take no time to read, so most tests allow any delay. `queue.passes` counts the passes."""
    from triptych.engine import runner
    from triptych.engine.joint import time_limit
    from triptych.host.ahead import upcoming

    upcoming._ran.clear()  # this queue's executor has run nothing yet
    with comfy_queue.queue() as made, mock.patch.object(time_limit, "UNNOTICED", unnoticed):
        made.passes = mock.Mock(wraps=runner.place)
        with mock.patch.object(runner, "place", made.passes):
            yield made


def loader(kind, names, **options):
    files = dict(zip(("clip_name", "clip_name2", "clip_name3"), names, strict=False))
    return node("TriptychLoadCLIP", type=kind.type, **files, **options)


def both(clip, text, negative="blurry"):
    texts = {"yes": text, "no": negative}
    encodes = {name: node("CLIPTextEncode", clip=["clip", 0], text=text) for name, text in texts.items()}
    return kept({"clip": clip, **encodes}, *texts)


def assert_as_stock(queue, done, graphs, kind, names):
    """Against the same graphs with stock's loader, one by one."""
    hosted_kinds.add_loader(kind)
    expected = queue.one_by_one(*(graph | {"clip": hosted_kinds.stock_node(kind, names)} for graph in graphs))
    for ours, stocks in zip(done, expected, strict=True):
        assert ours.error is None and stocks.error is None and ours.values.keys() == stocks.values.keys()
        for name, values in stocks.values.items():
            assert error(ours.values[name], values) <= LIMIT


def reports(job):
    return " ".join(line for message in job.messages.values() for line in message.get("report", ()))


@pytest.mark.parametrize(("name", "passes"), [("z_image", 1), ("sd3", 3), ("wan_fp8_scaled", 1), ("ltx2_fp4_mixed", 1)])
def test_a_queue_takes_one_pass_for_each_encoder(new_comfy, name, passes):
    with hosted.thin(name) as (kind, names), queue() as jobs:
        graphs = [both(loader(kind, names), idea) for idea in IDEAS]
        done = jobs.run(*graphs)
        assert jobs.passes.call_count == passes, jobs.passes.call_count
        assert "Also encoded 1 other prompt of this workflow and encoded 3 queued prompts" in reports(done[0])
        assert_as_stock(jobs, done, graphs, kind, names)


def test_the_loaders_of_single_encoders_do_the_same(comfy, shallow):
    def graph(idea):
        encoders = {key: node("TriptychLoadEncoder", name=shallow.name(key)) for key in ("l", "t5")}
        joined = node("TriptychSD3", clip_l=["l", 0], t5xxl=["t5", 0])
        ours = node("TriptychEncode", clip=["clip", 0], text=f"({idea}:1.2)", syntax="comfy", weighting="comfy")
        return encoders | both(joined, idea) | {"yes": ours}

    with queue() as jobs:
        done = jobs.run(*map(graph, IDEAS))
        assert jobs.passes.call_count == 2 and "3 queued prompts" in reports(done[0]), jobs.passes.call_count
        hosted.restart()
        with mock.patch.dict(os.environ, TRIPTYCH_ENCODE_AHEAD="0", TRIPTYCH_CACHE_DIR="off"):
            alone = jobs.run(*map(graph, IDEAS))
        assert jobs.passes.call_count == 2 + 2 * len(IDEAS)  # ComfyUI itself remembers the negative prompt
    assert all(error(one.values["yes"], other.values["yes"]) <= LIMIT for one, other in zip(done, alone, strict=True))
    assert "T5-XXL" in done[0].messages["yes"]["report"][-1] and len(done[0].messages["yes"]["report"]) <= 3


def picture(name, seed):
    import folder_paths
    from PIL import Image

    os.makedirs(folder_paths.get_input_directory(), exist_ok=True)
    pixels = (hosted_kinds.image(seed)[0] * 255).byte().numpy()
    Image.fromarray(pixels).save(os.path.join(folder_paths.get_input_directory(), name))
    return node("LoadImage", image=name)


def enhanced(clip, idea, seed, image=None, enhance=True):
    sampling = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.05, "seed": seed}
    inputs = {"sampling_mode": "on", **{f"sampling_mode.{name}": value for name, value in sampling.items()}}
    inputs |= {"image": ["image", 0]} if image else {}
    graph = {
        "clip": clip,
        "idea": node("PrimitiveString", value=idea),
        "text": node("TextGenerate", clip=["clip", 0], prompt=["idea", 0], max_length=4 + seed, **inputs),
        "either": node("ComfySwitchNode", switch=enhance, on_true=["text", 0], on_false=["idea", 0]),
        "yes": node("CLIPTextEncode", clip=["clip", 0], text=["either", 0]),
    }
    return kept(graph | ({"image": image} if image else {}), "either", "yes")


@pytest.mark.parametrize("name", ["krea2", "qwen35_2b", "gemma4_e2b"])
def test_enhancers_share_their_passes_and_then_the_encodes_do(new_comfy, name):
    comfy_host.add_nodes(*EXTRAS)
    with hosted.thin(name) as (kind, names), queue() as jobs:
        clip = loader(kind, names)
        graphs = [
            enhanced(clip, IDEAS[0], 1),
            enhanced(clip, IDEAS[0], 2),
            enhanced(clip, IDEAS[1], 3, picture("queued.png", 1)),
            enhanced(clip, IDEAS[2], 4, enhance=False),
        ]
        done = jobs.run(*graphs)
        assert jobs.passes.call_count == 2, [reports(job) for job in done]
        assert "generated 2 queued texts" in reports(done[0]) and "encoded 3 queued prompts" in reports(done[0])
        assert done[0].values["either"] != done[1].values["either"]
        assert_as_stock(jobs, done, graphs, kind, names)


def test_a_prompt_behind_an_image_that_is_being_computed_waits_for_its_rows(new_comfy):
    comfy_host.add_nodes(*EXTRAS)

    def graph(idea, image):
        texts = {"yes": idea, "no": "blurry"}
        edit = {"clip": ["clip", 0], "image1": ["image", 0]}
        encodes = {name: node("TextEncodeQwenImageEditPlus", prompt=text, **edit) for name, text in texts.items()}
        return kept({"clip": loader(kind, names), "image": image, **encodes}, *texts)

    with hosted.thin("qwen_image") as (kind, names), queue() as jobs:
        from triptych.host.hosted.shortcuts import tower

        graphs = [graph(IDEAS[seed], picture(f"edit{seed}.png", seed)) for seed in (1, 2)]
        with mock.patch.object(tower, "Snapshot", wraps=tower.Snapshot) as seen:  # once for each run of the tower
            done = jobs.run(*graphs)
        assert jobs.passes.call_count == 2 and seen.call_count == 2, jobs.passes.call_count
        assert_as_stock(jobs, done, graphs, kind, names)


def test_a_list_of_prompts_is_one_pass_and_another_packs_node_never_runs_early(new_comfy):
    import nodes

    comfy_host.add_nodes("nodes_toolkit", *EXTRAS)
    ran = []

    class Wildcard:
        FUNCTION, RETURN_TYPES = "run", ("STRING",)
        INPUT_TYPES = classmethod(lambda cls: {"required": {"text": ("STRING",)}})

        def run(self, text):
            ran.append(jobs.server.prompt_queue.get_tasks_remaining())
            return (text,)

    with hosted.thin("z_image") as (kind, names), queue() as jobs:
        ideas = {idea: node("PrimitiveString", value=idea) for idea in IDEAS}
        listed = node("CreateList", **{f"inputs.input{number}": [idea, 0] for number, idea in enumerate(IDEAS)})
        graphs = [
            both(loader(kind, names), ["list", 0]) | ideas | {"list": listed},
            both(loader(kind, names), ["pack", 0]) | {"pack": node("Wildcard", text="a wild card")},
        ]
        nodes.NODE_CLASS_MAPPINGS["Wildcard"] = Wildcard
        done = jobs.run(*graphs)
        assert jobs.passes.call_count == 2 and ran == [1] and len(done[0].values["yes"]) == 4, jobs.passes.call_count
        assert_as_stock(jobs, done, graphs, kind, names)


def test_results_wait_for_their_jobs_with_no_cache_at_all_and_then_go(new_comfy):
    from triptych.engine.cache import CACHE

    off = {"TRIPTYCH_CACHE_DIR": "off", "TRIPTYCH_CACHE_RAM_MB": "0"}
    with hosted.thin("z_image") as (kind, names), queue() as jobs, mock.patch.dict(os.environ, off):
        sizes = []
        graphs = [both(loader(kind, names), idea) for idea in IDEAS]
        jobs.run(*graphs, after_each=lambda: sizes.append(CACHE._promised.size))
        assert jobs.passes.call_count == 1 and sizes == sorted(set(sizes), reverse=True), sizes
        jobs.run(both(loader(kind, names), "another"))
        assert CACHE._promised.size == 0
        with mock.patch("triptych.engine.cache.PROMISED_CAP", 1):
            jobs.run(*graphs, after_each=lambda: sizes.append(CACHE._promised.size))
        assert sizes[-4:] == [0] * 4


def test_cancel_ends_all_the_passes_at_once(new_comfy):
    import threading

    import nodes

    from triptych.engine.linear import Weights

    with hosted.thin("z_image") as (kind, names), queue() as jobs:
        graphs, products = [both(loader(kind, names), idea) for idea in IDEAS], []
        threads, product = threading.active_count(), Weights._product

        def cancelling(*args):
            products.append(jobs.server.prompt_queue.get_tasks_remaining())
            if len(products) == 20:
                nodes.interrupt_processing()
            return product(*args)

        with mock.patch.object(Weights, "_product", cancelling):
            done = jobs.run(*graphs)
        assert done[0].error == "interrupted" and products.count(len(graphs)) <= 21
        assert threading.active_count() <= threads + 1
        assert_as_stock(jobs, done[1:], graphs[1:], kind, names)


def test_a_joint_product_that_runs_out_of_memory_costs_the_running_job_nothing(new_comfy):
    from triptych.engine.linear import Weights

    def small_only(weights, name, columns, *args):
        if columns.shape[1] > 24:
            raise torch.OutOfMemoryError("out of memory")
        return product(weights, name, columns, *args)

    with hosted.thin("z_image") as (kind, names), queue() as jobs:
        graphs, product = [both(loader(kind, names), idea) for idea in IDEAS], Weights._product
        with mock.patch.object(Weights, "_product", small_only):
            done = jobs.run(*graphs)
        assert not any(message.get("notices") for job in done for message in job.messages.values())
        assert_as_stock(jobs, done, graphs, kind, names)


@pytest.mark.parametrize("name", ["z_image", "minimax_nvfp4_awq"])
def test_prompts_share_a_pass_only_under_the_same_lora(new_comfy, name):
    import folder_paths
    from safetensors.torch import save_file

    def graph(idea, strength):
        strengths = {"lora_name": "queued.safetensors", "strength_model": 0.0, "strength_clip": strength}
        lora = node("LoraLoader", model=None, clip=["clip", 0], **strengths)
        encode = node("CLIPTextEncode", clip=["lora", 1], text=idea)
        return kept({"clip": loader(kind, names), "lora": lora, "yes": encode}, "yes")

    with hosted.thin(name) as (kind, names), queue() as jobs:
        weights = hosted_kinds.ours(kind, names).cond_stage_model.state_dict()
        key = next(key for key in weights if key.endswith("layers.1.self_attn.v_proj.weight"))
        factors = {"up": torch.randn(len(weights[key]), 4), "down": torch.randn(4, weights[key].shape[1]) / 20}
        os.makedirs(folder := folder_paths.get_folder_paths("loras")[0], exist_ok=True)
        lora = {f"text_encoders.{key.removesuffix('weight')}lora_{side}.weight": one for side, one in factors.items()}
        save_file(lora, os.path.join(folder, "queued.safetensors"))
        graphs = [graph(IDEAS[0], 1.0), graph(IDEAS[0], 0.5), graph(IDEAS[1], 1.0), graph(IDEAS[1], 0.5)]
        done = jobs.run(*graphs)
        assert jobs.passes.call_count == 2, jobs.passes.call_count
        hosted.restart()
        with mock.patch.dict(os.environ, TRIPTYCH_CACHE_DIR="off"):
            alone = jobs.one_by_one(*graphs)
    assert error([job.values for job in done], [job.values for job in alone]) <= LIMIT
    assert error(done[0].values, done[1].values) > 100 * LIMIT
