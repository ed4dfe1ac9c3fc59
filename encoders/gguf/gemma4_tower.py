"""Gemma 4's mmproj, which holds its vision and audio towers, under stock's names."""

import re
from collections.abc import Callable
from math import isqrt

import torch

from ...weights.quant.derived import Derived
from ...weights.weight import Weight

_KEY = re.compile(r"(?P<module>.*)\.(?P<leaf>weight|bias|(?:in|out)put_m(?:in|ax))")
_NUMBER = re.compile(r"(?<=\.blk\.)\d+|(?<=\.conv1d\.)\d+")
_VISION_BLOCK = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}": f"self_attn.{x}_proj.linear" for x in "qkv"},
    "attn_out": "self_attn.o_proj.linear",
    **{f"ffn_{x}": f"mlp.{x}_proj.linear" for x in ("gate", "up", "down")},
}
_FEED_FORWARD = {
    "norm": "pre_layer_norm",
    "up": "ffw_layer_1.linear",
    "down": "ffw_layer_2.linear",
    "post_norm": "post_layer_norm",
}
_AUDIO_BLOCK = {
    **{f"ffn_{theirs}": f"feed_forward1.{ours}" for theirs, ours in _FEED_FORWARD.items()},
    **{f"ffn_{theirs}_1": f"feed_forward2.{ours}" for theirs, ours in _FEED_FORWARD.items()},
    **{f"attn_{x}": f"self_attn.{x}_proj.linear" for x in "qkv"},
    "attn_out": "self_attn.post.linear",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_pw1": "lconv1d.linear_start.linear",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "conv_pw2": "lconv1d.linear_end.linear",
    "ln2": "norm_out",
}
_PROJECTORS = {
    "mm.input_projection": "multi_modal_projector.embedding_projection",
    "mm.a.input_projection": "audio_projector.embedding_projection",
}
_MODULES = {
    **_PROJECTORS,
    "v.patch_embd": "vision_model.patch_embedder.input_proj",
    "v.position_embd": "vision_model.patch_embedder.position_embedding_table",
    **{f"v.blk.{{n}}.{theirs}": f"vision_model.encoder.layers.{{n}}.{ours}" for theirs, ours in _VISION_BLOCK.items()},
    "a.conv1d.{n}": "audio_model.subsample_conv_projection.layer{n}.conv",
    "a.conv1d.{n}.norm": "audio_model.subsample_conv_projection.layer{n}.norm",
    "a.input_projection": "audio_model.subsample_conv_projection.input_proj_linear",
    **{f"a.blk.{{n}}.{theirs}": f"audio_model.layers.{{n}}.{ours}" for theirs, ours in _AUDIO_BLOCK.items()},
    "a.pre_encode.out": "audio_model.output_proj",
}
# The 12B has no towers, and only projects patches.
_UNIFIED_MODULES = {
    **_PROJECTORS,
    "v.patch_norm.1": "vision_model.patch_ln1",
    "v.patch_embd": "vision_model.patch_dense",
    "v.patch_norm.2": "vision_model.patch_ln2",
    "v.position_embd": "vision_model.pos_embedding",
    "v.patch_norm.3": "vision_model.pos_norm",
}
_BARE = ("position_embedding_table", "pos_embedding", "per_dim_scale")  # parameters with no `.weight`
_OUTSIDE_MODULES = {"v.std_bias": "vision_model.std_bias", "v.std_scale": "vision_model.std_scale"}


def _by_pixel(by_colour: torch.Tensor) -> torch.Tensor:
    """The last dimension, which runs over a patch, from RR..GG..BB.. to RGBRGB.."""
    side = isqrt(by_colour.shape[-1] // 3)
    return by_colour.unflatten(-1, (3, side * side)).transpose(-1, -2).flatten(-2)


# By the end of stock's name.
_UNDONE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "input_proj.weight": lambda kernel: _by_pixel(kernel.flatten(1)),
    **dict.fromkeys(("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"), _by_pixel),
    "pos_embedding": lambda table: table.transpose(0, 1),
    "per_dim_scale": lambda softplus: softplus.double().expm1().log().float(),
    "depthwise_conv1d.weight": lambda kernel: kernel.unsqueeze(1),
    **dict.fromkeys(("_min", "_max"), lambda limit: limit.reshape(())),
}


def _stock_name(key: str, modules: dict[str, str]) -> str | None:
    parts, number = _KEY.fullmatch(_NUMBER.sub("{n}", key)), _NUMBER.search(key)
    if parts is None or parts["module"] not in modules:
        return _OUTSIDE_MODULES.get(key)
    module = modules[parts["module"]].format(n=number and number[0])
    if module.endswith(_BARE):
        return module
    is_a_limit = parts["leaf"] not in ("weight", "bias")  # it belongs to the clipping around the layer
    return f"{module.removesuffix('.linear') if is_a_limit else module}.{parts['leaf']}"


def stock_weights(held: dict[str, Weight]) -> dict[str, Weight]:
    """Raises a KeyError with the name of a tensor for which stock has no place."""
    modules, weights = _UNIFIED_MODULES if "v.patch_norm.1.weight" in held else _MODULES, {}
    for key, weight in held.items():
        if (name := _stock_name(key, modules)) is None:
            raise KeyError(key)
        if undo := next((undo for end, undo in _UNDONE.items() if name.endswith(end)), None):
            weight = Weight(Derived.of([weight.format], undo(torch.empty(weight.shape, device="meta")).shape, undo))
        weights[name] = weight
    return weights
