"""What a loader asks for: a call of stock's `load_clip`, and our reading of its files. Only headers have been read."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import torch

from ...engine.hashing import digest
from ...model_management import CPU
from ...walking import real_path
from ...weights.identity import Stamp
from ..clip.protocols import Clip
from ..compat import supplying_files
from .files.adapting import adapted_to
from .files.encoder_file import EncoderFile

_SIDE_FILES = (".model", ".json")


@dataclass(frozen=True, eq=False)
class LoadRequest:
    files: tuple[EncoderFile, ...]
    kind: str  # the loader's type
    load_clip: Callable[..., Any]  # stock's
    arguments: Mapping[str, Any]  # all but the paths, whether we know them or not
    precision: str = "auto"
    weights: str = "auto"

    @property
    def label(self) -> str:
        return " + ".join(file.label for file in self.files)

    @property
    def stock_reads_the_files(self) -> bool:
        return all(file.is_stocks for file in self.files)

    @cached_property
    def stamps(self) -> tuple[Stamp, ...]:
        bundles = [bundle for file in self.files for bundle in file.bundles]
        return tuple({stamp.path: stamp for bundle in bundles for stamp in bundle.stamps}.values())

    @cached_property
    def _side_files(self) -> list[tuple[str, int, int]]:
        """The size and time of the files around one that stock cannot read, which may hold its settings."""
        places = {stamp.path.parent for file in self.files if not file.is_stocks for stamp in file.bundles[0].stamps}
        places |= {child for place in places for child in (*place.glob("tokenizer*"), *place.parent.glob("tokenizer*"))}
        found = [file for place in places if place.is_dir() for file in place.iterdir() if file.suffix in _SIDE_FILES]
        return sorted((str(file), os.path.getsize(file), file.stat().st_mtime_ns) for file in found if file.is_file())

    def wants_stock(self, device: torch.device) -> bool:
        """Return whether the `weights` input asks for ComfyUI to hold the weights, on this device."""
        return self.weights == "stock" or (self.weights == "auto" and device != CPU)

    @property
    def is_away(self) -> bool:
        """Whether a file's whole folder is gone, as when a drive is unplugged or a network share sleeps."""
        return not all(stamp.path.exists() or real_path(stamp.path).parent.is_dir() for stamp in self.stamps)

    @property
    def identity(self) -> str:
        """A hash of the files and the type. While the files are away, it is that of the files as they were loaded."""
        parts, is_away = [(file.part, len(file.weights)) for file in self.files], self.is_away
        files = [(stamp.status, stamp.digest, stamp.status) if is_away else stamp.key() for stamp in self.stamps]
        return digest(files, parts, self._side_files, self.kind)

    def verify(self) -> None:
        """Raise if a file has changed or was deleted. If its folder is away, known prompts can still be served."""
        for stamp in () if self.is_away else self.stamps:
            stamp.verify()

    def reading(self, tensors_of: Callable[[EncoderFile], dict[str, Any]]) -> AbstractContextManager[None]:
        """Give stock these tensors when it reads one of our files. A checkpoint gives its encoders in turn."""
        turns = {file.path: cycle([one for one in self.files if one.path == file.path]) for file in self.files}
        return supplying_files(lambda path: tensors_of(next(turns[path])) if path in turns else None)

    def load(self, options: Mapping[str, Any], **more: Any) -> Clip:
        """Call stock's loader, with these further model options and arguments."""
        more["model_options"] = {**self.arguments.get("model_options", {}), **options}
        with adapted_to(self.files, self.label):
            return self.load_clip([file.path for file in self.files], **{**self.arguments, **more})
