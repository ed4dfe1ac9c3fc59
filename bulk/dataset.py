"""An encoded caption set, for training."""

import json
import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from ..conditioning.result import stacked
from ..errors import TriptychError
from ..notices import notify
from . import format_1
from .output import MANIFEST, SETTINGS, read_settings
from .plan import text_digest
from .row_files import checked_tensors

_AGAIN = "Run the same triptych encode command again."


class EncodedSet(Dataset[dict[str, Any]]):
    """A caption set that `triptych encode --prompts` wrote into `folder`, as a torch Dataset.

    Each row is a dict with `cond` [rows, width], `pooled` and the extras where the target has them, `prompt`, and
    `file_name`, which names the caption's image or is empty. A row's file is checked as it is read.

    >>> rows = triptych.EncodedSet("encoded")
    >>> rows[0]["prompt"], rows[0]["cond"].shape
    ('a red fox', torch.Size([77, 768]))
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not os.path.exists(self.folder / SETTINGS):
            raise TriptychError(f"{folder} is no set in Triptych's format: it has no {SETTINGS}. Name the -o folder.")
        self.settings = read_settings(self.folder / SETTINGS)
        try:
            self._manifest = (self.folder / MANIFEST).read_bytes()
        except FileNotFoundError as error:
            raise TriptychError(f"The set in {folder} is not finished. {_AGAIN}") from error
        except OSError as error:
            raise TriptychError(f"{self.folder / MANIFEST} could not be read: {error.strerror}.") from error
        # Offsets into one bytes object, which a DataLoader's forked workers share instead of copying.
        self._starts, start, bad = array("q"), 0, 0
        while start < len(self._manifest):
            entry, end = self._entry(start)
            if "file" in entry:
                self._starts.append(start)
            else:
                bad += 1
            start = end
        if format_1.is_outdated(self.settings):
            notify(f"The set in {folder} was encoded before the a1111 weighting was corrected. {_AGAIN}")
        if bad:
            notify(f"{bad} of the rows in {folder} were not encoded, and are left out. {MANIFEST} says why.")

    def _entry(self, start: int) -> tuple[dict[str, Any], int]:
        end = self._manifest.find(b"\n", start) + 1 or len(self._manifest)
        try:
            return dict(json.loads(self._manifest[start:end])), end
        except (ValueError, TypeError) as error:
            raise TriptychError(f"{self.folder / MANIFEST} is damaged. {_AGAIN}") from error

    def __repr__(self) -> str:
        return f"<EncodedSet for {self.settings['target']} in {self.folder}: {len(self)} rows>"

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        entry, _ = self._entry(self._starts[index])
        path = self.folder / entry["file"]
        try:
            found = checked_tensors(path.read_bytes())
        except OSError as error:
            raise TriptychError(f"{path} could not be read: {error.strerror}. {_AGAIN}") from error
        if found is None:
            raise TriptychError(f"{path} is damaged. {_AGAIN}")
        tensors, stamp = found
        if stamp.get("prompt_sha256") != text_digest(entry["prompt"]):
            raise TriptychError(f"{path} now holds another prompt. {_AGAIN} Then open the set anew.")
        row = {name: tensor[0] for name, tensor in tensors.items()}
        return {**row, "prompt": entry["prompt"], "file_name": entry.get("file_name", "")}

    @staticmethod
    def collate(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Join rows into a batch, with zeros after the shorter ones and an `attention_mask` that hides those zeros.

        A DataLoader needs it unless all rows have one length, as `--pad-to` gives.

        >>> from torch.utils.data import DataLoader
        >>> rows = triptych.EncodedSet("encoded")
        >>> next(iter(DataLoader(rows, batch_size=2, collate_fn=rows.collate)))["attention_mask"].shape
        torch.Size([2, 77])
        """
        ones = (torch.ones(len(row["cond"]), dtype=torch.int64) for row in rows)
        rows = [{"attention_mask": mask, **row} for mask, row in zip(ones, rows, strict=True)]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return {name: stacked(values) if torch.is_tensor(values[0]) else values for name, values in columns.items()}
