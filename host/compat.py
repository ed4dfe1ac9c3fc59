"""Every patch that Triptych makes to ComfyUI, and every private name of ComfyUI's that it uses, each with its reason.

ComfyUI promises packs none of these, so look here first when a new version breaks something.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.text_encoders.t5
import comfy.utils
import torch

FULL_PRECISION_FLAG = "_full_precision_mm"  # on a quantised layer; while it is off, the input is quantised too


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block. One that the owner only inherited is removed afterwards."""
    own = [vars(owner)[name]] if name in vars(owner) else []
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own[0])
        else:
            delattr(owner, name)


def _optional(module: str, name: str) -> Any:
    """Return a name that only some versions of ComfyUI have, or None."""
    return getattr(sys.modules.get(module), name, None)


# Patches


def method_of(node_class: Any) -> str:
    """Return the name of the method that runs a node."""
    return "execute" if hasattr(node_class, "define_schema") else node_class.FUNCTION


def wrapping_node(node_class: Any, wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wrap the method that runs a node. ComfyUI has no hook for replacing a loader."""
    own = inspect.getattr_static(node_class, method := method_of(node_class))
    return replaced(node_class, method, classmethod(wrap(own.__func__)) if isinstance(own, classmethod) else wrap(own))


def intercepting_loader(name: str, ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of this function of comfy.sd to `ours`, which gets the original as its first argument."""
    if (stocks := getattr(comfy.sd, name, None)) is None:
        return nullcontext()

    def intercept(*args: Any, **kwargs: Any) -> Any:
        with replaced(comfy.sd, name, stocks):  # for stock's own calls
            return ours(stocks, *args, **kwargs)

    return replaced(comfy.sd, name, intercept)


def supplying_files(tensors_of: Callable[[str], dict[str, Any] | None]) -> AbstractContextManager[None]:
    """Give stock these tensors when it reads a file. Its loaders take paths only. None lets it read the file."""
    read = comfy.utils.load_torch_file

    def load_torch_file(path: str, *args: Any, return_metadata: bool = False, **kwargs: Any) -> Any:
        if (tensors := tensors_of(path)) is None:
            return read(path, *args, return_metadata=return_metadata, **kwargs)
        return (tensors, {}) if return_metadata else tensors

    return replaced(comfy.utils, "load_torch_file", load_torch_file)


@contextmanager
def watching_loads() -> Iterator[list[tuple[dict[str, Any], list[str]]]]:
    """Yield each state dict that a stock CLIP loads, with the keys that it did not use. Stock only logs those."""
    loads: list[tuple[dict[str, Any], list[str]]] = []
    load_sd: Any = getattr(comfy.sd.CLIP, "load_sd", None)

    def watched(clip: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(tensors)
        report = load_sd(clip, tensors, *args, **kwargs)
        loads.append((given, list(report[1]) if isinstance(report, tuple) and len(report) == 2 else []))
        return report

    with replaced(comfy.sd.CLIP, "load_sd", watched):
        yield loads


@contextmanager
def building_as_t5_xxl(model_class: Callable[..., Any], is_meant: Callable[[Any], bool]) -> Iterator[None]:
    """Make stock take such a state dict for T5-XXL, and build this class for it. It has no option for that."""
    detect = comfy.sd.detect_te_model

    def detect_te_model(tensors: Any) -> Any:
        return comfy.sd.TEModel.T5_XXL if is_meant(tensors) else detect(tensors)

    with replaced(comfy.sd, "detect_te_model", detect_te_model), replaced(comfy.text_encoders.t5, "T5", model_class):
        yield


def around_loading(ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call `ours(model, tensors, load)` where a stock CLIP loads a state dict. Its loaders offer no such hook."""
    if (load_sd := getattr(comfy.sd.CLIP, "load_sd", None)) is None:
        return nullcontext()

    def load_with_ours(clip: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(clip.cond_stage_model, tensors, lambda: load_sd(clip, tensors, *args, **kwargs))

    return replaced(comfy.sd.CLIP, "load_sd", load_with_ours)


def adding_fingerprints(fingerprint: Callable[[Any, str], str | None]) -> AbstractContextManager[None]:
    """Make ComfyUI run a node again when `fingerprint(run, node id)` changes. The run is like `current_run`.

    An IS_CHANGED on the node would do that too, but ComfyUI would then write its value into every saved picture.
    """
    cache_class = _optional("execution", "IsChangedCache")
    get: Any = getattr(cache_class, "get", None)
    if not inspect.iscoroutinefunction(get):
        return nullcontext()

    @wraps(get)
    async def get_with_ours(cache: Any, node_id: str, *args: Any, **kwargs: Any) -> Any:
        changed, known = await get(cache, node_id, *args, **kwargs), vars(cache).setdefault("triptych", {})
        if node_id not in known:
            known[node_id] = fingerprint(cache, node_id)
        return changed if known[node_id] is None else [changed, known[node_id]]

    return replaced(cache_class, "get", get_with_ours)


def without_cuda_graphs() -> AbstractContextManager[None]:
    """Act as --disable-cuda-graphs does. A recorded step of generation is replayed with none of our hooks."""
    return replaced(management.args, "disable_cuda_graphs", True)


# LoRAs and weights


def lora_being_applied() -> tuple[Mapping[str, Any], Mapping[Any, Any]]:
    """Return the tensors that a LoRA loader of comfy.sd is working on, and the patches that it has made of them.

    It tells the CLIP nothing of the keys that it dropped, so they are read from its frame. Outside it, both are empty.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_a_loader = frame.f_code.co_name in ("load_lora_for_models", "load_bypass_lora_for_models")
        if is_a_loader and frame.f_globals is vars(comfy.sd) and frame.f_locals.get("strength_clip"):
            return frame.f_locals.get("lora", {}), frame.f_locals.get("loaded", {})
        frame = frame.f_back
    return {}, {}


def unpatched_weight(patcher: Any, key: str) -> tuple[torch.Tensor, Callable[..., torch.Tensor] | None]:
    """Return one of stock's weights, whichever clone's patches are loaded, and the function that decodes it, if any.

    The public get_key_patches does that for all weights at once, and its tensors change when a hook is loaded.
    """
    weight, _, decode = comfy.model_patcher.get_key_weight(patcher.model, key)
    if key in patcher.backup:
        return patcher.backup[key].weight, decode
    return patcher.hook_backup[key][0] if key in patcher.hook_backup else weight, decode


# The server and the executor


def prompt_server() -> Any:
    """Return the running server, or None where ComfyUI is used as a library."""
    return getattr(_optional("server", "PromptServer"), "instance", None)


def current_run() -> Any:
    """Return the executor's state: `prompt_id`, and `dynprompt` with the graph that it is running."""
    return sys.modules["comfy_execution.progress"].get_progress_state()


def running_context() -> Any:
    """Return the `prompt_id` and `node_id` that are being executed, or None if there are none."""
    with suppress(KeyError, AttributeError):
        context = sys.modules["comfy_execution.utils"].get_executing_context()
        if context is not None and current_run().dynprompt.has_node(context.node_id):
            return context
    return None


def queue_items() -> list[tuple[str, Any, Sequence[str]]]:
    """Return the id, graph and output nodes of the running job and then of the waiting ones, in their order."""
    running, waiting = prompt_server().prompt_queue.get_current_queue_volatile() if prompt_server() else ((), ())
    return [(item[1], item[2], item[4]) for item in (*running, *sorted(waiting, key=lambda item: item[0]))]


def run_node(job: str, node_class: Any, inputs: Mapping[str, Any], linked: Mapping[str, list[Any]]) -> list[list[Any]]:
    """Run a node as the executor does, and return a list of values for each output. It must not wait for anything."""
    execution = sys.modules["execution"]
    given, _, hidden = execution.get_input_data(inputs, node_class, None)  # with None for each link
    # No node has this id, so no message lands on a real one. The event loop is waiting for us, so we cannot use it.
    coroutine = execution.get_output_data(job, "triptych", node_class(), {**given, **linked}, None, None, hidden)
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value[0]
    coroutine.close()
    raise RuntimeError("the node is asynchronous")


def clean_up_after_node() -> None:
    """Do what the executor does after each node. CUDA graphs that outlive their node can crash the next one."""
    if has_dynamic_vram():
        management.reset_cast_buffers()
        sys.modules["comfy.model_prefetch"].cleanup_prefetch_queues()
        sys.modules["comfy_aimdo.model_vbar"].vbars_reset_watermark_limits()


# Memory


def has_dynamic_vram() -> bool:
    return bool(_optional("comfy.memory_management", "aimdo_enabled"))


def outside_recorded_step() -> AbstractContextManager[Any]:
    """Allow allocations that outlive a decoding step. Newer versions record a step's allocations, and forbid that."""
    return (_optional("comfy.model_prefetch", "pause_malloc_graph") or nullcontext)()


def loaded_models() -> list[Any]:
    """Return ComfyUI's records of the models that it has loaded, each with its `device` and its patcher as `model`."""
    return management.current_loaded_models


def unload(model: torch.nn.Module) -> None:
    """Take one model off its device. ComfyUI's public functions can only unload by size, or everything."""
    for index, loaded in reversed(list(enumerate(loaded_models()))):
        if loaded.model is not None and loaded.model.model is model:
            loaded_models().pop(index).model_unload()


@contextmanager
def in_use_by_this_run(patcher: Any) -> Iterator[None]:
    """Mark a model that ComfyUI has not seen among a node's outputs. It takes pinned RAM from unmarked ones first."""
    with ExitStack() as stack:
        if getattr(patcher.model, "dynamic_pins", {}).get(patcher.load_device, {}).get("current_prompt") is False:
            patcher.set_in_use_by_current_prompt(True)
            stack.callback(patcher.set_in_use_by_current_prompt, False)
        yield
