"""Shortcuts in a language model's decoder: skip the blocks whose output is unused, and reuse a cached prefix."""

import copy
import inspect
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from ....engine.cache import CACHE
from ....errors import TriptychError
from . import attention, kv_cache, skipping
from .agreement import TinyOperations, agrees, same, with_random_weights
from .prefix_cache import Prompt

# The decoders that we know, each with its way to continue from a cached prefix.
_WAYS: dict[str, Any] = {
    "comfy.text_encoders.llama.Llama2_": kv_cache,
    "comfy.text_encoders.qwen35.Qwen35Transformer": skipping,
    "comfy.text_encoders.gemma4.Gemma4Transformer": skipping,
}
_UNDERSTOOD = {
    *("x", "attention_mask", "embeds", "num_tokens", "intermediate_output", "final_layer_norm_intermediate", "dtype"),
    *("position_ids", "embeds_info", "input_ids", "deepstack_embeds", "visual_pos_masks", "past_key_values"),
}
_TINY = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "lm_head": False}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"num_hidden_layers": 8}  # past the first block that sees the whole prompt, in Gemma 3 and 4 and Qwen3.5
_TINY_WHERE_SET = {"num_kv_shared_layers": 2, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 16}
_TINY_WHERE_SET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


@dataclass(frozen=True)
class Needs:
    scope: str  # a key for the model as it is now
    last: bool  # whether the last block's output is used, or only the intermediate ones
    first_position: int = 0  # where leading padding was left out
    attended_at_once: int = 256  # rows
    is_causal: bool = True  # whether a row's output depends on no later row, as the prefix cache assumes


def _way_of(decoder: Any) -> Any:
    return _WAYS.get(f"{type(decoder).__module__}.{type(decoder).__qualname__}")


def _shallower(decoder: Any, needs: Needs, given: dict[str, Any]) -> Any:
    """Return a view of the decoder that ends at the highest block in use, and has no final norm."""
    taps, depth = given.get("intermediate_output"), len(decoder.layers)
    if isinstance(taps, int):
        given["intermediate_output"] = taps = taps + depth if taps < 0 else taps
    if needs.last or not isinstance(taps, (int, list)) or given.get("final_layer_norm_intermediate", True):
        return decoder
    blocks = taps + 1 if isinstance(taps, int) else max(taps)  # a list names the inputs of blocks
    if not 0 < blocks < depth or (isinstance(taps, list) and min(taps) < 0):
        return decoder
    if getattr(decoder.config, "num_kv_shared_layers", 0):  # Gemma 4's blocks then look each other up by number
        return decoder
    view = copy.copy(decoder)
    vars(view)["_modules"] = {**decoder._modules, "layers": decoder.layers[:blocks], "norm": None}
    return view


def _may_reuse_rows(decoder: Any, given: dict[str, Any]) -> bool:
    """Return whether the prefix cache is exact here. It is not below float32, or if the first row is masked."""
    (batch, rows, _), mask, way = given["embeds"].shape, given.get("attention_mask"), _way_of(decoder)
    if given["embeds"].dtype != torch.float32 or batch != 1 or rows <= 2 or not (mask is None or mask[0, 0]):
        return False
    kept = rows if mask is None else int(mask[0].nonzero()[-1]) + 1
    return kept * way.bytes_of_a_row(decoder) < CACHE.prefixes.cap() and way.suits(decoder, given)


def _rows_in(decoder: Any, caches: Any) -> int:
    """Return how many rows generation has computed so far. Before Qwen3.5, ComfyUI had no method for that."""
    return int(decoder.get_past_len(caches) if hasattr(decoder, "get_past_len") else caches[0][2])


