"""Queued prompts are encoded while ComfyUI has their encoder on the GPU. The GPU and the clock are simulated."""

import logging
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import comfy_host
import hosted_kinds
import kind_parity
from comfy_queue import node
from kind_parity import LIMIT, error
from support import hosted
from support.queued import (
    EXTRAS,
    IDEAS,
    assert_as_stock,
    both,
    enhanced,
    loader,
    on_a_small_gpu,
    pack_node,
    picture,
    reports,
    sampled,
)

SIXTEEN = [f"fox number {number}" for number in range(16)]


def job(clip, text, **more):
    return sampled(both(clip, text) | more, "yes", "no")


def with_lora(graph, name, strength=1.0):
    lora = node("LoraLoader", model=None, clip=["clip", 0], lora_name=name, strength_model=0.0, strength_clip=strength)
    encodes = {
        key: node("CLIPTextEncode", clip=["lora", 1], text=graph[key]["inputs"]["text"]) for key in ("yes", "no")
    }
    return graph | {"lora": lora} | encodes


@pytest.mark.parametrize("name", ["anima", "sd3", "wan_fp8_scaled"])
def test_sixteen_prompts_evict_the_diffusion_model_once(new_comfy, name):
    with hosted.thin(name) as (kind, names):
        graphs = [job(loader(kind, names), text) for text in SIXTEEN]
        with on_a_small_gpu() as gpu:
            done = gpu.queue.run(*graphs)
        assert gpu.evictions == 1 and "Also encoded 16 upcoming prompts" in reports(done[0])
        assert_as_stock(done, graphs, kind, names)


@pytest.mark.parametrize("scene", ["one job", "a queue", "loras", "an enhancer", "enhancers"])
@pytest.mark.parametrize("name", ["lumina2", "sd3_l_t5"])
def test_the_switch_never_does_more_than_stock(new_comfy, name, scene):
    comfy_host.add_nodes(*EXTRAS)
    name = "z_image" if "enhancer" in scene and name != "lumina2" else name
    with hosted.thin(name) as (kind, names):
        clip, lora = hosted_kinds.stock_node(kind, names), kind_parity.write_lora(kind, hosted_kinds.stock(kind, names))
        texts = [job(clip, idea) for idea in (*IDEAS, IDEAS[0])]
        enhancers = [sampled(enhanced(clip, idea, seed), "yes") for seed, idea in enumerate(IDEAS)]
        graphs = {
            "one job": texts[:1],
            "a queue": texts,
            "loras": [
                with_lora(graph, lora, strength) for graph, strength in zip(texts, (1, 1, 0.5, 1, 1), strict=True)
            ],
            "an enhancer": enhancers[:1],
            "enhancers": [*enhancers, texts[0]],
        }[scene]
        with on_a_small_gpu() as stock:
            expected = stock.queue.run(*graphs)
        with hosted.switch_on(), on_a_small_gpu() as ours:
            done = ours.queue.run(*graphs)
    assert [one.error for one in done] == [None] * len(graphs)
    assert error([one.values for one in done], [one.values for one in expected]) <= LIMIT
    assert 0 < ours.moved <= stock.moved and ours.loads <= stock.loads and ours.evictions <= stock.evictions
    assert ours.tokens == stock.tokens and bool(ours.tokens) == ("enhancer" in scene)
    assert ours.moved < stock.moved or len(graphs) == 1


def test_the_running_job_waits_twice_its_own_call_and_then_for_the_prompt_that_has_started(new_comfy):
    with hosted.thin("anima") as (kind, names):
        graphs = [job(loader(kind, names), text) for text in SIXTEEN]
        with on_a_small_gpu(eviction_seconds=0) as gpu, kind_parity.empty_cache():
            gpu.queue.run(graphs[0])  # with the checks at first use
            prompt = gpu.queue.run(graphs[1])[0].seconds
        hosted.restart()
        with on_a_small_gpu(eviction_seconds=1.25 * prompt) as gpu:
            done = gpu.queue.run(*graphs)
    # A call that loads takes 2.25 prompts' time, so four further prompts end within twice that, and a fifth starts.
    assert "Also encoded 5 upcoming prompts" in reports(done[0]) and gpu.evictions == 3
    assert max(one.seconds for one in done) == pytest.approx(7.25 * prompt)


def test_the_executors_clean_up_runs_before_each_prompt(new_comfy):
    from triptych.host import compat

    with hosted.thin("anima") as (kind, names), on_a_small_gpu() as gpu:
        seen, run = [], compat.run_node
        with mock.patch.object(compat, "run_node", lambda *args: seen.append(gpu.clean_ups) or run(*args)):
            gpu.queue.run(*(job(loader(kind, names), idea) for idea in IDEAS))
    assert seen == [2, 3, 4, 5]  # the first is the executor's own, after the loader


@pytest.mark.parametrize("case", ["on a cpu", "streamed", "turned off", "not cached"])
def test_elsewhere_nothing_is_done_ahead(new_comfy, case):
    from triptych.host import compat

    with hosted.thin("anima") as (kind, names), mock.patch.object(compat, "run_node") as run, on_a_small_gpu() as gpu:
        options = {"on a cpu": {"device": "cpu", "weights": "stock"}, "streamed": {"weights": "streamed"}}.get(case, {})
        with (
            mock.patch.dict(os.environ, TRIPTYCH_ENCODE_AHEAD=str(int(case != "turned off"))),
            torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
            if case == "not cached"
            else nullcontext(),
        ):
            done = gpu.queue.run(*(job(loader(kind, names, **options), idea) for idea in IDEAS))
    assert not run.called and [one.error for one in done] == [None] * 4


