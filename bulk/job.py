"""Encode a caption set into a folder, so that a killed run goes on where it stopped."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..atomic import UNFINISHED, replacing, write_bytes
from ..checkpoints.sources import read_json
from ..errors import TriptychError, first_few
from .captions import Row, read_captions
from .plan import Outcome, Plan

FORMAT = 1
SETTINGS, MANIFEST = "settings.json", "manifest.jsonl"
WINDOW = 16_384  # rows that are held, and sorted by length, at a time


@dataclass
class Tally:
    total: int = 0
    encoded: int = 0
    kept: int = 0  # from an earlier run
    bad: int = 0
    noticed: int = 0


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    """Make the folder this job's, or refuse it as another's."""
    if os.path.exists(folder / SETTINGS):
        held = read_json(folder / SETTINGS)
        if differing := [name for name in {**settings, **held} if held.get(name) != settings.get(name)]:
            raise TriptychError(
                f"{folder} holds a set made with other settings ({first_few(differing, 6)}). Use a new folder."
            )
    elif os.path.exists(folder / MANIFEST) or next(folder.rglob("*.safetensors"), None):
        raise TriptychError(f"{folder} already holds files that this job did not write. Use a new folder.")
    else:
        write_bytes(folder / SETTINGS, json.dumps(settings, indent=1).encode())
    for leftover in folder.rglob(f"*{UNFINISHED}"):
        with suppress(OSError):
            leftover.unlink()


def _kept_notices(plan: Plan, path: Path, text: str) -> list[str] | None:
    """None unless the file is whole, and is what this prompt gives now."""
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        return None
    return json.loads(metadata.get("notices", "[]")) if plan.stamp(text).items() <= metadata.items() else None


def run(
    plan: Plan,
    source: Path,
    column: str | None,
    folder: Path,
    encode: Callable[[Sequence[Row]], Iterator[Outcome]],
    report: Callable[[Tally, str | None], None],
) -> Tally:
    """`encode` may answer in any order. `report` gets the tally after each row, and a bad row's message."""
    tally = Tally(total=sum(1 for _ in read_captions(source, column)))
    if not tally.total:
        raise TriptychError(f"{source} holds no prompts.")
    named = {"source": source.resolve().name, "column": column and column.strip().casefold()}
    _claim(folder, {"format": FORMAT, **named, **plan.settings})
    rows = read_captions(source, column)
    with replacing(folder / MANIFEST) as temporary, open(temporary, "w", encoding="utf-8") as manifest:
        while window := list(islice(rows, WINDOW)):
            entries = _window(plan, window, folder, encode, tally, report)
            manifest.writelines(json.dumps(entries[row.name]) + "\n" for row in window)
    return tally


def _window(
    plan: Plan,
    rows: list[Row],
    folder: Path,
    encode: Callable[[Sequence[Row]], Iterator[Outcome]],
    tally: Tally,
    report: Callable[[Tally, str | None], None],
) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}

    def record(row: Row, notices: Sequence[str], error: str | None) -> None:
        outcome = {"error": error} if error else {"file": f"{row.name}.safetensors", "notices": list(notices)}
        entries[row.name] = {"source": row.where, "prompt": row.text, **outcome}
        tally.bad += error is not None
        tally.noticed += bool(notices)
        report(tally, error and f"{row.where}: {error}")

    waiting = []
    for row in rows:
        kept = None if row.error else _kept_notices(plan, folder / f"{row.name}.safetensors", row.text)
        if kept is None and not row.error:
            waiting.append(row)
        else:
            tally.kept += kept is not None
            record(row, kept or (), row.error)
    for outcome in encode(sorted(waiting, key=lambda row: len(row.text))) if waiting else ():
        if outcome.row.name not in entries:  # a task that was run again may answer twice
            if outcome.error is None:
                write_bytes(folder / f"{outcome.row.name}.safetensors", outcome.data)
                tally.encoded += 1
            record(outcome.row, outcome.notices, outcome.error)
    return entries
