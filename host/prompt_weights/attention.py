"""ComfyUI's attention override for one pass: it scales the values of the weighted rows, or adds to their logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .families import Layout

OVERRIDE = "optimized_attention_override"
BIAS_PER_WEIGHT = 2  # a weight w adds 2(w - 1) to the logits, as in the other programs that weight Krea 2's prompts


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    """Add a bias of [batch, 1, 1, keys] to a mask in any of the forms that ComfyUI's attention takes."""
    if mask is None:
        return bias
    if mask.ndim == 3:  # it lacks the heads
        mask = mask[:, None]
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


class WeightedAttention:
    def __init__(
        self, weights: torch.Tensor, layout: Layout, method: str, device: torch.device, previous: Callable | None
    ) -> None:
        """`weights` is [batch, the text's rows]. `previous` is the override that the model had, if any."""
        self._layout, self._previous, self._batch = layout, previous, len(weights)
        self.calls, self.other_calls = 0, 0  # that read the text, and that did not
        self.goes_by_order = False
        self._follows_self_attention = False
        self._bias = None
        if method == "bias" and weights.max() > 1:
            bias = BIAS_PER_WEIGHT * (weights - 1).clamp(min=0)
            around = layout.first, layout.keys - layout.first - weights.shape[1]
            self._bias = torch.nn.functional.pad(bias, around)[:, None, None].to(device)
            weights = weights.clamp(max=1)
        prompts, rows = torch.nonzero(weights != 1, as_tuple=True)
        self._rows = prompts.to(device), (layout.first + rows).to(device)
        self._factors = weights[prompts, rows].to(device)

    def _reads_text(self, batch: int, queries: int, keys: int) -> bool:
        """Return whether this is one of the layout's calls. A refiner's, or an image's own, has another size."""
        fits = batch == self._batch and keys == self._layout.keys
        if self._layout.is_joint:
            return fits
        # An image may have just as many tokens as the text has rows. The text's call then is the one after its own.
        self.goes_by_order |= fits and queries == keys
        reads_text = fits and (self._follows_self_attention or not self.goes_by_order)
        self._follows_self_attention = not reads_text and (queries == keys or self._follows_self_attention)
        return reads_text

    @torch.compiler.disable  # it counts its calls, for which a compiled model would be compiled again and again
    def __call__(
        self, attention: Callable, q: Any, k: Any, v: Any, heads: int, mask: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        attend = attention if self._previous is None else partial(self._previous, attention)
        if not self._reads_text(len(k), q.shape[-2], k.shape[-2]):
            self.other_calls += 1
            return attend(q, k, v, heads, mask, *args, **kwargs)
        self.calls += 1
        if self._bias is not None:
            mask = _with_bias(mask, self._bias.to(q.dtype))
            kwargs["low_precision_attention"] = False  # some of Sage attention's kernels ignore a mask
        # The few rows are changed in place and put back, since a copy of a video's values takes gigabytes.
        values = v.movedim(-2, 1)  # [batch, keys, width] or [batch, keys, heads, width]
        plain = values[self._rows]
        values[self._rows] = (plain.movedim(0, -1) * self._factors).movedim(-1, 0).to(v.dtype)
        try:
            return attend(q, k, v, heads, mask, *args, **kwargs)
        finally:
            values[self._rows] = plain
