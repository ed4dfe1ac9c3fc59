"""Seeded random graphs and queues through ComfyUI's real executor. Every job must equal stock's.

The cases are drawn so that every two values of any two factors meet in one of them, where they can.
"""

import os
import random
from contextlib import ExitStack, nullcontext
from itertools import combinations, product
from unittest import mock

import pytest
import torch

import comfy_host
import comfy_queue
import hosted_kinds
import kind_parity
import thin_checkpoints
from comfy_queue import node
from kind_parity import LIMIT, error
from support import hosted
from support.dynamic_vram import dynamic_vram
from support.queued import IDEAS, pack_node, sampled
from support.simulated import GIB

FACTORS = {
    "loader": ("switch", "checkpoint", "gguf pack", "Load CLIP", "one by one"),
    "weights": ("auto", "streamed", "stock"),
    "device": ("cpu", "gpu", "dynamic gpu"),
    "model": ("clip", "t5", "llm"),
    "prompts": (1, 2, 3, 4),
    "lora": (False, True),
    "pack": ("none", "wraps the encode", "writes", "keeps a view", "hooks a layer"),
    "event": ("none", "cancel", "restart"),
}
KINDS = {"clip": "sd15", "t5": "sd3_l_t5", "llm": "lumina2"}
OWN = {"clip": ("sd15", ("l",)), "t5": ("sd3", ("l", "t5")), "llm": ("z_image", ("qwen3",))}
TEXTS = (*IDEAS, "a (red:1.3) fox", "")


def is_possible(case):
    if case["loader"] == "one by one":  # these have no `weights`, and refuse changes to their layers
        return case["weights"] == "auto" and case["pack"] in ("none", "wraps the encode")
    if case["loader"] == "checkpoint" and case["model"] == "llm":  # there is no thin checkpoint of one
        return False
    return case["loader"] == "Load CLIP" or case["weights"] != "stock"  # the switch's setting has two values


def pairs_of(case):
    return set(combinations(case.items(), 2))


def all_pairs(seed):
    draw = random.Random(seed)
    possible = [
        case for values in product(*FACTORS.values()) if is_possible(case := dict(zip(FACTORS, values, strict=True)))
    ]
    draw.shuffle(possible)
    pairs, cases = [pairs_of(case) for case in possible], []
    uncovered = set().union(*pairs)
    while uncovered:
        best = max(range(len(possible)), key=lambda index: len(pairs[index] & uncovered))
        cases.append(possible[best])
        uncovered -= pairs[best]
    return cases


def wrap_the_encode(clip):
    name, encoder = next(
        one for one in clip.cond_stage_model.named_children() if hasattr(one[1], "encode_token_weights")
    )

    def doubled(tokens):
        hidden, *rest = type(encoder).encode_token_weights(encoder, tokens)
        return 2 * hidden, *rest

    clip.patcher.add_object_patch(f"{name}.encode_token_weights", doubled)


def change(clip, how, kept_views):
    clip = clip.clone()
    if how == "wraps the encode":
        wrap_the_encode(clip)
    elif how != "none":
        layer = [module for module in clip.cond_stage_model.modules() if isinstance(module, torch.nn.Linear)][2]
        if how == "writes":
            layer.weight.data[5].fill_(0.5)
        elif how == "keeps a view":
            kept_views.append(layer.weight[5])
        else:
            layer.register_forward_hook(lambda module, inputs, out: -out)
    return (clip,)


def loaders(case, shallow, stack):
    """Gives our loader's nodes and stock's, of which the last is called `clip`, and stock's CLIP."""
    import nodes

    if case["loader"] == "one by one":
        target, keys = OWN[case["model"]]
        names, parts = (
            [shallow.name(key) for key in keys],
            [{"l": "clip_l", "t5": "t5"}.get(key, "llm") for key in keys],
        )
        nodes.NODE_CLASS_MAPPINGS["Shallow"] = pack_node(lambda: (comfy_host.stock_clip(target, *names),), ("CLIP",))
        ours = {part: node("TriptychLoadEncoder", name=name) for part, name in zip(parts, names, strict=True)}
        ours["clip"] = node("TriptychCombine", target=target, **{part: [part, 0] for part in parts})
        return ours, {"clip": node("Shallow")}, comfy_host.stock_clip(target, *names)
    name = "sd3" if (case["loader"], case["model"]) == ("checkpoint", "t5") else KINDS[case["model"]]
    kind, names = stack.enter_context(hosted.thin(name))
    stocks, clip = hosted_kinds.stock_node(kind, names), hosted_kinds.stock(kind, names)
    if case["loader"] == "checkpoint":
        stocks = node("CheckpointLoaderSimple", ckpt_name=thin_checkpoints.write(name))
        stack.callback((shallow.folder("checkpoints") / stocks["inputs"]["ckpt_name"]).unlink)
    ours = stocks
    if case["loader"] == "Load CLIP":
        files = dict(zip(("clip_name", "clip_name2"), names, strict=False))
        ours = node("TriptychLoadCLIP", type=kind.type, weights=case["weights"], **files)
    elif case["loader"] == "gguf pack":  # it lists safetensors files too, and its own code must not run
        ours = node(f"{stocks['class_type']}GGUF", **stocks["inputs"])
        nodes.NODE_CLASS_MAPPINGS[ours["class_type"]] = pack_node(
            None, ("CLIP",), **dict.fromkeys(ours["inputs"], "STRING")
        )
    return {"clip": ours}, {"clip": stocks}, clip


