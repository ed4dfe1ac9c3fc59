"""What our CLIPs and their patchers share. No weights are moved or patched: loading binds a clone to the skeleton."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ...engine.hashing import NoIdentity
from ...notices import guarded
from ..compat import lora_being_applied
from .lazy import LazyTensor
from .loras import note_left_out, note_lora
from .patches import as_it_is, content_of, with_own_tensors
from .protocols import Clip, PatchLists

Ours = TypeVar("Ours")
# Stock registers a model with its memory manager if it is built on its load device, which this never equals.
BUILD_DEVICE = torch.device("cpu", 0)


def adopted(kind: type[Ours], stocks: object) -> Ours:
    """Return an object of this class, with all the attributes that stock's constructor gave to the other."""
    ours = object.__new__(kind)
    vars(ours).update(vars(stocks))
    return ours


def adopted_clip(kind: type[Ours], patcher_kind: type, stocks: Any, build_again: Callable[[], Clip]) -> Ours:
    """Turn stock's CLIP and its patcher into ours. SelectCLIPDevice builds it again, for another device."""
    stocks.patcher = adopted(patcher_kind, stocks.patcher)
    stocks.patcher.cached_patcher_init = lambda **ignored: build_again().patcher, ()
    return adopted(kind, stocks)


def not_dynamic(build: Callable[..., Any]) -> dict[str, bool]:
    """Return the argument that makes this function of stock's build a CLIP with no dynamic VRAM, if it has one."""
    return {"disable_dynamic": True} if "disable_dynamic" in inspect.signature(build).parameters else {}


