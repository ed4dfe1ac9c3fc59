"""What `triptych encode --prompts` prints while it encodes a caption set."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import typer

from ..bulk import job, ray_runner
from ..bulk.captions import Captions
from ..bulk.output import Output
from ..bulk.plan import Outcome, Plan
from ..bulk.rows import Row
from ..conditioning.prompts import READ_AS_PLAIN
from ..errors import TriptychError
from ..notices import gathering, notify
from .shared import progress_bar

_NAMED_AT_MOST = 20  # empty and skipped captions; the rest are only counted
_HOW_TO_RESUME = "The finished rows are kept. Run the same command again to go on from there."
_INTERRUPTED = 130  # the shell's exit status for Ctrl-C


def _noticing_syntax(encode: job.Encode, plan: Plan, source: str) -> job.Encode:
    """Add a notice on the first caption that would be read otherwise as a single prompt."""
    is_noticed = False

    def noticing(rows: Sequence[Row]) -> Iterator[Outcome]:
        nonlocal is_noticed
        for row in rows:
            if not is_noticed and plan.pipeline.ignores_syntax(row.text, plan.controls):
                notify(f"{source}, {row.where}: {READ_AS_PLAIN}")
                is_noticed = True
        return encode(rows)

    return noticing


def encode_set(
    plan: Plan, captions: Captions, folder: Path, ray: str | None, workers: int | None, anew: bool, names_syntax: bool
) -> None:
    here, output, source = plan.on_cpu() if ray else plan, Output(folder, plan.format), captions.path.name
    tally = job.Tally()

    def report(latest: job.Tally, row: Row | None) -> None:
        nonlocal tally
        tally = latest
        if row is None:
            progress(tally.encoded + tally.kept + tally.bad, tally.total)
        elif row.error:
            typer.echo(f"Error: {source}, {row.where}: {row.error}", err=True)
        elif tally.empty + tally.skipped <= _NAMED_AT_MOST:
            typer.echo(f"Notice: {source}, {row.where}: {row.skipped}", err=True)

    try:
        with (
            ray_runner.on_ray(ray, plan, here, workers) if ray else nullcontext(plan.encode) as encode,
            progress_bar("Encoding") as progress,
            gathering(),  # so that each notice is given once
        ):
            encode = encode if names_syntax else _noticing_syntax(encode, here, source)
            tally = job.run(here, captions, output, encode, report, anew, ray_runner.RAY_WINDOW if ray else None)
    except KeyboardInterrupt:
        typer.echo(f"Stopped after {tally.encoded} new rows. {_HOW_TO_RESUME}", err=True)
        raise typer.Exit(_INTERRUPTED) from None
    except TriptychError as error:
        if tally.encoded:  # a disk that has filled up, say
            raise TriptychError(f"{error} {_HOW_TO_RESUME}") from error
        raise
    typer.echo(
        f"{tally.encoded} encoded, {tally.kept} already done, {tally.bad} bad, {tally.noticed} with notices, "
        f"{tally.empty} empty, {tally.skipped} skipped. See {output.manifest}"
    )
    raise typer.Exit(1 if tally.bad else 0)
