"""What a loader asks for: a call of stock's `load_clip`, and our reading of its files. Only headers have been read."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import comfy.utils

from ...engine.hashing import digest
from ...errors import FinalError
from ...weights.identity import Stamp
from ..replacing import replaced
from .files.encoder_file import EncoderFile

_SIDE_FILES = (".model", ".json")
# With this many encoders stock builds one model, whatever the type.
_ONLY_TYPE = {3: "sd3", 4: "hidream"}


@dataclass(frozen=True, eq=False)
class Request:
    files: tuple[EncoderFile, ...]
    kind: str  # the loader's type
    load_clip: Callable[..., Any]  # stock's
    arguments: Mapping[str, Any]  # all but the paths, whether we know them or not
    precision: str = "auto"
    weights: str = "auto"

    def __post_init__(self) -> None:
        count = len(self.files)
        if count > 4 or (count in _ONLY_TYPE and self.kind not in (_ONLY_TYPE[count], "stable_diffusion")):
            raise FinalError(
                f"Type {self.kind} does not take {count} encoders ({self.label}). "
                "Only sd3 takes three, and only hidream four. Check the type, or set a file to none."
            )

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

    @property
    def identity(self) -> str:
        """A hash of the files and the type. The model's own state, which is in every key too, has the rest."""
        parts = [(file.part, len(file.weights)) for file in self.files]
        return digest([stamp.key() for stamp in self.stamps], parts, self._side_files, self.kind)

    def verify(self) -> None:
        for stamp in self.stamps:
            stamp.verify()

    @contextmanager
    def reading(self, tensors_of: Callable[[EncoderFile], dict[str, Any]]) -> Iterator[None]:
        """Inside, stock gets these tensors when it reads one of our files. A checkpoint gives its encoders in turn."""
        by_path, read = defaultdict(list), comfy.utils.load_torch_file
        for file in self.files:
            by_path[file.path].append(file)
        turns = {path: cycle(files) for path, files in by_path.items()}

        def load_torch_file(path: str, *args: Any, return_metadata: bool = False, **kwargs: Any) -> Any:
            if path not in turns:
                return read(path, *args, return_metadata=return_metadata, **kwargs)
            tensors = tensors_of(next(turns[path]))
            return (tensors, {}) if return_metadata else tensors

        with replaced(comfy.utils, "load_torch_file", load_torch_file):
            yield

    def load(self, options: Mapping[str, Any], **more: Any) -> Any:
        """Stock's CLIP, with these further model options and arguments."""
        more["model_options"] = {**self.arguments.get("model_options", {}), **options}
        return self.load_clip([file.path for file in self.files], **{**self.arguments, **more})
