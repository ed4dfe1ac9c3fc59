"""Let ComfyUI build its own model and tokenizer from our states, and put a StreamedWeight in each parameter's place."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.sd
import torch

from ....errors import TriptychError, first_few, quoted
from ....model_management import Numerics
from ....weights.quant.detection import Unreadable
from ....weights.weight import Weight
from ....weights.weight_set import WeightSet
from ..files.opening import State, not_an_encoder
from ..request import Request
from .layers import (
    DESCRIPTIONS,
    StreamedOperations,
    StreamedWeight,
    Unread,
    WithStocksOtherLayers,
    function_name,
    with_values,
)
from .streaming import Missing, Streaming

_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)")
_UNUSED_BY_STOCK = ".logit_scale"


class Placeholder(Unread):
    """Stock knows a model by names and shapes, renames keys, and copies each tensor into a parameter, noted here."""

    state: State
    weight: Weight
    loaded: dict[int, "Placeholder"]  # by the id of the parameter

    @classmethod
    def of(cls, state: State, weight: Weight, loaded: dict[int, "Placeholder"]) -> "Placeholder":
        dtype = weight.format.plain_dtype or torch.float16
        placeholder = torch.empty(weight.shape, dtype=dtype, device="meta").as_subclass(cls)
        placeholder.state, placeholder.weight, placeholder.loaded = state, weight, loaded
        return placeholder

    def read(self) -> torch.Tensor:
        return self.state.read(self.weight)

    def fitted(self, shape: torch.Size) -> "Placeholder":
        return self.of(self.state, self.weight.fitted(shape), self.loaded)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in DESCRIPTIONS or name == "is_meta":
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if name in ("detach", "requires_grad_"):  # a model that adopts its file's tensors as parameters
            return args[0]
        if name == "copy_" and isinstance(args[0], torch.nn.Parameter):
            args[1].loaded[id(args[0])] = args[1]
            return args[0]
        return func(*with_values(args), **with_values(kwargs or {}))


@dataclass(frozen=True, eq=False)
class Skeleton:
    root: Any  # stock's cond_stage_model
    tokenizer: Any
    streaming: Streaming
    origins: dict[str, State]  # for each parameter that the files have
    unstreamable: str | None  # why only stock can hold the weights, if that is so
    notices: list[str]


def build_with_stock(request: Request, tensors: list[dict[str, Any]], options: dict[str, Any], **more: Any) -> Any:
    """Stock's CLIP. Its errors say little to a user, so they are put in ours."""
    for state, held in zip(request.states, tensors, strict=True):
        held |= {
            name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in state.vocabularies().items()
        }
    load = comfy.sd.load_text_encoder_state_dicts
    more = {name: value for name, value in more.items() if name in inspect.signature(load).parameters}
    try:
        return load(tensors, request.embedding_folders, request.clip_type, options, **more)
    except TriptychError:
        raise
    except Exception as error:
        wrong = [f"{key} is {found} instead of {wanted}" for key, found, wanted in _MISMATCH.findall(str(error))]
        if wrong:
            for state in request.states:  # a packed weight that we cannot read only seems to have the wrong shape
                for weight in state.weights.values():
                    if isinstance(weight.format, Unreadable):
                        raise TriptychError(weight.format.error) from error
            cause = f"does not fit the model that ComfyUI builds for type {request.kind}: {first_few(wrong, 2)}"
        else:
            cause = f"could not be loaded by ComfyUI as type {request.kind} ({quoted(error, 200)})"
        raise TriptychError(
            f"{request.label} {cause}. Check the type, and use the file that the workflow's notes name: some need a "
            "vocabulary inside."
        ) from error


def _check_all_are_used(request: Request, origins: dict[str, State]) -> list[str]:
    """Stock loads a file that it does not know as CLIP-L, and passes over one that it has no place for."""
    unused = [state for state in request.states if state not in origins.values()]
    for state in unused:
        if not state.is_recognised:
            raise not_an_encoder(state)
    if len(unused) == len(request.states):
        raise TriptychError(
            f"ComfyUI's model for type {request.kind} has no place for {request.label}. Check the type."
        )
    return [f"{state.label} is not used with type {request.kind}. Check the type and the files." for state in unused]


def _why_unstreamable(weights: dict[str, Weight], layers: Sequence[str]) -> str | None:
    if layers:
        return f"its {layers[0]} layers read their own weights"
    unreadable = next((weight.format for weight in weights.values() if isinstance(weight.format, Unreadable)), None)
    return None if unreadable is None else unreadable.error


def build_skeleton(request: Request) -> Skeleton:
    loaded: dict[int, Placeholder] = {}
    tensors = [{key: Placeholder.of(s, weight, loaded) for key, weight in s.weights.items()} for s in request.states]
    operations = WithStocksOtherLayers()
    # Stock registers a model whose first device is its load device, which "cpu:0" never is.
    options = {**request.stock_options, "custom_operations": operations, "initial_device": torch.device("cpu", 0)}
    clip = build_with_stock(request, tensors, options, disable_dynamic=True)
    root = clip.cond_stage_model

    parameters = dict(root.named_parameters(remove_duplicate=False))
    loaded |= {id(parameter): parameter for parameter in parameters.values() if isinstance(parameter, Placeholder)}
    sources = {key: loaded[id(parameter)] for key, parameter in parameters.items() if id(parameter) in loaded}
    origins = {key: placeholder.state for key, placeholder in sources.items()}
    notices = _check_all_are_used(request, origins)
    for key, placeholder in sources.items():
        if not getattr(placeholder.weight.format, "host_may_read", False):
            placeholder.weight.check(placeholder.state.label, key)
    weights = {key: placeholder.weight for key, placeholder in sources.items()}
    parameters = {k: p for k, p in parameters.items() if k in weights or not f".{k}".endswith(_UNUSED_BY_STOCK)}
    tables = {
        f"{name}.weight" for name, layer in root.named_modules() if isinstance(layer, StreamedOperations.Embedding)
    }
    source = WeightSet(request.label, request.stamps, weights, frozenset(tables), request.identity)
    missing = Missing(request.label, {k: p.shape for k, p in parameters.items() if k not in weights}, weights)

    # As in our own encoders, stock's rounding is that of the parameter's dtype, and a quantised weight has none.
    as_stock = request.precision == "auto"
    compute = torch.bfloat16 if request.precision == "bf16" else torch.float32
    storage = {key: parameter.dtype for key, parameter in parameters.items()} if as_stock else {}
    streaming = Streaming(source, Numerics(None, compute, storage), missing)
    for key, parameter in parameters.items():
        owner, _, leaf = key.rpartition(".")
        quantised = key in weights and weights[key].format.plain_dtype is None
        dtype = parameter.dtype if as_stock and not quantised else torch.float32
        root.get_submodule(owner)._parameters[leaf] = StreamedWeight.of(key, parameter.shape, dtype, streaming)
    return Skeleton(
        root, clip.tokenizer, streaming, origins, _why_unstreamable(weights, operations.unstreamed), notices
    )
