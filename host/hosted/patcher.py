"""A hosted CLIP's ModelPatcher."""

from functools import partial

import torch

from ..binding import BindingPatcher
from ..lazy import LazyTensor, Source
from ..patches import PatchLists, patches_for
from .model import HostedModel
from .weights.streaming import Edits


class HostedPatcher(BindingPatcher):
    @property
    def hosted(self) -> HostedModel:
        return self.model.triptych_hosted

    def use_patches(self, hooks: PatchLists) -> None:
        streaming = self.hosted.streaming
        streaming.edits = Edits(patches_for("", self.patches, hooks), streaming.held, dict(self.weight_wrapper_patches))
        self.hosted.bound = self

    def lazy_weights(self, patches: PatchLists, hooks: PatchLists) -> dict[str, torch.Tensor]:
        streaming = self.hosted.streaming
        edits = Edits(patches_for("", patches, hooks), streaming.held)

        def lazy(key: str, held: torch.Tensor) -> torch.Tensor:
            if not isinstance(held, LazyTensor):
                return held
            return LazyTensor.of(held.shape, held.dtype, Source(partial(streaming.read, key, edits)))

        state = self.model.state_dict()
        return {key: lazy(key, held) for key, held in state.items() if key not in streaming.missing.shapes}
