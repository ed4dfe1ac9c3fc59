"""Caption files as text."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import chardet

from ..errors import TriptychError, quoted
from ..notices import notify
from ..tokenizers.syntax import MAX_CHARACTERS

LONGEST_LINE = 64 * MAX_CHARACTERS
_LOOKED_AT = 16 << 20  # bytes
# Unicode, and the code pages that captions are enough to tell apart.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"),
    *("gb18030", "big5", "cp932", "cp949"),
)
_LEAST_CONFIDENCE = 0.02  # wrong guesses score about 0.01 or less
_WESTERN = "Windows-1252"  # in which a right guess on a few words scores as little


def check_encoding(name: str) -> None:
    try:
        b"\0\0\0\0".decode(name)
    except (LookupError, ValueError) as error:
        raise TriptychError(f"Unknown --encoding {quoted(name)}. Examples: utf-8, cp1250, cp1251, gbk.") from error


def _is_credible(code_page: str, confidence: float, start: bytes) -> bool:
    """A line that reads as UTF-8 means that the file mixes encodings, and the code page would garble that line."""
    is_mixed = any(not line.isascii() and "\ufffd" not in line.decode(errors="replace") for line in start.splitlines())
    return not is_mixed and (confidence >= _LEAST_CONFIDENCE or code_page == _WESTERN)


def as_text(file: BinaryIO, encoding: str | None) -> TextIO:
    """Raises UnicodeError, here or while it is read, if the bytes are not text in one encoding."""
    if encoding is None:
        start = file.read(_LOOKED_AT)
        file.seek(0)
        found = chardet.detect(start, max_bytes=_LOOKED_AT, include_encodings=_ENCODINGS)
        encoding = (found["encoding"] or "utf-8").replace("ascii", "utf-8")
        if not encoding.lower().startswith("utf"):
            if not _is_credible(encoding, found["confidence"], start):
                raise UnicodeError
            notify(
                f"Captions that are not in Unicode were read as {encoding}, which is a guess. If they look wrong in "
                "the manifest, give --encoding."
            )
    return io.TextIOWrapper(file, encoding)


def unreadable(encoding: str | None) -> str:
    """What follows a file's name when `as_text` has failed on it."""
    if encoding is not None:
        return f"is not in {encoding}, or not all of it. Give another --encoding, or save it as UTF-8."
    return "is not clearly in one encoding. Save it as UTF-8, or give --encoding, such as cp1252 or gbk."


def cleaned(line: str) -> str:
    """Without the byte order mark of a joined file, or DOS's end mark."""
    return line.removeprefix("\ufeff").removesuffix("\x1a")


def lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE):
        if len(line) == LONGEST_LINE:
            raise TriptychError(f"{path.name} has a line past the limit of {LONGEST_LINE:,} characters.")
        yield cleaned(line)
