"""The compare command."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from ..atomic import refuse_existing
from ..errors import TriptychError, first_few
from ..notices import notify
from . import changes
from .shared import (
    SOURCE_HELP,
    Device,
    Overwrite,
    Part,
    Revision,
    Tokenizer,
    load_arguments,
    progress_bar,
    revisions_of,
    split_part,
)


def _captions(source: Path, column: str | None) -> Iterator[str]:
    from ..bulk.captions import Captions
    from ..bulk.rows import EMPTY

    left_out = []
    for row in Captions(source, column):
        if row.error:
            raise TriptychError(f"{source.name}, {row.where}: {row.error}")
        if row.text.strip() and not row.skipped:
            yield row.text
        elif row.skipped not in (None, EMPTY):
            left_out.append(row.where)
    if left_out:
        notify(f"In {source.name}, these give no prompt and are left out: {first_few(left_out)}.")


def compare(
    reference: Annotated[str, typer.Argument(help=f"The encoder that counts as right. {SOURCE_HELP}")],
    other: Annotated[str, typer.Argument(help="Its quantised or fine-tuned version.")],
    prompt: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: a few built-in prompts.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file or folder of prompts, as for encode.")] = None,
    column: Annotated[str | None, typer.Option(help="Default: the one named prompt, caption or text.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the drift, as a .png, .svg or .pdf file.")] = None,
    part: Part = None,
    subfolder: Annotated[
        str | None, typer.Option(help="A folder inside the reference, such as text_encoder_3.")
    ] = None,
    tokenizer: Tokenizer = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    blend: changes.Blend = None,
    lora: changes.Lora = None,
    encoder_layer: changes.EncoderLayer = None,
    precision: Annotated[str, typer.Option(help="The other's: auto, fp32, bf16 or fast.")] = "auto",
    revision: Revision = None,
    other_revision: Annotated[str | None, typer.Option(help="The other's, to compare two revisions.")] = None,
) -> None:
    """Measure how far one encoder's output is from another's. A blend, LoRA or layer goes to the other."""
    from ..encoders.compare import measuring
    from ..encoders.compare.report import plot_format
    from ..encoders.encoder import load
    from ..engine.runtime import Runtime

    if column is not None and prompts is None:
        raise TriptychError("--column goes with --prompts.")
    if plot is not None:
        plot_format(plot)
        refuse_existing(plot, overwrite)
    part = part or split_part(reference)[0] or split_part(other)[0]
    asked = changes.parsed([reference, other], revision, blend, lora, encoder_layer)
    of_other = asked.revisions if other_revision is None else revisions_of([other_revision], [other])
    common = {"part": part, "tokenizer": tokenizer, "device": device}
    first = load(**load_arguments(reference, asked.revisions, subfolder=subfolder, **common))
    (second,) = asked.applied_to(load(**load_arguments(other, of_other, precision=precision, **common)))
    texts = prompt if prompts is None else chain(prompt or (), _captions(prompts, column))
    with progress_bar("Comparing") as progress:
        comparison = measuring.compare(first, second, texts or None, Runtime(tick=progress))
    typer.echo(str(comparison))
    if plot is not None:
        typer.echo(f"Wrote {comparison.plot(plot)}")
