"""The MODEL that Triptych Prompt Weights gives. Its wrappers take the weights from the conditionings to the attention.

They use no hook, and no part of the model is replaced. A run in which no prompt has weights is left alone.
"""

from functools import partial
from typing import Any

import comfy.conds
import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from .attention import OVERRIDE, WeightedAttention
from .conditioning import KEY, context_weights, on_arrival
from .families import family_of, unexpected


def weighted_model(model: Any, method: str) -> Any:
    weighted = model.clone()
    weighted.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)  # the node may have been applied before
    weighted.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(_sample, method))
    return weighted


def _sample(method: str, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap one run of a sampler. The guider's conditionings and options are copies for this run."""
    guider = executor.class_obj
    guider.conds = {name: [on_arrival(cond) for cond in conds] for name, conds in guider.conds.items()}
    if any(KEY in cond["model_conds"] for conds in guider.conds.values() for cond in conds):
        for kind, wrapper in ((WrappersMP.CALC_COND_BATCH, _step), (WrappersMP.APPLY_MODEL, _Passes(method))):
            add_wrapper_with_key(kind, KEY, wrapper, guider.model_options, is_model_options=True)
    return executor(*args, **kwargs)


def _step(executor: Any, model: torch.nn.Module, conds: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Give every prompt a tensor of weights, so that ComfyUI batches the prompts as it would without them."""

    def with_tensor(cond: dict[str, Any]) -> dict[str, Any]:
        model_conds = cond["model_conds"]
        weights = context_weights(family_of(model), model_conds.get(KEY), model_conds["c_crossattn"].cond)
        return {**cond, "model_conds": {**model_conds, KEY: comfy.conds.CONDRegular(weights)}}

    return executor(model, [prompts and [with_tensor(cond) for cond in prompts] for prompts in conds], *args, **kwargs)


class _Passes:
    """Wraps each pass of the diffusion model in one run."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._other_calls = -1  # in a whole pass, once there has been one: attention that does not read the text

    def __call__(
        self, executor: Any, x: Any, t: Any, concat: Any, context: Any, control: Any, options: Any, **inputs: Any
    ) -> Any:
        weights = inputs.pop(KEY, None)
        if weights is None or bool((weights == 1).all()):
            return executor(x, t, concat, context, control, options, **inputs)
        family = family_of(executor.class_obj)
        if weights.shape != context.shape[:2]:
            raise unexpected(family, "the text was replaced on its way to the model")
        try:
            layout = family.layout(executor.class_obj.diffusion_model, x, context.shape[1], inputs)
        except (AttributeError, KeyError) as error:
            raise unexpected(family, f"its parts are not the known ones ({error})") from error
        # The override is set here and not on the model, so that it chains to one from a later node too.
        attention = WeightedAttention(weights, layout, self._method, x.device, options.get(OVERRIDE))
        output = executor(x, t, concat, context, control, {**options, OVERRIDE: attention}, **inputs)
        # Step caches and skip-layer guidance leave blocks out, but only after a whole pass, and add no other calls.
        may_skip = attention.other_calls <= self._other_calls and not attention.goes_by_order
        if attention.calls == layout.calls:
            self._other_calls = attention.other_calls
        elif attention.calls > layout.calls or not may_skip:
            raise unexpected(family, f"{attention.calls} attention layers read the text, and not {layout.calls}")
        return output
