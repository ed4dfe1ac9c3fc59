"""What a caption set's files are named and hold: Triptych's own format, and the caches of two trainers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import ClassVar

import torch

from ..conditioning.pipeline import Pipeline
from ..conditioning.prompts import Controls
from ..conditioning.result import Conditioning, narrowed
from ..errors import TriptychError, check_choice, quoted
from .row_files import RowLabel, as_npz, as_safetensors
from .rows import EMPTY, Row, is_media

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CLIP_L_WIDTH, _CLIP_WIDTHS, _CLIP_ROWS = 768, 2048, 77


@dataclass(frozen=True)
class SetFormat(ABC):
    target: str
    dtype: str

    name: ClassVar[str]
    default_dtype: ClassVar[str] = "fp32"
    # Whether the folder is the set's alone. A trainer shares its folder, and finds files by name, not by manifest.
    own_folder: ClassVar[bool] = False

    @property
    @abstractmethod
    def suffix(self) -> str:
        """What follows a row's name."""

    @property
    def records(self) -> str:
        """Where the settings and the manifest lie in the output folder."""
        return "" if self.own_folder else f".triptych/{self.name}-{self.target}"

    def check(self, pipeline: Pipeline) -> None:  # noqa: B027 (most formats take any)
        """Refuse encoders whose output the format cannot hold."""

    def prepared(self, row: Row, folder: Path) -> Row:
        """The row with the name of its file, and the text that is encoded."""
        return row

    @abstractmethod
    def serialised(self, result: Conditioning, text: str, stamp: RowLabel, pipeline: Pipeline) -> bytes: ...

    def _narrowed(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: narrowed(tensor, DTYPES[self.dtype]) for name, tensor in tensors.items()}


class Native(SetFormat):
    name, own_folder, suffix = "triptych", True, ".safetensors"

    def serialised(self, result: Conditioning, text: str, stamp: RowLabel, pipeline: Pipeline) -> bytes:
        return as_safetensors(self._narrowed(result.tensors), stamp)


class Trainer(SetFormat):
    """A trainer looks for a file named after each image, also where its caption is empty."""

    @abstractmethod
    def _place(self, image: str, folder: Path) -> str | None:
        """The image's path in the output folder, if it has one."""

    def prepared(self, row: Row, folder: Path) -> Row:
        if row.skipped not in (None, EMPTY) or row.error:
            return row
        if row.own_file:
            return replace(row, name=row.where.rpartition(".")[0], skipped=None)
        if row.image is None and row.skipped:
            return row
        if row.image is None:
            return replace(row, error=f"{self.name} needs the image's name, in a column such as file_name.")
        place = self._place(row.image.replace("\\", "/"), folder)
        if not place or not place.isprintable():
            error = f"The image {quoted(row.image)} does not lie in the output folder. Give its folder as -o."
            return replace(row, error=error, skipped=None)
        return replace(row, name=place.rpartition(".")[0] if is_media(place) else place, skipped=None)


class SdScripts(Trainer):
    name = "sd-scripts"

    @property
    def suffix(self) -> str:
        return {"sdxl": "_te_outputs.npz", "sd3": "_sd3_te.npz", "flux": "_flux_te.npz"}[self.target]

    def _place(self, image: str, folder: Path) -> str | None:
        if PureWindowsPath(image).drive and not os.path.isabs(image):  # a path of another system
            return None
        path, root = Path(os.path.abspath(folder / image)), Path(os.path.abspath(folder))
        return path.relative_to(root).as_posix() if path != root and path.is_relative_to(root) else None

    def check(self, pipeline: Pipeline) -> None:
        if any(bound.slot.chunk not in (None, _CLIP_ROWS) for bound in pipeline.encoders.values()):
            raise TriptychError(f"sd-scripts takes only CLIPs of {_CLIP_ROWS} positions. Use one that is no Long-CLIP.")

    def prepared(self, row: Row, folder: Path) -> Row:
        """sd-scripts puts the tags after the caption, and reads only the first line."""
        text, _, rest = ", ".join(filter(None, (row.text, row.tags))).partition("\n")
        notice = "sd-scripts reads only a caption's first line, so the others are left out." if rest else None
        return super().prepared(replace(row, text=text.strip(), notice=notice), folder)

    def serialised(self, result: Conditioning, text: str, stamp: RowLabel, pipeline: Pipeline) -> bytes:
        assert result.pooled is not None
        cond, pooled = result.cond[0], result.pooled[0]
        if self.target == "sdxl":
            # Of several chunks, only the first keeps its start token and only the last its end token.
            inner = cond.view(-1, _CLIP_ROWS, _CLIP_WIDTHS)[:, 1:-1].flatten(0, 1)
            rows = torch.cat([cond[:1], inner, cond[-1:]])
            tensors = {"hidden_state1": rows[:, :_CLIP_L_WIDTH], "hidden_state2": rows[:, _CLIP_L_WIDTH:]}
            return as_npz(self._narrowed({**tensors, "pool2": pooled}), stamp)
        tokens, encoders = pipeline.tokenize(text, Controls("plain")), pipeline.encoders
        ids = {key: [token for token, _ in tokens[key][0]] for key in encoders}
        masks = {key: torch.tensor(bound.unpadded(ids[key]), dtype=torch.int64) for key, bound in encoders.items()}
        if self.target == "flux":
            tensors = {"l_pooled": pooled, "t5_out": cond, "txt_ids": torch.zeros(len(cond), 3)}
        else:
            tensors = {
                "lg_out": cond[:_CLIP_ROWS, :_CLIP_WIDTHS],
                "lg_pooled": pooled,
                "t5_out": cond[_CLIP_ROWS:],
                "clip_l_attn_mask": masks["l"],
                "clip_g_attn_mask": masks["g"],
                "apply_lg_attn_mask": torch.tensor(encoders["l"].slot.masked),
            }
        tensors |= {"t5_attn_mask": masks["t5xxl"], "apply_t5_attn_mask": torch.tensor(encoders["t5xxl"].slot.masked)}
        return as_npz(self._narrowed(tensors), stamp)


class Musubi(Trainer):
    name, default_dtype = "musubi", "bf16"
    # The architecture's short name, and the tensor's.
    _NAMES = {"wan": ("wan", "t5"), "qwen_image": ("qi", "vl_embed"), "z_image": ("zi", "llm_embed")}

    @property
    def suffix(self) -> str:
        return f"_{self._NAMES[self.target][0]}_te.safetensors"

    def _place(self, image: str, folder: Path) -> str | None:
        return PureWindowsPath(image).name  # a cache directory is flat

    def serialised(self, result: Conditioning, text: str, stamp: RowLabel, pipeline: Pipeline) -> bytes:
        key = f"varlen_{self._NAMES[self.target][1]}_{str(DTYPES[self.dtype]).removeprefix('torch.')}"
        metadata = {**stamp, "architecture": self.target, "caption1": text, "format_version": "1.0.1"}
        return as_safetensors(self._narrowed({key: result.cond[0]}), metadata)


FORMATS: dict[str, type[SetFormat]] = {"triptych": Native, "sd-scripts": SdScripts, "musubi": Musubi}


def choose_format(name: str, target: str, dtype: str | None) -> SetFormat:
    check_choice("--format", name, FORMATS)
    dtype = dtype or FORMATS[name].default_dtype
    check_choice("--dtype", dtype, DTYPES)
    if (name, dtype) == ("sd-scripts", "bf16"):
        raise TriptychError("sd-scripts keeps its cache as numpy arrays, which have no bf16. Use --dtype fp16 or fp32.")
    return FORMATS[name](target, dtype)
