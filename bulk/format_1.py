"""Rows that the first release wrote, which have no checksum and do not name their settings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from .ledger import Ledger
from .output import Output, RowError
from .plan import Plan, stamp_digest
from .row_files import as_safetensors, checked_tensors, read_stamp

# Release 1.0.0 resumed such a set without rewriting its rows, and noted that under this name in the settings.
STILL_HELD = "rows of format 1"


def is_held(settings: Mapping[str, Any]) -> bool:
    return settings["format"] == 1 or STILL_HELD in settings


def is_outdated(settings: Mapping[str, Any]) -> bool:
    """Whether the set may hold rows from before the a1111 weighting was corrected."""
    return is_held(settings) and settings.get("weighting") == "a1111"


def _ends_rightly(plan: Plan, tensors: Mapping[str, torch.Tensor], text: str) -> bool:
    """Whether the last value that cannot be zero is there. A power cut leaves a file's end as zeros."""
    pipeline = plan.pipeline
    used = [bound for bound in pipeline.encoders.values() if plan.controls.strengths.get(bound.slot.part, 1.0)]
    pooled = [bound.slot for bound in used if bound.slot.pooled]
    if pooled and "pooled" in tensors:  # which the file holds last
        slots = [slot for slot in pipeline.recipe.slots if slot.pooled]
        later = slots[[slot.key for slot in slots].index(pooled[-1].key) + 1 :]
        return bool(tensors["pooled"][0, -1 - sum(slot.width for slot in later)])
    if used and used[-1].slot.zero_padding:
        (chunk,) = pipeline.tokenize(text, plan.controls)[used[-1].slot.key]
        rows = sum(used[-1].job(chunk).mask or [True] * len(chunk))
        return bool(tensors["cond"][0, rows - 1, -1])
    last = tensors[used[-1].slot.every_layer or "cond"] if used else tensors["cond"]
    return bool(last.flatten()[-1])


def migrate(plan: Plan, output: Output, ledger: Ledger) -> None:
    """Rewrite each whole row that this run wants, with the same tensors. Any other no longer counts as done.

    A row is replaced in one step and readers take both formats, so a run that is killed here leaves the set whole.
    """
    for path, _ in output.written():
        with suppress(OSError, RowError, KeyError, IndexError):  # the row is then encoded again
            stamp = read_stamp(path)
            if "triptych" in stamp or "prompt_sha256" not in stamp:
                continue
            stamp["settings_sha256"] = plan.settings_digest
            row, tensors = ledger.wanting(stamp_digest(stamp)), checked_tensors(path.read_bytes())
            if row is not None and tensors is not None and _ends_rightly(plan, tensors[0], row.text):
                output.replace_file(path, [as_safetensors(tensors[0], stamp)])
