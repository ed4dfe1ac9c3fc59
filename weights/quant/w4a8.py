"""W4A8 and W6A8: rotated rows as codes, with a scale for each group and each row, and perhaps a codebook or offsets."""

from dataclasses import dataclass, replace

import torch

from ..mapping import Files
from ..tensors import FLOATS, TensorRef
from .format import Format, Layer, RowScale, Scratch, Tile
from .look_up import codes_of_each_byte, look_up, table_of
from .plain import decode_floats
from .rotated import Rotated, rotation_size


def _checked(layer: Layer, name: str, tensor: TensorRef, shape: tuple[int, ...]) -> TensorRef:
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise layer.faulty(f"its {name} is {tensor.dtype} of shape {list(tensor.shape)} instead of {list(shape)}")
    return tensor


@dataclass(frozen=True)
class W4a8(Rotated):
    group_scales: TensorRef  # [rows, groups]
    row_scales: TensorRef
    codebook: TensorRef | None
    offsets: TensorRef | None  # [groups, rows]

    name = "asym_w4a8_int8"
    bits = 4
    companions = ("weight_s_rel", "weight_s_channel", "weight_codebook", "weight_correction")

    @classmethod
    def detect(cls, layer: Layer) -> Format | None:
        if layer.note.get("format") != cls.name or len(layer.stored.shape) == 3:  # stacks of experts are ComfyUI's
            return None
        stored, group = layer.matrix("I8", "U8"), layer.setting("group_size", 16)
        rows, columns = stored.shape[0], stored.shape[-1] * 8 // cls.bits
        is_allowed = type(group) is int and group >= 4 and (group % 16 == 0 or 16 % group == 0)
        if len(stored.shape) != 2 or not is_allowed or columns % max(group, 16):
            raise layer.faulty(f"its group_size does not fit a weight of shape {list(stored.shape)}")
        group_scales = layer.needed("weight_s_rel")
        if group_scales.dtype == "U8":
            group_scales = replace(group_scales, dtype="F8_E4M3")
        codebook, offsets = layer.beside.get("weight_codebook"), layer.beside.get("weight_correction")
        if cls.bits != 4 and (codebook or offsets):
            return None  # no tool writes that today, so its meaning is ComfyUI's to know
        return cls(
            stored,
            _checked(layer, "weight_s_rel", group_scales, (rows, columns // group)),
            _checked(layer, "weight_s_channel", layer.needed("weight_s_channel"), (rows,)),
            codebook and _checked(layer, "weight_codebook", codebook, (16,)),
            offsets and _checked(layer, "weight_correction", offsets, (columns // group, rows)),
            rotation=rotation_size(layer, columns),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0], self.stored.shape[1] * 8 // self.bits

    @property
    def scales(self) -> tuple[TensorRef, ...]:
        return tuple(filter(None, (self.group_scales, self.row_scales, self.codebook, self.offsets)))

    @property
    def decodes_to_int8(self) -> bool:
        return self.offsets is None

    def read(self, files: Files, start: int, stop: int) -> Tile:
        scales = [self.group_scales.rows(files, start, stop), self.row_scales.floats(files, start, stop)[:, None]]
        if self.codebook is not None:
            scales.append(self.codebook.floats(files))
        if self.offsets is not None:
            scales.append(self.offsets.rows(files)[:, start:stop].T.contiguous())
        return Tile(self.stored.rows(files, start, stop), tuple(scales))

    def _levels(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> None:
        if self.codebook is None:
            table = table_of(tuple(range(-8, 8)), (0, 4), out.device)
        else:
            table = tile.scales[2][codes_of_each_byte(out.device, (0, 4))]
        look_up(tile.values, table, out, scratch)

    def decode_as_stored(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        """A level times its group's scale is rounded to int8, as the format's own kernels need it."""
        self._levels(tile, out, scratch)
        scales = scratch.get("group scales", torch.float32, *tile.scales[0].shape)
        if factor := decode_floats(FLOATS[self.group_scales.dtype], tile.scales[0], scales, scratch):
            scales.mul_(factor)
        groups = out.view(*scales.shape, -1).mul_(scales[..., None]).round_().clamp_(-127, 127)
        if self.offsets is None:
            return tile.scales[1]
        groups.mul_(tile.scales[1][..., None]).add_(tile.scales[-1].view(FLOATS[self.offsets.dtype])[..., None])
        return None


@dataclass(frozen=True)
class W6a8(W4a8):
    """A row is a plane of each code's low four bits, and then one of its top two."""

    name = "w6a8_int8"
    bits = 6

    def _levels(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> None:
        lows, tops = tile.values.split([out.shape[1] // 2, out.shape[1] // 4], 1)
        look_up(lows, table_of(tuple(range(16)), (0, 4), out.device), out, scratch)
        high = scratch.get("tops", torch.float32, *out.shape)
        out.add_(look_up(tops, table_of((-32, -16, 0, 16), (0, 2, 4, 6), out.device), high, scratch))
