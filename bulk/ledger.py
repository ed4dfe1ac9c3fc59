"""A job's rows, and how far each file is. They lie in a temporary database, so memory does not grow with the set."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .rows import Row

_PAGE = 1024
# Texts are kept as JSON, since SQLite refuses the broken characters that must come back as a row's error.
_TABLES = """
CREATE TABLE rows (row TEXT, file TEXT);
CREATE TABLE files (file TEXT PRIMARY KEY, row TEXT, digest TEXT, outcome TEXT, caption TEXT);
CREATE INDEX by_digest ON files (digest) WHERE outcome IS NULL;
CREATE INDEX by_caption ON files (caption);
CREATE TABLE kept (identity TEXT PRIMARY KEY);
CREATE TABLE spares (file TEXT PRIMARY KEY, path TEXT);
"""


@dataclass(frozen=True)
class Result:
    notices: Sequence[str] = ()
    error: str | None = None


def _key(name: str) -> str:
    return json.dumps(os.path.normcase(name))


def _identity(path: Path) -> str | None:
    status = os.stat(path)
    return f"{status.st_dev} {status.st_ino}" if status.st_ino else None


def _row(text: str) -> Row:
    return Row(**json.loads(text))


class Ledger:
    """Rows that have the same name share a file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def add(self, row: Row) -> None:
        self._database.execute("INSERT INTO rows VALUES (?, ?)", (json.dumps(vars(row)), _key(row.name)))

    def add_file(self, row: Row, digest: str, caption_digest: str) -> None:
        values = (_key(row.name), json.dumps(vars(row)), digest, caption_digest)
        self._database.execute("INSERT INTO files VALUES (?, ?, ?, NULL, ?)", values)

    def has_caption(self, caption_digest: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE caption = ?", (caption_digest,)).fetchone())

    def digest(self) -> str:
        """Equal for sources that have the same captions, under the same names and for the same images."""
        hasher = hashlib.sha256()
        for (text,) in self._database.execute("SELECT row FROM rows ORDER BY rowid"):
            row = _row(text)
            hasher.update(json.dumps([row.name, row.image, row.text]).encode())
        return hasher.hexdigest()

    def find(self, name: str) -> tuple[Row, Result | None] | None:
        """The first row of that name, and its result once it has one."""
        found = self._database.execute("SELECT row, outcome FROM files WHERE file = ?", (_key(name),)).fetchone()
        return found and (_row(found[0]), found[1] and Result(*json.loads(found[1])))

    def settle(self, row: Row, result: Result) -> None:
        values = (json.dumps([result.notices, result.error]), _key(row.name))
        self._database.execute("UPDATE files SET outcome = ? WHERE file = ?", values)

    def waiting(self) -> Iterator[Row]:
        """Files that have no result yet. They may be settled meanwhile."""
        query, last = "SELECT rowid, row FROM files WHERE rowid > ? AND outcome IS NULL ORDER BY rowid LIMIT ?", 0
        while page := self._database.execute(query, (last, _PAGE)).fetchall():
            last = page[-1][0]
            yield from (_row(text) for _, text in page)

    def wanting(self, digest: str) -> Row | None:
        """A waiting row with that stamp, for which no spare file has been found."""
        query = "SELECT row FROM files WHERE digest = ? AND outcome IS NULL LIMIT 1"
        found = self._database.execute(query, (digest,)).fetchone()
        return found and _row(found[0])

    def add_spare(self, row: Row, path: str) -> None:
        self._database.execute("UPDATE files SET digest = NULL WHERE file = ?", (_key(row.name),))
        self._database.execute("INSERT INTO spares VALUES (?, ?)", (_key(row.name), json.dumps(path)))

    def spare(self, row: Row) -> str | None:
        found = self._database.execute("SELECT path FROM spares WHERE file = ?", (_key(row.name),)).fetchone()
        return found and json.loads(found[0])

    def mark_kept(self, path: Path) -> None:
        if identity := _identity(path):
            self._database.execute("INSERT OR IGNORE INTO kept VALUES (?)", (identity,))

    def is_marked_kept(self, path: Path) -> bool:
        """Also under another name: through a linked folder, or in another letter case."""
        return bool(self._database.execute("SELECT 1 FROM kept WHERE identity = ?", (_identity(path),)).fetchone())

    def results(self) -> Iterator[tuple[Row, Result]]:
        """Every row, in the source's order."""
        query = "SELECT rows.row, outcome FROM rows LEFT JOIN files USING (file) ORDER BY rows.rowid"
        for text, outcome in self._database.execute(query):
            row = _row(text)
            yield row, Result(error=row.error) if row.error else Result(*json.loads(outcome))
