"""The options that change an encoder, which several commands have."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import TriptychError, finite, quoted
from .shared import anchored, split_part

if TYPE_CHECKING:
    from ..bulk.changes import Changes

Values = list[str] | None
Blend = Annotated[Values, Option(help="[PART=]SOURCE[@SHARE]: mix in its weights, by default half. Repeatable.")]
Lora = Annotated[Values, Option(help="[PART=]FILE[@STRENGTH], applied after any blend. Repeatable.")]
EncoderLayer = Annotated[Values, Option(help="[PART=]LAYER: one encoder's clip skip; -1 is the last. Repeatable.")]


def _with_setting(value: str, default: str) -> tuple[str | None, str, str]:
    """Split [PART=]FILE[@SETTING]."""
    part, rest = split_part(value)
    source, _, setting = rest.rpartition("@") if "@" in rest and not os.path.exists(rest) else (rest, "", default)
    return part, source, setting


def _blend(value: str) -> tuple[str | None, str, float]:
    part, source, amount = _with_setting(value, "0.5")
    return part, anchored(source) or "", finite(amount, f"The share of {quoted(source)}")


def _lora(value: str) -> tuple[str | None, str, float]:
    part, source, strength = _with_setting(value, "1")
    return part, os.path.abspath(os.path.expanduser(source)), finite(strength, f"The strength of {quoted(source)}")


def _layer(value: str) -> tuple[str | None, int]:
    part, layer = split_part(value)
    try:
        return part, int(layer)
    except ValueError as error:
        raise TriptychError(f"--encoder-layer {quoted(value)} is no layer. Write it like clip_l=-2.") from error


def _slider(value: str, keep_norm: bool) -> tuple[str | None, dict[str, Any]]:
    part, source, setting = _with_setting(value, "1")
    how = {"select": setting} if ":" in setting else {"weight": setting}
    return part, {"source": anchored(source), "keep_norm": keep_norm, **how}


def parsed(blend: Values, lora: Values, layer: Values, slider: Values = None, keep_norm: bool = True) -> "Changes":
    from ..bulk.changes import Changes

    sliders = [_slider(value, keep_norm) for value in slider or ()]
    return Changes([*map(_blend, blend or ())], [*map(_lora, lora or ())], [*map(_layer, layer or ())], sliders)
