"""A hosted model's call as a queued pass, which can follow the running one on a copy of the model."""

from collections.abc import Callable
from typing import Any

from ...engine.cache import Entries
from ...engine.joint.queued import Missed, QueuedPass
from ...engine.linear import Weights
from ...engine.placement import matrix_elements
from ...engine.values import own_copy
from ...errors import TriptychError
from ...model_management import CPU
from .call import Call
from .model_copy import copy_of
from .snapshot import Snapshot
from .steps import Steps, buffers_on, run_module
from .weights.streaming import Pass, Streaming

_KEYS_AND_VALUES = ("k_proj.weight", "v_proj.weight")


def _state_bytes(streaming: Streaming, call: Call) -> int:
    """Of a language model's keys and values, with the room that generation makes for its longest answer."""
    weights = streaming.source.weights
    row = 4 * sum(weight.row_count for name, weight in weights.items() if name.endswith(_KEYS_AND_VALUES))
    return row * (call.own_rows + call.kwargs.get("max_length", 0))


def _follower(steps: Steps, streaming: Streaming, call: Call, entries: Callable[[Any], Entries]) -> Any:
    """The function that runs the call on the model as it is now."""
    module = copy_of(steps.root.get_submodule(call.path))

    def run(weights: Weights) -> Entries:
        current = Pass(weights, lambda: None, lambda done, total: None, room=0, generates=call.generates)
        before = Snapshot(module) if call.path else None
        with streaming.during(current), buffers_on(module, streaming.device):
            result = own_copy(run_module(module, weights.device, call, shortened=True))
        steps.check(result[0] if call.path else result, current.totals, call.generates, final=True)
        if before is not None and before.changes():
            raise TriptychError("the model's root may need what this encoder has noted on itself")
        return entries(result)

    return run


def queued_pass(
    steps: Steps, streaming: Streaming, call: Call, keys: list[str], entries: Callable[[Any], Entries]
) -> QueuedPass:
    """`entries` makes the cache's entries of the call's result. It raises Missed if the call is better made alone."""
    holder = steps.first_holder(call)
    if holder is None or (holder == "stock" and call.device == CPU):  # there, held weights never move
        raise Missed
    twin = steps.choice.twins.get((call.device, True))
    return QueuedPass(
        model=steps.runner,
        setting=steps.setting(call),
        keys=frozenset(keys),
        run=_follower(steps, streaming, call, entries) if holder == "streamed" else None,
        rows=call.own_rows,
        elements=matrix_elements(streaming.source, call.path),
        device=call.device,
        generates=call.generates,
        state_bytes=_state_bytes(streaming, call),
        is_loaded=twin is not None and twin.is_loaded,
    )
