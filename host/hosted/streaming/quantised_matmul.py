"""Detects when ComfyUI would round the activations too, and multiply in a weight's own few bits. Only it can do that.

It turns that on in its quantised layers, of which a skeleton has none. So the skeleton gets one for each format, with
no values, that never runs.
"""

import json
from typing import Any

import comfy.ops
import torch

from ....notices import guarded
from ....weights.tensors import DTYPES
from ...compat import FULL_PRECISION_FLAG
from ..snapshot import PROBE
from .building import Stored
from .operations import MetaOperations
from .skeleton import Skeleton

_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}


def _note_of(stored: Stored) -> dict[str, Any]:
    """Return the layer's note. Files from before the notes have one mark, whose size says how to multiply."""
    mark = stored.file.bundles[0].tensors.get("scaled_fp8")
    old = {} if mark is None else {"format": "float8_e4m3fn", "full_precision_matrix_mult": mark.shape == (2,)}
    return dict(stored.file.notes.get(stored.name.removesuffix(".weight"), old))


def _probe(stored: Stored, layer: Any) -> torch.nn.Module:
    stem, tensors = stored.name.removesuffix("weight"), stored.file.bundles[0].tensors
    beside = {key.removeprefix(stem): held for key, held in tensors.items() if key.startswith(stem)}
    state = {
        _OLD_NAMES.get(name, name): torch.empty(held.shape, dtype=DTYPES.get(held.dtype, torch.uint8), device="meta")
        for name, held in beside.items()
    }
    state["comfy_quant"] = torch.tensor(list(json.dumps(_note_of(stored)).encode()), dtype=torch.uint8)
    operations = comfy.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=True)
    probe = operations.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    probe.load_state_dict(state, strict=False)
    # To LoRAs, merges and saving it must have no parameters.
    vars(probe).update(probe._parameters, _parameters={}, state_dict=lambda *args, **kwargs: {})
    probe._apply = lambda *args, **kwargs: probe
    return probe


class Probes:
    def __init__(self, skeleton: Skeleton, needed: bool) -> None:
        self._probes: dict[str, torch.nn.Module] = {}  # by the note, and the list of blocks that they are in
        self.are_complete = True
        known = getattr(comfy.ops, "QUANT_ALGOS", ())
        for key, stored in skeleton.origins.items() if needed else ():
            if stored.weight.format.plain_dtype is not None or (note := _note_of(stored)).get("format") not in known:
                continue
            layer = skeleton.root.get_submodule(key.rpartition(".")[0])
            place = f"{note}{key.split('.')[:3]}"
            if self.are_complete and place not in self._probes and isinstance(layer, MetaOperations.Linear):
                self.are_complete = False
                with guarded("making one of ComfyUI's quantised layers"):
                    self._probes[place] = _probe(stored, layer)
                    layer.add_module(PROBE, self._probes[place])
                    self.are_complete = True

    @property
    def are_on(self) -> bool:
        return not all(getattr(probe, FULL_PRECISION_FLAG, True) for probe in self._probes.values())

    def multiplies_quantised(self, generating: bool) -> bool:
        """Return whether stock would now. If its layers are of a new kind, assume that it does while it generates."""
        return self.are_on or (generating and not self.are_complete)
