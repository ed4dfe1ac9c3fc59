"""What Triptych Load CLIP was asked for. Only headers have been read."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch

from ...errors import TriptychError
from ...model_management import CPU, pick_device
from ...weights.identity import Stamp
from .. import folders
from .files.opening import State

WEIGHTS = ("auto", "streamed", "stock")
_SIDE_FILES = (".model", ".json")
# With this many encoders stock builds one model, whatever the type.
_ONLY_TYPE = {3: "sd3", 4: "hidream"}


@dataclass(frozen=True, eq=False)
class Request:
    states: tuple[State, ...]
    kind: str  # the loader's type
    device_name: str
    precision: str
    weights: str

    def __post_init__(self) -> None:
        count = len(self.states)
        if count > 4 or (count in _ONLY_TYPE and self.kind not in (_ONLY_TYPE[count], "stable_diffusion")):
            raise TriptychError(
                f"Type {self.kind} does not take {count} encoders ({self.label}). "
                "Only sd3 takes three, and only hidream four. Check the type, or set a file to none."
            )

    @property
    def label(self) -> str:
        return " + ".join(state.label for state in self.states)

    @cached_property
    def stamps(self) -> tuple[Stamp, ...]:
        bundles = [bundle for state in self.states for bundle in state.bundles]
        return tuple({stamp.path: stamp for bundle in bundles for stamp in bundle.stamps}.values())

    @cached_property
    def _side_files(self) -> list[tuple[str, int, int]]:
        """A file that stock cannot read as it is may take its settings or vocabulary from those around it."""
        places = {
            stamp.path.parent for state in self.states if not state.stock_path for stamp in state.bundles[0].stamps
        }
        places |= {child for place in places for child in (*place.glob("tokenizer*"), *place.parent.glob("tokenizer*"))}
        found = [file for place in places if place.is_dir() for file in place.iterdir() if file.suffix in _SIDE_FILES]
        return sorted((str(file), os.path.getsize(file), file.stat().st_mtime_ns) for file in found if file.is_file())

    @property
    def identity(self) -> str:
        """Of the files and the type: all that decides which model is built."""
        stamps = [stamp.key() for stamp in self.stamps]
        parts = [(state.part, len(state.weights)) for state in self.states]
        return hashlib.sha256(repr((stamps, parts, self._side_files, self.kind)).encode()).hexdigest()

    @property
    def clip_type(self) -> Any:
        """As in stock's loaders, a type that has no member of its own, such as sdxl, is the default one."""
        return getattr(comfy.sd.CLIPType, self.kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)

    @cached_property
    def device(self) -> torch.device:
        return pick_device(self.device_name, management.text_encoder_device())

    @property
    def embedding_folders(self) -> list[str]:
        return folders.embeddings()

    @property
    def stock_options(self) -> dict[str, Any]:
        return {} if self.device_name == "auto" else {"load_device": self.device, "offload_device": CPU}

    def verify(self) -> None:
        for stamp in self.stamps:
            stamp.verify()
