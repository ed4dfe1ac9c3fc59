"""Options and displays that several commands have."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from ..configs.recipes import PART_CHOICES
from ..errors import TriptychError, quoted

DEFAULT_ENCODER = "google/flan-t5-small"
SOURCE_HELP = "A file, folder or hub id. For one encoder of several, put its part first: clip_l=SOURCE."

Part = Annotated[str | None, typer.Option(help="Which encoder of a file that has several: clip_l, clip_g, t5, llm.")]
Subfolder = Annotated[str | None, typer.Option(help="A folder inside the source, such as text_encoder_3.")]
Tokenizer = Annotated[str | None, typer.Option(help="The T5's or LLM's vocabulary: a file, folder or hub id.")]
Device = Annotated[str, typer.Option(help="auto, cpu, or a torch device such as cuda:1.")]
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]
Revision = Annotated[
    list[str] | None,
    typer.Option(help="The branch, tag or commit of the hub ids. For one repository: OWNER/NAME=REVISION. Repeatable."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")]


def split_part(value: str) -> tuple[str | None, str]:
    part, _, rest = value.partition("=")
    return (part, rest) if part in PART_CHOICES and "=" in value else (None, value)


def anchored(source: str | None) -> str | None:
    """A path that means the same in another working folder. A hub id stays as it is."""
    return os.path.abspath(source) if source and os.path.exists(source) else source


def _repository(source: str | None) -> str:
    """Return the repository of a source as the command line gives it, or an empty text if it is no hub id."""
    from ..weights.hub import repository_of

    return repository_of(split_part(source or DEFAULT_ENCODER)[1]) or ""


def revisions_of(
    values: list[str] | None, sources: Iterable[str | None], blended: Iterable[str] = ()
) -> dict[str, str]:
    """Return the revision of each repository. One that names no repository is for those of all the `sources`."""
    own = set(map(_repository, sources)) - {""}
    known = {*own, *map(_repository, blended)}
    for_all: dict[str, str] = {}
    for_one: dict[str, str] = {}
    for value in values or ():
        repository, _, revision = value.rpartition("=")
        if repository and repository in known:
            for_one[repository] = revision
        elif repository or not own:
            raise TriptychError(f"--revision {quoted(value)} is for a hub id that no encoder here has. Leave it out.")
        elif for_all:
            raise TriptychError("Several revisions each need their repository, as in --revision OWNER/NAME=REVISION.")
        else:
            for_all = dict.fromkeys(own, revision)
    return for_all | for_one


def load_arguments(
    source: str | None, revisions: Mapping[str, str], part: str | None = None, **more: Any
) -> dict[str, Any]:
    if not source:
        typer.echo(f"No --encoder was given, so {DEFAULT_ENCODER} is used.", err=True)
    named, path = split_part(source or DEFAULT_ENCODER)
    return {"source": anchored(path), "part": named or part, "revision": revisions.get(_repository(source)), **more}


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    # typer would go around rich's stand-in for stderr, and write UTF-8 to a console that has another encoding.
    with Progress(console=Console(stderr=True), redirect_stderr=False) as bar:
        task = bar.add_task(label, total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
