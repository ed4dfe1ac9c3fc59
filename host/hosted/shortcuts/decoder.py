"""Through the decoder that Llama, Mistral, Qwen and Gemma 2 and 3 share: no block above the highest that is used, and
no row before the first that differs from a recent prompt's."""

import copy
import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.text_encoders.llama
import torch

from ....engine.cache import CACHE
from ....engine.values import all_finite, map_tensors, tensors_in
from ....errors import TriptychError
from .agreement import TinyOperations, agrees, same, with_random_weights

_DECODER = comfy.text_encoders.llama.Llama2_
_UNDERSTOOD = {
    *("self", "x", "attention_mask", "embeds", "num_tokens", "intermediate_output", "final_layer_norm_intermediate"),
    *("dtype", "position_ids", "embeds_info", "input_ids", "deepstack_embeds", "visual_pos_masks"),
}
_TINY = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_TINY_DEPTH = 7  # past the first of Gemma 3's blocks that see the whole prompt


@dataclass(frozen=True)
class Needs:
    scope: str  # a key for the model as it is now
    last: bool  # whether the last block's output is used, or only the intermediate ones
    first_position: int = 0  # where leading padding was left out


@dataclass(frozen=True, eq=False)
class _Past:
    """A prompt's rows, on the CPU. Every tensor has them on its last axis but one."""

    key: object  # of the model and outputs that they belong to
    signature: torch.Tensor
    keys_and_values: list[tuple[torch.Tensor, torch.Tensor]]
    outputs: tuple[torch.Tensor | None, torch.Tensor | None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in([self.signature, self.keys_and_values, self.outputs]))


def _longest_match(key: object, signature: torch.Tensor) -> tuple[_Past | None, int]:
    best, best_rows = None, 0
    for past in (past for _, past in CACHE.rows.items() if past.key == key):
        count = min(len(signature), len(past.signature))
        differing = (signature[:count] != past.signature[:count]).any(1).nonzero()
        rows = int(differing[0]) if len(differing) else count
        if rows > best_rows:
            best, best_rows = past, rows
    return best, best_rows


def _shallower(decoder: Any, needs: Needs, given: dict[str, Any]) -> Any:
    """A view of the decoder that ends at the highest block in use. Its final norm would then fall on that block."""
    taps, depth = given.get("intermediate_output"), len(decoder.layers)
    if isinstance(taps, int):
        given["intermediate_output"] = taps = taps + depth if taps < 0 else taps
    if needs.last or not isinstance(taps, (int, list)) or given.get("final_layer_norm_intermediate", True):
        return decoder
    blocks = taps + 1 if isinstance(taps, int) else max(taps)  # a list names the inputs of blocks
    if not 0 < blocks < depth:
        return decoder
    view = copy.copy(decoder)
    vars(view)["_modules"] = {**decoder._modules, "layers": decoder.layers[:blocks], "norm": None}
    return view


def _signature(given: dict[str, Any], visible: torch.Tensor) -> torch.Tensor:
    """For each row, all that goes into it: embedding, image features, position and whether it is masked."""
    embeds = given["embeds"][0]
    features = torch.zeros_like(embeds)
    if given.get("deepstack_embeds") is not None:
        features[given["visual_pos_masks"][0]] = torch.stack(list(given["deepstack_embeds"])).sum(0).to(features)
    positions = given["position_ids"].expand(3, -1).T  # images have three axes, on which text has one value
    return torch.cat([embeds, features, positions.to(embeds), visible[:, None].to(embeds)], 1).cpu()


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


def _continued(decoder: Any, key: object, given: dict[str, Any]) -> Any:
    embeds, mask = given["embeds"], given.get("attention_mask")
    visible = torch.ones_like(embeds[0, :, 0], dtype=torch.bool) if mask is None else mask[0].bool()
    signature = _signature(given, visible)
    past, start = _longest_match(key, signature)
    start = min(start, len(signature) - 2)  # for a single row stock makes no mask

    def first_rows(value: Any, rows: int, device: Any) -> Any:
        return map_tensors(value, lambda tensor: tensor[..., :rows, :].to(device, copy=True))

    caches: list[Any] = [[] for _ in decoder.layers]
    if past is not None and start:
        caches = [(*pair, start) for pair in first_rows(past.keys_and_values, start, embeds.device)]
    padding = torch.where(visible, 0.0, torch.finfo(embeds.dtype).min / 4).to(embeds)
    with ExitStack() as hooks:
        for block in decoder.layers:
            hook = block.register_forward_pre_hook(partial(_mask_new_rows, padding, start), with_kwargs=True)
            hooks.callback(hook.remove)
        empty = embeds.new_empty(1, decoder.config.num_key_value_heads, 0, decoder.config.head_dim)
        caches = [cache or (empty, empty, 0) for cache in caches]
        last, intermediate, caches = _DECODER.forward(decoder, **{**_from_row(given, start), "past_key_values": caches})
    outputs: Any = (last, intermediate)
    if past is not None and start:
        earlier = first_rows(past.outputs, start, embeds.device)
        outputs = tuple(
            new if new is None else torch.cat([old, new], -2) for old, new in zip(earlier, outputs, strict=True)
        )

    rows = int(visible.nonzero()[-1]) + 1  # the padding that follows is never shared with another prompt
    kept = ([cache[:2] for cache in caches], outputs)
    if sum(tensor[..., :rows, :].nbytes for tensor in tensors_in(kept)) < CACHE.rows.cap() and all_finite(last):
        if past is not None and start >= len(past.signature) - 2:  # the new rows include all of these
            CACHE.rows.remove(past)
        new = _Past(key, signature[:rows].clone(), *first_rows(kept, rows, "cpu"))
        CACHE.rows.put(new, new, new.nbytes)
    return outputs


