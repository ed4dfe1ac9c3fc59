"""Make a slider from contrasting prompts."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..atomic import refuse_existing
from ..encoders.batch import OutputSpec, TokenSequence
from ..encoders.encoder import Encoder, Source
from ..engine.runtime import Runtime
from ..errors import TriptychError, quoted
from . import files
from .files import Directions

# Each phrase is tried on all of these, so that what the subjects bring cancels out.
SUBJECTS = (
    "a photo of a city street",
    "a portrait of a woman",
    "a dog in a park",
    "a mountain landscape",
    "a painting of a harbour",
    "an old man reading a book",
    "a kitchen with a wooden table",
    "a car on a country road",
)
MAX_PHRASES = 64
_ROWS_PER_PASS = 384  # every block's output is held for each


def _jobs(encoder: Encoder, phrases: str | Sequence[str], side: str) -> list[TokenSequence]:
    lines = [line.strip() for line in (phrases.splitlines() if isinstance(phrases, str) else phrases) if line.strip()]
    if not 0 < len(lines) <= MAX_PHRASES:
        raise TriptychError(f'A slider needs 1 to {MAX_PHRASES} "{side}" prompts, one to a line; found {len(lines)}.')
    limit, jobs = encoder.architecture.positions or _ROWS_PER_PASS, []
    for line in lines:
        for subject in SUBJECTS:
            ids = encoder.tokenize(line.replace("{}", subject) if "{}" in line else f"{subject} {line}")
            if len(ids) > limit:
                raise TriptychError(f"{quoted(line)} is past the limit of {limit} tokens for a slider. Shorten it.")
            jobs.append(TokenSequence(tuple(ids)))
    return jobs


def _means(encoder: Encoder, jobs: list[TokenSequence], runtime: Runtime) -> torch.Tensor:
    """[jobs, blocks, width]. The end token and a causal model's first are left out.

    Their values are huge, and do not depend on the prompt.
    """
    first_word = 1 if encoder.architecture.family.causal else 0
    after_last_word = None if encoder.vocabulary.end is None else -1
    words = slice(first_word, after_last_word)
    spec, means = OutputSpec(encoder.architecture.depth, norm=False, every=True), []
    step = max(1, _ROWS_PER_PASS // max(len(job.tokens) for job in jobs))
    for start in range(0, len(jobs), step):
        outputs, _ = encoder.run(jobs[start : start + step], spec, *encoder.resolve(runtime), runtime)
        means += [output["hidden"][:, words].mean(1) for output in outputs]
    return torch.stack(means)


def _same(path: Path, directions: Directions) -> bool:
    try:
        held = files.read(path)
    except TriptychError:
        return False
    return held.keys() == directions.keys() and all(torch.equal(held[n], directions[n]) for n in held)


def make_slider(
    encoder: Encoder,
    toward: str | Sequence[str],
    away: str | Sequence[str],
    destination: Source,
    overwrite: bool = False,
    runtime: Runtime | None = None,
) -> Path:
    """Save the control vector that, at weight 1, moves a prompt as far as `toward` lies from `away`."""
    path = Path(destination)
    if path.suffix.lower() != ".gguf":
        raise TriptychError(f"A slider is a GGUF file, so {quoted(path.name)} must end in .gguf.")
    if encoder.architecture.depth < 2:
        raise TriptychError(f"{encoder.name} has one block, and a slider acts from the second on.")
    encoder.checkpoint.verify()
    plus, minus = _jobs(encoder, toward, "toward"), _jobs(encoder, away, "away")
    if sorted(job.tokens for job in plus) == sorted(job.tokens for job in minus):
        raise TriptychError(f"{encoder.name} reads both sides of the slider alike. Give contrasting prompts.")
    means = _means(encoder, plus + minus, runtime or Runtime())
    gap = means[: len(plus)].mean(0) - means[len(plus) :].mean(0)
    # The residual stream carries each addition onward, so a block gets only what the gap grows by across it.
    # The format has no direction.0, so block 1 also gets block 0's share.
    directions = {1: gap[1]} | {n: gap[n] - gap[n - 1] for n in range(2, len(gap))}
    if not _same(path, directions):  # running a workflow again is no overwrite
        refuse_existing(path, overwrite)
        files.write(path, directions, encoder.architecture.kind)
    return path
