"""Our own encoders' weights as ComfyUI and other packs see them: lazy tensors under ComfyUI's keys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ...conditioning.bound import BoundEncoder
from ...conditioning.pipeline import Pipeline
from ...engine.hashing import NoIdentity
from ...engine.linear import Patches, Weights
from ...engine.runtime import Runtime
from ...errors import TriptychError
from ...model_management import CPU, Numerics
from ..clip.lazy import LazyTensor, TensorSource
from ..clip.patches import patches_for
from ..clip.protocols import PatchLists
from ..runtime import host_runtime


def unsupported(what: str) -> TriptychError:
    return TriptychError(f"Triptych's CLIP cannot do {what}. Use ComfyUI's own loader for this workflow.")


def _prefix(bound: BoundEncoder) -> str:
    return f"{bound.slot.module}.transformer."


@dataclass
class Binding:
    """The state of the clone that was bound last. It holds no patcher, or ComfyUI would see a leak."""

    patches: PatchLists = field(default_factory=dict)
    hooks: PatchLists = field(default_factory=dict)
    device: torch.device | None = None  # set when a node moved the CLIP
    notices: tuple[str, ...] = ()  # about its LoRAs

    def runtime(self, *encoders: BoundEncoder) -> Runtime:
        """Return the runtime, whose patches are each encoder's own edits and then this clone's patches."""
        runtime, found = host_runtime(self.device), {}
        for bound in encoders:
            edits = bound.encoder.patches(runtime, bound.slot.storage)
            if patches := patches_for(_prefix(bound), self.patches, self.hooks, edits=edits):
                found[bound.slot.key] = patches
        return replace(runtime, patches=found)


def _numerics(bound: BoundEncoder) -> Numerics:
    return bound.encoder.resolve(host_runtime(), bound.slot.storage)[1]


def _dtypes(bound: BoundEncoder) -> dict[str, torch.dtype]:
    """Return the dtype in which stock would hold each weight. A quantised one is seen as float32."""
    storage = _numerics(bound).storage
    plain = {name: weight.format.plain_dtype for name, weight in bound.encoder.checkpoint.weights.items()}
    return {name: torch.float32 if dtype is None else storage or dtype for name, dtype in plain.items()}


def _read(bound: BoundEncoder, patches: Patches | None, name: str) -> torch.Tensor:
    source = bound.encoder.checkpoint.weight_set
    with source.files() as files:
        return Weights(source, files, _numerics(bound), patches).tensor(name)


class _Parameter(TensorSource):
    """A weight that packs may read, copy or move. The encoders read the file, so a write would be lost."""

    def hold(self, values: torch.Tensor, written: bool) -> None:
        if written:
            raise unsupported("having its weights written to")

    def cast(self, device: torch.device, keeps_dtype: bool) -> TensorSource | None:
        moved = _Parameter(self._fetch, device)
        moved.copy_of = self
        return moved if keeps_dtype else None


def parameters_of(bound: BoundEncoder, binding: Binding) -> dict[str, LazyTensor]:
    """Return an encoder's parameters. As in stock, they have the patches of the clone that was loaded last."""

    def read(name: str) -> torch.Tensor:
        return _read(bound, binding.runtime(bound).patches.get(bound.slot.key), name)

    parameters = {}
    for name, dtype in _dtypes(bound).items():
        shape = bound.encoder.checkpoint.weights[name].shape
        parameters[name] = LazyTensor.of(shape, dtype, _Parameter(partial(read, name), CPU))
        parameters[name]._is_param = True  # isinstance(..., torch.nn.Parameter) asks for this
    return parameters


def _refuse_slider() -> torch.Tensor:
    raise TriptychError(
        "Triptych's CLIP cannot do merging or saving with a slider, which is not part of the weights. "
        "Apply the slider after that node, or mix the encoders with Triptych Blend Encoders."
    )


def exported_weights(pipeline: Pipeline, binding: Binding, rounds_edits: bool = True) -> dict[str, torch.Tensor]:
    """Return the state dict for a merge or a save. A merge takes edited weights unrounded, as it does patched ones."""
    state: dict[str, torch.Tensor] = {}
    for bound in pipeline.encoders.values():
        runtime = binding.runtime(bound)
        edits = None if rounds_edits else bound.encoder.patches(runtime, bound.slot.storage)
        patches = replace(edits, rounds=False) if edits else runtime.patches.get(bound.slot.key)
        for name, dtype in _dtypes(bound).items():
            read: Callable[[], torch.Tensor] = partial(_read, bound, patches, name)
            source = TensorSource(_refuse_slider if bound.encoder.steering else read)
            shape = bound.encoder.checkpoint.weights[name].shape
            state[_prefix(bound) + name] = LazyTensor.of(
                shape, torch.float32 if edits and name in edits else dtype, source
            )
    return state


def identity_of(pipeline: Pipeline, key: str) -> object:
    """Return all that the weight under this key depends on, before ComfyUI's patches."""
    for bound in pipeline.encoders.values():
        encoder, name = bound.encoder, key.removeprefix(_prefix(bound))
        if name != key and name in encoder.checkpoint.weights:
            edits = encoder.patches(host_runtime(), bound.slot.storage)
            edited = edits.identity if edits and name in edits else None
            return encoder.checkpoint.identity, name, _numerics(bound).storage, edited, encoder.steering.digest
    raise NoIdentity(f"it has no weight {key}")
