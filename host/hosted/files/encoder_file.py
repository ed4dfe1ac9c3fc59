"""What one of the files that stock's loader takes would hold."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import comfy.sd
import torch

from ....encoders.architecture import Architecture
from ....encoders.loading.candidates import candidates
from ....engine.linear import Weights
from ....errors import TriptychError
from ....model_management import Numerics
from ....weights.bundle import Bundle
from ....weights.quant.plain import Plain
from ....weights.tensors import TensorRef
from ....weights.weight import Weight
from ....weights.weight_set import WeightSet

T5_PROJECTION = "final_projection.0.weight"
T5_XXL_MARK = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"  # stock knows T5-XXL by this tensor


def is_distilled_t5(keys: Collection[str]) -> bool:
    """Return whether these are the keys of a DistillT5, as `opening.py` presents one."""
    return T5_PROJECTION in keys and T5_XXL_MARK in keys


def stocks_model(weights: Mapping[str, Weight]) -> str | None:
    """Return stock's name for the model that it takes these weights for, such as QWEN3_4B."""
    if is_distilled_t5(weights):
        return "T5_XXL"
    found = comfy.sd.detect_te_model(weights)
    return None if found is None else found.name


def _overruled_settings(bundle: Bundle) -> list[str]:
    """Notices on settings that a GGUF or a config.json states, and that stock's model does not have."""
    if bundle.container_format != "gguf" and not bundle.path.with_name("config.json").is_file():
        return []
    notices: list[str] = []
    for candidate in candidates(bundle):
        try:
            checkpoint = candidate.open()
        except TriptychError:  # one that only stock runs
            continue
        notices += (checkpoint.for_stock or checkpoint).remarks
    return notices


@dataclass(frozen=True, eq=False)
class EncoderFile:
    """One encoder under stock's names. Only headers have been read."""

    label: str
    bundles: tuple[Bundle, ...]  # every file that it reads weights from, the model's own first
    weights: Mapping[str, Weight]
    vocabularies: Callable[[], dict[str, bytes]]  # by the name of the tensor in which stock looks for one
    part: str | None = None  # clip_l, clip_g, t5 or llm, for one of several encoders in a file
    is_stocks: bool = False  # whether stock can read the file itself
    remarks: tuple[str, ...] = ()
    notes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # on each quantised layer, by its name
    for_a_tower: str = ""  # what to do, if it has no vision tower and a picture is given
    distilled_t5: Architecture | None = None  # what stock must build in the place of T5-XXL
    unneeded: Collection[TensorRef] = ()  # of these tensors stock needs only the shapes

    @property
    def path(self) -> str:
        return str(self.bundles[0].path)

    def small_tensors(self) -> dict[str, torch.Tensor]:
        """Return what stock reads as bytes: the vocabularies, and the notes on quantised layers."""
        notes = {f"{stem}.comfy_quant": json.dumps(note).encode() for stem, note in self.notes.items()}
        held = self.vocabularies() | notes
        return {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in held.items()}

    @property
    def is_recognised(self) -> bool:
        return stocks_model(self.weights) is not None

    def notices(self) -> list[str]:
        of_files = [notice for bundle in self.bundles for notice in bundle.notices]
        return [*of_files, *self.remarks, *_overruled_settings(self.bundles[0])]

    def read(self, weight: Weight) -> torch.Tensor:
        """Return one of its weights as a tensor: in its own dtype or, if it is quantised, in float32."""
        if weight.stored in self.unneeded:
            return torch.zeros((), dtype=weight.format.plain_dtype).expand(weight.shape)
        source = WeightSet(self.label, tuple(s for bundle in self.bundles for s in bundle.stamps), {"": weight})
        with source.files() as files:
            if weight == Weight(Plain(weight.stored)):
                return weight.stored.read(files)
            return Weights(source, files, Numerics()).tensor("").to(weight.format.plain_dtype or torch.float32)
