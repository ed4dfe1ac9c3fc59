"""The settings that shapes cannot show, in the words of a config.json: reading them, and writing them again."""

from dataclasses import replace
from typing import Any

from ...configs.known_models import recognise
from ...errors import TriptychError, quoted
from ..architecture import Architecture
from .family import Config

_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "quick_gelu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gated-gelu"), "gelu_new"),
    "gated-relu": "relu",
    "gated-silu": "silu",
    "swish": "silu",
}
_REFUSED = {"alibi": True, "parallel_attn": False, "use_sliding_window": True}
_GGUF_KEYS = {
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "rope.freq_base": "rope_theta",
}


def first_of(config: Config, *keys: str, default: Any = None) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), default)


def text_config(config: Config) -> Config:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def describes(config: Config, architecture: Architecture) -> bool:
    """Whether a config.json is about this model. In a shared folder it may be another's."""
    width, vocab = first_of(config, "hidden_size", "d_model"), config.get("vocab_size")
    known = recognise(architecture)  # whoever resizes a table often leaves the config as it was
    return width == architecture.width and vocab in (None, architecture.vocab, known and known.vocab)


def stated_depth(config: Config) -> int:
    depth = first_of(config, "num_layers", "num_hidden_layers", "n_layer")
    return depth if type(depth) is int and depth < 1000 else 0


def from_gguf(metadata: dict[str, Any]) -> Config:
    name = metadata.get("general.architecture")
    config = {ours: metadata[f"{name}.{key}"] for key, ours in _GGUF_KEYS.items() if f"{name}.{key}" in metadata}
    config["gguf_architecture"] = name
    if f"{name}.rope.scaling.type" in metadata:
        kind, factor = (metadata.get(f"{name}.rope.scaling.{key}") for key in ("type", "factor"))
        config["rope_scaling"] = {"rope_type": kind, "factor": factor}
    return config


def _settled(measured: Architecture, config: Config) -> Architecture:
    family = measured.family
    if config.get("model_type", family.model_types[0]) not in family.model_types:
        raise ValueError(f"model type {config['model_type']}")
    for key, value in _REFUSED.items():
        if config.get(key) is value:
            raise ValueError(f"{key} = {value}")
    usual = family.default_activation(measured)
    activation = first_of(config, "dense_act_fn", "feed_forward_proj", "hidden_act", "activation", default=usual)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation {activation}")
    inner = measured.inner or measured.width
    heads = measured.heads or first_of(config, "num_attention_heads", "n_head", default=measured.width / 64)
    if heads < 1 or heads != int(heads) or inner % heads or measured.head_size not in (0, inner // heads):
        raise ValueError(f"{heads} attention heads at a width of {inner}")
    eps = float(first_of(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", default=family.default_eps))
    if not 0 <= eps < 1:
        raise ValueError("its norm epsilon")
    heads = int(heads)
    common = replace(measured, heads=heads, head_size=inner // heads, activation=_ACTIVATIONS[activation], eps=eps)
    return family.settle(common, config)


def settle(measured: Architecture, config: Config, label: str) -> Architecture:
    """Complete an architecture of which only the shapes are known."""
    config = measured.family.complete_config(measured, config, label)
    try:
        return _settled(measured, config)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise TriptychError(
            f"{label} has a setting that Triptych cannot run: {quoted(error)}. "
            "Check that the model's own config.json lies beside it."
        ) from error


def to_config(architecture: Architecture) -> Config:
    return architecture.family.to_config(architecture)
