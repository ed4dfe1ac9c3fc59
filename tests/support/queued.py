"""Graphs for ComfyUI's real executor, and a simulated GPU that is too small for an encoder and a diffusion model."""

import os
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import comfy_queue
import hosted_kinds
from comfy_queue import kept, node
from kind_parity import LIMIT, error
from support.dynamic_vram import Pages, dynamic_vram
from support.simulated import GIB

IDEAS = ["a red fox", "two grey cats in the rain", "an old boat at night, oil on linen", "snow"]
EXTRAS = ("nodes_primitive", "nodes_logic", "nodes_string", "nodes_textgen", "nodes_qwen", "nodes_mage")


def loader(kind, names, **options):
    files = dict(zip(("clip_name", "clip_name2", "clip_name3"), names, strict=False))
    return node("TriptychLoadCLIP", type=kind.type, **files, **options)


def both(clip, text, negative="blurry"):
    texts = {"yes": text, "no": negative}
    encodes = {name: node("CLIPTextEncode", clip=["clip", 0], text=text) for name, text in texts.items()}
    return kept({"clip": clip, **encodes}, *texts)


def reports(job):
    return " ".join(line for message in job.messages.values() for line in message.get("report", ()))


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


def pack_node(function, returns, **inputs):
    """A node class of another pack's."""
    declared = {"required": {name: (kind,) for name, kind in inputs.items()}}
    members = {"INPUT_TYPES": classmethod(lambda cls: declared), "RETURN_TYPES": returns, "FUNCTION": "run"}
    return type("PackNode", (), {**members, "run": lambda self, **given: function(**given)})


def sampled(graph, *names):
    """The graph, with a sampler behind these nodes that takes the whole GPU."""
    sampler = node("Sample", positive=[names[0], 0], negative=[names[-1], 0])
    return kept(graph | {"sampler": sampler}, *names, "sampler")


def assert_as_stock(done, graphs, kind, names):
    """Against the same graphs with stock's loader, one by one."""
    hosted_kinds.add_loader(kind)
    with on_a_small_gpu() as gpu:
        expected = gpu.queue.one_by_one(*(graph | {"clip": hosted_kinds.stock_node(kind, names)} for graph in graphs))
    for ours, stocks in zip(done, expected, strict=True):
        assert (ours.error, stocks.error) == (None, None)
        assert error(ours.values, stocks.values) <= LIMIT


@dataclass
class Gpu:
    """What has happened on it. Time passes only when the sampler is evicted, and in matmuls."""

    queue: comfy_queue.Queue = None
    now: float = 0.0
    evictions: int = 0
    loads: int = 0  # calls of ComfyUI's load_models_gpu
    moved: int = 0  # bytes of weights, by ComfyUI and by streaming
    tokens: int = 0  # that were generated
    clean_ups: int = 0
    has_the_sampler: bool = True


@contextmanager
def on_a_small_gpu(eviction_seconds=3.0, matmul_seconds=5e-4):
    import comfy.model_management as management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar
    import nodes

    from triptych.engine import selfcheck
    from triptych.engine.transfer import Feed
    from triptych.host.prefetch import queued

    gpu, load, send = Gpu(), management.load_models_gpu, Feed.send

    def sample(positive, negative):
        management.unload_all_models()
        gpu.has_the_sampler = True
        return (0,)

    def counted_load(*args, **kwargs):
        before = Pages.moved
        load(*args, **kwargs)
        gpu.loads, gpu.moved = gpu.loads + 1, gpu.moved + Pages.moved - before
        if gpu.has_the_sampler:
            gpu.evictions, gpu.now, gpu.has_the_sampler = gpu.evictions + 1, gpu.now + eviction_seconds, False

    def counted_send(feed, raw):
        gpu.moved += raw.nbytes * (feed.device.index is not None)
        return send(feed, raw)

    def clean_up():
        gpu.clean_ups += 1

    class Work(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                gpu.now += matmul_seconds
                gpu.tokens += len(args[1]) > 100_000  # the logits of one step
            return function(*args, **kwargs or {})

    sampler = pack_node(sample, ("INT",), positive="*", negative="*")
    with ExitStack() as stack:
        stack.enter_context(dynamic_vram([GIB]))
        selfcheck.is_sound(management.text_encoder_device())  # once in a process, on a few kilobytes
        gpu.queue = stack.enter_context(comfy_queue.queue())
        for owner, name, value in (
            (management, "load_models_gpu", counted_load),
            (Feed, "send", counted_send),
            (time, "perf_counter", lambda: gpu.now),
            (comfy.model_prefetch, "cleanup_prefetch_queues", clean_up),
            (comfy_aimdo.model_vbar, "vbars_reset_watermark_limits", lambda: None),
            (queued, "_has_run", set()),  # this queue's executor has run nothing yet
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, Sample=sampler))
        stack.enter_context(Work())
        yield gpu
