"""Make a slider from contrasting prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..atomic import refuse_existing
from ..encoders.batch import OutputSpec, TokenSequence
from ..encoders.encoder import Encoder, Source
from ..engine.runtime import Runtime
from ..errors import TriptychError, quoted
from . import files
from .files import Directions
from .steering import Slider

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


@dataclass(frozen=True)
class Probe:
    """What making a slider needs of an encoder, whoever runs it."""

    name: str
    kind: str  # the file's hint at its model
    limit: int  # of tokens at once; 0 is none
    is_causal: bool
    has_end_token: bool
    tokenize: Callable[[str], list[int]]
    run: Callable[[list[list[int]]], list[torch.Tensor]]  # gives each sequence's [blocks, rows, width], with no norm


def probe_of(encoder: Encoder, runtime: Runtime) -> Probe:
    """Return the probe of an encoder with all its changes. It stops at the encoder's layer."""
    architecture, spec = encoder.architecture, OutputSpec(encoder.output_spec().blocks, norm=False, every=True)

    def run(sequences: list[list[int]]) -> list[torch.Tensor]:
        outputs = encoder.run_alone([TokenSequence(tuple(ids)) for ids in sequences], spec, runtime)
        return [output["hidden"] for output in outputs]

    shape = architecture.positions, architecture.family.causal, encoder.vocabulary.end is not None
    return Probe(encoder.name, architecture.kind, *shape, encoder.tokenize, run)


def _sequences(probe: Probe, phrases: str | Sequence[str], side: str) -> Iterator[list[int]]:
    lines = [line.strip() for line in (phrases.splitlines() if isinstance(phrases, str) else phrases) if line.strip()]
    if not 0 < len(lines) <= MAX_PHRASES:
        raise TriptychError(f'A slider needs 1 to {MAX_PHRASES} "{side}" prompts, one to a line; found {len(lines)}.')
    limit = probe.limit or _ROWS_PER_PASS
    for line in lines:
        for subject in SUBJECTS:
            ids = probe.tokenize(line.replace("{}", subject) if "{}" in line else f"{subject} {line}")
            if len(ids) > limit:
                raise TriptychError(f"{quoted(line)} is past the limit of {limit} tokens for a slider. Shorten it.")
            yield ids


def _means(probe: Probe, sequences: list[list[int]]) -> torch.Tensor:
    """[sequences, blocks, width]. The end token and a causal model's first are left out.

    Their values are huge, and do not depend on the prompt.
    """
    words, means = slice(1 if probe.is_causal else 0, -1 if probe.has_end_token else None), []
    step = max(1, _ROWS_PER_PASS // max(map(len, sequences)))
    for start in range(0, len(sequences), step):
        means += [states[:, words].mean(1) for states in probe.run(sequences[start : start + step])]
    return torch.stack(means)


def _same(path: Path, directions: Directions) -> bool:
    try:
        held = files.read(path)
    except TriptychError:
        return False
    return held.keys() == directions.keys() and all(torch.equal(held[n], directions[n]) for n in held)


def save_slider(
    probe: Probe, toward: str | Sequence[str], away: str | Sequence[str], path: Path, overwrite: bool
) -> Slider:
    """Measure the slider, save it and return it."""
    if path.suffix.lower() != ".gguf":
        raise TriptychError(f"A slider is a GGUF file, so {quoted(path.name)} must end in .gguf.")
    plus, minus = list(_sequences(probe, toward, "toward")), list(_sequences(probe, away, "away"))
    if sorted(plus) == sorted(minus):
        raise TriptychError(f"{probe.name} reads both sides of the slider alike. Give contrasting prompts.")
    means = _means(probe, plus + minus)
    gap = means[: len(plus)].mean(0) - means[len(plus) :].mean(0)
    if len(gap) < 2:
        raise TriptychError(f"{probe.name} has one block, or stops at its first, and a slider acts from the second on.")
    # The residual stream carries each addition onward, so a block gets only what the gap grows by across it.
    # The format has no direction.0, so block 1 also gets block 0's share.
    directions = {1: gap[1]} | {n: gap[n] - gap[n - 1] for n in range(2, len(gap))}
    if not _same(path, directions):  # running a workflow again is no overwrite
        refuse_existing(path, overwrite)
        files.write(path, directions, probe.kind)
    return Slider(path, directions)


def make_slider(
    encoder: Encoder,
    toward: str | Sequence[str],
    away: str | Sequence[str],
    destination: Source,
    overwrite: bool = False,
    runtime: Runtime | None = None,
) -> Path:
    """Save the control vector that, at weight 1, moves a prompt as far as `toward` lies from `away`."""
    return save_slider(probe_of(encoder, runtime or Runtime()), toward, away, Path(destination), overwrite).path
