"""LoRAs, merges and hooks: applied by ComfyUI's own code as each weight is fetched, and known by their content."""

import copy
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import comfy.float
import comfy.lora
import torch

from ...encoders.edits import Edits
from ...engine.hashing import NoIdentity, digest, tensor_bytes
from ...engine.values import map_leaves, map_tensors
from ...errors import FinalError, missing_package
from ...model_management import FP8
from .lazy import LazyTensor
from .protocols import PatchLists


def tensor_digest(tensor: torch.Tensor) -> str:
    """Hash a LoRA's tensor. That is done for each call, since nothing else shows a write, so it must be quick."""
    try:
        import xxhash
    except ImportError as error:  # the pack was updated, and its requirements were not
        raise NoIdentity(str(missing_package(error)).rstrip(".")) from error
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(tensor_bytes(tensor).data)}"


def as_it_is(weight: torch.Tensor, **options: Any) -> torch.Tensor:
    """A merge takes each weight with a function that decodes it. Ours are decoded as they are read."""
    return weight


def _content(leaf: Any) -> object:
    if leaf is as_it_is:
        return None
    if isinstance(leaf, LazyTensor) and leaf.source.identity is not None:
        return leaf.source.identity()
    if isinstance(leaf, torch.Tensor):
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            raise NoIdentity("one of its patches is a tensor of an unknown kind")
        return tensor_digest(leaf)
    if type(leaf).__module__.startswith("comfy.weight_adapter.") and hasattr(leaf, "weights"):
        return type(leaf).__name__, map_leaves(leaf.weights, _content)
    return leaf


def _merges_stocks_weights(patches: list[Any]) -> bool:
    merges = [patch[1] for patch in patches if isinstance(patch[1], list)]  # each has a weight, then its patches
    return any(merge[0][1] is not as_it_is or _merges_stocks_weights(merge[1:]) for merge in merges)


def content_of(patches: list[Any]) -> object:
    """Return one weight's patches as plain values, or raise NoIdentity."""
    if _merges_stocks_weights(patches):  # a whole model would have to be hashed for each call
        raise NoIdentity("it is merged with a model that ComfyUI loaded. Load that one with Triptych too")
    return map_leaves(patches, _content)


@dataclass(frozen=True)
class HostPatches:
    prefix: str  # of this encoder's keys
    ordinary: PatchLists
    hooks: PatchLists
    wrappers: PatchLists = field(default_factory=dict)  # functions of the patched weight
    edits: Edits = Edits(())  # the encoder's own, which come first

    def _content_of(self, key: str) -> str:
        return digest([content_of(patches.get(key, [])) for patches in (self.ordinary, self.hooks)])

    @cached_property
    def _contents(self) -> dict[str, str] | NoIdentity:
        """Each patched weight's hash, or the reason why there is none."""
        try:
            if self.wrappers:
                raise NoIdentity("another node wraps its weights in functions")
            contents = {key: self._content_of(key) for key in sorted({*self.ordinary, *self.hooks})}
            return {**contents, self.prefix: digest(self.edits.identity)}
        except NoIdentity as reason:
            return reason

    @property
    def why_no_digest(self) -> str:
        return str(self._contents)

    @cached_property
    def digest(self) -> str | None:
        """A hash of the patches' content. ComfyUI's patches_uuid is random, and ignores hooks' strength."""
        return digest(self._contents) if isinstance(self._contents, dict) else None

    def _is_patched(self, name: str) -> bool:
        return any(self.prefix + name in lists for lists in (self.ordinary, self.hooks, self.wrappers))

    def __contains__(self, name: str) -> bool:
        return self._is_patched(name) or name in self.edits

    def low_rank(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor, float]] | None:
        """Return (up, down, factor) for each patch of this weight, or None unless all are plain LoRAs."""
        key, found = self.prefix + name, []
        if key in self.wrappers:
            return None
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
        key, weight = self.prefix + name, self.edits.apply(name, weight, torch.float32)
        originals = {key: [(weight.clone(), None)]} if key in self.hooks else None  # for model_as_lora
        for patches in (self.ordinary, self.hooks):
            if key in patches or (patches is self.ordinary and name in self.edits):
                weight = comfy.lora.calculate_weight(patches.get(key, []), weight, key, original_weights=originals)
                # Stock puts a patched weight back into its storage dtype, seeding fp8's rounding by the key.
                weight.copy_(comfy.float.stochastic_rounding(weight, storage, seed=zlib.crc32(key.encode())))
        for wrapper in self.wrappers.get(key, ()):
            weight = wrapper(weight)
        # The result is cached under the digest, which was taken before the encode began.
        if isinstance(self._contents, dict) and self._contents.get(key) not in (None, self._content_of(key)):
            raise FinalError("A LoRA's file changed while the prompt was being encoded. Run the workflow again.")
        return weight

    def apply_to_rows(
        self, name: str, values: torch.Tensor, rows: torch.Tensor, storage: torch.dtype
    ) -> torch.Tensor | None:
        """Stock's patches, and its random rounding to fp8, need the whole table."""
        if self._is_patched(name) or storage in FP8:
            return None
        return self.edits.apply_to_rows(name, values, rows, storage)


def patches_for(
    prefix: str, ordinary: PatchLists, hooks: PatchLists, wrappers: PatchLists | None = None, edits: Edits | None = None
) -> HostPatches | None:
    """Pick one encoder's share of the ordinary patches, the hooks' patches and the weight wrappers."""
    ordinary, hooks, wrappers = (
        {key: lists[key] for key in lists if key.startswith(prefix)} for lists in (ordinary, hooks, wrappers or {})
    )
    if ordinary or hooks or wrappers or edits:
        return HostPatches(prefix, ordinary, hooks, wrappers, edits or Edits(()))
    return None


def copied(patch: Any) -> Any:
    """Return one patch with tensors of its own."""
    if hasattr(patch, "weights"):
        patch = copy.copy(patch)
        patch.weights = map_tensors(patch.weights, torch.Tensor.clone)
        return patch
    return patch if isinstance(patch, list) else map_tensors(patch, torch.Tensor.clone)  # a list is a merge's


def with_own_tensors(patches: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    """Return the patches, with copies of the tensors of those for these keys.

    A LoRA's tensors are views of its mapped file. We read them at every pass, and the process would be killed if a
    smaller file had been copied over it by then.
    """
    return {
        key: copied(patch) if (key if isinstance(key, str) else key[0]) in keys else patch
        for key, patch in patches.items()
    }
