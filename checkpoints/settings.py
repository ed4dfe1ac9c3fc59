"""The settings that shapes cannot show, in the words of a config.json: reading them, and writing them again."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..configs.architectures import Architecture
from ..configs.known_models import model_name, recognise
from ..errors import TriptychError, quoted

Config = dict[str, Any]

MODEL_TYPES = {
    "clip": ("clip_text_model", "clip"),
    "t5": ("t5", "mt5", "umt5"),
    "llama": ("llama", "qwen2", "qwen3", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
    "falcon": ("falcon", "RefinedWeb", "RefinedWebModel"),
}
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


def _first(config: Config, *keys: str, default: Any = None) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), default)


def text_part(config: Config) -> Config:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def describes(config: Config, architecture: Architecture) -> bool:
    """Whether a config.json is about this model. In a shared folder it may be another's."""
    width, vocab = _first(config, "hidden_size", "d_model"), config.get("vocab_size")
    return width == architecture.width and vocab in (None, architecture.vocab)


def stated_depth(config: Config) -> int:
    depth = _first(config, "num_layers", "num_hidden_layers", "n_layer")
    return depth if type(depth) is int and depth < 1000 else 0


def from_gguf(metadata: dict[str, Any]) -> Config:
    name = metadata.get("general.architecture")
    config = {ours: metadata[f"{name}.{key}"] for key, ours in _GGUF_KEYS.items() if f"{name}.{key}" in metadata}
    if f"{name}.rope.scaling.type" in metadata:
        kind, factor = (metadata.get(f"{name}.rope.scaling.{key}") for key in ("type", "factor"))
        config["rope_scaling"] = {"rope_type": kind, "factor": factor}
    return config


