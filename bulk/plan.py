"""Everything that decides a result, as plain values that another process can rebuild it from."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from ..conditioning.pipeline import Pipeline, combine
from ..conditioning.prompts import Controls
from ..encoders.edits import content_digest
from ..encoders.encoder import Encoder, encoder_of, load
from ..errors import PromptError, TriptychError
from ..tokenizers.embeddings import KEYWORD
from .changes import Changes
from .formats import Native, SetFormat
from .row_files import RowLabel
from .rows import Row


@dataclass(frozen=True)
class Outcome:
    row: Row
    data: bytes = b""  # the file
    notices: Sequence[str] = ()
    error: str | None = None


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()


def stamp_digest(stamp: RowLabel) -> str:
    """Equal for rows whose files are interchangeable."""
    return text_digest(repr([stamp.get(f"{name}_sha256") for name in ("prompt", "tokens", "settings")]))


@dataclass(frozen=True)
class Plan:
    target: str
    encoders: list[dict[str, Any]]  # arguments of load
    options: dict[str, Any] = field(default_factory=dict)  # arguments of combine
    controls: Controls = field(default_factory=lambda: Controls("plain"))
    changes: Changes = field(default_factory=Changes)
    devices: dict[str, str] = field(default_factory=dict)  # by part, in place of the one in `encoders`
    precisions: dict[str, str] = field(default_factory=dict)  # likewise
    masked: tuple[str, ...] = ()  # parts that a trainer is told to mask
    format: SetFormat = Native("raw", "fp32")

    def __getstate__(self) -> dict[str, Any]:
        """Handles name files by this machine's ids, so another process opens its own."""
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def on_cpu(self) -> "Plan":
        return replace(self, encoders=[{**arguments, "device": "cpu"} for arguments in self.encoders], devices={})

    def _loaded(self) -> list[Encoder]:
        encoders = [load(**arguments) for arguments in self.encoders]
        parts = [encoder.architecture.part for encoder in encoders]
        if absent := [part for part in (*self.devices, *self.precisions) if part not in parts]:
            raise TriptychError(f"A device or precision is given for {absent[0]}, which is not loaded. Leave it out.")
        for index, (part, one) in enumerate(zip(parts, encoders, strict=True)):
            own = self.devices.get(part, one.device), self.precisions.get(part, one.precision)
            # A vocabulary that is named for the whole set is never meant for its CLIPs.
            tokenizer = None if len(parts) > 1 and part.startswith("clip") else one.tokenizer
            encoders[index] = replace(encoder_of(one.checkpoint, *own, tokenizer), layer=one.layer)
        return encoders

    @cached_property
    def pipeline(self) -> Pipeline:
        pipeline = combine(self.target, *self.changes.applied_to(*self._loaded()), **self.options)
        bound = {
            key: replace(one, slot=replace(one.slot, masked=True)) if one.slot.part in self.masked else one
            for key, one in pipeline.encoders.items()
        }
        pipeline = replace(pipeline, encoders=bound)
        self.format.check(pipeline)
        return pipeline

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What an encoded set records. Files count by their content, so they may be copied or moved."""
        pipeline, controls = self.pipeline, self.controls
        settings: dict[str, Any] = {
            "target": self.target,
            "syntax": controls.syntax,
            "weighting": controls.weighting,
            "max_length": controls.max_length or pipeline.max_length,
            "stand_in": pipeline.stand_in,
        }
        # These are recorded only where they are used, so that a set from before they existed has the same digest.
        later = {
            "convention": None if pipeline.convention == "comfy" else pipeline.convention,
            "pad_to": self.options.get("pad_to"),
            "clip_skip": dict(pipeline.layers) or None,
            "masked": sorted(self.masked) or None,
            "dtype": None if self.format.dtype == "fp32" else self.format.dtype,
            **{
                f"{one.slot.part} LoRAs": content_digest(one.encoder.edits) or None
                for one in pipeline.encoders.values()
            },
        }
        settings |= {name: value for name, value in later.items() if value is not None}
        for bound in pipeline.encoders.values():
            encoder, slot, architecture = bound.encoder, bound.slot, bound.encoder.architecture
            shown = (architecture.heads, architecture.activation, architecture.eps, architecture.max_distance)
            own = {
                "weights": encoder.checkpoint.content_digest(),
                "config": [*shown, architecture.rope_theta, [round(f, 6) for f in architecture.rope_factors]],
                "vocabulary": text_digest("\n".join(map(encoder.vocabulary.piece, range(encoder.vocabulary.size)))),
                "bf16": encoder.precision == "bf16",
                "sliders": encoder.steering.digest if encoder.steering else None,
                "template": slot.template,
                "layer": slot.layer,
                "text": controls.texts.get(slot.part),
                "strength": controls.strengths.get(slot.part, 1.0),
            }
            settings |= {f"{slot.part} {name}": value for name, value in own.items()}
        return settings

    @cached_property
    def settings_digest(self) -> str:
        return text_digest(json.dumps(self.settings, sort_keys=True))

    def stamp(self, text: str) -> RowLabel:
        """What decides one row's result: the settings, its text, and the embeddings that it names."""
        stamp = {"prompt_sha256": text_digest(text), "settings_sha256": self.settings_digest}
        if self.controls.syntax != "plain" and any(KEYWORD in own for own in (text, *self.controls.texts.values())):
            digest = hashlib.sha256()
            with suppress(PromptError):  # encoding the row reports it
                for chunk in chain(*self.pipeline.tokenize(text, self.controls).values()):
                    for token, _ in chunk:
                        digest.update(b"%d," % token if isinstance(token, int) else token.float().numpy().tobytes())
            stamp["tokens_sha256"] = digest.hexdigest()
        return stamp

    def encode(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        results = self.pipeline.encode_each((row.text for row in rows), self.controls)
        for row, result in zip(rows, results, strict=True):
            try:
                if isinstance(result, PromptError):
                    raise result
                stamp = {**self.stamp(row.text), "notices": json.dumps(result.notices)}
                outcome = Outcome(row, self.format.serialised(result, row.text, stamp, self.pipeline), result.notices)
            except PromptError as error:
                outcome = Outcome(row, error=str(error))
            yield outcome
