"""Named weights from any files: all that the engine is told about a model."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from .bundle import Bundle
from .gaps import STRIDE
from .identity import Stamp
from .mapping import Files
from .weight import Weight

_LOOKS = 4096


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

    def look_for_gaps(self) -> None:
        """For weights that another program reads: look at a few thousand evenly spread places, and raise for a gap."""
        formats = [weight.format for name, weight in self.weights.items() if name not in self.tables]
        tensors = [one for format in formats for one in (format.stored, *format.scales) if one.loaded is None]
        step = max(sum(stored.size for stored in tensors) // _LOOKS, STRIDE)
        places: dict[Path, set[int]] = defaultdict(set)
        for stored in tensors:
            for offset, size in stored.extents:
                places[stored.path].update(range(offset + -offset % step, offset + size, step))
        with self.files(mapped=False) as files:
            for path in places:
                files.examine(path, sorted(places[path]))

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