def forward(needs: Needs, decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the decoder's `forward`."""
    plain = type(decoder).forward
    given = dict(inspect.signature(plain).bind(decoder, *args, **kwargs).arguments)
    del given["self"]
    unknown = [name for name in given.keys() - _UNDERSTOOD if given[name] is not None and given[name] is not False]
    caches = given.get("past_key_values")
    if unknown or given.get("embeds") is None or (caches is not None and (not caches or _rows_in(decoder, caches))):
        if needs.first_position:
            raise TriptychError("leaving out the padding does not suit this decoder")
        return plain(decoder, *args, **kwargs)
    embeds = given["embeds"]
    if given.get("position_ids") is None:
        given["position_ids"] = torch.arange(embeds.shape[1], device=embeds.device)[None] + needs.first_position
    decoder = decoder if caches else _shallower(decoder, needs, given)
    with attention.in_slices(decoder, embeds.shape[1], needs.attended_at_once):
        # Where leading padding was left out, every position moves with the length.
        if needs.first_position or not needs.is_causal or not _may_reuse_rows(decoder, given):
            return plain(decoder, **given)
        outputs = (len(decoder.layers), given.get("intermediate_output"), given.get("final_layer_norm_intermediate"))
        prompt = Prompt((needs.scope, embeds.device.type, repr(outputs)), {**given, "config": decoder.config})
        return _way_of(decoder).forward(decoder, prompt, given)


def _tiny_like(decoder: Any) -> Any:
    config = copy.copy(decoder.config)
    vars(config).update(_TINY, **{name: size for name, size in _TINY_WHERE_SET.items() if getattr(config, name, 0)})
    if hasattr(config, "layer_types"):
        config.layer_types = list(islice(cycle(config.layer_types), config.num_hidden_layers))
    return with_random_weights(type(decoder)(config, device="cpu", dtype=torch.float32, ops=TinyOperations))


def _check(decoder: Any) -> bool:
    plain = type(decoder).forward
    if "past_key_values" not in inspect.signature(plain).parameters:  # as in ComfyUI 0.3.64
        return False
    tiny = _tiny_like(decoder)
    first, second = torch.randn(2, 1, 9, 16, dtype=torch.float32)
    second[:, :5] = first[:, :5]
    image: dict[str, Any] = {"embeds_info": [{"type": "image", "index": 3, "size": 4, "extra": None}]}
    if "deepstack_embeds" in inspect.signature(plain).parameters:
        marks = torch.tensor([[3 <= row < 7 for row in range(9)]])
        image |= {"deepstack_embeds": [torch.randn(4, 16, dtype=torch.float32)], "visual_pos_masks": marks}
    mask, scope = torch.tensor([[1] * 8 + [0]]), f"check {id(tiny)}"

    def agree(embeds: torch.Tensor, taps: Any, skipped: int = 0) -> bool:
        given = {"intermediate_output": taps, "final_layer_norm_intermediate": False, **({} if skipped else image)}
        seen = mask * (torch.arange(9) >= skipped)
        expected = plain(tiny, None, seen, embeds.clone(), **given)
        needs = Needs(scope, taps is None, skipped, attended_at_once=4)
        short = forward(needs, tiny, None, seen[:, skipped:], embeds[:, skipped:].clone(), **given)
        used = 0 if taps is None else 1
        return same(short[used], expected[used][..., skipped:, :])

    try:
        if not all(agree(embeds, taps) for taps in (None, -2, [1, 3]) for embeds in (first, second)):
            return False
        return not may_drop_padding(decoder) or agree(first, "all", skipped=3)
    finally:
        for _, past in CACHE.prefixes.items():
            if scope in str(past.key):
                CACHE.prefixes.remove(past)


def may_drop_padding(decoder: Any) -> bool:
    """Return whether masked rows at the start leave the others alone. Qwen3.5's linear attention takes no mask."""
    return "linear_attention" not in getattr(decoder.config, "layer_types", ())


def known_decoder(encoder: Any) -> Any:
    """Return the decoder inside one of a model's encoders, if the shortcuts hold for it."""
    decoder: Any = getattr(encoder.transformer, "model", None)
    if _way_of(decoder) is None:
        return None
    return decoder if agrees((type(decoder), repr(decoder.config)), lambda: _check(decoder)) else None
