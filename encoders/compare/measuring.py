"""Run two encoders on the same tokens, and measure how far they drift apart."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch

from ...engine.runtime import Runtime
from ...errors import TriptychError, quoted
from ...notices import gathering, notify
from ..batch import Outputs, TokenSequence
from ..checkpoint import Checkpoint
from ..encoder import Encoder, Source, load
from .report import Comparison, TokenError
from .yardsticks import yardstick_for

PROMPTS = (
    "a red fox in fresh snow at dawn",
    "portrait of an old fisherman, weathered skin, soft window light, 85mm, film grain",
    "masterpiece, best quality, 1girl, silver hair, school uniform, cherry blossoms, looking at viewer",
    'A neon sign above a diner door reads "OPEN 24 HOURS", reflected in the wet street.',
    "Three blue cubes stand to the left of a glass sphere, and a small green cone lies behind them.",
    "The camera slowly circles a lighthouse as waves break on the rocks and gulls rise into a stormy sky.",
    "watercolour map of an island kingdom, with tiny ships and a compass rose",
    "Ein Café in Zürich im Regen, gemalt wie ein altes Plakat",
)
MAX_PROMPTS = 10_000
_WORST = 5
# Every block's output is held for both encoders: 0.4 MB for each row of a T5-XXL.
_ROWS_PER_PASS = 512
_LONGEST_PIECE = 1024


@dataclass(frozen=True)
class _Piece:
    """A prompt's tokens, or as many of them as go through the encoder at once."""

    prompt: str
    ids: list[int]
    offset: int


def _listed(prompts: str | Iterable[str] | None) -> list[str]:
    if prompts is None:
        return list(PROMPTS)
    if not isinstance(prompts, Iterable):
        raise TriptychError(f"prompts must be a text or a list of texts, not {type(prompts).__name__}.")
    listed = [prompts] if isinstance(prompts, str) else list(islice(prompts, MAX_PROMPTS + 1))
    if not listed:
        raise TriptychError("There is no prompt to compare on. Give some, or leave them out to use the built-in ones.")
    if len(listed) > MAX_PROMPTS:
        raise TriptychError(f"A comparison takes at most {MAX_PROMPTS:,} prompts. A few dozen are enough.")
    return listed


def _label(encoder: Encoder) -> str:
    details = [encoder.checkpoint.stored_as, *(f"with {change}" for change in encoder.changes)]
    return f"{encoder.checkpoint.bundle.label} ({', '.join(details)})"


def _check_comparable(reference: Encoder, other: Encoder) -> None:
    first, second = reference.architecture, other.architecture
    if first.family is not second.family or (first.width, first.output) != (second.width, second.output):
        raise TriptychError(
            f"{reference.checkpoint.bundle.label} is a {reference.name} and {other.checkpoint.bundle.label} is a "
            f"{other.name}, whose numbers do not mean the same. Compare two versions of one model."
        )
    widths = [one.architecture.output_width if one.output_spec().norm else first.width for one in (reference, other)]
    if widths[0] != widths[1]:
        raise TriptychError(
            f"The two outputs have widths {widths[0]} and {widths[1]}, as only one is projected. "
            "Compare two versions of one model, at the same layer."
        )
    if first.depth != second.depth:
        notify(
            f"The reference has {first.depth} blocks and the other {second.depth}. "
            "The blocks are compared as far as both go, and then the outputs."
        )


def _speaker(reference: Encoder, other: Encoder, prompts: list[str]) -> Encoder:
    """The encoder whose vocabulary is used: the reference, unless only the other has one."""
    able = []
    for encoder in (reference, other):
        with suppress(TriptychError):
            if encoder.vocabulary:
                able.append(encoder)
    if len(able) == 2:
        for prompt in prompts:
            if reference.tokenize(prompt) != other.tokenize(prompt):
                notify(f"The two vocabularies differ on {quoted(prompt)}. Both encoders got the reference's tokens.")
                break
    return able[0] if able else reference


def _pieces(speaker: Encoder, prompts: list[str], limit: int) -> Iterator[_Piece]:
    vocabulary = speaker.vocabulary
    start, end = ([] if token is None else [token] for token in (vocabulary.start, vocabulary.end))
    room = limit - len(start) - len(end)
    for prompt in prompts:
        ids = speaker.tokenize(prompt)
        inner = ids[len(start) : len(ids) - len(end)]
        if len(inner) > room:
            notify(f"Prompts of more than {limit:,} tokens were compared in pieces of that length.")
        for offset in range(0, max(len(inner), 1), room):
            if piece := [*start, *inner[offset : offset + room], *end]:
                yield _Piece(prompt, piece, offset)


