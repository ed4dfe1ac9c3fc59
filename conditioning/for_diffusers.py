"""Prompts as the keyword arguments of a diffusers pipeline. diffusers itself is never imported."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import TriptychError, quoted
from ..notices import notify
from .diffusers_pipelines import INTERFACES, Interface, arguments_of, checked_denoiser
from .result import Conditioning, narrowed, stacked

# From the prompts, the negative prompts and whether all must have one length, to the results of each.
EncodeBoth = Callable[[list[str], list[str], bool], tuple[list[Conditioning], list[Conditioning]]]


def _texts(name: str, value: object) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, (list, tuple)) or not texts or not all(isinstance(text, str) for text in texts):
        raise TriptychError(f"{name} must be a text or a list of texts, not {quoted(repr(value))}.")
    return list(texts)


def _negatives(pipe: Any, interface: Interface, negative_prompt: object, count: int) -> list[str]:
    """Return the negative prompts to encode: one for each of the `count` prompts, one for all, or none."""
    takes_one = "negative_prompt_embeds" in arguments_of(pipe)
    if negative_prompt is None:
        is_unguided = interface.unguided_if and pipe.config.get(interface.unguided_if)
        return [""] if takes_one and interface.needs_negative and not is_unguided else []
    if not takes_one:
        raise TriptychError(f"This {type(pipe).__name__} takes no negative prompt. Leave it out.")
    negatives = _texts("negative_prompt", negative_prompt)
    if len(negatives) not in (1, count):
        raise TriptychError(
            f"There are {count} prompts and {len(negatives)} negative prompts. Give as many, or only one."
        )
    return negatives


def _zeroed(result: Conditioning) -> Conditioning:
    pooled = None if result.pooled is None else torch.zeros_like(result.pooled)
    return replace(result, cond=torch.zeros_like(result.cond), pooled=pooled)


def _batch(
    results: Sequence[Conditioning], interface: Interface, rows: int, place: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    conds = [result.cond[0] for result in results]
    masks = [result.extras.get("attention_mask", torch.ones(result.cond.shape[:2]))[0].bool() for result in results]
    if interface.as_list:
        return {"prompt_embeds": [place(cond[mask]) for cond, mask in zip(conds, masks, strict=True)]}
    batch = stacked(conds, rows)
    arguments = {"prompt_embeds": place(batch.unflatten(-1, (interface.layers, -1)) if interface.layers else batch)}
    if interface.mask:
        mask = stacked(masks, rows)
        arguments[interface.mask] = place(mask.float() if interface.float_mask else mask)
    if pooled := [result.pooled[0] for result in results if result.pooled is not None and result.target != "sd15"]:
        arguments["pooled_prompt_embeds"] = place(stacked(pooled))
    return arguments


def diffusers_arguments(
    target: str, convention: str, pipe: Any, prompt: object, negative_prompt: object, copies: object, encode: EncodeBoth
) -> dict[str, Any]:
    denoiser, interface = checked_denoiser(pipe, target), INTERFACES[target]
    if not isinstance(copies, int) or copies < 1:
        raise TriptychError(f"num_images_per_prompt is {quoted(copies)}. It must be a whole number above 0.")
    if convention != "diffusers":  # the padding is then ours, and must be hidden
        interface = replace(interface, float_mask=False)
    prompts = _texts("prompt", prompt)
    negatives = _negatives(pipe, interface, negative_prompt, len(prompts))
    are_zeros = convention == "diffusers" and pipe.config.get("force_zeros_for_empty_prompt")
    zeros = are_zeros and negative_prompt is None and bool(negatives)

    positive, negative = encode(prompts, [] if zeros else negatives, not interface.takes_any_length)
    width, wanted = positive[0].cond.shape[-1] // (interface.layers or 1), denoiser.config.get(interface.width)
    if isinstance(wanted, int) and width != wanted:
        raise TriptychError(
            f"This {type(pipe).__name__} takes rows of width {wanted}, and {target} gives {width}. "
            "Combine the encoders for its own target."
        )
    if zeros:
        negative = [_zeroed(positive[0])]
    if len(negative) == 1:
        negative *= len(positive)
    rows = max(result.cond.shape[1] for result in (*positive, *negative))
    if interface.reads and rows > interface.reads:
        notify(f"The pipeline reads {interface.reads} of the {rows} rows, unless you give it max_sequence_length.")

    def place(tensor: torch.Tensor) -> torch.Tensor:
        # Not pipe.device: with offloading, the models wait on the CPU while the work is done elsewhere.
        return narrowed(tensor, denoiser.dtype).to(pipe._execution_device)

    arguments: dict[str, Any] = {}
    for prefix, results in (("", positive), ("negative_", negative)):
        if results:
            batch = _batch([result for result in results for _ in range(copies)], interface, rows, place)
            arguments |= {prefix + name: value for name, value in batch.items()}
    return arguments
