"""The commands about files: inspect, convert, slider and cache."""

from pathlib import Path
from typing import Annotated

import typer

from ..engine import disk_cache as caching
from ..errors import readable_size
from . import changes
from .shared import SOURCE_HELP, Device, Overwrite, Part, Subfolder, Tokenizer, load_arguments, progress_bar

_DTYPE_HELP = (
    "auto (lossless; q8_0 for GGUF), fp32, bf16 or fp16. For safetensors also fp8_scaled; "
    "for GGUF also q8_0, q5_1, q5_0, q4_1, q4_0, mxfp4, tq2_0 and tq1_0."
)
cache = typer.Typer(help="The cache of encoded prompts.", no_args_is_help=True)


def inspect(
    source: Annotated[str, typer.Argument(help="A file, folder or hub id.")], subfolder: Subfolder = None
) -> None:
    """Say what a file is, which targets it fits, and which tensors are missing or unused."""
    from ..encoders.encoder import locate
    from ..encoders.loading.summary import summarise

    text, usable = summarise(locate(source, subfolder))
    typer.echo(text)
    raise typer.Exit(0 if usable else 1)


def convert(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    destination: Annotated[Path, typer.Argument(help="A .safetensors, .gguf or .msgpack file.")],
    dtype: Annotated[str, typer.Option(help=_DTYPE_HELP)] = "auto",
    shard_size: Annotated[str | None, typer.Option(help="Split into files of this size, such as 2GB.")] = None,
    part: Part = None,
    subfolder: Subfolder = None,
    tokenizer: Tokenizer = None,
    overwrite: Overwrite = False,
    measure: Annotated[bool, typer.Option(help="After a lossy conversion, run both files and report the loss.")] = True,
    device: Device = "auto",
    blend: changes.Blend = None,
    lora: changes.Lora = None,
    encoder_layer: changes.EncoderLayer = None,
) -> None:
    """Save an encoder in another format or precision, or with a blend, a LoRA or a layer."""
    from ..encoders.compare.measuring import conversion_cost
    from ..encoders.encoder import load
    from ..encoders.export.saving import parse_size
    from ..engine.runtime import Runtime

    size = None if shard_size is None else parse_size(shard_size)
    encoder = load(**load_arguments(source, part, subfolder=subfolder, tokenizer=tokenizer, device=device))
    (encoder,) = changes.parsed(blend, lora, encoder_layer).applied_to(encoder)
    with progress_bar("Converting") as progress:
        paths = encoder.save(destination, dtype, size, overwrite, progress)
    for path in paths:
        typer.echo(f"Wrote {path} ({readable_size(path.stat().st_size)})")
    if measure:
        with progress_bar("Measuring") as progress:
            cost = conversion_cost(encoder, paths, Runtime(tick=progress))
        typer.echo(cost)


def slider(
    toward: Annotated[list[str], typer.Option(help='What a positive weight adds, such as "at night". Repeatable.')],
    away: Annotated[list[str], typer.Option(help='The opposite, such as "at noon". Repeatable.')],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .gguf file to write.")],
    encoder: Annotated[str | None, typer.Option(help=SOURCE_HELP)] = None,
    subfolder: Subfolder = None,
    tokenizer: Tokenizer = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    blend: changes.Blend = None,
    lora: changes.Lora = None,
    encoder_layer: changes.EncoderLayer = None,
) -> None:
    """Make a slider (a control vector) from contrasting prompts."""
    from ..encoders.encoder import load
    from ..sliders.making import make_slider

    loaded = load(**load_arguments(encoder, subfolder=subfolder, tokenizer=tokenizer, device=device))
    (loaded,) = changes.parsed(blend, lora, encoder_layer).applied_to(loaded)
    typer.echo(f"Wrote {make_slider(loaded, toward, away, output, overwrite)}")


def _folder() -> Path:
    folder = caching.folder()
    if folder is None:
        typer.echo("The disk cache is off (TRIPTYCH_CACHE_DIR=off).")
        raise typer.Exit
    return folder


@cache.command()
def info() -> None:
    """Say where the cache is, and how full."""
    sizes = [size for _, size, _ in caching.disk_files(_folder())]
    typer.echo(f"{_folder()}: {len(sizes)} entries, {readable_size(sum(sizes))} of {readable_size(caching.disk_cap())}")


@cache.command()
def clear() -> None:
    """Remove the cache's entries, and nothing else in its folder."""
    typer.echo(f"Freed {readable_size(caching.shrink_disk(_folder(), 0))} in {_folder()}")
    if left := sum(1 for _ in caching.disk_files(_folder())):
        typer.echo(f"{left} entries could not be removed.", err=True)
        raise typer.Exit(1)