def _passes(pieces: list[_Piece]) -> list[list[_Piece]]:
    passes: list[list[_Piece]] = []
    rows = _ROWS_PER_PASS
    for piece in pieces:
        if rows + len(piece.ids) > _ROWS_PER_PASS:
            passes.append([])
            rows = 0
        passes[-1].append(piece)
        rows += len(piece.ids)
    return passes


def _run(encoder: Encoder, pieces: list[_Piece], pooled: bool, runtime: Runtime) -> list[Outputs]:
    jobs = [TokenSequence(tuple(piece.ids), pool=len(piece.ids) - 1) for piece in pieces]
    spec = replace(encoder.output_spec(), every=True, pooled="projected" if pooled else None)
    return encoder.run_alone(jobs, spec, runtime)


def _row_sums(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """[4, rows]: the squared norms of the difference, the reference and the other, and their dot product."""
    a, b = reference.double(), other.double()
    return torch.stack([(b - a).square(), a.square(), b.square(), a * b]).sum(-1)


def _error(sums: torch.Tensor) -> torch.Tensor:
    return (sums[0] / sums[1].clamp(min=1e-60)).sqrt()


def compare(
    reference: Encoder | Source,
    other: Encoder | Source,
    prompts: str | Iterable[str] | None = None,
    runtime: Runtime | None = None,
) -> Comparison:
    """How far `other` is from `reference`, on these prompts or a few built-in ones. Brackets in them are text."""
    texts = _listed(prompts)
    first, second = (given if isinstance(given, Encoder) else load(given) for given in (reference, other))
    _check_comparable(first, second)
    speaker = _speaker(first, second, texts)
    both = (first.architecture, second.architecture)
    limit = min(architecture.positions or _LONGEST_PIECE for architecture in both)
    pieces = list(_pieces(speaker, texts, limit))
    if not pieces:
        raise TriptychError(f"{first.name} makes no tokens of an empty prompt. Give some text to compare on.")
    pooled = both[0].projection == both[1].projection != 0
    blocks = [*range(min(encoder.output_spec().blocks or 0 for encoder in (first, second)) - 1), -1]

    totals = torch.zeros(4, len(blocks), dtype=torch.float64)
    pooled_totals = torch.zeros(4, dtype=torch.float64)
    worst: list[TokenError] = []
    for batch in _passes(pieces):
        outputs = [_run(encoder, batch, pooled, runtime or Runtime()) for encoder in (first, second)]
        for piece, a, b in zip(batch, *outputs, strict=True):
            sums = torch.stack([_row_sums(a["hidden"][n], b["hidden"][n]) for n in blocks], 1)  # [4, blocks, rows]
            totals += sums.sum(-1)
            if pooled:
                pooled_totals += _row_sums(a["pooled"], b["pooled"])
            for row, error in enumerate(_error(sums[:, -1]).tolist()):
                if error:
                    token, vocabulary = piece.ids[row], speaker.vocabulary
                    text = vocabulary.shown(token).strip() or vocabulary.piece(token)
                    worst.append(TokenError(error, text, piece.prompt, piece.offset + row))
        worst = heapq.nlargest(_WORST, dict.fromkeys(worst), key=lambda token: token.error)

    errors = _error(totals).tolist()
    _, reference_square, other_square, dot = totals[:, -1]
    cosine = (dot / (reference_square * other_square).sqrt().clamp(min=1e-60)).clamp(-1, 1).item()
    tokens = sum(len(piece.ids) for piece in pieces)
    pooled_error = _error(pooled_totals).item() if pooled else None
    figures = errors[-1], cosine, errors, worst, pooled_error
    return Comparison(_label(first), _label(second), len(texts), tokens, *figures, yardstick_for(first.architecture))


def _is_lossless(source: Checkpoint, written: Checkpoint) -> bool:
    for name, weight in written.weights.items():
        before, after = source.weights[name].format.plain_dtype, weight.format.plain_dtype
        widened_fp8 = before is not None and before.itemsize == 1 and after in (torch.float16, torch.bfloat16)
        if after is None or not (after in (torch.float32, before) or widened_fp8):
            return False
    return True


def conversion_cost(source: Encoder, paths: Sequence[Path], runtime: Runtime | None = None) -> str:
    """A line on what the files that `source.save` returned have lost. They are kept whatever happens here."""
    exact = replace(source, precision="fp32")
    try:
        with gathering(logged=False):
            written = load(paths[0], device=source.device, precision="fp32")
            if not source.edits and _is_lossless(source.checkpoint, written.checkpoint):
                return "Nothing was lost."
            return f"Against the source: {compare(exact, written, runtime=runtime).summary}"
    except TriptychError as error:
        return f"What the conversion cost could not be measured. {error}"
