"""What the nodes do that change one encoder: a LoRA, a layer and a blend."""

from pathlib import Path

import folder_paths

from ..encoders.lora import Lora, NoLayers
from ..notices import gathering
from ..walking import file_times
from .actions import NO_FILE, Shown, or_changed, shown
from .files import folders
from .sockets import Arriving, optional, required

LORAS = "loras"
ABSENT = "No encoder arrives here, so none is passed on"


def lora_names() -> list[str]:
    return [*folder_paths.get_filename_list(LORAS), NO_FILE]


def lora_identity(name: str | None) -> object:
    """IS_CHANGED for Encoder LoRA: its file, and PEFT's settings beside it. A linked name arrives as None."""
    if name is None:
        return folders.contents_identity(LORAS)

    def times(path: Path) -> object:
        return file_times(path), file_times(path.with_name("adapter_config.json"))

    return or_changed(lambda: name == NO_FILE or times(folders.find(LORAS, name)))


def add_lora(arriving: Arriving, name: str, strength: float) -> Shown:
    if (encoder := optional(arriving)) is None:
        return shown([ABSENT], None)
    if name == NO_FILE or strength == 0:
        return shown([f"No LoRA: {encoder.name} passes through unchanged"], encoder)
    try:
        changed = encoder.lora(folders.find(LORAS, name), strength)
    except NoLayers as error:
        return shown([f"0 layers of {encoder.name} changed"], encoder, notices=[str(error)])
    lora = changed.edits[-1]
    assert isinstance(lora, Lora)
    count = lora.changed_layers
    line = f"{count} layer{'' if count == 1 else 's'} of {encoder.name} changed, at strength {strength:g}"
    return shown(
        [line], changed, notices=[] if count else [f"{name} was saved with its {encoder.name} part untrained."]
    )


def choose_layer(arriving: Arriving, layer: int) -> Shown:
    if (encoder := optional(arriving)) is None:
        return shown([ABSENT], None)
    chosen = encoder.at_layer(layer)
    line = (
        f"{encoder.name}'s output is taken after {chosen.output_spec().blocks} of {encoder.architecture.depth} blocks"
    )
    return shown([line], chosen)


def blend(arriving: Arriving, other: Arriving, amount: float) -> Shown:
    if arriving is None and other is None:
        return shown([ABSENT], None)
    first, second = required(arriving, "encoder"), required(other, "other")
    with gathering() as notices:
        blended = first.blend(second, amount)
    lines = [f"{share:.0%} {one.checkpoint.bundle.label}" for share, one in ((1 - amount, first), (amount, second))]
    return shown([" + ".join(lines)], blended, notices=notices)
