"""Caption sources, read as people and trainers save them, and without holding them in memory."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TextIO

from ..errors import TriptychError
from ..tokenizers.syntax import MAX_CHARACTERS
from ..walking import walk
from .records import read_json, read_parquet
from .rows import Row, is_fence, is_media, numbered, with_caption
from .tables import is_table, read_table
from .text import as_text, check_encoding, cleaned, lines, unreadable

CAPTION_FILES = (".txt", ".caption")
_TEXTS = (*CAPTION_FILES, ".md", ".json", ".csv")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_LARGEST_CAPTION_FILE = 4 * MAX_CHARACTERS + 4096  # bytes, enough for the longest prompt in any encoding
_FENCE_WITHIN = 4096  # characters from the start; a later fence is a bad row
_ABOUT_THE_SET = re.compile(r"(read[ _-]?me|licen[cs]e|copying|changelog|requirements)([._-][a-z]{2})?", re.IGNORECASE)
_READERS = {".csv": read_table, ".tsv": read_table, ".jsonl": read_json, ".ndjson": read_json, ".json": read_json}


def _refuse_fenced(path: Path, file: TextIO) -> None:
    """Raise if the captions were copied from a chat with their code block. The text around it would pass for some."""
    quotation_marks = 0
    for number, line in enumerate(cleaned(file.read(_FENCE_WITHIN)).split("\n")[:-1], 1):
        if is_fence(line) and quotation_marks % 2 == 0:  # or it lies in a table's cell
            raise TriptychError(
                f"{path.name} has the fence of a Markdown code block, {line.strip()}, in line {number}. "
                "Remove the fences, and any text that lies outside them."
            )
        quotation_marks += line.count('"')
    file.seek(0)


def _read_lines(path: Path, file: TextIO, column: str | None) -> Iterator[Row]:
    """A caption to a line, unless a spreadsheet saved its table under this extension."""
    table = is_table(path, file)
    file.seek(0)
    if table:
        return read_table(path, file, column)
    return (with_caption(numbered(number), line) for number, line in enumerate(lines(file, path), 1))


def _version(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _visible(root: Path, closed: list[OSError]) -> Iterator[tuple[Path, list[str]]]:
    for place, children, files in walk(root, closed.append):
        children[:] = [child for child in children if not child.startswith(".")]
        yield place, [name for name in files if not name.startswith("._")]  # macOS's resource forks


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass(frozen=True)
class Captions:
    """A source's rows in order. One that is bad, empty or skipped says so."""

    path: Path
    column: str | None = None
    encoding: str | None = None
    extension: str | None = None  # of a folder's caption files

    def __iter__(self) -> Iterator[Row]:
        if self.encoding is not None:
            check_encoding(self.encoding)
        if os.path.isdir(self.path):
            return self._folder()
        if self.extension:
            raise TriptychError(f"--caption-extension is for a folder, and {self.path} is not one. Leave it out.")
        return self._file(self.path)

    def _file(self, path: Path) -> Iterator[Row]:
        reader = _READERS.get(path.suffix.lower(), read_table if self.column else _read_lines)
        try:
            version = _version(path)
            with open(path, "rb") as file:
                magic = file.read(4)
                file.seek(0)
                if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                    raise TriptychError(f"{path.name} is a workbook or an archive, not text. Save it as CSV.")
                if magic == b"PAR1" or path.suffix.lower() == ".parquet":
                    yield from read_parquet(path, file, self.column)
                else:
                    with as_text(file, self.encoding) as text:
                        _refuse_fenced(path, text)
                        yield from reader(path, text, self.column)
            if _version(path) != version:
                raise TriptychError(f"{path.name} was saved while it was being read. Run the command again.")
        except OSError as error:
            raise TriptychError(f"{path} could not be read: {error.strerror or error}.") from error
        except UnicodeError as error:
            raise TriptychError(f"{path.name} {unreadable(self.encoding)}") from error

    def _is_caption(self, name: str) -> bool:
        return name.lower().endswith(f".{self.extension.lower().lstrip('.')}" if self.extension else CAPTION_FILES)

    def _survey(self) -> tuple[bool, set[Path]]:
        """Return whether there is a metadata file, and the folders in or below which captions lie beside images."""
        has_metadata, with_images = False, set()
        for place, files in _visible(self.path, []):
            has_metadata = has_metadata or any(name.lower() in METADATA_FILES for name in files)
            images = {_stem(name) for name in files if is_media(name)}
            if any(self._is_caption(name) and _stem(name) in images for name in files):
                with_images |= {place, *place.parents}
        return has_metadata, with_images

    def _folder(self) -> Iterator[Row]:
        """Caption files beside their images come before metadata, unless a column was named."""
        has_metadata, with_images = self._survey()
        if self.column and not has_metadata:
            raise TriptychError(f"{self.path} is a folder of captions, which has no columns. Leave out --column.")
        uses_metadata = has_metadata and not self.extension and (self.column or not with_images)
        read = self._metadata if uses_metadata else partial(self._caption_files, with_images)
        closed: list[OSError] = []
        for place, files in _visible(self.path, closed):
            prefix = "" if place == self.path else place.relative_to(self.path).as_posix() + "/"
            yield from read(place, prefix, files)
        for failure in closed:
            if Path(failure.filename) == self.path:
                raise TriptychError(f"{self.path} could not be read: {failure.strerror}.")
            where = Path(failure.filename).relative_to(self.path).as_posix() + "/"
            yield Row(where, where, error=f"This folder could not be read: {failure.strerror}.")

    def _metadata(self, place: Path, prefix: str, files: list[str]) -> Iterator[Row]:
        tables = [name for name in files if name.lower() in METADATA_FILES]
        if len(tables) > 1:
            raise TriptychError(f"{place} has both {tables[0]} and {tables[1]}. Give one of them as --prompts.")
        for table in tables:
            for row in self._file(place / table):
                image = row.image
                if image and not PureWindowsPath(image).anchor:
                    image = prefix + image
                yield replace(row, name=prefix + row.name, where=f"{prefix}{table}, {row.where}", image=image)
        for name in filter(self._is_caption, files):
            yield Row(prefix + name, prefix + name, skipped="The captions are read from the folder's metadata file.")

    def _caption_files(self, with_images: set[Path], place: Path, prefix: str, files: list[str]) -> Iterator[Row]:
        images = {_stem(name): prefix + name for name in files if is_media(name)}
        # Where an image has several caption files, its .txt gets the plain name.
        captions = sorted(filter(self._is_caption, files), key=lambda name: not name.lower().endswith(".txt"))
        # An image may be of a kind that we do not know, and a.png's caption may be a.png.txt.
        others = [name for name in files if not name.lower().endswith(_TEXTS) and not self._is_caption(name)]
        described = {*others, *map(_stem, others)}
        stems = set()
        for name in captions:
            stem = _stem(name)
            if stem not in images and _ABOUT_THE_SET.fullmatch(stem):
                yield Row(name, prefix + name, skipped="It is left out, since its name shows that it is no caption.")
                continue
            if stem not in described and place in with_images:
                yield Row(name, prefix + name, skipped="It is left out, since no image has its name.")
                continue
            row = Row(prefix + (name if stem in stems else stem), prefix + name, image=images.get(stem), own_file=True)
            stems.add(stem)
            yield self._caption_file(row, place / name)
        for name in files:
            if name.lower() in METADATA_FILES:
                yield Row(name, prefix + name, skipped="The caption files are read instead. To read it, give --column.")
            elif is_media(name) and _stem(name) not in stems:
                yield Row(name, prefix + name, skipped="It has no caption file.")

    def _caption_file(self, row: Row, path: Path) -> Row:
        try:
            with open(path, "rb") as file:
                data = file.read(_LARGEST_CAPTION_FILE)  # in one call, so that a save cannot splice two versions
            if len(data) == _LARGEST_CAPTION_FILE:
                return replace(row, error=f"It is past the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
            text = as_text(io.BytesIO(data), self.encoding).read()
        except OSError as error:
            return replace(row, error=f"It could not be read: {error.strerror}.")
        except UnicodeError:
            return replace(row, error=f"It {unreadable(self.encoding)}")
        return with_caption(row, cleaned(text))
