"""The skeleton: stock's own CLIP, model and tokenizer, with a lazy tensor in the place of each parameter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.sd
import torch

from ....engine.runner import Runner
from ....errors import TriptychError, first_few
from ....model_management import Numerics
from ....weights.quant.detection import Unreadable
from ....weights.weight import Weight
from ....weights.weight_set import WeightSet
from ...clip.lazy import LazyTensor
from ...clip.protocols import Clip
from ..files.opening import not_an_encoder
from ..naming import model_name
from ..request import LoadRequest
from .building import Stored, build
from .missing import Missing
from .operations import MetaOperations
from .parameters import Parameter
from .weights import Streaming


@dataclass(frozen=True, eq=False)
class Skeleton:
    root: Any  # stock's cond_stage_model
    streaming: Streaming
    origins: Mapping[str, Stored]  # for each parameter that is a tensor of the files
    unstreamable: str | None  # why only stock can hold the weights, if that is so
    notices: list[str]
    on_unused_files: list[str]
    runner: Runner

    def real_parameters(self) -> list[str]:
        """Return the keys of the parameters that stock computed as it loaded, or that a pack has put in."""
        return [key for key, parameter in self.root.named_parameters() if not isinstance(parameter, LazyTensor)]


def _check_all_are_used(request: LoadRequest, origins: Mapping[str, Stored]) -> list[str]:
    """Return notices on files that the model has no place for. Stock passes those over, silently."""
    used = {stored.file for stored in origins.values()}
    unused = [file for file in request.files if file not in used]
    for file in unused:
        if not file.is_recognised:
            raise not_an_encoder(file)
    if not used:
        raise TriptychError(
            f"ComfyUI's model for type {request.kind} has no place for {request.label}. Check the type."
        )
    return [f"{file.label} is not used with type {request.kind}. Check the type and the files." for file in unused]


def _why_unstreamable(weights: Mapping[str, Weight], layers: Sequence[str]) -> str | None:
    if layers:
        return f"its {layers[0]} layers read their own weights"
    is_unreadable = any(isinstance(weight.format, Unreadable) for weight in weights.values())
    return "it is quantised in a format that is newer than Triptych" if is_unreadable else None


def _set(root: torch.nn.Module, key: str, parameter: Any) -> None:
    owner, _, name = key.rpartition(".")
    root.get_submodule(owner)._parameters[name] = parameter


def build_skeleton(request: LoadRequest) -> tuple[Clip, Skeleton]:
    """Return stock's CLIP object, and the skeleton inside it."""
    built = build(request)
    if type(built.clip) is not comfy.sd.CLIP:
        raise TriptychError(f"ComfyUI's loader gives a {type(built.clip).__name__}, which Triptych does not know")
    root = built.clip.cond_stage_model
    origins: dict[str, Stored] = {}
    lazy: dict[str, torch.Tensor] = {}
    defaults: list[str] = []
    for key, parameter in list(root.named_parameters(remove_duplicate=False)):
        values = built.values_of(parameter)
        if isinstance(values, Stored):
            origins[key], lazy[key] = values, parameter
        elif values is not None:
            _set(root, key, torch.nn.Parameter(values.to(parameter.dtype, copy=True), requires_grad=False))
        elif not built.has_default(parameter):
            lazy[key] = parameter
        elif not key.endswith("logit_scale"):  # no file has that, and nothing uses it
            defaults.append(key)
    on_unused_files, notices = _check_all_are_used(request, origins), []
    if defaults:
        notices.append(f"{request.label} lacks {first_few(defaults)}. As in stock, the model's defaults are used.")
    weights = {key: stored.weight for key, stored in origins.items()}
    for key, stored in origins.items():
        is_a_scale = bool(built.operations.unstreamed) and key.rpartition(".")[2] not in ("weight", "bias")
        if not stored.only_stock_reads and not is_a_scale:
            stored.weight.check(stored.file.label, key)

    tables = {f"{name}.weight" for name, layer in root.named_modules() if isinstance(layer, MetaOperations.Embedding)}
    source = WeightSet(request.label, request.stamps, weights, frozenset(tables), request.identity)
    for_a_tower = " ".join(filter(None, (file.for_a_tower for file in request.files)))
    missing = Missing(request.label, {key: lazy[key].shape for key in lazy if key not in weights}, weights, for_a_tower)
    # As in our own encoders, stock's rounding is that of the parameter's dtype, and a quantised weight has none.
    as_stock = request.precision in ("auto", "fast")
    compute = torch.bfloat16 if request.precision == "bf16" else torch.float32
    storage = {key: parameter.dtype for key, parameter in lazy.items()} if as_stock else {}
    streaming = Streaming(source, Numerics(None, compute, storage, request.precision == "fast"), missing)
    for key, parameter in lazy.items():
        quantised = key in weights and weights[key].format.plain_dtype is None
        dtype = parameter.dtype if as_stock and not quantised else torch.float32
        tensor = LazyTensor.of(parameter.shape, dtype, Parameter(key, streaming))
        tensor._is_param = True  # isinstance(..., torch.nn.Parameter) asks for this
        _set(root, key, tensor)
    unstreamable = _why_unstreamable(weights, built.operations.unstreamed)
    runner = Runner(source, model_name(request, root))
    return built.clip, Skeleton(root, streaming, origins, unstreamable, notices, on_unused_files, runner)
