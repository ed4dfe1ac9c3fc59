"""Whether a folder holds this set, another one, or none."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import TriptychError, first_few
from ..walking import real_path
from . import format_1
from .captions import Captions
from .ledger import Ledger
from .output import Output
from .plan import Plan, text_digest
from .row_files import is_ours, read_stamp

_WAY_OUT = "Use a new folder, or give --overwrite to replace it."


def _described(captions: Captions, output: Output, ledger: Ledger) -> dict[str, str]:
    """The source's name, its place as seen from the set, and a digest of its rows."""
    source, root = real_path(captions.path), real_path(output.root)
    place = source.as_posix()
    with suppress(ValueError):  # on another drive
        place = Path(os.path.relpath(source, root)).as_posix()
    # A dataset's folder is often renamed, since its name holds the number of repeats.
    name = "." if source == root and not output.format.own_folder else source.name
    return {"source": name, "source_path": place, "source_sha256": ledger.digest()}


def _has_most_rows(output: Output, ledger: Ledger) -> bool:
    """Whether the source has the captions of most files in the folder. A trainer's must be for the same images."""
    own_folder, balance, any_file = output.format.own_folder, 0, False
    for path, name in output.written():
        with suppress(OSError):
            if name is None or not is_ours(path, own_folder) or not (held := read_stamp(path).get("prompt_sha256")):
                continue
            if own_folder:
                is_wanted = ledger.has_caption(held)
            else:
                found = ledger.find(name)
                is_wanted = found is not None and text_digest(found[0].text) == held
            balance += 1 if is_wanted else -1
            any_file = True
    return balance > 0 or not any_file


def _held_source(held: Mapping[str, Any], output: Output) -> Path | None:
    """Where the set's source was. Sets from before version 1.1 record only its name."""
    if "source_path" not in held:
        return None
    return Path(os.path.normpath(real_path(output.root) / str(held["source_path"])))


def _is_same_source(held: Mapping[str, Any], source: Mapping[str, str], output: Output, ledger: Ledger) -> bool:
    """A source may be edited, moved or renamed. One that was both moved and edited is known by its rows."""
    has_same_name = held.get("source") == source["source"]
    if held.get("source_path") == source["source_path"] or (has_same_name and source["source"] == "."):
        return True
    place = _held_source(held, output)
    is_gone = place is None or not os.path.exists(place)
    if held.get("source_sha256") == source["source_sha256"]:
        return has_same_name or is_gone
    return has_same_name and is_gone and _has_most_rows(output, ledger)


def claim(plan: Plan, captions: Captions, output: Output, ledger: Ledger, overwrite: bool) -> None:
    """Make the folder this set's, or refuse it as another's. `ledger` holds the source's rows."""
    source = _described(captions, output, ledger)
    settings = {"column": captions.column and captions.column.strip().casefold(), **plan.settings}
    held = output.held_settings()
    if held is not None:
        names = [name for name in {**settings, **held} if name not in ("format", format_1.STILL_HELD, *source)]
        differing = [name for name in names if held.get(name) != settings.get(name)]
        if differing and not overwrite:
            raise TriptychError(
                f"{output.root} holds a set made with other settings ({first_few(differing, 6)}). {_WAY_OUT}"
            )
        is_same_source = _is_same_source(held, source, output, ledger)
        if not is_same_source and not overwrite:
            other = _held_source(held, output) or held.get("source")
            raise TriptychError(f"{output.root} holds the set of another source, {other}. {_WAY_OUT}")
        if differing or not is_same_source:
            output.withdraw_manifest()
        if format_1.is_held(held):
            output.sweep(older_than=0)
            if set(differing) <= {"column"} and not format_1.is_outdated(held):
                format_1.migrate(plan, output, ledger)
    output.write_settings({**source, **settings})
