"""LoRAs, merges and hooks: applied by ComfyUI's own code as each weight is fetched, and known by their content."""

import copy
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import comfy.float
import comfy.lora
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..engine.hashing import NoIdentity, digest, tensor_bytes
from ..engine.values import map_leaves, map_tensors
from ..errors import FinalError

PatchLists = Mapping[str, list[Any]]  # by the host's key: (strength, patch, strength of the model, offset, function)

_digests = WeakIdKeyDictionary()


def _tensor_digest(tensor: torch.Tensor) -> str:
    """The tensor's hash. It is taken again only when a checksum, which is far quicker, shows a change."""
    data = tensor_bytes(tensor)
    whole = len(data) - len(data) % 8
    checksum = int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()
    if _digests.get(tensor, (None,))[0] != checksum:
        _digests[tensor] = checksum, digest(tensor)
    return _digests[tensor][1]


def _content(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            raise NoIdentity
        return _tensor_digest(leaf)
    if type(leaf).__module__.startswith("comfy.weight_adapter.") and hasattr(leaf, "weights"):
        return type(leaf).__name__, map_leaves(leaf.weights, _content)
    return leaf


@dataclass(frozen=True)
class HostPatches:
    prefix: str  # of this encoder's keys
    ordinary: PatchLists
    hooks: PatchLists

    def _content_of(self, key: str) -> str:
        patches = [*self.ordinary.get(key, ()), *self.hooks.get(key, ())]
        if any(isinstance(patch[1], list) for patch in patches):  # a merge holds a whole model
            raise NoIdentity
        return digest(map_leaves([self.ordinary.get(key), self.hooks.get(key)], _content))

    @cached_property
    def _contents(self) -> dict[str, str] | None:
        try:
            return {key: self._content_of(key) for key in sorted({*self.ordinary, *self.hooks})}
        except NoIdentity:
            return None

    @cached_property
    def digest(self) -> str | None:
        """A hash of their content. ComfyUI's patches_uuid is random, and ignores hooks' strength."""
        return None if self._contents is None else digest(self._contents)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.ordinary or self.prefix + name in self.hooks

    def low_rank(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor, float]] | None:
        """(up, down, factor) for each patch of this weight, if all are LoRAs of the plain kind that fit each other."""
        key, found = self.prefix + name, []
        for strength, patch, model_strength, offset, function in [
            *self.ordinary.get(key, ()),
            *self.hooks.get(key, ()),
        ]:
            if getattr(patch, "name", None) != "lora" or (model_strength, offset, function) != (1, None, None):
                return None
            up, down, alpha, *others = patch.weights
            if any(other is not None for other in others) or up.ndim != 2 or down.shape[:-1] != up.shape[1:]:
                return None
            found.append((up, down, strength * (1.0 if alpha is None else alpha / len(down))))
        return found

    def apply(self, name: str, weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        key = self.prefix + name
        originals = {key: [(weight.clone(), None)]} if key in self.hooks else None  # for model_as_lora
        for patches in (self.ordinary, self.hooks):
            if key in patches:
                weight = comfy.lora.calculate_weight(patches[key], weight, key, original_weights=originals)
                # Stock puts a patched weight back into its storage dtype, seeding fp8's rounding by the key.
                weight.copy_(comfy.float.stochastic_rounding(weight, storage, seed=zlib.crc32(key.encode())))
        # The result is cached under the digest, which was taken before the encode began.
        if self._contents is not None and self._contents.get(key) not in (None, self._content_of(key)):
            raise FinalError("A LoRA's file changed while the prompt was being encoded. Run the workflow again.")
        return weight


def patches_for(prefix: str, ordinary: PatchLists, hooks: PatchLists) -> HostPatches | None:
    own = [{key: lists[key] for key in lists if key.startswith(prefix)} for lists in (ordinary, hooks)]
    return HostPatches(prefix, *own) if any(own) else None


def _copied(patch: Any) -> Any:
    if hasattr(patch, "weights"):
        patch = copy.copy(patch)
        patch.weights = map_tensors(patch.weights, torch.Tensor.clone)
        return patch
    return patch if isinstance(patch, list) else map_tensors(patch, torch.Tensor.clone)  # a list is a merge's


def with_own_tensors(patches: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    """The patches, with copies of the tensors of those for these keys.

    A LoRA's tensors are views of its mapped file. We read them at every pass, and the process would be killed if a
    smaller file had been copied over it by then.
    """
    return {
        key: _copied(patch) if (key if isinstance(key, str) else key[0]) in keys else patch
        for key, patch in patches.items()
    }