def _rope_factors(rope: Config, theta: float, head_size: int) -> tuple[float, ...]:
    kind = _first(rope, "rope_type", "type", default="default")
    if kind in ("default", "none", "mrope"):  # mrope differs from plain rope only on images
        return ()
    if kind == "linear":
        return (float(rope["factor"]),) * (head_size // 2)
    if kind != "llama3":
        raise ValueError(f"rope scaling of type {kind}")
    turns = rope["original_max_position_embeddings"] / (2 * math.pi * theta ** (np.arange(0, head_size, 2) / head_size))
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return tuple((1 / ((1 - kept) / rope["factor"] + kept)).tolist())


def _settled(measured: Architecture, config: Config) -> Architecture:
    family, width = measured.family, measured.width
    if config.get("model_type", MODEL_TYPES[family][0]) not in MODEL_TYPES[family]:
        raise ValueError(f"model type {config['model_type']}")
    for key, value in _REFUSED.items():
        if config.get(key) is value:
            raise ValueError(f"{key} = {value}")
    activation, eps = {
        "clip": ("quick_gelu" if width < 1024 else "gelu", 1e-5),
        "t5": ("gelu_new" if "gated" in measured.flags else "relu", 1e-6),
        "llama": ("silu", 1e-6),
        "falcon": ("gelu", 1e-5),
    }[family]
    activation = _first(config, "dense_act_fn", "feed_forward_proj", "hidden_act", "activation", default=activation)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation {activation}")
    inner = measured.inner or width
    heads = measured.heads or _first(config, "num_attention_heads", "n_head", default=width / 64)
    if heads < 1 or heads != int(heads) or inner % heads or measured.head_size not in (0, inner // heads):
        raise ValueError(f"{heads} attention heads at a width of {inner}")
    settled = replace(
        measured,
        heads=int(heads),
        head_size=inner // int(heads),
        activation=_ACTIVATIONS[activation],
        eps=float(_first(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", default=eps)),
        max_distance=int(config.get("relative_attention_max_distance", 128)),
    )
    if not 0 <= settled.eps < 1 or (family == "t5" and not 4 <= settled.buckets < 4 * settled.max_distance < 1 << 30):
        raise ValueError("its norm epsilon or relative positions")
    if settled.part != "llm":
        return settled
    groups, size = settled.kv_heads, settled.head_size
    stored = (settled.fused - width) / 2 if settled.fused else settled.kv_inner
    if groups < 1 or heads % groups or size % 2 or groups * size != stored:
        raise ValueError(f"{heads} attention heads with these key and value sizes")
    rope = _first(config, "rope_parameters", "rope_scaling", default={})
    theta = float(_first({**config, **rope}, "rope_theta", default=10000.0))
    if not 1 < theta < math.inf:
        raise ValueError(f"rope theta {theta}")
    factors = tuple(map(float, config.get("rope_factors", ()))) or _rope_factors(rope, theta, size)
    if len(factors) not in (0, size // 2):
        raise ValueError("its rope factors")
    return replace(settled, rope_theta=theta, rope_factors=factors)


def settle(measured: Architecture, config: Config, label: str) -> Architecture:
    """Complete an architecture. A decoder with no config must have the shapes of a known model."""
    if measured.part == "llm" and _first(config, "num_attention_heads", "n_head") is None:
        known = recognise(measured)
        if known is None or known.ffn != measured.ffn:
            raise TriptychError(
                f"{label} is a {model_name(measured)} whose head count and rope settings cannot be told from its "
                "shapes. Put it in a folder with the model's config.json."
            )
        config = {**known.config, **config}
    try:
        return _settled(measured, config)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise TriptychError(
            f"{label} has a setting that Triptych cannot run: {quoted(error)}. "
            "Check that the model's own config.json lies beside it."
        ) from error


def to_config(a: Architecture) -> Config:
    """A config.json for transformers, from which `settle` gives the same architecture again."""
    if a.family == "t5":
        gate = "gated-" * ("gated" in a.flags)
        return {
            "model_type": a.kind,
            "vocab_size": a.vocab,
            "d_model": a.width,
            "d_ff": a.ffn,
            "d_kv": a.head_size,
            "num_heads": a.heads,
            "num_layers": a.depth,
            "feed_forward_proj": gate + (a.activation.removesuffix("_new") if gate else a.activation),
            "dense_act_fn": a.activation,
            "layer_norm_epsilon": a.eps,
            "relative_attention_num_buckets": a.buckets,
            "relative_attention_max_distance": a.max_distance,
        }
    config: Config = {"model_type": a.kind, "vocab_size": a.vocab, "hidden_size": a.width}
    config |= {"num_hidden_layers": a.depth, "num_attention_heads": a.heads}
    if a.family == "clip":
        config |= {"model_type": "clip_text_model", "intermediate_size": a.ffn, "hidden_act": a.activation}
        config |= {"layer_norm_eps": a.eps, "max_position_embeddings": a.positions}
        return config | {"projection_dim": a.projection or a.width}
    config |= {"rope_theta": a.rope_theta} | ({"rope_factors": list(a.rope_factors)} if a.rope_factors else {})
    if a.family == "llama":
        config |= {"intermediate_size": a.ffn, "hidden_act": a.activation, "rms_norm_eps": a.eps}
        return config | {"head_dim": a.head_size, "num_key_value_heads": a.kv_heads}
    config |= {"ffn_hidden_size": a.ffn, "activation": a.activation, "layer_norm_epsilon": a.eps}
    return config | {"num_kv_heads": a.kv_heads, "new_decoder_architecture": "two_norms" in a.flags}


def to_gguf(a: Architecture) -> dict[str, Any]:
    name = {"t5": "t5encoder", "clip": "clip"}.get(a.family, a.kind)
    sizes = {
        "block_count": a.depth,
        "embedding_length": a.width,
        "feed_forward_length": a.ffn,
        "attention.head_count": a.heads,
        "attention.head_count_kv": a.kv_heads if a.part == "llm" else 0,
        "attention.key_length": a.head_size,
        "attention.value_length": a.head_size,
        "attention.relative_buckets_count": a.buckets,
    }
    epsilon = "attention.layer_norm_rms_epsilon" if a.family in ("t5", "llama") else "attention.layer_norm_epsilon"
    numbers = {epsilon: a.eps, "rope.freq_base": a.rope_theta}
    return {
        "general.architecture": name,
        **{f"{name}.{key}": np.uint32(value) for key, value in sizes.items() if value},
        **{f"{name}.{key}": np.float32(value) for key, value in numbers.items() if value},
    }
