"""The files that nodes save. "Saved" stays true: a node runs again once its files are no longer what it wrote."""

import filecmp
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ...atomic import refuse_existing, staging
from ...notices import guarded
from ...walking import file_times
from .. import compat
from ..ui import messages, settings
from . import folders


@dataclass(frozen=True)
class _Record:
    made_from: object
    times: dict[Path, object]


_records: dict[Path, _Record] = {}  # by destination
_losses = Counter[Path]()
_writers: dict[Path, tuple[str, str]] = {}  # by destination: the run and node that saved it last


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


def _reads(node: Any, names: set[Path], is_slider: bool) -> bool:
    """Return whether a node of the graph names one of these files, which go by their paths in their model folder."""
    texts = {key: value for key, value in node.get("inputs", {}).items() if isinstance(value, str)}
    if node.get("class_type") in ("TriptychMakeSlider", "TriptychSaveEncoder") or "slider" in node.get("inputs", {}):
        return False
    if is_slider and texts.get("select", "").strip():  # it may mean any slider of a set
        return any("__" in name.name for name in names)
    named = {Path(*PureWindowsPath(text).parts) for text in texts.values() if len(text) < 260}
    sets = {name.with_name(name.name.partition("__")[0] + "__debias.gguf") for name in named if "__" in name.name}
    return not names.isdisjoint(named | sets | {name / "model.safetensors" for name in named})


@contextmanager
def replacing(destination: Path, folder: Path) -> Iterator[None]:
    """Tell the user if the save inside the block replaces a file that another node of this run reads or writes."""
    before = {path: file_times(path) for path in folders.saved_as(destination)}
    yield
    replaced = {path.relative_to(folder) for path in before if file_times(path) != before[path]}
    if (context := compat.running_context()) is None:
        return
    with guarded("looking for the nodes that use a file"):
        writer, _writers[destination] = _writers.get(destination), (context.prompt_id, context.node_id)
        if replaced and writer is not None and writer[0] == context.prompt_id:
            messages.show_for_this_run(
                f"Another node has saved {destination.name} in this run too, and the file now holds only what this "
                "one saved. Give each a name of its own."
            )
        for node_id, node in compat.current_run().dynprompt.get_original_prompt().items():
            if replaced and _reads(node, replaced, folder in folders.roots(folders.SLIDERS)):
                title = node.get("_meta", {}).get("title") or node.get("class_type")
                is_ours = str(node.get("class_type")).startswith("Triptych") or settings.SWITCH.is_on()
                again = "Run the workflow again" if is_ours else "Free ComfyUI's model and node cache, and run again"
                messages.show_for_this_run(
                    f"{destination.name} was replaced, and {title} (node {node_id}) reads it by name, so this run "
                    f"may show the old file's result. {again}."
                )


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
