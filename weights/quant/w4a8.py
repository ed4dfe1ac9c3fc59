"""W4A8 and W6A8: rotated rows as codes, with a scale for each group and each row, and perhaps a codebook or offsets."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..mapping import Files
from ..tensors import FLOATS, TensorRef
from .format import Format, Layer, Tile
from .kitchen import KitchenFormat, check_layer, rotation_size


def _checked(layer: Layer, name: str, tensor: TensorRef, shape: tuple[int, ...]) -> TensorRef:
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise layer.faulty(f"its {name} is {tensor.dtype} of shape {list(tensor.shape)} instead of {list(shape)}")
    return tensor


@dataclass(frozen=True)
class W4a8(KitchenFormat):
    group_scales: TensorRef  # [rows, groups]
    row_scales: TensorRef
    codebook: TensorRef | None
    offsets: TensorRef | None  # [groups, rows]
    rotation: int

    name = "asym_w4a8_int8"
    bits = 4
    companions = ("weight_s_rel", "weight_s_channel", "weight_codebook", "weight_correction")
    decoder = "dequantize_w4a8_int8_weight"

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name or len(layer.stored.shape) == 3:  # stacks of experts are ComfyUI's
            return None
        stored, group = check_layer(layer, "I8", "U8"), layer.setting("group_size", 16)
        rows, columns = stored.shape[0], stored.shape[-1] * 8 // cls.bits
        is_allowed = type(group) is int and group >= 4 and (group % 16 == 0 or 16 % group == 0)
        if len(stored.shape) != 2 or not is_allowed or columns % max(group, 16):
            raise layer.faulty(f"its group_size does not fit a weight of shape {list(stored.shape)}")
        group_scales = layer.needed("weight_s_rel")
        if group_scales.dtype == "U8":
            group_scales = replace(group_scales, dtype="F8_E4M3")
        codebook, offsets = layer.beside.get("weight_codebook"), layer.beside.get("weight_correction")
        return cls(
            stored,
            _checked(layer, "weight_s_rel", group_scales, (rows, columns // group)),
            _checked(layer, "weight_s_channel", layer.needed("weight_s_channel"), (rows,)),
            codebook and _checked(layer, "weight_codebook", codebook, (16,)),
            offsets and _checked(layer, "weight_correction", offsets, (columns // group, rows)),
            rotation_size(layer, columns),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0], self.stored.shape[1] * 8 // self.bits

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return tuple(filter(None, (self.group_scales, self.row_scales, self.codebook, self.offsets)))

    def read(self, files: Files, start: int, stop: int) -> Tile:
        scales = [self.group_scales.rows(files, start, stop), self.row_scales.floats(files, start, stop)[:, None]]
        if self.codebook is not None:
            scales.append(self.codebook.floats(files))
        if self.offsets is not None:
            scales.append(self.offsets.rows(files)[:, start:stop].T)
        return Tile(self.stored.rows(files, start, stop), tuple(scales))

    def dequantize(self, kitchen: Any, tile: Tile) -> torch.Tensor:
        offsets = None
        if self.offsets is not None:
            offsets = tile.scales[-1].view(FLOATS[self.offsets.dtype]).T.float().contiguous()
        return kitchen.dequantize_w4a8_int8_weight(
            tile.values.view(torch.int8),
            tile.scales[0].view(FLOATS[self.group_scales.dtype]).float(),
            tile.scales[1].flatten(),
            codebook=None if self.codebook is None else tile.scales[2],
            correction=offsets,
            group_size=self.shape[1] // self.group_scales.shape[1],
            convrot_groupsize=self.rotation,
            output_dtype=torch.float32,
        )


@dataclass(frozen=True)
class W6a8(W4a8):
    """A row is a plane of each code's low four bits, and then one of its top two. It needs comfy-kitchen 0.2.41."""

    name = "w6a8_int8"
    bits = 6