def random_job(case, draw, lora):
    """A graph that lacks only its loader."""
    graph = {"changed": node("Change", clip=["clip", int(case["loader"] == "checkpoint")], how=case["pack"])}
    clip = ["changed", 0]
    if case["lora"]:
        strengths = {"strength_model": 0, "strength_clip": draw.choice((0.5, 1.0))}
        graph["lora"], clip = node("LoraLoader", model=None, clip=clip, lora_name=lora, **strengths), ["lora", 1]
    if case["model"] != "llm" and draw.random() < 0.3:
        graph["skip"], clip = node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2), ["skip", 0]
    texts = draw.sample(TEXTS, case["prompts"])
    encodes = {f"prompt {n}": node("CLIPTextEncode", clip=clip, text=text) for n, text in enumerate(texts)}
    return sampled(graph | encodes, *encodes)


def on(device):
    if device == "cpu":
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(hosted.simulated_gpu([8 * GIB]) if device == "gpu" else dynamic_vram([8 * GIB]))
    stack.enter_context(mock.patch("comfy_aimdo.model_vbar.vbars_reset_watermark_limits"))
    return stack


def run_queues(device, queues, cancel_at=None):
    """Each queue gets a new executor and empty RAM, as after a restart. The run is cancelled at its nth matmul."""
    import nodes

    class Cancelling(torch.overrides.TorchFunctionMode):
        matmuls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "mm", "_linear_pointwise"):  # the last is oneDNN's, used on AMD
                self.matmuls += 1
                if self.matmuls == cancel_at:
                    nodes.interrupt_processing()
            return function(*args, **kwargs or {})

    done = []
    for graphs in queues:
        hosted.restart()
        with on(device), comfy_queue.queue() as queue, Cancelling() if cancel_at else nullcontext():
            done += queue.run(*graphs)
    return done


@pytest.mark.parametrize(
    ("seed", "case"), [pytest.param(*one, id="-".join(map(str, one[1].values()))) for one in enumerate(all_pairs(0))]
)
def test_every_job_equals_stocks(new_comfy, shallow, seed, case):
    import comfy.model_management as management
    import nodes

    draw, views = random.Random(seed), []
    packs = {
        "Change": pack_node(lambda clip, how: change(clip, how, views), ("CLIP",), clip="CLIP", how="STRING"),
        "Sample": pack_node(lambda **_: (management.unload_all_models(),), ("INT",), positive="*", negative="*"),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, packs))
        ours, stocks, clip = loaders(case, shallow, stack)
        lora = kind_parity.write_lora(hosted_kinds.KINDS[KINDS[case["model"]]], clip)
        jobs = [random_job(case, draw, lora) for _ in range(3)]
        queues = [jobs[:2], jobs] if case["event"] == "restart" else [jobs]
        # Stock rounds a patched weight by where it lies. Streamed weights are rounded as stock's are on a CPU.
        is_streamed = case["weights"] == "streamed" or case["loader"] == "one by one"
        expected = run_queues(
            "cpu" if is_streamed else case["device"], [[job | stocks for job in one] for one in queues]
        )

        variables = {"TRIPTYCH_REPLACE_GGUF_LOADERS": "1", "TRIPTYCH_STREAM_WEIGHTS": str(int(is_streamed))}
        with mock.patch.dict(os.environ, variables), hosted.switch_on():
            cancel_at = draw.randrange(2, 9) if case["event"] == "cancel" else None
            done = run_queues(case["device"], [[job | ours for job in one] for one in queues], cancel_at)
    assert [job.error for job in done] == ["interrupted" if cancel_at else None] + [None] * (len(done) - 1)
    for job, stocks_job in zip(done, expected, strict=True):
        if job.error is None:
            assert error(job.values, stocks_job.values) <= LIMIT
            assert job.messages["prompt 0"]["report"]  # so it was Triptych that ran
