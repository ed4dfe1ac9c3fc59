"""The two ways to run a pass of stock's model code: on weights streamed from the file, or on those that stock holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
import torch

from ...engine import selfcheck
from ...engine.linear import Weights
from ...engine.placement import Memory, planned_memory
from ...engine.values import all_finite, map_leaves, map_tensors, tensors_in
from ...errors import TriptychError
from ...weights.weight_set import WeightSet
from ..clip.protocols import Clip
from ..compat import replaced
from ..runtime import host_runtime
from .call import Call, Invocation
from .checks import check_result, may_skip_blocks
from .route import Route
from .snapshot import applied
from .steering import sliders_of, steered
from .stock_clip import injected
from .streaming.weights import Pass

if TYPE_CHECKING:
    from .model import HostedModel

_FOR_THE_KV_CACHE = 1 << 30


def _run_on(root: torch.nn.Module, device: torch.device, call: Call, invocation: Invocation, route: Route) -> Any:
    """Run the invocation on the skeleton or on stock's model, with the shortcuts if the route allows them."""
    module = root.get_submodule(invocation.path)
    for part in module.modules():
        if "execution_device" in vars(part):
            vars(part)["execution_device"] = device
    tokens = map_leaves(invocation.tokens, lambda leaf: leaf)  # Gemma 4 empties the dicts among its tokens
    with replaced(call, "running", root), ExitStack() as stack:
        if route.shortcuts and route.key and device == call.patcher.load_device and selfcheck.is_sound(device):
            from .shortcuts.applying import shortcuts

            keeps_norm = any(steering.normed for steering in sliders_of(call.patcher, invocation.path).values())
            tokens = stack.enter_context(shortcuts(route.key, module, tokens, invocation.generates, keeps_norm))
        stack.enter_context(steered(root, call.patcher, device))  # last, since the shortcuts give way to any hook
        return invocation.run_on(root, tokens)


@contextmanager
def _buffers_on(root: torch.nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.device != device:
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.to(device)
        yield


def _room_to_keep_weights(source: WeightSet, rows: int, memory: Memory, device: torch.device) -> int:
    """Return the bytes that generation may keep on the device, beside its working set and its KV cache."""
    if device.type == "cpu":
        return memory.free(device) // 2
    return max(memory.free(device) - memory.reserved() - planned_memory(source, rows, None) - _FOR_THE_KV_CACHE, 0)


def streamed_pass(model: "HostedModel", call: Call, invocation: Invocation, route: Route) -> tuple[Any, torch.device]:
    """Run on the skeleton. Return the result, and the device that made it, which is the CPU if the GPU failed."""
    runtime, streaming, generates = host_runtime(), model.skeleton.streaming, invocation.generates

    def before_matmul() -> None:
        management.throw_exception_if_processing_interrupted()
        if model.probes.are_on:
            raise TriptychError("ComfyUI multiplies in the file's own few bits here, which only it can do")

    def one_pass(weights: Weights) -> Any:
        room = _room_to_keep_weights(streaming.source, invocation.rows, runtime.memory, weights.device)
        current = Pass(weights, before_matmul, runtime.tick, room if route.shortcuts else 0)
        if generates:
            current.expect_generation()
        with streaming.during(current), _buffers_on(model.root, streaming.device), injected(call.patcher):
            result = _run_on(model.root, weights.device, call, invocation, route)
        # Of an encoder inside the model, the root may discard all but the hidden states.
        check_result(model.skeleton, result[0] if invocation.path else result, current.totals, generates, generates)
        return result

    device, rows = call.patcher.load_device, invocation.rows
    # Missing weights read as NaN in outputs that stock discards, so the runner's own check will not do.
    return model.skeleton.runner.run(
        one_pass, device, streaming.numerics, runtime, rows, streaming.patches, check=False
    )


def held_pass(model: "HostedModel", call: Call, invocation: Invocation, route: Route) -> Any:
    """Run on stock's own CLIP: inside its public method if ours led here, since that may prepare anything."""
    changes, results = model.changes(), list[Any]()

    def on_stock(clip: Clip) -> None:
        root = clip.cond_stage_model

        def run(*ignored: Any, **also_ignored: Any) -> Any:
            with applied([change for change in changes if change.is_setting], root):  # the public method resets some
                result = _run_on(root, clip.patcher.load_device, call, invocation, route)
            results.append(map_tensors(result, torch.Tensor.clone))  # the public method may go on to change it
            return result

        if call.public is not None and not invocation.path and call.patcher.forced_hooks is None:
            with replaced(root, invocation.method, run):
                call.public(clip)
        if not results:
            model.stock.load_weights(call, clip, None if invocation.path else invocation.tokens)
            run()

    model.stock.run(call, changes, on_stock)
    checked = results[0][0] if invocation.path else results[0]
    if may_skip_blocks(model.skeleton) and not all_finite(tensors_in(checked)[0]):
        streamed_pass(model, call, invocation, Route("streamed"))  # it names the clip skip that avoids the damage
    check_result(model.skeleton, checked, {}, invocation.generates, final=True)
    return results[0]
