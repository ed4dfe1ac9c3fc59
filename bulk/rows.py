"""A caption with its place in the source, and the choice of the column that holds it."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import TriptychError, first_few, quoted

CAPTION_COLUMNS = ("prompt", "caption", "text")
IMAGE_COLUMNS = ("file_name", "image_path", "video_path", "filename", "image", "video", "file", "path")
MEDIA = (
    *(".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl", ".gif", ".tif", ".tiff"),
    *(".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg"),
)
EMPTY = "The caption is empty."
FENCE_ERROR = "It is the fence of a Markdown code block. Remove it, and any text that lies outside the fences."
_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[ \t]*[\w+-]*\s*")
_UNDECODED = re.compile("[\ufffd\0]")


@dataclass(frozen=True)
class Row:
    name: str  # of its output file, without the extension
    where: str  # its line or file, for messages
    text: str = ""
    error: str | None = None
    skipped: str | None = None  # why it is left out, though nothing is wrong with it
    image: str | None = None  # the picture or video that it describes, as the source names it
    tags: str = ""  # which sd-scripts puts after the caption
    own_file: bool = False  # whether it is a caption file, named as its image is
    notice: str | None = None


def numbered(number: int, unit: str = "line") -> Row:
    return Row(f"{number:08}", f"{unit} {number}")


def is_fence(line: str) -> bool:
    """Return whether the line opens or closes a Markdown code block, in which chat programs put their answers."""
    return _FENCE.fullmatch(line) is not None


def with_caption(row: Row, caption: object) -> Row:
    if caption is None:
        return replace(row, skipped=EMPTY)
    if not isinstance(caption, str):
        return replace(row, error=f"The caption is {quoted(reprlib.repr(caption))}, which is not text.")
    if _UNDECODED.search(caption):
        return replace(row, error="It has bytes that are not text in the file's encoding. Type it again.")
    text = caption.strip()
    if is_fence(text):
        return replace(row, error=FENCE_ERROR)
    if is_fence(text.partition("\n")[0]):
        row = replace(row, notice="The caption starts with the fence of a Markdown code block, which is read as text.")
    return replace(row, text=text, skipped=None if text else EMPTY)


def is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA)


def caption_columns(names: Sequence[str], column: str | None) -> list[int]:
    """The columns that could be meant. A name that is spelled exactly wins over those in another letter case."""
    wanted = CAPTION_COLUMNS if column is None else (column.strip().casefold(),)
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() in wanted]


def image_column(names: Sequence[str]) -> int | None:
    plain = [re.sub("[ -]", "_", name.strip().casefold()) for name in names]
    return next((plain.index(name) for name in IMAGE_COLUMNS if name in plain), None)


def unclear_column(path: Path, names: Sequence[str], column: str | None) -> TriptychError:
    wanted = "prompt, caption or text" if column is None else quoted(column)
    count = "several columns" if caption_columns(names, column) else "no column"
    listed = first_few(map(quoted, names), 20) or "none"
    return TriptychError(f"{path.name} has {count} named {wanted}. Choose one with --column. Its columns: {listed}.")
