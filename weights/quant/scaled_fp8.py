"""Scaled fp8, in both of ComfyUI's generations: floats, and one scale for the tensor or for each row."""

import re
from dataclasses import dataclass, replace

import torch

from ..tensors import FLOATS
from .format import Format, Layer, RowScale, RowScaledFormat, Scratch, Tile, refusal
from .plain import Plain, decode_floats

_SCALE_NAMES = ("scale_weight", "weight_scale")  # of the first generation, and of the second
_NOTED_DTYPES = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TABLE = re.compile(r"(embed\w*|shared)$")


@dataclass(frozen=True)
class ScaledFp8(RowScaledFormat):
    companions = _SCALE_NAMES

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        stored, noted = layer.stored, _NOTED_DTYPES.get(str(layer.note.get("format")))
        name = next((name for name in _SCALE_NAMES if name in layer.beside), None)
        if noted is None and (layer.note or name is None):
            return None
        if noted and stored.dtype == "U8":
            stored = replace(stored, dtype=noted)
        if stored.dtype not in FLOATS:
            raise refusal(layer.label, f"{stored.dtype} with no note for ComfyUI" if noted is None else stored.dtype)
        if layer.setting("convrot"):
            raise refusal(layer.label, f"{noted} with convrot")
        if name is None and _TABLE.search(layer.stem):  # ComfyUI lets a table do without a scale
            return Plain(stored)
        return cls(stored, layer.row_scale(name or "weight_scale"))

    @property
    def name(self) -> str:
        return f"scaled {self.stored.dtype}"

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        factor = decode_floats(FLOATS[self.stored.dtype], tile.values, out, scratch)
        return tile.scales[0] if factor is None else tile.scales[0] * factor
