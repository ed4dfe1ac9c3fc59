"""The command line. Commands import torch only when they run, so that --help is quick."""

import logging
import sys
from typing import Annotated

import typer

from .. import __version__
from ..errors import SeveralEncoders, TriptychError
from ..notices import log
from . import compare, doctor, encode, files

app = typer.Typer(
    help="Turn prompts into conditioning, with any mix of text encoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # help texts have square brackets
)
for command in (encode.encode, files.inspect, compare.compare, files.convert, files.slider, doctor.doctor):
    app.command()(command)
app.add_typer(files.cache, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"triptych {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """The options that come before a command."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(record.getMessage().replace("Triptych:", "Notice:", 1), err=True)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # a Windows console may lack the letters of a prompt or path
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [_Notices()], False
    try:
        app(prog_name="triptych", windows_expand_args=False)  # or a prompt's $, %, ~ and * would be expanded there
    except TriptychError as error:
        advice = (
            f" Write {error.parts[0]}=SOURCE, or give encode a --target." if isinstance(error, SeveralEncoders) else ""
        )
        typer.echo(f"Error: {error}{advice}", err=True)
        sys.exit(1)