def _can_continue(decoder: Any, given: dict[str, Any]) -> bool:
    """Whether rows can be reused. Not past Gemma 3's window, nor where a masked first row attends to later ones."""
    if given["embeds"].dtype != torch.float32:  # fewer bits would round otherwise than the plain pass
        return False
    batch, rows, _ = given["embeds"].shape
    windows = [window for window in getattr(decoder.config, "sliding_attention", None) or () if window]
    mask = given.get("attention_mask")
    return batch == 1 and 2 < rows <= min(windows, default=rows) and (mask is None or bool(mask[0, 0]))


def forward(needs: Needs, decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the decoder's `forward`."""
    given = dict(inspect.signature(_DECODER.forward).bind(decoder, *args, **kwargs).arguments)
    del given["self"]
    unknown = [name for name in given.keys() - _UNDERSTOOD if given[name] is not None and given[name] is not False]
    if unknown or given.get("embeds") is None:  # such as the past rows of a model that generates
        if needs.first_position:
            raise TriptychError(f"leaving out the padding does not suit a decoder that takes {unknown}")
        return _DECODER.forward(decoder, *args, **kwargs)
    embeds = given["embeds"]
    if given.get("position_ids") is None:
        given["position_ids"] = torch.arange(embeds.shape[1], device=embeds.device)[None] + needs.first_position
    decoder = _shallower(decoder, needs, given)
    if needs.first_position or not _can_continue(decoder, given):  # there, every position moves with the length
        return _DECODER.forward(decoder, **given)
    outputs = (needs.last, given.get("intermediate_output"), given.get("final_layer_norm_intermediate"))
    return _continued(decoder, (needs.scope, embeds.device.type, repr(outputs)), given)


def _check(config: Any) -> bool:
    config = copy.copy(config)
    vars(config).update(_TINY, num_hidden_layers=_TINY_DEPTH, lm_head=False)
    tiny = with_random_weights(_DECODER(config, device="cpu", dtype=torch.float32, ops=TinyOperations))
    first, second = torch.randn(2, 1, 9, 16, dtype=torch.float32)
    second[:, :5] = first[:, :5]
    image: dict[str, Any] = {"embeds_info": [{"type": "image", "index": 3, "size": 4, "extra": None}]}
    if "deepstack_embeds" in inspect.signature(_DECODER.forward).parameters:
        marks = torch.tensor([[3 <= row < 7 for row in range(9)]])
        image |= {"deepstack_embeds": [torch.randn(4, 16, dtype=torch.float32)], "visual_pos_masks": marks}
    mask, scope = torch.tensor([[1] * 8 + [0]]), f"check {id(tiny)}"

    def agree(embeds: torch.Tensor, taps: Any, skipped: int = 0) -> bool:
        given = {"intermediate_output": taps, "final_layer_norm_intermediate": False, **({} if skipped else image)}
        seen = mask * (torch.arange(9) >= skipped)
        plain = _DECODER.forward(tiny, None, seen, embeds.clone(), **given)
        needs = Needs(scope, taps is None, skipped)
        short = forward(needs, tiny, None, seen[:, skipped:], embeds[:, skipped:].clone(), **given)
        used = 0 if taps is None else 1
        return same(short[used], plain[used][..., skipped:, :])

    try:
        cases = [(embeds, taps) for taps in (None, -2, [1, 3]) for embeds in (first, second)]
        return all(agree(*case) for case in cases) and agree(first, "all", skipped=3)
    finally:
        for _, past in CACHE.rows.items():
            if scope in str(past.key):
                CACHE.rows.remove(past)


def known_decoder(encoder: Any) -> Any:
    """The decoder inside one of a model's encoders, if the shortcuts hold for it."""
    decoder: Any = getattr(encoder.transformer, "model", None)
    if type(decoder) is not _DECODER:
        return None
    return decoder if agrees(repr(decoder.config), lambda: _check(decoder.config)) else None
