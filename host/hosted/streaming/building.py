"""Run stock's own loading code on lazy tensors, and note which of them goes into which parameter."""

import re
import warnings
from dataclasses import dataclass, field
from math import prod
from typing import Any

import comfy.ops
import torch
from torch.overrides import TorchFunctionMode

from ....errors import TriptychError, first_few, is_final, quoted, readable_size
from ....weights.quant.detection import Unreadable
from ....weights.weight import Weight
from ...clip.binding import BUILD_DEVICE, not_dynamic
from ...clip.lazy import LazyTensor, TensorSource
from ..files.encoder_file import EncoderFile
from ..request import LoadRequest
from .operations import AnyOperations

READ_BUDGET = 64 << 20  # a build that reads more would be no quicker than stock's
_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)")
_CONSTANTS = (torch.zeros, torch.ones, torch.full, torch.tensor)


@dataclass
class _Budget:
    left: float

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise TriptychError(f"ComfyUI reads more than {readable_size(READ_BUDGET)} of weights to build this model")


class Stored(TensorSource):
    """A tensor of a file, as stock's loading code gets it."""

    def __init__(self, file: EncoderFile, name: str, weight: Weight, budget: _Budget) -> None:
        def fetch() -> torch.Tensor:
            budget.spend(prod(weight.shape) * (weight.format.plain_dtype or torch.float32).itemsize)
            return file.read(weight)

        super().__init__(fetch)
        self.file, self.name, self.weight, self._budget = file, name, weight, budget
        self.is_written = False

    def hold(self, values: torch.Tensor, written: bool) -> None:
        super().hold(values, written)
        self.is_written = self.is_written or written

    def _seen_as(self, weight: Weight) -> "Stored | None":
        return None if self._held is not None else Stored(self.file, self.name, weight, self._budget)

    def part(self, rows: range) -> TensorSource | None:
        """Keep some rows lazy, since stock cuts a checkpoint's fused attention into three."""
        is_possible = len(self.weight.shape) == 2 or self.weight.format.plain_dtype
        return self._seen_as(self.weight.some_rows(rows)) if is_possible else None

    def transposed(self) -> TensorSource | None:
        is_as_stored = not self.weight.transposed and self.weight.order is None
        return self._seen_as(self.weight.rearranged(transposed=True)) if is_as_stored else None

    @property
    def only_stock_reads(self) -> bool:
        """Whether it is in a format that this ComfyUI knows, and we do not."""
        note = self.file.notes.get(self.name.removesuffix(".weight"), {})
        is_new = isinstance(self.weight.format, Unreadable) and self.weight.format.host_may_read
        return is_new and note.get("format") in getattr(comfy.ops, "QUANT_ALGOS", ())

    def tensor(self) -> LazyTensor:
        return LazyTensor.of(self.weight.shape, self.weight.format.plain_dtype or torch.float16, self)

    def fitted(self, shape: torch.Size) -> LazyTensor:
        """Return the tensor in the shape that the model wants. Some formats pad a matrix, and lose its true shape."""
        if self.weight.shape == tuple(shape):
            return self.tensor()
        if self.only_stock_reads:  # it may be packed in any way
            return LazyTensor.of(shape, torch.float16, self)
        return Stored(self.file, self.name, self.weight.fitted(shape), self._budget).tensor()


@dataclass(eq=False)
class Build(TorchFunctionMode):
    """Sees every torch call of stock's constructors and loading code."""

    clip: Any = None
    operations: AnyOperations = field(default_factory=AnyOperations)
    _loaded: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # parameter and values
    _constants: list[torch.Tensor] = field(default_factory=list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is torch.nn.Parameter:
            if func is torch.Tensor.copy_:
                self._loaded[id(args[0])] = args[0], args[1]
                return args[0]
            if func is torch.Tensor.to and args[0].is_meta:  # stock moves a model whose dtype its device lacks
                return args[0]
        result = func(*args, **(kwargs or {}))
        if func in _CONSTANTS:
            self._constants.append(result)
        return result

    def values_of(self, parameter: torch.Tensor) -> Stored | torch.Tensor | None:
        """Return what was loaded into a parameter: a tensor of a file as it is, or what stock made of one."""
        given = self._loaded.get(id(parameter), (None, parameter if isinstance(parameter, LazyTensor) else None))[1]
        if not isinstance(given, LazyTensor):
            return given
        return given.source if isinstance(given.source, Stored) and not given.source.is_written else given.read()

    def has_default(self, parameter: torch.Tensor) -> bool:
        """Return whether its constructor gave it fixed values, where most leave whatever the memory held."""
        return not parameter.is_meta and any(parameter.data_ptr() == made.data_ptr() for made in self._constants)


def _in_our_words(request: LoadRequest, error: Exception) -> TriptychError:
    wrong = [f"{key} is {found} instead of {wanted}" for key, found, wanted in _MISMATCH.findall(str(error))]
    if wrong:
        for file in request.files:  # a packed weight that we cannot read only seems to have the wrong shape
            for weight in file.weights.values():
                if isinstance(weight.format, Unreadable):
                    return TriptychError(weight.format.error)
        cause, detail = "does not fit the model that ComfyUI builds for type", first_few(wrong, 2)
    elif "invalid tokenizer" in str(error):
        cause, detail = "lacks the vocabulary that ComfyUI wants inside it for type", quoted(error, 200)
    else:
        cause, detail = "could not be loaded by ComfyUI as type", quoted(str(error) or type(error).__name__, 200)
    return TriptychError(
        f"Check the type, and use the file that the workflow's notes name. {request.label} {cause} {request.kind}: "
        f"{detail}."
    )


def build(request: LoadRequest) -> Build:
    """Build stock's CLIP with no weights. Where stock cannot read the files, this may read any amount."""
    budget, watch = _Budget(READ_BUDGET if request.stock_reads_the_files else float("inf")), Build()

    def tensors_of(file: EncoderFile) -> dict[str, torch.Tensor]:
        lazy = {name: Stored(file, name, weight, budget).tensor() for name, weight in file.weights.items()}
        return {**lazy, **file.small_tensors()}

    tensors = {file: tensors_of(file) for file in request.files}
    options = {"custom_operations": watch.operations, "initial_device": BUILD_DEVICE}
    try:
        with request.reading(tensors.pop), warnings.catch_warnings(), watch:
            warnings.filterwarnings("ignore", ".*non-meta parameter")
            watch.clip = request.load(options, **not_dynamic(request.load_clip))
    except Exception as error:
        if budget.left < 0:  # torch hides the error of a copy inside one of its own
            budget.spend(0)
        if isinstance(error, TriptychError) or is_final(error):
            raise
        raise _in_our_words(request, error) from error
    if tensors:
        raise TriptychError("this ComfyUI reads its files in a way that Triptych does not know")
    return watch
