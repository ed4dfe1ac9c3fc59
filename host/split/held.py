"""Weights that ComfyUI holds, read where they lie. None is copied or kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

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
from ..compat import running_context, unpatched_weight

_PROJECTION = "text_projection.weight"
_NO_FILE = Path("held by ComfyUI")
_SAMPLES = 16  # of each weight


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


def _as_stored(patcher: Any, key: str) -> list[torch.Tensor]:
    """Return the tensors that a weight consists of, with its scales. These are far quicker to hash than to decode."""
    weight, layer = unpatched_weight(patcher, key)[0], patcher.model.get_submodule(key.rpartition(".")[0])
    parts = (
        weight.state_dict().values()
        if hasattr(weight, "state_dict")
        else [weight, getattr(layer, "scale_weight", None)]
    )
    return [part.as_subclass(torch.Tensor).detach() for part in parts if part is not None]


@dataclass(eq=False)
class HeldStamp:
    """Stands for the Stamp of a file. The identity of these weights is a hash of their values."""

    patcher: Any
    keys: list[str]
    path: Path = _NO_FILE
    _hashes: tuple[str, str] = ("", "")  # of the job and of samples of the weights, and of all the weights

    def verify(self) -> None:
        """Do nothing. Weights that a node has changed get a new key."""

    def key(self) -> str:
        """Return the hash. It is taken once for each job, and again whenever samples of the weights have changed."""
        tensors = [tensor for key in self.keys for tensor in _as_stored(self.patcher, key)]
        samples = [tensor.flatten()[:: max(1, tensor.numel() // _SAMPLES)].clone() for tensor in tensors]
        if self._hashes[0] != (state := digest(getattr(running_context(), "prompt_id", None), samples)):
            try:
                self._hashes = state, digest([tensor_digest(tensor) for tensor in tensors])
            except NoIdentity as reason:
                raise TriptychError(f"{reason}.") from reason
        return self._hashes[1]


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
