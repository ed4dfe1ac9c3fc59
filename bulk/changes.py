"""The changes that a command asks for on its encoders, as plain values."""

from dataclasses import dataclass, field
from typing import Any

from ..encoders.encoder import Encoder, load
from ..encoders.lora import NoLayers
from ..errors import TriptychError


def _index_of(part: str | None, encoders: list[Encoder], what: str, example: str) -> int:
    parts = [encoder.architecture.part for encoder in encoders]
    if (part is None and len(encoders) > 1) or part not in (None, *parts):
        raise TriptychError(f"Say which encoder the {what} is for, as in {example}. Loaded: {', '.join(parts)}.")
    return 0 if part is None else parts.index(part)


def _add_lora(encoders: list[Encoder], part: str | None, file: str, strength: float) -> None:
    """A LoRA that names no part goes to every encoder that it has layers for."""
    chosen = [index for index, encoder in enumerate(encoders) if part in (None, encoder.architecture.part)]
    if not chosen:
        raise TriptychError(f"The LoRA {file} is given for {part}, which is not loaded. Add that --encoder.")
    unused = []
    for index in chosen:
        try:
            encoders[index] = encoders[index].lora(file, strength)
        except NoLayers:
            unused.append(encoders[index].name)
    if len(unused) == len(chosen):
        raise TriptychError(f"{file} has no layers for {' or '.join(unused)}. Leave out that --lora.")


@dataclass(frozen=True)
class Changes:
    """Each entry starts with the part that it is for. They are applied in the order of these fields."""

    blends: list[tuple[str | None, str, float]] = field(default_factory=list)  # with a source and its share
    loras: list[tuple[str | None, str, float]] = field(default_factory=list)  # with a file and its strength
    layers: list[tuple[str | None, int]] = field(default_factory=list)
    sliders: list[tuple[str | None, dict[str, Any]]] = field(default_factory=list)  # with the arguments of steer

    def applied_to(self, *loaded: Encoder) -> list[Encoder]:
        encoders = list(loaded)
        for part, source, amount in self.blends:
            own_part = part and part.partition(":")[0]  # clip_l:2 is the second CLIP-L of the other file
            encoder = encoders[index := _index_of(own_part, encoders, "blend", "clip_l=FILE@0.5")]
            other = load(source, part or encoder.architecture.part, precision=encoder.precision)
            encoders[index] = encoder.blend(other, amount)
        for lora in self.loras:
            _add_lora(encoders, *lora)
        for part, layer in self.layers:
            index = _index_of(part, encoders, "layer", "clip_l=-2")
            encoders[index] = encoders[index].at_layer(layer)
        for part, arguments in self.sliders:
            index = _index_of(part, encoders, "slider", "t5=FILE")
            encoders[index] = encoders[index].steer(**arguments)
        return encoders
