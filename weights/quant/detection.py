"""Which format a tensor is in. One that we do not know is refused by name, never cast."""

from dataclasses import dataclass

import torch

from ...errors import TriptychError, quoted
from . import foreign
from .bitsandbytes import Bnb4bit, BnbInt8
from .block_fp8 import BlockFp8
from .format import Format, Layer, RowScale, Scratch, Tile, refusal
from .ggml import Ggml
from .int8 import Int8
from .mxfp8 import Mxfp8
from .nvfp4 import Nvfp4
from .plain import Plain
from .scaled_fp8 import ScaledFp8
from .w4a4 import W4a4
from .w4a8 import W4a8, W6a8

# The first that detects itself counts.
FORMATS: tuple[type[Format], ...] = (
    Nvfp4,
    Mxfp8,
    Int8,
    W4a4,
    W4a8,
    W6a8,
    Bnb4bit,
    BnbInt8,
    BlockFp8,
    ScaledFp8,
    Ggml,
    Plain,
)

# These scale activations for products or caches of few bits. Ours are floats, as are those of ComfyUI's text encoders.
_ACTIVATION_SCALES = ("scale_input", "input_scale", "input_scale_ub", "activation_scale", "output_scale")
_HARMLESS = ("comfy_quant", *_ACTIVATION_SCALES, "k_scale", "v_scale")
_COMPANIONS = tuple({f".{name}" for kind in FORMATS for name in (*_HARMLESS, *kind.companions)})


def is_companion(key: str) -> bool:
    """Return whether this tensor belongs to a weight's format, as its scale does."""
    return key.endswith(_COMPANIONS)


@dataclass(frozen=True)
class Unreadable(Format):
    """A tensor that we cannot decode. Its error waits until it is needed, so that the rest of the file can be used."""

    error: str
    host_may_read: bool = False  # the file names a format of ComfyUI's that is newer than ours

    @classmethod
    def detect(cls, layer: Layer) -> None:
        """It stands for a tensor on which detection failed."""

    def decode(self, tile: Tile, out: torch.Tensor, scratch: Scratch) -> RowScale:
        raise TriptychError(self.error)


def _refuse_strangers(layer: Layer, found: Format) -> None:
    """Whatever else lies beside a quantised weight may change its values."""
    if found.plain_dtype is not None and found.plain_dtype.itemsize > 1:
        return
    for name in layer.beside:
        if name not in ("bias", *_HARMLESS, *found.companions):
            raise TriptychError(
                f"Use another version of the model. {layer.label} has {quoted(f'{layer.stem}.{name}', 120)} beside a "
                f"weight in {found.name}: Triptych does not know this quantisation, and would be wrong without it."
            )


def _detected(layer: Layer) -> Format:
    if not layer.note and (name := foreign.beside_a_weight(layer.beside)):
        raise refusal(layer.label, name)
    for kind in FORMATS:
        if (found := kind.detect(layer)) is not None:
            _refuse_strangers(layer, found)
            return found
    if isinstance(name := layer.note.get("format"), str):
        return Unreadable(layer.stored, str(refusal(layer.label, name)), host_may_read=True)
    raise refusal(layer.label, dict(layer.note) or layer.stored.dtype)


def detect(layer: Layer) -> Format:
    try:
        return _detected(layer)
    except TriptychError as error:
        return Unreadable(layer.stored, str(error))
