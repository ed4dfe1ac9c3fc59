"""Caption sources, read as people save them and without holding them in memory."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from ..errors import TriptychError, first_few, quoted
from ..tokenizers.syntax import MAX_CHARACTERS
from ..walking import walk

USUAL_COLUMNS = ("prompt", "caption", "text")
_LONGEST_LINE = 64 * MAX_CHARACTERS
_HEADER_WITHIN = 30  # rows
_DELIMITERS = ",;\t|"
_UNDECODED = re.compile("[\udc80-\udcff\ufffd\0]")


@dataclass(frozen=True)
class Row:
    name: str  # of its output file, without the extension
    where: str  # its line or file, for messages
    text: str = ""
    error: str | None = None


def _encoding(path: Path) -> str:
    with open(path, "rb") as file:
        head = file.read(4096)
        for mark, name in (
            (codecs.BOM_UTF32_LE, "utf-32"),
            (codecs.BOM_UTF32_BE, "utf-32"),
            (codecs.BOM_UTF8, "utf-8-sig"),
        ):
            if head.startswith(mark):
                return name
        if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) // 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        file.seek(0)
        good = bad = 0
        for text in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8", "surrogateescape"):
            broken = len(re.findall("[\udc80-\udcff]", text))
            good, bad = good + len(text) - len(text.encode("ascii", "ignore")) - broken, bad + broken
    # A UTF-8 file with a few broken bytes stays UTF-8, and those rows are reported.
    return "cp1252" if bad > good else "utf-8"


def _open(path: Path) -> TextIO:
    encoding = _encoding(path)
    return open(path, encoding=encoding, errors="surrogateescape" if encoding == "utf-8" else "replace")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise TriptychError(f"{path.name} has a line past the limit of {_LONGEST_LINE:,} characters.")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")  # joined files, and DOS's end mark


def _row(name: str, where: str, text: object) -> Iterator[Row]:
    if not isinstance(text, str):
        yield Row(name, where, error=f"The caption is {quoted(json.dumps(text))}, which is not text.")
    elif _UNDECODED.search(text):
        yield Row(name, where, error="It has bytes that are not text in the file's encoding. Type it again.")
    elif text.strip():
        yield Row(name, where, text.strip())


def _numbered(line: int, text: object = "", error: str | None = None) -> Iterator[Row]:
    name, where = f"{line:08}", f"line {line}"
    return iter([Row(name, where, error=error)]) if error else _row(name, where, text)


def _matching(names: list[str], column: str | None) -> list[int]:
    wanted = USUAL_COLUMNS if column is None else (column.strip().casefold(),)
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() in wanted]


def _unclear(path: Path, names: list[str], column: str | None) -> TriptychError:
    wanted = "prompt, caption or text" if column is None else quoted(column)
    count = "several columns" if _matching(names, column) else "no column"
    listed = first_few(map(quoted, names), 20) or "none"
    return TriptychError(f"{path.name} has {count} named {wanted}. Choose one with --column. Its columns: {listed}.")


def _header(path: Path, head: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """The header's line, the delimiter and the names. Titles may stand above it, and one may be a lone `Caption`."""
    candidates = []
    for number, line in enumerate(head):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        mark = max(splits, key=lambda mark: (bool(_matching(splits[mark], column)), len(splits[mark])))
        candidates.append((number, mark, splits[mark]))

    def filled(candidate: tuple[int, str, list[str]]) -> int:
        return sum(bool(name.strip()) for name in candidate[2])

    named = [candidate for candidate in candidates if _matching(candidate[2], column)]
    if not named:
        raise _unclear(path, max(candidates, key=filled)[2] if candidates else [], column)
    wide = next((candidate for candidate in candidates if filled(candidate) > 1), None)
    chosen = wide if wide is not None and wide in named[:2] and wide[0] <= named[0][0] + 2 else named[0]
    if len(_matching(chosen[2], column)) > 1:
        raise _unclear(path, chosen[2], column)
    return chosen


def _table(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    header, delimiter, names = _header(path, list(islice(_lines(file, path), _HEADER_WITHIN)), column)
    (index,) = _matching(names, column)
    file.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    lines = islice(_lines(file, path), header + 1, None)
    # With one column a comma is part of the caption, whether or not its writer quoted it.
    reader = csv.reader(lines, delimiter=delimiter if len(names) > 1 else "\x1f", skipinitialspace=True, strict=True)
    while True:
        line = header + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            last = header + 1 + reader.line_num
            reach = f", which swallows the lines up to {last}" * (last > line)
            yield from _numbered(line, error=f"A quotation mark is unmatched{reach}. Double those inside a caption.")
            continue
        if any(cell.strip() for cell in cells[len(names) :]) or (len(cells) <= index and "".join(cells).strip()):
            error = (
                f"It has {len(cells)} cells and the header has {len(names)}. Quote a caption that has {delimiter!r}."
            )
            yield from _numbered(line, error=error)
        elif len(cells) > index and cells != names:  # joined files repeat their header
            yield from _numbered(line, cells[index])


def _json_lines(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    settled = False
    for line, text in enumerate(_lines(file, path), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            yield from _numbered(line, error="It is not valid JSON. JSON Lines has one object to a line.")
            continue
        if not isinstance(record, dict):
            yield from _numbered(line, record)
        elif len(found := _matching(names := list(record), column)) == 1:
            settled, column, value = True, names[found[0]], record[names[found[0]]]
            yield from _numbered(line, "" if value is None else value)
        elif record and not settled:
            raise _unclear(path, names, column)
        elif record:
            yield from _numbered(line, error=f"It has no field {quoted(column)}.")


def _folder(folder: Path) -> Iterator[Row]:
    closed: list[OSError] = []
    for place, children, files in walk(folder, closed.append):
        children[:] = [child for child in children if not child.startswith(".")]
        stems = set()
        for path in (place / name for name in files if name.lower().endswith(".txt") and not name.startswith("._")):
            where = path.relative_to(folder).as_posix()
            name = where if path.stem in stems else where[: -len(".txt")]  # a.txt beside a.TXT
            stems.add(path.stem)
            try:
                with _open(path) as file:
                    text = file.read(MAX_CHARACTERS + 1024)
            except OSError as error:
                yield Row(name, where, error=f"It could not be read: {error.strerror}.")
            else:
                yield from _row(name, where, text)
    for failure in closed:
        where = Path(failure.filename).relative_to(folder).as_posix() + "/"
        yield Row(where, where, error=f"This folder could not be read: {failure.strerror}.")


def read_captions(source: Path, column: str | None = None) -> Iterator[Row]:
    """Rows that are not empty, in order. One that is bad carries its error."""
    reader = {".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_lines}.get(
        source.suffix.lower(), _table if column else None
    )
    try:
        if source.is_dir():
            if column:
                raise TriptychError(f"{source} is a folder of captions, which has no columns. Leave out --column.")
            yield from _folder(source)
            return
        with open(source, "rb") as probe:
            if probe.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
                raise TriptychError(f"{source.name} is a workbook or an archive, not text. Save it as CSV.")
        with _open(source) as file:
            if reader is not None:
                yield from reader(source, file, column)
                return
            for line, text in enumerate(_lines(file, source), 1):
                yield from _numbered(line, text)
    except OSError as error:
        raise TriptychError(f"{source} could not be read: {error.strerror or error}.") from error
    except csv.Error as error:
        raise TriptychError(f"{source.name} cannot be read as a table: {error}.") from error
