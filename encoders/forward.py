"""One pass over an encoder's weights, for any number of sequences, and no further than the output needs."""

from collections.abc import Callable

import torch

from ..configs.architectures import Architecture
from .batch import Batch, Job, Outputs, Tap
from .clip import Clip
from .decoder import Decoder
from .layers import Model
from .steering import Steering
from .t5 import T5
from .weights import Weights

MODELS: dict[str, type[Model]] = {"clip": Clip, "t5": T5, "llama": Decoder, "falcon": Decoder}


def forward(
    architecture: Architecture,
    weights: Weights,
    jobs: list[Job],
    tap: Tap,
    steering: Steering,
    tick: Callable[[int, int], None],
) -> tuple[list[Outputs], dict[str, torch.Tensor]]:
    """Each job's outputs, and a sum for each stage that is finite if the stage is. Both are still on the device."""
    batch = Batch(jobs, weights.device)
    model = MODELS[architecture.family](architecture, weights, batch, tap)
    depth = architecture.depth if tap.pooled else tap.blocks or 0
    x = model.embed()
    sums = {"its embeddings": x.sum()}
    states = [x] if tap.blocks == 0 else []
    narrowed = False
    for n in range(depth):
        tick(n, depth)
        if isinstance(model, Clip) and n + 1 == depth != tap.blocks and n not in steering.normed:
            x, narrowed = model.block(n, x, pooled_only=True), True
        else:
            x = model.block(n, x)
        x = steering.apply(n, x, batch)
        sums[f"block {n}"] = x.square().sum(1).amax()  # what the next norm takes, so its overflow shows too
        if tap.every or n + 1 == tap.blocks:
            states.append(x.cpu() if tap.every and n + 1 < depth else x)
    tick(depth, depth)

    outputs: list[Outputs] = [{} for _ in jobs]
    if states:
        if tap.norm:
            states[-1] = model.norm(states[-1], model.final_norm)
            sums["its final norm"] = states[-1].sum()
        hidden = torch.stack([state.cpu() for state in states]) if tap.every else states[0]
        for output, span in zip(outputs, batch.spans, strict=True):
            output["hidden"] = hidden[..., span, :]
    if isinstance(model, Clip) and tap.pooled:
        pooled = model.pool(x if narrowed else x[model.pooled_rows])
        sums["its pooled vector"] = pooled.sum()
        for output, vector in zip(outputs, pooled, strict=True):
            output["pooled"] = vector
    if isinstance(model, Decoder):
        for output, job in zip(outputs, jobs, strict=True):
            if job.shared:
                output["past"] = torch.stack(model.pasts[job])
    return outputs, sums