def test_a_model_that_generates_in_its_encode_node_is_never_run_ahead(new_comfy):
    from triptych.host.prefetch.cheap_nodes import is_encoder

    comfy_host.add_nodes("nodes_ace", "nodes_minimax_music", *EXTRAS)
    assert is_encoder("TextEncodeAceStepAudio") and is_encoder("TextEncodeQwenImageEditPlus")
    assert not any(map(is_encoder, ("TextEncodeAceStepAudio1.5", "MiniMaxMusic3TextEncode", "TextGenerate")))


def test_the_size_that_sdxls_encode_node_is_told_is_no_picture(new_comfy):
    from triptych.host.prefetch.cheap_nodes import is_costly

    size = {"width": 4096, "height": 4096}
    assert is_costly("EmptyImage", size) and not is_costly("CLIPTextEncodeSDXL", size)


def test_small_pictures_are_worked_out_and_a_large_one_waits_for_its_job(new_comfy):
    import folder_paths
    from PIL import Image

    def edit(image):
        inputs = {"clip": ["clip", 0], "image1": ["image", 0], "prompt": "make it snow"}
        encode = node("TextEncodeQwenImageEditPlus", **inputs)
        return sampled({"clip": loader(kind, names), "image": image, "yes": encode}, "yes")

    comfy_host.add_nodes(*EXTRAS)
    with hosted.thin("qwen_image") as (kind, names):
        small = picture("small.png", 1)
        Image.new("RGB", (2100, 2100)).save(os.path.join(folder_paths.get_input_directory(), "large.png"))
        costly = [
            node("LoadImage", image="large.png"),
            node("EmptyImage", width=2200, height=2200, batch_size=1, color=9),
        ]
        graphs = [job(loader(kind, names), "a fox"), edit(small), *map(edit, costly)]
        with on_a_small_gpu(eviction_seconds=60) as gpu:
            done = gpu.queue.run(*graphs)
        assert ["encoded with an earlier prompt" in reports(one) for one in done[1:]] == [True, False, False]
        assert_as_stock(done, graphs, kind, names)


def test_lists_and_clip_skip_are_worked_out_and_another_packs_node_never_runs_early(new_comfy):
    import nodes

    comfy_host.add_nodes("nodes_toolkit", *EXTRAS)
    with hosted.thin("z_image") as (kind, names):
        clip, ran = loader(kind, names), []
        ideas = {idea: node("PrimitiveString", value=idea) for idea in IDEAS}
        listed = node("CreateList", **{f"inputs.input{number}": [idea, 0] for number, idea in enumerate(IDEAS)})
        skip = node("CLIPSetLastLayer", clip=["clip", 0], stop_at_clip_layer=-3)
        graphs = [
            job(clip, "a fox"),
            job(clip, ["list", 0], list=listed, **ideas),
            job(clip, "", skip=skip, yes=node("CLIPTextEncode", clip=["skip", 0], text="a fox")),
            job(clip, ["pack", 0], pack=node("Wildcard", text="a wild card")),
        ]

        def wildcard(text):
            ran.append(gpu.queue.server.prompt_queue.get_tasks_remaining())
            return (text,)

        with mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, Wildcard=pack_node(wildcard, ("STRING",), text="STRING")):
            with on_a_small_gpu() as gpu:
                done = gpu.queue.run(*graphs)
            assert gpu.evictions == 2 and ran == [1] and len(done[1].values["yes"]) == 4
            assert_as_stock(done, graphs, kind, names)


def test_a_lora_is_loaded_and_logged_only_by_its_own_job(new_comfy):
    import folder_paths

    with hosted.thin("sd15") as (kind, names):
        os.makedirs(folder := folder_paths.get_folder_paths("loras")[0], exist_ok=True)
        save_file({"lora_unet_x.lora_up.weight": torch.ones(2, 2)}, os.path.join(folder, "unet.safetensors"))
        graphs = [with_lora(job(loader(kind, names), idea), "unet.safetensors") for idea in IDEAS]
        with on_a_small_gpu() as gpu, mock.patch.object(logging, "warning") as warning:
            gpu.queue.run(*graphs)
    assert gpu.evictions == 1 and sum("not loaded" in call.args[0] for call in warning.call_args_list) == 1


def test_results_wait_for_their_jobs_with_no_cache_at_all_and_then_go(new_comfy):
    from triptych.engine.cache import CACHE

    off = {"TRIPTYCH_CACHE_DIR": "off", "TRIPTYCH_CACHE_RAM_MB": "0"}
    with hosted.thin("z_image") as (kind, names), on_a_small_gpu() as gpu, mock.patch.dict(os.environ, off):
        sizes, graphs = [], [job(loader(kind, names), idea) for idea in IDEAS]
        gpu.queue.run(*graphs, after_each=lambda: sizes.append(CACHE._prefetched.size))
        assert gpu.evictions == 1 and sizes == sorted(set(sizes), reverse=True) and sizes[-1] == 0, sizes
        with mock.patch("triptych.engine.cache.PREFETCH_CAP", 1):
            gpu.queue.run(*graphs)
        assert gpu.evictions == 5


def test_cancel_ends_the_queued_prompts_too(new_comfy):
    import nodes

    from triptych.host import compat

    with hosted.thin("z_image") as (kind, names):
        graphs, ran, run = [job(loader(kind, names), idea) for idea in IDEAS], [], compat.run_node

        def cancelling(*args):
            ran.append(gpu.queue.server.prompt_queue.get_tasks_remaining())
            result = run(*args)
            nodes.interrupt_processing(len(ran) == 2)
            return result

        with on_a_small_gpu() as gpu, mock.patch.object(compat, "run_node", cancelling):
            done = gpu.queue.run(*graphs)
        assert done[0].error == "interrupted" and ran.count(len(graphs)) == 2
        assert_as_stock(done[1:], graphs[1:], kind, names)
