"""The files of one model, a single one or a set of shards, which offer their tensors by name."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch

from ..errors import TriptychError
from . import reparametrised
from .containers.opening import Container, open_container
from .identity import Stamp
from .mapping import Files
from .quant import foreign
from .quant.detection import Unreadable, detect, is_companion
from .quant.format import Format, Layer, refusal
from .sources import weight_sets, whole_name
from .tensors import DTYPES, TensorRef
from .unfinished import check_finished
from .weight import Weight

MAX_EMBEDDED = 64 << 20
_UNDER_A_LAYER = re.compile(r"\.(weight|\w+_quantizer|parametrizations)\.")


@dataclass(frozen=True, eq=False)
class Bundle:
    containers: tuple[Container, ...]

    @property
    def path(self) -> Path:
        return self.containers[0].stamp.path

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return tuple(container.stamp for container in self.containers)

    @property
    def container_format(self) -> str:
        return self.containers[0].contents.format

    @property
    def notices(self) -> list[str]:
        return [notice for container in self.containers for notice in container.contents.notices]

    @cached_property
    def label(self) -> str:
        """The name for messages. Files in model folders all have the same one, so the folder is added."""
        name, folder = whole_name(self.path.name), self.path.parent
        if not re.match(r"(pytorch_|flax_)?model\.", name):
            return name
        if folder.parent.name == "snapshots":  # the hub's cache
            return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
        return f"{folder.name}/{name}"

    @cached_property
    def _as_stored(self) -> dict[str, TensorRef]:
        return {key: stored for container in self.containers for key, stored in container.contents.tensors.items()}

    @cached_property
    def _pairs(self) -> dict[str, tuple[str, str]]:
        return reparametrised.pairs_in(self._as_stored)

    @cached_property
    def tensors(self) -> dict[str, TensorRef]:
        """A matrix that is stored as directions and lengths is one entry here, under its usual name."""
        paired = {key for pair in self._pairs.values() for key in pair}
        matrices = {key: self._as_stored[directions] for key, (directions, _) in self._pairs.items()}
        return {key: stored for key, stored in self._as_stored.items() if key not in paired} | matrices

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {key: value for c in reversed(self.containers) for key, value in c.contents.metadata.items()}

    def files(self, mapped: bool = True) -> Files:
        return Files(self.stamps, mapped)

    def embedded(self, key: str) -> bytes | None:
        """A small file that is kept as a tensor. GGUF has no type for bytes, so converters give each a float."""
        return self._bytes_of(self.tensors[key]) if key in self.tensors else None

    def _bytes_of(self, stored: TensorRef) -> bytes | None:
        if prod(stored.shape) > MAX_EMBEDDED:
            return None
        with self.files(mapped=False) as files:
            if stored.dtype in ("U8", "I8"):
                return stored.bytes(files).numpy().tobytes()
            if stored.dtype not in DTYPES or DTYPES[stored.dtype].itemsize == 1:  # fp8 has lost the values
                return None
            numbers = stored.read(files)
        data = numbers.to(torch.uint8)
        return data.numpy().tobytes() if torch.equal(data.to(numbers.dtype), numbers) else None

    @cached_property
    def _by_stem(self) -> dict[str, dict[str, TensorRef]]:
        stems: dict[str, dict[str, TensorRef]] = defaultdict(dict)
        for key, stored in self.tensors.items():
            # Some quantisers hang their tensors on the weight, or on modules of their own under the layer.
            deeper = _UNDER_A_LAYER.search(key)
            stem = key[: deeper.start()] if deeper else key.rpartition(".")[0]
            stems[stem][key[len(stem) :].removeprefix(".")] = stored
        return stems

    def _parsed_note(self, text: Any) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise TriptychError(
                f"{self.label} has a note on its quantisation that cannot be read. Use another version of the model."
            ) from error

    @cached_property
    def _listed_notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        for container in self.containers:
            layers = self._parsed_note(container.contents.metadata.get("_quantization_metadata", "{}")).get("layers")
            notes.update(layers if isinstance(layers, dict) else {})
        return notes

    def _note(self, stem: str) -> dict[str, Any]:
        """ComfyUI's description of a quantised layer: from the file's metadata, or else a tensor beside it."""
        if stem not in self._listed_notes and f"{stem}.comfy_quant" in self.tensors:
            self._listed_notes[stem] = self._parsed_note(self.embedded(f"{stem}.comfy_quant"))
        note = self._listed_notes.get(stem)
        if note is None:
            return {}
        return {"format": None, **note} if isinstance(note, dict) else {"format": note}

    def notes(self) -> dict[str, dict[str, Any]]:
        """The note of each layer that has one."""
        stems = [key.removesuffix(".weight") for key in self.tensors if key.endswith(".weight")]
        return {stem: note for stem in stems if (note := self._note(stem))}

    def _format(self, key: str) -> Format:
        if key in self._pairs:
            return reparametrised.matrix(*map(self._format, self._pairs[key]))
        stored, (stem, _, leaf) = self._as_stored[key], key.rpartition(".")
        if leaf != "weight":
            return detect(Layer(self.label, key, stored, {}, {}))
        try:
            note = self._note(stem)
        except TriptychError as error:
            return Unreadable(stored, str(error))
        beside = {name: other for name, other in self._by_stem[stem].items() if name != leaf}
        return detect(Layer(self.label, stem, stored, beside, note, self._bytes_of))

    def weight(self, key: str) -> Weight:
        """The tensor of this name, in whichever format it is."""
        return Weight(self._format(key))

    def stock_reads(self, prefixes: tuple[str, ...] = ("",)) -> bool:
        """Return whether ComfyUI knows the formats of all the weights under these prefixes."""
        if any(key.startswith(prefixes) for key in self._pairs):
            return False
        stems = [stem for stem, beside in self._by_stem.items() if any(is_companion(f".{name}") for name in beside)]
        keys = [key for stem in stems if (key := f"{stem}.weight") in self.tensors and key.startswith(prefixes)]
        return all(self._format(key).stock_reads for key in keys)

    def refuse_unfinished(self, needed: Collection[str] = ()) -> None:
        """`needed` are keys of tensors that cannot be all zeros."""
        with self.files(mapped=False) as files:
            for container in self.containers:
                check_finished(container.contents.tensors, files, needed)

    def refuse_foreign_formats(self, prefix: str) -> None:
        """Some quantisations leave no tensor under a weight's own name, so that it would only seem to be missing."""
        if name := foreign.in_place_of_weights(key for key in self.tensors if key.startswith(prefix)):
            raise refusal(self.label, name)


def open_bundles(path: Path) -> list[Bundle]:
    """Only a diffusers folder gives several."""
    return [Bundle(tuple(map(open_container, files))) for files in weight_sets(path)]