class BindingPatcher(ModelPatcher):
    """Clones share one skeleton. A subclass keeps the base class's constructor, which `clone` calls."""

    def use_patches(self, hooks: PatchLists) -> None:
        """Make this clone's patches, with these of its hooks, the ones that the skeleton uses."""
        raise NotImplementedError

    def lazy_weights(self, patches: PatchLists, hooks: PatchLists) -> dict[str, torch.Tensor]:
        """Return the model's state dict with these patches."""
        raise NotImplementedError

    def base_weights(self) -> dict[str, torch.Tensor]:
        """Return the state dict with no patches, as a merge takes it."""
        return self.lazy_weights({}, {})

    def identity_of(self, key: str) -> Callable[[], object]:
        """Return a function that gives the identity of one of those weights, or raises NoIdentity."""
        raise NotImplementedError

    def bind(self) -> None:
        """Put this clone's patches, hooks and object patches in the place of those of the last one."""
        self.bind_objects()
        self.patch_hooks(self.forced_hooks)

    def bind_objects(self) -> None:
        replaced = self.model.__dict__.setdefault("triptych_replaced", [])
        while replaced:
            path, name, own = replaced.pop()
            with suppress(AttributeError):
                delattr(self._owner(path), name)
            if own:
                setattr(self._owner(path), name, own[0])
        for key, replacement in self.object_patches.items():
            if key != "manual_cast_dtype":  # stock's text encoders ignore it too
                path, _, name = key.rpartition(".")
                owner = self._owner(path)
                is_own = hasattr(owner, name) and (name in vars(owner) or not hasattr(type(owner), name))
                replaced.append((path, name, [getattr(owner, name)] if is_own else []))
                setattr(owner, name, replacement)

    def _owner(self, path: str) -> Any:
        return comfy.utils.get_attr(self.model, path) if path else self.model

    def get_model_object(self, name: str) -> Any:
        """Return this clone's object of that name, even while another clone's replacement is bound."""
        self.bind()
        return super().get_model_object(name)

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks
        self.use_patches(self.get_combined_hook_patches(hooks))

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        self.patch_hooks(None)

    def _is_own_weight(self, key: Any, patch: Any) -> bool:
        """Return whether the patch is a merge with the very weight that this clone has, patches and all."""
        if not isinstance(key, str) or not isinstance(patch, list) or not isinstance(patch[0][0], LazyTensor):
            return False
        with suppress(NoIdentity):
            identity = patch[0][0].source.identity
            is_same_weight = identity is not None and identity() == self.identity_of(key)()
            return is_same_weight and content_of(patch[1:]) == content_of(self.patches.get(key, []))
        return False

    def add_patches(
        self, patches: Mapping[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0, **more: Any
    ) -> Any:
        """Leave out the average of a weight with itself, so that such an encoder keeps its speed and its cache."""
        is_average = math.isclose(strength_patch + strength_model, 1)
        idle = [key for key in patches if is_average and self._is_own_weight(key, patches[key])]
        if idle and len(idle) == len(patches):
            return idle
        rest = with_own_tensors({key: patches[key] for key in patches if key not in idle}, self.model.state_dict())
        return [*idle, *super().add_patches(rest, strength_patch, strength_model, **more)]

    def set_injections(self, *args: Any, **kwargs: Any) -> None:
        super().set_injections(*args, **kwargs)
        with guarded("checking a bypass LoRA"):
            note_left_out(self, *lora_being_applied())

    def add_hook_patches(self, hook: Any, patches: Mapping[Any, Any], *args: Any, **kwargs: Any) -> Any:
        with guarded("checking a hook's LoRA"):
            if hook.need_weight_init and kwargs.get("strength_patch"):
                note_left_out(self, hook.weights, patches)
        return super().add_hook_patches(hook, with_own_tensors(patches, self.model.state_dict()), *args, **kwargs)

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        weights = {key: w for key, w in self.base_weights().items() if key.startswith(filter_prefix or "")}
        for key, weight in weights.items():
            if isinstance(weight, LazyTensor):
                weight.source.identity = self.identity_of(key)
        return {key: [(weight, as_it_is), *self.patches.get(key, [])] for key, weight in weights.items()}

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, torch.Tensor]:
        weights = self.lazy_weights(self.patches, self.get_combined_hook_patches(self.forced_hooks))
        return {key: weight for key, weight in weights.items() if key.startswith(filter_prefix or "")}

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Return the patched weight, or None if the files lack it. Packs that extract a LoRA ask for it."""
        weight = self.lazy_weights(self.patches, {}).get(key)
        return None if weight is None else weight.to(device_to or weight.device, copy=True)

    def load(self, *args: Any, **kwargs: Any) -> None:
        self.bind()

    def patch_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        self.bind()
        return self.model

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        self.bind()
        return 0

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def unpatch_model(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. The binding stays, since ComfyUI may unload us in the middle of an encode."""

    def model_size(self) -> int:
        """Return one byte. memory.py accounts for weights on a GPU, and 0 would make stock measure the skeleton."""
        return 1

    def loaded_size(self) -> int:
        return 0

    def __del__(self) -> None:
        """Do nothing. Stock's would unload the model, and so bind a clone that is no longer in use."""


class BindingCLIP(comfy.sd.CLIP):
    """The object on the CLIP socket. Stock's constructor makes it, and it is then `adopted`."""

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return adopted(type(self), super().clone(*args, **kwargs))

    def load_model(self, *args: Any, **kwargs: Any) -> BindingPatcher:
        """Bind this clone. Stock asks for GPU memory here, before any cache is consulted."""
        self.patcher.bind()
        return self.patcher

    def add_patches(self, patches: Any, strength_patch: float = 1.0, *args: Any, **kwargs: Any) -> Any:
        accepted = super().add_patches(patches, strength_patch, *args, **kwargs)
        with guarded("checking a LoRA"):
            note_lora(self.patcher, patches, accepted, strength_patch)
        return accepted

    def get_sd(self) -> dict[str, torch.Tensor]:
        weights = self.patcher.model_state_dict()
        read = {key: w.read().contiguous() if isinstance(w, LazyTensor) else w for key, w in weights.items()}
        return {**read, **self.tokenizer.state_dict()}

    def state_dict_for_saving(self) -> dict[str, torch.Tensor]:
        return self.get_sd()
