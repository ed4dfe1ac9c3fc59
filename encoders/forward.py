"""One pass over an encoder's weights, for any number of sequences, and no further than the output needs."""

from collections.abc import Callable
from typing import Protocol

import torch

from ..engine.linear import Weights
from .architecture import Architecture
from .batch import Batch, Outputs, OutputSpec, TokenSequence
from .models.layers import Model


class BlockHook(Protocol):
    """Something that changes blocks' outputs, as sliders do."""

    def mixes_rows(self, n: int) -> bool:
        """Whether its change to a row of block n depends on the other rows."""

    def apply(self, n: int, x: torch.Tensor, batch: Batch) -> torch.Tensor: ...


def _widened(state: torch.Tensor, width: int) -> torch.Tensor:
    """Add columns of zeros, where the output is wider than the blocks, as DistillT5's is."""
    return state if state.shape[-1] == width else torch.nn.functional.pad(state, (0, width - state.shape[-1]))


def _hidden(model: Model, states: list[torch.Tensor]) -> torch.Tensor:
    spec = model.spec
    if spec.norm:
        states[-1] = model.norm(states[-1], model.final_norm)
        model.weights.watch("its final norm", states[-1].sum())
    if spec.every:
        return torch.stack([_widened(state.cpu(), states[-1].shape[-1]) for state in states])
    return torch.cat(states, -1) if spec.joined else states[0]


def forward(
    architecture: Architecture,
    weights: Weights,
    jobs: list[TokenSequence],
    spec: OutputSpec,
    steering: BlockHook,
    tick: Callable[[int, int], None],
) -> list[Outputs]:
    """Each job's outputs, still on the device."""
    batch = Batch(jobs, weights.device)
    model = architecture.family.model(architecture, weights, batch, spec)
    depth = architecture.depth if spec.pooled else spec.blocks or 0
    # The last block may serve only the pooled vector. It then runs for the pooled rows alone.
    narrowed = spec.pooled is not None and spec.blocks != depth and not steering.mixes_rows(depth - 1)
    x = model.embed()
    weights.watch("its embeddings", x.sum())
    states = [x] if spec.blocks == 0 else []
    for n in range(depth):
        tick(n, depth)
        is_last = n == depth - 1
        x = model.pooled_block(n, x) if is_last and narrowed else model.block(n, x)
        x = steering.apply(n, x, batch)
        weights.watch(f"block {n}", x.square().sum(1).amax())  # what the next norm takes, so its overflow shows too
        if spec.every and n + 1 < (spec.blocks or 0):
            states.append(x.cpu())
        elif n + 1 in (spec.blocks, *spec.joined):
            states.append(x)
    tick(depth, depth)

    outputs = [model.other_outputs(job) for job in jobs]
    if states:
        hidden = _hidden(model, states)
        for output, span in zip(outputs, batch.spans, strict=True):
            output["hidden"] = hidden[..., span, :]
    if spec.pooled:
        pooled = model.pool(x, narrowed)
        weights.watch("its pooled vector", pooled.sum())
        for output, vector in zip(outputs, pooled, strict=True):
            output["pooled"] = vector
    return outputs
