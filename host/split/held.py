"""Weights that ComfyUI holds, read where they lie. None is copied or kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...engine.hashing import NoIdentity, digest, tensor_bytes
from ...errors import TriptychError
from ...weights.mapping import Files
from ...weights.quant.format import Tile
from ...weights.quant.plain import Plain
from ...weights.tensors import DTYPE_NAMES, TensorRef
from ...weights.weight import Weight
from ..clip.patches import tensor_digest
from ..clip.protocols import Clip
from ..compat import unpatched_weight

_PROJECTION = "text_projection.weight"
_NO_FILE = Path("held by ComfyUI")
_SAMPLES = 16  # of each weight
_hashes: WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = WeakKeyDictionary()  # of the samples, and of all


@dataclass(frozen=True)
class _Held(Plain):
    """It is fetched anew for each read, since ComfyUI moves and patches its weights."""

    fetch: Callable[[], torch.Tensor] = field(compare=False)

    def read(self, files: Files, start: int, stop: int) -> Tile:
        rows = self.fetch().detach().reshape(-1, self.shape[-1])[start:stop].cpu().contiguous()
        return Tile(rows.view(torch.uint8) if rows.itemsize == 1 else rows)


class _Quantised(_Held):
    """ComfyUI, or ComfyUI-GGUF, decodes it."""

    name = "quantised"
    plain_dtype = None  # type: ignore[assignment]
    decodes_on_device = False
    reads_whole = True

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Any) -> None:
        out.copy_(tile.values)


def _decoded(patcher: Any, key: str) -> torch.Tensor:
    weight, decode = unpatched_weight(patcher, key)
    if hasattr(weight, "tensor_type"):  # ComfyUI-GGUF's
        import gguf

        values = gguf.dequantize(tensor_bytes(weight.as_subclass(torch.Tensor)), weight.tensor_type)
        return torch.tensor(values).view(weight.shape)
    assert decode is not None
    return decode(weight.to(dtype=torch.float32))


def _weight(patcher: Any, key: str) -> Weight:
    held, decode = unpatched_weight(patcher, key)
    layer, shape = patcher.model.get_submodule(key.rpartition(".")[0]), tuple(held.shape)
    is_plain = type(held) in (torch.Tensor, torch.nn.Parameter) and held.dtype in DTYPE_NAMES
    is_scaled = decode is not None and (not is_plain or held.itemsize == 1)
    if getattr(layer, "pre_quant_scale", None) is not None or not (
        is_plain or is_scaled or hasattr(held, "tensor_type")
    ):
        raise TriptychError("ComfyUI holds it in a quantised form that only it can run")
    if is_plain and not is_scaled:
        stored = TensorRef(_NO_FILE, DTYPE_NAMES[held.dtype], shape, ((0, held.nbytes),))
        return Weight(_Held(stored, lambda: unpatched_weight(patcher, key)[0]))
    return Weight(
        _Quantised(TensorRef(_NO_FILE, "F32", shape, ((0, prod(shape) * 4),)), partial(_decoded, patcher, key))
    )


@dataclass(frozen=True, eq=False)
class HeldStamp:
    """Stands for the Stamp of a file. The identity of these weights is a hash of their values."""

    encoder: torch.nn.Module
    weights: Mapping[str, Weight]
    path: Path = _NO_FILE

    def verify(self) -> None:
        """Do nothing. Weights that a node has changed get a new key."""

    def key(self) -> str:
        """Return the hash of all weights. It is taken again only when samples of them have changed."""
        formats: list[Any] = [weight.format for weight in self.weights.values()]
        flat = [one.fetch().detach().flatten() for one in formats if one.plain_dtype is not None]
        samples = digest([values[:: max(1, len(values) // _SAMPLES)].float() for values in flat])
        if _hashes.get(self.encoder, ("", ""))[0] != samples:
            try:
                _hashes[self.encoder] = samples, digest([tensor_digest(one.fetch()) for one in formats])
            except NoIdentity as reason:
                raise TriptychError(f"{reason}.") from reason
        return _hashes[self.encoder][1]


def _uses_projection(root: torch.nn.Module, name: str) -> bool:
    """Stock makes a projection for every CLIP. Where the model does not use it, it may be memory that was never set."""
    is_sdxls_clip_l = name == "clip_l" and type(root).__name__ == "SDXLClipModel"
    return getattr(root, name).options_default[2] and not is_sdxls_clip_l


def held_weights(clip: Clip, name: str) -> dict[str, Weight]:
    """Return the weights of the encoder that is this module of a CLIP of stock's."""
    root = clip.cond_stage_model
    keys = [key for key, _ in getattr(root, name).transformer.named_parameters() if key.endswith(("weight", "bias"))]
    keys = [
        key for key in keys if not key.endswith("scale_weight") and (key != _PROJECTION or _uses_projection(root, name))
    ]
    return {key: _weight(clip.patcher, f"{name}.transformer.{key}") for key in keys}
