"""The files that nodes save. "Saved" stays true: a node runs again once its files are no longer what it wrote."""

import filecmp
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...atomic import refuse_existing, staging
from ...walking import file_times


@dataclass(frozen=True)
class _Record:
    made_from: object
    times: dict[Path, object]


_records: dict[Path, _Record] = {}  # by destination
_losses = Counter[Path]()


def remember(destination: Path, made_from: object, paths: list[Path]) -> None:
    """Record a save, and `made_from`, which decides its content. ComfyUI may still hold an earlier save's result."""
    if destination in _records and _records[destination].made_from != made_from:
        _losses[destination] += 1
    _records[destination] = _Record(made_from, {path: file_times(path) for path in paths})


def losses(destination: Path | None) -> int:
    """Count, for IS_CHANGED, how often what was saved here (or with None, anywhere) was deleted or replaced.

    The files' own times would not do: they change with the first save, which would then run twice.
    """
    for place, record in list(_records.items()):
        if any(file_times(path) != times for path, times in record.times.items()):
            del _records[place]
            _losses[place] += 1
    return _losses.total() if destination is None else _losses[destination]


def save_unless_different(destination: Path, save: Callable[[Path], list[Path]]) -> list[Path]:
    """Save aside, then supply the files that are missing. One that is already there must have the same bytes."""
    with staging(destination) as stage:
        places = {new: destination.with_name(new.name) for new in save(stage.temporary() / destination.name)}
        for new, place in places.items():
            if not (place.is_file() and filecmp.cmp(new, place, shallow=False)):
                refuse_existing(place, overwrite=False)
                stage.add(place, written_at=new)
        stage.commit(earlier=[])
    return list(places.values())
