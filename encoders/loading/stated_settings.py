"""The settings that a file states, in itself or in a config.json, and how they differ from those that ComfyUI uses."""

import json
import os
from dataclasses import dataclass

from ...configs.known_models import KnownModel
from ...errors import TriptychError, quoted
from ...weights.bundle import Bundle
from ...weights.sources import read_json
from ...weights.tensors import FLOATS
from ..architecture import Architecture
from ..checkpoint import EMBEDDED_CONFIG
from ..models import config_json
from ..models.family import Config

_TITLES = {
    "depth": "{} blocks",
    "heads": "{} attention heads",
    "activation": "the activation {}",
    "eps": "a norm epsilon of {:g}",
    "max_distance": "a relative distance of {}",
    "rope_theta": "a rope theta of {:,.0f}",
}


@dataclass(frozen=True)
class Stated:
    inside: Config | None  # the file's own, which comes first
    beside: Config | None  # a config.json's, if that is about this model
    notices: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        return self.inside or self.beside or {}


def _inside(bundle: Bundle, has_gguf_names: bool) -> Config | None:
    if text := bundle.metadata.get(EMBEDDED_CONFIG) or bundle.embedded(EMBEDDED_CONFIG):
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise TriptychError(f"{bundle.label} is damaged: its settings cannot be read.") from error
    if not has_gguf_names:
        return None
    config = config_json.from_gguf(bundle.metadata)
    config["n_layer"] = bundle.metadata.get(f"{bundle.metadata.get('general.architecture')}.block_count")
    factors = bundle.tensors.get("rope_freqs.weight")
    if factors is not None and factors.dtype in FLOATS and factors.size:
        with bundle.files(mapped=False) as files:
            config["rope_factors"] = factors.floats(files).tolist()
    return config


def read_stated(bundle: Bundle, measured: Architecture, has_gguf_names: bool) -> Stated:
    inside, path = _inside(bundle, has_gguf_names), bundle.path.with_name("config.json")
    if not os.path.isfile(path):
        return Stated(inside, None)
    try:
        beside = config_json.text_config(read_json(path))
    except TriptychError as error:
        if inside is None:
            raise
        return Stated(inside, None, (f"The config.json beside {bundle.label} is not used. {error}",))
    if config_json.describes(beside, measured):
        return Stated(inside, beside)
    if inside is not None:  # the file needs none, so this one is simply another model's
        return Stated(inside, None)
    width, vocab = config_json.first_of(beside, "hidden_size", "d_model"), beside.get("vocab_size")
    notice = (
        f"The config.json beside {bundle.label} is not used: it states a width of {quoted(width)} and {quoted(vocab)} "
        f"tokens, and the file has {measured.width} and {measured.vocab}. If it is this model's, correct it."
    )
    return Stated(None, None, (notice,))


def stock_config(known: KnownModel, architecture: Architecture) -> Config:
    """ComfyUI reads no settings from a file. A decoder's heads stay, since its shapes depend on them."""
    return {**known.config, "num_attention_heads": architecture.heads} if known.config else {}


def _differs(first: object, second: object) -> bool:
    """GGUF keeps its numbers as float32."""
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) > 1e-6 * abs(second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) != len(second) or any(map(_differs, first, second))
    return first != second


def differences(stated: Architecture, used: Architecture) -> list[str]:
    """Such as: a rope theta of 5,000,000 (used: 1,000,000)."""
    found = []
    for name, title in _TITLES.items():
        first, second = getattr(stated, name), getattr(used, name)
        if _differs(first, second):
            number = title[title.index("{") : title.index("}") + 1]
            found.append(f"{title.format(first)} (used: {number.format(second)})")
    if stated.rope_factors and _differs(stated.rope_factors, used.rope_factors):
        found.append("a rope scaling (not used)")
    return found
