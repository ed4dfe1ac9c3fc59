"""A hosted CLIP's ModelPatcher. Until something needs the model, it has not even been built."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch

from ...engine.linear import Weights
from ..binding import BindingPatcher
from ..patches import HostPatches, LazyWeight, patches_for
from .model import HostedModel
from .request import Request
from .weights.layers import StreamedWeight
from .weights.streaming import Edits


@dataclass(frozen=True)
class Bound:
    """What the skeleton keeps of the clone that was bound last. Keeping the clone itself would count as a leak."""

    patcher: Callable[[], Any]
    load_device: torch.device
    patches: dict[str, list[Any]]
    patches_uuid: object
    hook_patches: dict[Any, Any]
    current_hooks: Any
    injections: dict[str, Any]


class HostedPatcher(BindingPatcher):
    @classmethod
    def unbuilt(cls, build: Callable[[], HostedModel]) -> "HostedPatcher":
        """ComfyUI looks at the patcher of every node's output, so one must exist even when the cache has the result."""
        patcher = cls.__new__(cls)
        object.__setattr__(patcher, "_build", build)
        return patcher

    @property
    def is_built(self) -> bool:
        return "_build" not in vars(self)

    def _complete(self) -> None:
        hosted = vars(self)["_build"]()
        object.__delattr__(self, "_build")
        hosted.root.triptych_hosted = hosted
        super().__init__(hosted.root, hosted.request.device, management.text_encoder_offload_device(), size=1)
        self.is_clip = True
        self.cached_patcher_init = new_patcher, (hosted.request,)  # for SelectCLIPDevice
        if hosted.bound is None:
            self.bind()

    def __getattr__(self, name: str) -> Any:
        if self.is_built or name.startswith("__"):
            raise AttributeError(name)
        self._complete()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.is_built:
            self._complete()
        super().__setattr__(name, value)

    def __del__(self) -> None:
        """Stock's would build the model in order to unload it."""

    def clone(self, *args: Any, **kwargs: Any) -> "HostedPatcher":
        if self.is_built or args or any(kwargs.values()):
            return super().clone(*args, **kwargs)
        return self.unbuilt(vars(self)["_build"])

    @property
    def hosted(self) -> HostedModel:
        return self.model.triptych_hosted

    def as_plain_values(self) -> Bound:
        patches = (dict(self.patches), self.patches_uuid, dict(self.hook_patches), self.current_hooks)
        return Bound(weakref.ref(self), self.load_device, *patches, dict(self.injections))

    def bind(self) -> None:
        replaced = self.hosted.replaced_objects  # by whichever clone was bound before
        while replaced:
            owner, name, own = replaced.pop()
            delattr(owner, name)
            if own:
                setattr(owner, name, own[0])
        for key, replacement in self.object_patches.items():
            if key != "manual_cast_dtype":  # stock's text encoders ignore it too
                path, _, name = key.rpartition(".")
                owner = comfy.utils.get_attr(self.model, path) if path else self.model
                is_own = hasattr(owner, name) and (name in vars(owner) or not hasattr(type(owner), name))
                replaced.append((owner, name, [getattr(owner, name)] if is_own else []))
                setattr(owner, name, replacement)
        self.patch_hooks(self.forced_hooks)

    def get_model_object(self, name: str) -> Any:
        """The original, even while another clone's replacement is bound."""
        self.bind()
        return super().get_model_object(name)

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks
        self.hosted.bind(self)

    def unpatch_hooks(self, *args: Any) -> None:
        self.patch_hooks(None)

    def _lazy_weights(self, patches: HostPatches | None, prefix: str | None) -> dict[str, torch.Tensor]:
        streaming = self.hosted.streaming
        source, edits = streaming.source, Edits(patches, streaming.written)

        def read(key: str, dtype: torch.dtype) -> torch.Tensor:
            with source.files() as files:
                return Weights(source, files, streaming.numerics, edits or None).tensor(key).to(dtype)

        def lazy(key: str, held: torch.Tensor) -> torch.Tensor:
            if not isinstance(held, StreamedWeight):
                return held
            return LazyWeight.of(tuple(held.shape), held.dtype, partial(read, key, held.dtype))

        state = self.model.state_dict()
        keys = [key for key in state if key.startswith(prefix or "") and key not in streaming.missing.shapes]
        return {key: lazy(key, state[key]) for key in keys}

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        weights = self._lazy_weights(None, filter_prefix)
        return {key: [(w, lambda weight, **_: weight), *self.patches.get(key, [])] for key, w in weights.items()}

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, torch.Tensor]:
        hooks = self.get_combined_hook_patches(self.forced_hooks)
        return self._lazy_weights(patches_for("", self.patches, hooks), filter_prefix)


def new_patcher(request: Request, **ignored: Any) -> HostedPatcher:
    return HostedPatcher.unbuilt(partial(HostedModel, request))
