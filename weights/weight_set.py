"""Named weights from any files: all that the engine is told about a model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .bundle import Bundle
from .identity import Stamp
from .mapping import Files
from .weight import Weight


@dataclass(frozen=True, eq=False)
class WeightSet:
    label: str  # for messages
    stamps: tuple[Stamp, ...]
    weights: Mapping[str, Weight]
    tables: frozenset[str] = frozenset()  # embedding tables, of which only some rows are ever read
    reading: str = ""  # whatever tells this from another reading of the same files

    @classmethod
    def of(cls, bundle: Bundle) -> "WeightSet":
        """Every tensor of the files, under its own name."""
        return cls(bundle.label, bundle.stamps, {key: bundle.weight(key) for key in bundle.tensors})

    @property
    def identity(self) -> str:
        """Read it anew for each cache key: a file that was touched since is a miss, though it is no error."""
        return repr(([stamp.key() for stamp in self.stamps], self.reading))

    def files(self, mapped: bool = True) -> Files:
        return Files(self.stamps, mapped)

    def verify(self) -> None:
        for stamp in self.stamps:
            stamp.verify()

    def content_digest(self) -> str:
        """A hash of all the weights, which stays the same when the file is copied or moved. Encoded sets store it."""
        digest = hashlib.sha256()
        with self.files() as files:
            for _, weight in sorted(self.weights.items()):
                for scale in weight.format.scales:
                    digest.update(scale.floats(files).numpy().data)
                for tile in weight.tiles(files, 1 << 22):
                    digest.update(tile.values.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
