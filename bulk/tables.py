"""Captions in CSV and TSV files."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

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
from .text import LONGEST_LINE, lines

_HEADER_WITHIN = 30  # lines
_DELIMITERS = ",;\t|"
_INDEX_COLUMNS = ("id", "index", "n", "no", "name")
_MARKDOWN_RULE = re.compile(r"[|:\s]*-[-|:\s]*")
_NO_DELIMITER = "\x1f"  # with one column a comma is part of the caption, whether or not its writer quoted it


@dataclass(frozen=True)
class Header:
    """A line near the top, read as if it named the columns."""

    index: int
    text: str
    delimiter: str
    names: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


@dataclass(frozen=True)
class Record:
    line: int
    text: str  # as the file has it
    cells: list[str] | None  # None where its quotation marks do not match


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _as_header(index: int, line: str, column: str | None) -> Header:
    """With the delimiter that shows the caption's column, or else the most columns."""
    readings = [Header(index, line, delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS]
    return max(readings, key=lambda header: (bool(caption_columns(header.names, column)), len(header.names)))


def _two_headers(path: Path, first: Header, second: Header) -> TriptychError:
    return TriptychError(
        f"{path.name} could have its header in line {first.index + 1}, {quoted(first.text)}, or in line "
        f"{second.index + 1}, {quoted(second.text)}. Name the captions' column with --column."
    )


def _heads_a_table(header: Header, head: list[str]) -> bool:
    """Whether the lines below have its columns. A list of tags that has the tag `text` does not pass."""
    below = csv.reader(head[header.index + 1 :], delimiter=header.delimiter, skipinitialspace=True)
    widths = [len(cells) for cells in below if cells]
    return ", " not in header.text and 2 * widths.count(len(header.names)) > len(widths)


def _find_header(path: Path, head: list[str], column: str | None) -> Header:
    """The first line that names the captions' column. Titles may stand above it."""
    candidates = [_as_header(index, line, column) for index, line in enumerate(head)]
    named = [header for header in candidates if caption_columns(header.names, column)]
    if not named:
        widest = max(candidates, key=lambda header: header.filled, default=None)
        raise unclear_column(path, widest.names if widest else [], column)
    header = named[0]
    first_wide = next((candidate for candidate in candidates if candidate.filled > 1), None)
    if len(named) > 1 and named[1] is first_wide and first_wide.index <= header.index + 2:
        # A lone "Caption" is either the header of one column, or a title above the real header.
        if _heads_a_table(first_wide, head):
            header = first_wide
        elif column is None:
            raise _two_headers(path, header, first_wide)
    elif column is None and header.index > 0:
        # Under a header with other names, a row of data may have a cell that says "text".
        above = candidates[header.index - 1]
        if above.delimiter == header.delimiter and above.filled >= header.filled > 1:
            raise _two_headers(path, above, header)
    if len(caption_columns(header.names, column)) > 1:
        raise unclear_column(path, header.names, column)
    return header


def _names_a_picture(line: str) -> bool:
    cells = re.split(f"[{_DELIMITERS}]", line)
    return len(cells) > 1 and any(is_media(cell.strip(' "\n')) for cell in (cells[0], cells[1], cells[-1]))


def _is_more_than_tags(header: Header) -> bool:
    """`text` and `caption` are common tags too, so between commas they need a column's name beside them."""
    has_index = any(name.strip().casefold() in _INDEX_COLUMNS for name in header.names)
    return header.delimiter != "," or has_index or image_column(header.names) is not None


def is_table(path: Path, file: TextIO) -> bool:
    """Whether a file that is named as plain text has a table's header. One that may be either is refused."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = list(islice(lines(file, path), _HEADER_WITHIN))
    filled = [_as_header(index, line, None) for index, line in enumerate(head) if line.strip()]
    headers = [line for line in filled if caption_columns(line.names, None)]
    if any(header.filled > 1 and _is_more_than_tags(header) and _heads_a_table(header, head) for header in headers):
        return True
    starts_as_one = (
        bool(headers) and headers[0] is filled[0] and (filled[0].filled == 1 or _is_more_than_tags(filled[0]))
    )
    with_cells = sum("\t" in line.text.strip() or _names_a_picture(line.text) for line in filled)
    if (starts_as_one and len(filled) > 1) or 2 * with_cells > len(filled):
        raise TriptychError(
            f"{path.name} looks like a table, which starts with {quoted(filled[0].text.strip())}. Give it a header "
            "line if it has none, and name the captions' column with --column. If each whole line is a caption, "
            "remove any header line, tabs and file names."
        )
    return False


def _tab_cells(taken: list[str], cells: list[str] | None, quotes_all: bool) -> list[str] | None:
    """The cells if the writer quoted them as CSV does. Most TSV has no quoting, and then this gives None."""
    if cells is None or any("\t" in cell and "\n" in cell for cell in cells):
        return None
    written = taken[0].rstrip("\n").split("\t")
    if quotes_all or len(taken) > 1 or len(written) != len(cells):
        return cells
    # A spreadsheet quotes a cell only if it has a delimiter or a quotation mark. Any other quotes are the caption's.
    return [
        cell if any(mark in cell for mark in '",;') or not cell else raw
        for raw, cell in zip(written, cells, strict=True)
    ]


def _records(source: Iterator[str], header: Header, tabs: bool) -> Iterator[Record]:
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    taken: list[str] = []
    given_back: deque[str] = deque()

    def next_line() -> str | None:
        line = given_back.popleft() if given_back else next(source, None)
        if line is not None:
            taken.append(line)
        return line

    number = header.index + 2
    while True:
        cells: list[str] | None
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True))
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if tabs:
            cells = _tab_cells(taken, cells, quotes_all='"' in header.text)
            if cells is None:
                given_back.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells = taken[0].rstrip("\n").split(delimiter)
        yield Record(number, "".join(taken), cells)
        number += len(taken)
        taken.clear()


def _misaligned(record: Record, cells: list[str], header: Header, index: int, always_longer: bool) -> bool:
    """Whether the caption's cell is missing, or may hold only the part before an unquoted delimiter."""
    names = header.names
    if len(cells) <= index or any(cell.strip() for cell in cells[len(names) :]):
        return True
    if not any(cell.strip() for cell in cells[index + 1 :]) or f'"{cells[index]}"' in record.text:
        return False
    named = max(position for position, name in enumerate(names, 1) if name.strip())
    reads_on = f"{cells[index]}{header.delimiter} " in record.text and f"{header.delimiter} " not in header.text
    # Some programs end every row with a delimiter. In one row alone, an empty last cell has been pushed there.
    return (len(cells) > named and reads_on) or (len(cells) > len(names) and not always_longer)


def read_table(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    source = lines(file, path)
    head = list(islice(source, _HEADER_WITHIN))
    header = _find_header(path, head, column)
    names = header.names
    (index,), image = caption_columns(names, column), image_column(names)
    for number, title in enumerate(head[: header.index], 1):
        if title.strip(f"{_DELIMITERS} \n") and not title.startswith("sep="):
            yield replace(numbered(number), skipped="It stands above the header.")

    tabs = header.delimiter == "\t" if len(names) > 1 else path.suffix.lower() == ".tsv"
    records = _records(chain(head[header.index + 1 :], source), header, tabs)
    first = list(islice(records, _HEADER_WITHIN))
    always_longer = all(len(record.cells) > len(names) for record in first if record.cells and any(record.cells))
    for record in chain(first, records):
        row, cells = numbered(record.line), record.cells
        if cells is None:
            last = record.line + record.text.rstrip("\n").count("\n")
            reach = f", which swallows the lines up to {last}" if last > record.line else ""
            yield replace(row, error=f"A quotation mark is unmatched{reach}. Double those inside a caption.")
        elif not "".join(cells).strip():
            if len(names) == 1:
                yield with_caption(row, "")
        elif is_fence(record.text):
            yield replace(row, error=FENCE_ERROR)
        elif header.delimiter == "|" and _MARKDOWN_RULE.fullmatch(record.text):
            yield replace(row, skipped="It is the line under a Markdown table's header.")
        elif cells == names:
            yield replace(row, skipped="It repeats the header.")
        elif _misaligned(record, cells, header, index, always_longer):
            counts = f"It has {len(cells)} cells and the header has {header.filled}."
            yield replace(row, error=f"{counts} Quote a caption that has {header.delimiter!r}.")
        else:
            named = cells[image].strip() if image is not None and image < len(cells) else ""
            yield with_caption(replace(row, image=named or None), cells[index])
