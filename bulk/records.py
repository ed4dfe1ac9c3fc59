"""Captions in records with named fields: JSON Lines, a JSON array, kohya's JSON and Parquet."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import ijson

from ..errors import TriptychError, quoted
from .rows import (
    FENCE_ERROR,
    Row,
    caption_columns,
    image_column,
    is_fence,
    is_media,
    numbered,
    unclear_column,
    with_caption,
)
from .text import LONGEST_LINE, cleaned, lines

_BLOCK = 1 << 16  # characters


def _image(record: dict[str, Any]) -> str | None:
    names = list(record)
    index = image_column(names)
    value = None if index is None else record[names[index]]
    return value.strip() or None if isinstance(value, str) else None


def _rows(path: Path, records: Iterable[tuple[Row, object]], column: str | None) -> Iterator[Row]:
    """The first record that has fields settles which one is the caption."""
    settled = False
    for row, record in records:
        if row.error:
            yield row
            continue
        if not isinstance(record, dict):
            yield with_caption(row, record)
            continue
        names = list(record)
        found = caption_columns(names, column)
        row = replace(row, image=row.image or _image(record))
        if "image_path" in record and isinstance(record.get("tags"), str) and column != "tags":
            row = replace(row, tags=record["tags"].strip())
        if len(found) == 1:
            settled, column = True, names[found[0]]
            yield with_caption(row, record[column])
        elif not record:
            yield with_caption(row, "")
        elif settled:
            yield replace(row, error=f"It has no field {quoted(column)}.")
        else:
            raise unclear_column(path, names, column)


def _read_json_lines(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    def records() -> Iterator[tuple[Row, object]]:
        for number, line in enumerate(lines(file, path), 1):
            if line.strip():
                row, record = numbered(number), None
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    invalid = "It is not valid JSON. JSON Lines has one object to a line."
                    row = replace(row, error=FENCE_ERROR if is_fence(line) else invalid)
                yield row, record

    return _rows(path, records(), column)


def _members(path: Path, file: TextIO, is_array: bool) -> Iterator[tuple[Row, Any]]:
    """One JSON array or object, a member at a time, since it may be larger than memory. Keys are names of images."""
    number = size = 0

    def blocks() -> Iterator[bytes]:
        nonlocal size
        while block := file.read(_BLOCK):
            size += len(block)
            if size > LONGEST_LINE:
                raise TriptychError(
                    f"Entry {number + 1} of {path.name} is past the limit of {LONGEST_LINE:,} characters."
                )
            yield cleaned(block).encode()

    source = ijson.from_iter(blocks())
    members = ((None, value) for value in ijson.items(source, "item")) if is_array else ijson.kvitems(source, "")
    try:
        for image, value in members:
            number, size = number + 1, 0
            yield replace(numbered(number, "entry"), image=image), value
    except ijson.JSONError as error:
        place = f"after entry {number}" if number else "in its first entry"
        cause = quoted(str(error).splitlines()[0], 80)
        raise TriptychError(f"{path.name} is not valid JSON {place}: {cause}. Correct it there.") from error


def _by_image(members: Iterable[tuple[Row, Any]], column: str | None) -> Iterator[tuple[Row, object]]:
    """kohya's JSON: each image's caption and tags, which its trainers join. A bare caption will do too."""
    for row, value in members:
        if not isinstance(value, dict):
            if not is_media(row.image or ""):
                row = replace(row, error=f"{quoted(row.image)} is no image with a caption. Save the list alone.")
        elif column is None and not caption_columns([name for name in value if name != "caption"], None):
            parts = [value[name] for name in ("caption", "tags") if value.get(name)]
            value = ", ".join(parts) if all(isinstance(part, str) for part in parts) else parts
        yield row, value


def _is_json_lines(file: TextIO) -> bool:
    starts = (cleaned(line).strip() for line in iter(lambda: file.readline(LONGEST_LINE), ""))
    filled = filter(None, starts)
    first, second = next(filled, ""), next(filled, "")
    if not first.startswith(("{", "[")):
        return True
    try:
        record = json.loads(first)
    except (ValueError, RecursionError):  # a document of several lines, or a first line that is damaged
        return first.startswith("{") and second.startswith("{") and len(first) < LONGEST_LINE // 2
    if second or isinstance(record, list):
        return bool(second)
    return not all(isinstance(value, dict) or is_media(key) for key, value in record.items())


def read_json(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    """JSON Lines, an array, or an object with an entry for each image. People save each as .json or .jsonl."""
    json_lines = _is_json_lines(file)
    file.seek(0)
    if json_lines:
        return _read_json_lines(path, file, column)
    is_array = cleaned(file.read(_BLOCK)).lstrip().startswith("[")
    file.seek(0)
    members = _members(path, file, is_array)
    return _rows(path, members if is_array else _by_image(members, column), column)


def read_parquet(path: Path, file: BinaryIO, column: str | None) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise TriptychError(f"{path.name} is Parquet, which needs pyarrow. Run: pip install pyarrow") from error
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        found = caption_columns(names, column)
        if len(found) != 1:
            raise unclear_column(path, names, column)
        caption = names[found[0]]
        # Only text is read. Hugging Face keeps an image as its bytes and its path.
        leaves = [leaf.path for leaf in table.schema if leaf.logical_type.type == "STRING"]
        labels = [leaf.removesuffix(".path") for leaf in leaves]
        image = image_column(labels)
        wanted = [caption] if image is None else [caption, leaves[image]]
        batches = table.iter_batches(1024, columns=wanted, use_threads=False)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            named = None if image is None else record[labels[image]]
            named = named["path"] if isinstance(named, dict) else named
            yield with_caption(replace(numbered(number, "row"), image=named or None), record[caption])
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise TriptychError(f"{path.name} is a damaged Parquet file: {quoted(error, 120)}. Copy it again.") from error
