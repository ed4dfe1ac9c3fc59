"""What a pass over the weights is asked for. Its sequences lie end to end, so none is padded to another's length."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

Outputs = dict[str, torch.Tensor]  # hidden, pooled, and past for a shared prefix


@dataclass(frozen=True, eq=False)
class TokenSequence:
    tokens: tuple[int | torch.Tensor, ...]  # a tensor stands in for a token's embedding
    mask: tuple[bool, ...] | None = None  # which rows others may attend to; None is all
    pool: int = 0  # the row of the pooled vector
    shared: bool = False  # a prefix, whose keys and values are returned as `past`
    past: "torch.Tensor | TokenSequence | None" = None  # a prefix's [blocks, 2, key heads, rows, head size], or its job

    @property
    def offset(self) -> int:
        """The position of the first token."""
        if self.past is None:
            return 0
        return len(self.past.tokens) if isinstance(self.past, TokenSequence) else self.past.shape[3]


@dataclass(frozen=True)
class OutputSpec:
    """Where the output is taken."""

    blocks: int | None  # after this many blocks; None wants only the pooled vector
    norm: bool = True
    every: bool = False  # the output of each of those blocks, [blocks, rows, width], with `norm` only for the last
    pooled: str | None = None  # plain or projected
    rope_scaling: bool = True
    joined: tuple[int, ...] = ()  # the outputs after each of these many blocks, side by side; the last is `blocks`


class Batch:
    def __init__(self, jobs: list[TokenSequence], device: torch.device) -> None:
        self.jobs = jobs
        self.spans = [slice(*span) for span in pairwise(accumulate((len(job.tokens) for job in jobs), initial=0))]
        self.masks = [None if job.mask is None else torch.tensor(job.mask, device=device) for job in jobs]
        self.positions = [job.offset + index for job in jobs for index in range(len(job.tokens))]
