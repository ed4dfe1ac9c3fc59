"""How much time Triptych Prompt Weights adds to a sampler step, on models with random weights.

COMFY/.venv/bin/python benchmarks/prompt_weights_speed.py COMFY FOLDER

Each model has its family's real width, but few blocks, so the node's work for each step weighs more than it really
does. A shared processor's speed varies by more than the node adds. So beside the ratio of whole steps, the time that
passes in the node's own code is measured directly. FOLDER gets thin encoder files.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_kinds
import tiny_diffusion
from comfy_host import run

PLAIN = "a red fox asleep under an old oak in deep snow, soft morning light, blurry"
WEIGHTED = "a (red:1.5) fox asleep under an old oak in (deep snow:1.3), soft morning light, (blurry:-1)"
# The changes to each tiny model, and the latent: of 256 x 256 pixels, and for Wan 5 frames.
CASES = {
    "z_image": (
        {
            "dim": 3840,
            "n_heads": 30,
            "n_kv_heads": 30,
            "axes_dims": [32, 48, 48],
            "n_refiner_layers": 0,
            "ffn_dim_multiplier": 8 / 3,
        },
        (16, 32, 32),
    ),
    "wan": ({"dim": 1536, "ffn_dim": 8960, "num_heads": 12}, (16, 2, 32, 32)),
}
ROUNDS, STEPS = 9, 2


def seconds_per_step(model, prompt, latent):
    settings = {"seed": 0, "steps": STEPS, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    started = time.process_time()
    run("KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, **settings)
    return (time.process_time() - started) / STEPS


class Timed:
    """Stands for a function, or for one of ComfyUI's executors, and takes its time off a total."""

    def __init__(self, function, total):
        self._function, self._total = function, total

    def __getattr__(self, name):
        return getattr(self._function, name)

    def __call__(self, *args, **kwargs):
        self._total[0] += time.process_time()
        result = self._function(*args, **kwargs)
        self._total[0] -= time.process_time()
        return result


def own_seconds_per_step(method, model, clip, latent):
    """Return the time in the node's wrappers and its override, without that of the code which they call on."""
    from triptych.host.prompt_weights import attention, sampling

    total = [0.0]

    def timed(wrapper, place):
        def call(*args, **kwargs):
            args = [Timed(one, total) if index == place else one for index, one in enumerate(args)]
            total[0] -= time.process_time()
            result = wrapper(*args, **kwargs)
            total[0] += time.process_time()
            return result

        return call

    wrappers = [(sampling, "_sample", 1), (sampling, "_step", 0)]
    wrappers += [(sampling._Passes, "__call__", 1), (attention.WeightedAttention, "__call__", 1)]
    with ExitStack() as stack:
        for owner, name, place in wrappers:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), place)))
        model, clip = run("TriptychPromptWeights", model=model, clip=clip, method=method)
        seconds_per_step(model, run("CLIPTextEncode", clip=clip, text=WEIGHTED)[0], latent)
    return total[0] / STEPS


def measure(name, sizes, shape):
    tiny = tiny_diffusion.MODELS[name]
    kind, latent = hosted_kinds.KINDS[tiny.encoder], tiny_diffusion.empty_latent([shape])
    with hosted_kinds.thin(kind) as names, torch.inference_mode():
        model = tiny_diffusion.random_model(replace(tiny, sizes=tiny.sizes | sizes))
        clip = hosted_kinds.stock(kind, names)
        graphs = {"plain": (model, run("CLIPTextEncode", clip=clip, text=PLAIN)[0])}
        for method in ("values",) if name == "wan" else ("values", "bias"):
            ours, our_clip = run("TriptychPromptWeights", model=model, clip=clip, method=method)
            graphs[method] = ours, run("CLIPTextEncode", clip=our_clip, text=WEIGHTED)[0]
        rounds = [{key: seconds_per_step(*graph, latent) for key, graph in graphs.items()} for _ in range(ROUNDS)]
        step = statistics.median(one["plain"] for one in rounds)
        for method in list(graphs)[1:]:
            low, middle, high = statistics.quantiles(one[method] / one["plain"] for one in rounds)
            own = own_seconds_per_step(method, model, clip, latent)
            print(f"{name}, {method}: a plain step takes {step * 1000:.0f} ms")
            print(f"    with weights: {middle:.3f} times as long (quartiles {low:.3f} and {high:.3f})")
            print(f"    in the node's own code: {own * 1000:.1f} ms, which is {own / step:.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    hosted_kinds.start(arguments.comfy, arguments.folder)
    comfy_host.import_pack()
    for name, case in CASES.items():
        measure(name, *case)
