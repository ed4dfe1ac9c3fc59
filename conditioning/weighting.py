"""One encoder's output for a prompt: its chunks' raw outputs, weighted and joined."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..encoders.batch import Outputs, OutputSpec, TokenSequence
from ..engine.runtime import Runtime
from ..engine.stats import CallStats
from .bound import BoundEncoder, Pairs
from .shortcuts import raw_outputs

WEIGHTINGS = ("comfy", "a1111", "a1111_no_norm")
_MAX_DRIFT = 1.5  # of the factor that restores a mean, from the one that the weights alone would need
_UNSTABLE_MEAN = (
    "The a1111 weighting restores the output's mean, which is near zero for this prompt, so it flipped, inflated or "
    "shrank the whole result. Set weighting to a1111_no_norm or comfy."
)


@dataclass(frozen=True)
class EncoderOutput:
    hidden: torch.Tensor | None  # [1, rows, width], or [1, blocks, rows, width]
    pooled: torch.Tensor | None  # [1, width]
    mask: torch.Tensor | None  # [1, rows]
    notices: tuple[str, ...] = ()


def _jobs(
    bound: BoundEncoder, chunks: Sequence[Pairs], spec: OutputSpec, weighting: str
) -> list[tuple[TokenSequence, TokenSequence | None]]:
    """Each chunk's job, and that of its baseline if it needs one."""
    if not chunks:
        return [(bound.empty(bound.slot.chunk or 0 if bound.slot.fill_chunks else 0), None)]
    if spec.blocks is None:  # the pooled vector is the first chunk's, and is never weighted
        return [(bound.job(chunks[0]), None)]
    weighted = [weighting == "comfy" and any(pair[1] != 1.0 for pair in chunk) for chunk in chunks]
    return [(bound.job(c), bound.empty(len(c)) if w else None) for c, w in zip(chunks, weighted, strict=True)]


def _scale(hidden: torch.Tensor, chunk: Pairs, restores_mean: bool) -> bool:
    """A1111's weighting of one chunk, in place. Returns whether restoring the mean has distorted it."""
    weights = torch.tensor([float(pair[1]) for pair in chunk], dtype=torch.float32)
    before = float(hidden.mean(dtype=torch.float64))
    hidden *= weights[:, None]
    after = float(hidden.mean(dtype=torch.float64))
    if not restores_mean or after == 0:
        return False
    hidden *= before / after
    return not 1 / _MAX_DRIFT < before / after * float(weights.abs().mean()) < _MAX_DRIFT


def _joined(
    chunks: Sequence[Pairs],
    jobs: list[tuple[TokenSequence, TokenSequence | None]],
    outputs: dict[TokenSequence, Outputs],
    weighting: str,
) -> EncoderOutput:
    first = outputs[jobs[0][0]]
    pooled = first["pooled"][None].clone() if "pooled" in first else None
    if "hidden" not in first:
        return EncoderOutput(None, pooled, None)
    for chunk, (job, baseline) in zip(chunks, jobs, strict=False):
        if baseline is not None:
            rows = [row for row, pair in enumerate(chunk) if pair[1] != 1.0]
            z, empty = outputs[job]["hidden"], outputs[baseline]["hidden"][..., rows, :]
            weights = torch.tensor([float(chunk[row][1]) for row in rows], dtype=torch.float32)[:, None]
            z[..., rows, :] = (z[..., rows, :] - empty) * weights + empty
    hidden = torch.cat([outputs[job]["hidden"] for job, _ in jobs], -2)[None]
    notices: tuple[str, ...] = ()
    if weighting != "comfy" and chunks:
        for chunk, own_rows in zip(chunks, hidden.split([len(chunk) for chunk in chunks], -2), strict=True):
            if _scale(own_rows, chunk, restores_mean=weighting == "a1111"):
                notices = (_UNSTABLE_MEAN,)
    mask = [seen for job, _ in jobs for seen in job.mask or [True] * len(job.tokens)]
    return EncoderOutput(hidden, pooled, torch.tensor([mask], dtype=torch.int64), notices)


def encode_prompts(
    bound: BoundEncoder, prompts: Sequence[Sequence[Pairs]], spec: OutputSpec, weighting: str, runtime: Runtime
) -> tuple[list[EncoderOutput], CallStats]:
    """All chunks of all these prompts, with their baselines, share one pass over the weights."""
    if not bound.slot.applies_weights:
        prompts = [[[(pair[0], 1.0) for pair in chunk] for chunk in chunks] for chunks in prompts]
    all_jobs = [_jobs(bound, chunks, spec, weighting) for chunks in prompts]
    jobs = [job for pairs in all_jobs for pair in pairs for job in pair if job is not None]
    raw, stats = raw_outputs(bound, jobs, spec, runtime)
    outputs = dict(zip(jobs, raw, strict=True))
    return [_joined(chunks, pairs, outputs, weighting) for chunks, pairs in zip(prompts, all_jobs, strict=True)], stats
