"""The maths that the architectures share. Activations are float32 [rows, width]."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...engine.linear import Weights
from ..architecture import Architecture
from ..batch import Batch, Outputs, OutputSpec, TokenSequence


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u), which the CPU computes several times as fast."""
    return (x * x).mul_(0.044715).add_(1).mul_(x).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_().mul_(x)


ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": _gelu_tanh,
    "quick_gelu": lambda x: (1.702 * x).sigmoid_().mul_(x),
}
_SCORES = 1 << 23  # attention scores held at once, so that a long prompt needs no more memory for them


class Model:
    """One pass of one architecture."""

    final_norm: str

    def __init__(self, architecture: Architecture, weights: Weights, batch: Batch, spec: OutputSpec) -> None:
        self.architecture, self.weights, self.batch, self.spec = architecture, weights, batch, spec
        self.linear = weights.linear

    def activation(self, x: torch.Tensor) -> torch.Tensor:
        return ACTIVATIONS[self.architecture.activation](x)

    def embed(self) -> torch.Tensor:
        tokens = [token for job in self.batch.jobs for token in job.tokens]
        x = self.weights.rows(self.architecture.embeddings, [t if isinstance(t, int) else 0 for t in tokens])
        for row, token in enumerate(tokens):
            if not isinstance(token, int):
                x[row] = token.to(x)
        return x

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def pooled_block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        """For a family with a pooled vector: block n's output in the pooled rows alone."""
        raise NotImplementedError

    def pool(self, x: torch.Tensor, narrowed: bool) -> torch.Tensor:
        """For such a family: each job's pooled vector, from `block`'s output or, if `narrowed`, `pooled_block`'s."""
        raise NotImplementedError

    def other_outputs(self, job: TokenSequence) -> Outputs:
        return {}

    def norm(self, x: torch.Tensor, stem: str) -> torch.Tensor:
        gain, eps = self.weights.tensor(f"{stem}.weight"), self.architecture.eps
        if self.architecture.parameters[f"{stem}.weight"].role == "rms":
            return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).mul_(gain)
        return F.layer_norm(x, gain.shape, gain, self.weights.tensor(f"{stem}.bias"), eps)

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        """[rows, heads * size] -> [heads, rows, size]"""
        return x.unflatten(1, (-1, self.architecture.head_size)).transpose(0, 1)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor | None,
    first: int | None = None,
    bias: Callable[[int, int, int], torch.Tensor] | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """One sequence: [heads, rows, size] each -> [rows, heads * size].

    With `first`, the position of the first query, it is causal. `bias` takes the start and stop of some queries and
    the number of keys.
    """
    if len(k) != len(q):
        k, v = (shared.repeat_interleave(len(q) // len(k), 0) for shared in (k, v))
    q, k, v = (tensor.contiguous()[None] for tensor in (q, k, v))
    _, heads, rows, _ = q.shape
    keys = torch.arange(k.shape[2], device=q.device)
    step, pieces = max(1, _SCORES // heads // len(keys)), []
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        added = q.new_zeros(1, stop - start, len(keys)) if bias is None else bias(start, stop, len(keys))
        if visible is not None:  # finite, so that a row with nothing to see gives no NaN
            added = added.masked_fill(~visible, torch.finfo(q.dtype).min / 4)
        if first is not None:
            added = added.masked_fill(keys > keys[first + start : first + stop, None], -torch.inf)
        pieces.append(F.scaled_dot_product_attention(q[:, :, start:stop], k, v, added[None], scale=scale)[0])
    return torch.cat(pieces, 1).transpose(0, 1).flatten(1)
