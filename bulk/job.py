"""Encode a caption set into a folder, so that a killed run goes on where it stopped."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import TriptychError
from .captions import Captions
from .claiming import claim
from .ledger import Ledger, Result
from .output import Output, RowError
from .plan import Outcome, Plan, stamp_digest
from .row_files import RowLabel, is_ours, is_whole, read_stamp
from .rows import EMPTY, Row

WINDOW = 2048  # rows that are held, and sorted by length, at a time
Encode = Callable[[Sequence[Row]], Iterator[Outcome]]


@dataclass
class Tally:
    total: int = 0  # what is encoded, kept or bad by the end
    encoded: int = 0
    kept: int = 0  # from an earlier run
    bad: int = 0
    noticed: int = 0
    empty: int = 0
    skipped: int = 0


@dataclass
class SetJob:
    """`report` gets the tally after each row, with the row if it is bad, empty or skipped."""

    plan: Plan
    output: Output
    ledger: Ledger
    report: Callable[[Tally, Row | None], None]
    tally: Tally = field(default_factory=Tally)

    def read(self, captions: Captions) -> None:
        """The source is read once, before any encoding, so saving it during the run changes nothing."""
        for written in captions:
            row = self.plan.format.prepared(written, self.output.root)
            if row.skipped and row.skipped != EMPTY:
                self.tally.skipped += 1
                self.report(self.tally, row)
                continue
            if not row.text and not row.error:
                self.tally.empty += 1
                self.report(self.tally, replace(row, skipped=EMPTY))
            if not row.skipped:
                self._add(row)

    def _add(self, row: Row) -> None:
        found = None if row.error else self.ledger.find(row.name)
        if found is None or found[0].text != row.text:
            self.tally.total += 1
        if found is None and not row.error:
            stamp = self.plan.stamp(row.text)
            self.ledger.add_file(row, stamp_digest(stamp), stamp["prompt_sha256"])
        elif found and (found[1] or found[0].text != row.text):
            first, result = found
            advice = "Choose one kind with --caption-extension" if row.own_file else "Keep one, or rename an image"
            error = f"{first.where} and {row.where} have other captions for {self.output.file_name(row)}. {advice}."
            if result is None:
                self._settle(first, Result(error=error))
            row = replace(row, error=error)
        self.ledger.add(row)
        if row.error:
            self.tally.bad += 1
            self.report(self.tally, row)

    def _settle(self, row: Row, result: Result) -> None:
        self.ledger.settle(row, result)
        if result.error:
            self.tally.bad += 1
        elif result.notices or row.notice:
            self.tally.noticed += 1
        self.report(self.tally, replace(row, error=result.error) if result.error else None)

    def _keep(self, row: Row, stamp: RowLabel) -> None:
        self.tally.kept += 1
        self._settle(row, Result(json.loads(stamp.get("notices", "[]"))))

    def keep_what_is_right(self) -> None:
        for row in self.ledger.waiting():
            try:
                path = self.output.existing(row)
                stamp = read_stamp(path) if path else {}
                if path and self.plan.stamp(row.text).items() <= stamp.items() and is_whole(path):
                    self.ledger.mark_kept(path)
                    self._keep(row, stamp)
            except RowError as error:
                self._settle(row, Result(error=str(error)))
            except OSError:
                pass  # it is encoded again

    def _is_kept(self, name: str, text: str | None = None) -> bool:
        row, result = self.ledger.find(name) or (None, None)
        return row is not None and result is not None and not result.error and text in (None, row.text)

    def manifest_stays_true(self) -> bool:
        """Whether this run leaves every file of the last manifest as it is."""
        suffix = self.plan.format.suffix
        try:
            with open(self.output.manifest, "rb") as lines:
                entries = (entry for entry in map(json.loads, lines) if "file" in entry)
                return all(self._is_kept(entry["file"].removesuffix(suffix), entry["prompt"]) for entry in entries)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def reuse_moved_rows(self) -> None:
        """Give each waiting row the file that its caption had under another name. All are set aside first, since one
        row's old name is often another's new one."""
        own_folder = self.plan.format.own_folder
        for path, name in self.output.written():
            with suppress(OSError):  # its row is then encoded again, or reported
                if (name and self._is_kept(name)) or self.ledger.is_marked_kept(path) or not is_ours(path, own_folder):
                    continue
                stamp = read_stamp(path)
                row = self.ledger.wanting(stamp_digest(stamp))
                if row is not None and is_whole(path):
                    self.ledger.add_spare(row, str(self.output.set_aside(path)))
                elif name is None or (stamp and not own_folder):  # a trainer would take it for its image's
                    path.unlink()
        for row in self.ledger.waiting():
            if spare := self.ledger.spare(row):
                with suppress(RowError, OSError):
                    stamp = read_stamp(Path(spare))
                    self.output.write(row, Path(spare))
                    self._keep(row, stamp)

    def encode_the_rest(self, encode: Encode, size: int) -> None:
        waiting = self.ledger.waiting()
        while window := list(islice(waiting, size)):
            unanswered = {row.name for row in window}
            for outcome in encode(sorted(window, key=lambda row: len(row.text))):
                if outcome.row.name in unanswered:  # a task that was run again may answer twice
                    unanswered.remove(outcome.row.name)
                    self._settle(outcome.row, self._written(outcome))

    def _written(self, outcome: Outcome) -> Result:
        if outcome.error:
            return Result(error=outcome.error)
        try:
            self.output.write(outcome.row, outcome.data)
        except RowError as error:
            return Result(error=str(error))
        self.tally.encoded += 1
        return Result(outcome.notices)

    def entries(self) -> Iterator[dict[str, Any]]:
        for row, result in self.ledger.results():
            entry: dict[str, Any] = {"source": row.where, "prompt": row.text}
            if row.image:
                entry["file_name"] = row.image
            if result.error:
                yield {**entry, "error": result.error}
            else:
                notices = [*filter(None, [row.notice]), *result.notices]
                yield {**entry, "file": self.output.file_name(row), "notices": notices}


def run(
    plan: Plan,
    captions: Captions,
    output: Output,
    encode: Encode,
    report: Callable[[Tally, Row | None], None],
    overwrite: bool = False,
    window: int | None = None,
) -> Tally:
    """`encode` may answer in any order."""
    try:
        with closing(Ledger()) as ledger:
            job = SetJob(plan, output, ledger, report)
            job.read(captions)
            if not job.tally.total:
                raise TriptychError(f"{captions.path} holds no prompts.")
            with output.locked():
                claim(plan, captions, output, ledger, overwrite)
                output.sweep()
                job.keep_what_is_right()
                if not job.manifest_stays_true():
                    output.withdraw_manifest()
                job.reuse_moved_rows()
                job.encode_the_rest(encode, window or WINDOW)
                output.write_manifest(job.entries())
            return job.tally
    except sqlite3.OperationalError as error:
        raise TriptychError(f"The list of rows could not be kept in the temporary folder: {error}.") from error
