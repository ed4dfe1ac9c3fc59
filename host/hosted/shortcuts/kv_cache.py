"""Continues from a cached prefix in the decoder of Llama, Mistral, Qwen and Gemma 2 and 3, through its KV cache."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from .prefix_cache import Prompt


def bytes_of_a_row(decoder: Any) -> int:
    return len(decoder.layers) * 2 * decoder.config.num_key_value_heads * decoder.config.head_dim * 4


def suits(decoder: Any, given: dict[str, Any]) -> bool:
    """Return whether the KV caches are plain, and the prompt is within Gemma 3's sliding window."""
    windows = [window for window in getattr(decoder.config, "sliding_attention", None) or () if window]
    rows, caches = given["embeds"].shape[1], given.get("past_key_values") or ()
    return rows <= min(windows, default=rows) and all(type(one) is tuple and one[0].shape[2] >= rows for one in caches)


def _from_row(given: dict[str, Any], start: int) -> dict[str, Any]:
    rest = {**given, "embeds": given["embeds"][:, start:], "position_ids": given["position_ids"][:, start:]}
    if given.get("deepstack_embeds") is not None:
        done = int(given["visual_pos_masks"][:, :start].sum())
        rest["deepstack_embeds"] = [features[done:] for features in given["deepstack_embeds"]]
        rest["visual_pos_masks"] = given["visual_pos_masks"][:, start:]
    return rest | {"attention_mask": None}


def _mask_new_rows(padding: torch.Tensor, start: int, block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Cut a block's causal mask to the new rows, and add the padding. Stock cannot join the two itself."""
    return args, {**kwargs, "attention_mask": (kwargs["attention_mask"][start:] + padding)[None, None]}


def forward(decoder: Any, prompt: Prompt, given: dict[str, Any]) -> Any:
    embeds, start = given["embeds"], prompt.start
    empty = embeds.new_empty(1, decoder.config.num_key_value_heads, 0, decoder.config.head_dim)
    caches = [(*(prompt.known(index) if start else (empty, empty)), start) for index in range(len(decoder.layers))]
    padding = torch.where(prompt.visible, 0.0, torch.finfo(embeds.dtype).min / 4).to(embeds)
    with ExitStack() as hooks:
        for block in decoder.layers:
            hook = block.register_forward_pre_hook(partial(_mask_new_rows, padding, start), with_kwargs=True)
            hooks.callback(hook.remove)
        *outputs, caches = type(decoder).forward(decoder, **{**_from_row(given, start), "past_key_values": caches})
    outputs = prompt.finish(tuple(outputs), [cache[:2] for cache in caches])
    if not given.get("past_key_values"):
        return outputs
    filled = []  # generation has made room for all its rows
    for (all_keys, all_values, _), (keys, values, rows) in zip(given["past_key_values"], caches, strict=True):
        all_keys[:, :, :rows], all_values[:, :, :rows] = keys, values
        filled.append((all_keys, all_values, rows))
    return *outputs, filled
