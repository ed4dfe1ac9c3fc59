"""Continues from a cached prefix in Gemma 4 and Qwen3.5, whose own KV caches take only one new row at a time.

Their own code still sees every row, and so makes its masks, windows and states as ever. But the matmuls are computed
for the new rows only. For the known ones, those that later rows depend on give what they gave before, and all others
give zeros, which reach only the outputs of those rows. These are known too.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ...compat import replaced
from .prefix_cache import Prompt

_REACHING_LATER_ROWS = ("k_proj", "v_proj", "in_proj_qkv", "in_proj_a", "in_proj_b")


def _layers(decoder: Any) -> Iterator[tuple[str, Any]]:
    """Yield each block's feed-forward part as a whole, and its other linear layers."""
    for path, module in decoder.layers.named_modules():
        if path.endswith(".mlp") or (hasattr(module, "out_features") and ".mlp." not in path):
            yield path, module


def bytes_of_a_row(decoder: Any) -> int:
    return 4 * sum(layer.out_features for path, layer in _layers(decoder) if path.endswith(_REACHING_LATER_ROWS))


def suits(decoder: Any, given: dict[str, Any]) -> bool:
    return given.get("input_ids") is None or given["input_ids"].shape == given["embeds"].shape[:2]


def _for_new_rows(
    prompt: Prompt, inner: dict[str, Any], path: str, module: Any, x: Any, /, *args: Any, **more: Any
) -> Any:
    out = type(module).forward(module, x[:, prompt.start :], *args, **more)
    if not path.endswith(_REACHING_LATER_ROWS):
        return F.pad(out, (0, 0, prompt.start, 0)) if prompt.start else out
    inner[path] = torch.cat([prompt.known(path), out], 1) if prompt.start else out
    return inner[path].clone()  # the model may go on to change it in place


def forward(decoder: Any, prompt: Prompt, given: dict[str, Any]) -> Any:
    inner: dict[str, torch.Tensor] = {}
    with ExitStack() as stack:
        for path, module in _layers(decoder):
            stack.enter_context(replaced(module, "forward", partial(_for_new_rows, prompt, inner, path, module)))
        last, intermediate, *caches = type(decoder).forward(decoder, **given)
    new = tuple(None if output is None else output[..., prompt.start :, :] for output in (last, intermediate))
    return *prompt.finish(new, inner), *caches
