"""Slider files: control vectors in llama.cpp's GGUF form, alone or in named sets."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from ..atomic import replacing
from ..engine.values import all_finite
from ..errors import TriptychError, finite, first_few, quoted
from ..weights.containers import gguf_file
from ..weights.containers.contents import PendingTensor
from ..weights.containers.opening import open_container
from ..weights.mapping import Files
from ..weights.tensors import FLOATS

Directions = dict[int, torch.Tensor]  # by zero-based block

_IN_SET = re.compile(r"(?P<model>.+)-(?P<axis>[^-]+?)__(?P<direction>.+)\.gguf", re.IGNORECASE)


def read(path: Path) -> Directions:
    container = open_container(path)
    directions = {}
    with Files([container.stamp], mapped=False) as files:
        for name, stored in container.contents.tensors.items():
            block = re.fullmatch(r"direction\.(\d{1,4})", name)
            if block is None or stored.dtype not in FLOATS or len(stored.shape) != 1 or not stored.size:
                raise TriptychError(f"{path.name} is not a slider: it holds {quoted(name)}. Choose a slider's file.")
            directions[int(block[1])] = stored.floats(files)
    if not directions or not all(all_finite(direction) for direction in directions.values()):
        raise TriptychError(f"{path.name} is an empty slider, or holds NaN. Make or download it again.")
    return directions


def write(path: Path, directions: Directions, model_hint: str) -> None:
    def pending(block: int, direction: torch.Tensor) -> PendingTensor:
        data = direction.float().numpy().tobytes()
        return PendingTensor(f"direction.{block}", "F32", (len(direction),), len(data), lambda: [data])

    metadata = {
        "general.architecture": "controlvector",
        "controlvector.model_hint": model_hint,
        "controlvector.layer_count": np.uint32(len(directions)),
    }
    with replacing(path) as temporary:
        gguf_file.write(temporary, [pending(*item) for item in sorted(directions.items())], metadata)


def debias_of(path: Path) -> Path | None:
    """The `__debias` file of the set to which this direction belongs."""
    name = _IN_SET.fullmatch(path.name)
    if name is None or name["direction"] == "debias":
        return None
    debias = path.with_name(f"{name['model']}-{name['axis']}__debias{path.suffix}")
    return debias if debias.is_file() else None


def select(folder: Path, choices: str, widths: Collection[int]) -> list[tuple[Path, float]]:
    """The files and weights that a string such as `mood:dark:0.5,tone:warm:1` names."""
    if not os.path.isdir(folder):
        raise TriptychError(f"{folder} is not a folder. A selection needs the folder that holds the sliders.")
    sets: dict[str, dict[str, list[Path]]] = {}
    for path in sorted(folder.iterdir()):
        if (name := _IN_SET.fullmatch(path.name)) and name["direction"] != "debias":
            sets.setdefault(name["axis"], {}).setdefault(name["direction"], []).append(path)
    offered = first_few((f"{axis}:{direction}" for axis in sets for direction in sets[axis]), 40) or "none"
    chosen = []
    for choice in choices.split(","):
        fields = [field.strip() for field in choice.split(":")]
        if len(fields) != 3:
            raise TriptychError(
                f"{quoted(choice)} is not axis:direction:weight, as in mood:dark:0.5. Found: {offered}."
            )
        axis, direction, weight = fields
        paths = sets.get(axis, {}).get(direction, [])
        if not paths:
            what = f"direction {quoted(direction)} on {axis}" if axis in sets else f"axis {quoted(axis)}"
            raise TriptychError(f"{folder.name} has no {what}. Found: {offered}.")
        fitting = [path for path in paths if all(len(one) in widths for one in read(path).values())] or paths[:1]
        if len(fitting) > 1:
            names = first_few(path.name for path in fitting)
            raise TriptychError(f"{axis}:{direction} could mean {names}. Choose one of the files itself.")
        chosen.append((fitting[0], finite(weight, f"The weight of {axis}:{direction}")))
    return chosen
