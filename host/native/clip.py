"""The CLIP that Triptych SD3 and Triptych Combine give."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.sd
import torch

from ...conditioning.pipeline import Pipeline
from ...encoders.encoder import Encoder
from ...engine.stats import measuring
from ...errors import TriptychError
from ..clip.binding import BUILD_DEVICE, BindingCLIP, BindingPatcher, adopted_clip, not_dynamic
from ..clip.loras import lora_notices
from ..clip.protocols import PatchLists
from ..ui.report import report_call
from .skeleton import ENCODE, TriptychEncoders, skeleton_for
from .tokenizer import Tokenizer
from .weights import Binding, exported_weights, identity_of, unsupported


class NativePatcher(BindingPatcher):
    def _binding(self, patches: PatchLists, hooks: PatchLists) -> Binding:
        if self.injections or self.weight_wrapper_patches:
            raise unsupported("a bypass LoRA, or another patch that wraps the encoder's layers")
        moved = self.load_device if self.load_device != self.model.loaded_for else None
        return Binding(dict(patches), hooks, moved, lora_notices(self))

    def bind(self) -> None:
        for name in self.object_patches.keys() - {"manual_cast_dtype"}:
            path, _, leaf = name.rpartition(".")
            if leaf != ENCODE or (path and getattr(self.model, path, None) is None):
                raise unsupported(f"another node's change to {name}")
        super().bind()

    def use_patches(self, hooks: PatchLists) -> None:
        vars(self.model.binding).update(vars(self._binding(self.patches, hooks)))

    def lazy_weights(self, patches: PatchLists, hooks: PatchLists) -> dict[str, torch.Tensor]:
        binding = self._binding(patches, hooks)
        return exported_weights(self.model.pipeline, binding)

    def base_weights(self) -> dict[str, torch.Tensor]:
        return exported_weights(self.model.pipeline, self._binding({}, {}), rounds_edits=False)

    def identity_of(self, key: str) -> Callable[[], object]:
        return partial(identity_of, self.model.pipeline, key)


class TriptychCLIP(BindingCLIP):
    @property
    def cond_stage_model(self) -> TriptychEncoders:
        return self.patcher.model

    @cond_stage_model.setter
    def cond_stage_model(self, model: torch.nn.Module) -> None:
        if model is not self.patcher.model:
            raise unsupported("having its model replaced")

    def _reported(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with measuring() as stats:
            result = encode(*args, **kwargs)
        report_call(" + ".join(bound.encoder.name for bound in self.cond_stage_model.pipeline.encoders.values()), stats)
        return result

    def encode_from_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._reported(super().encode_from_tokens, *args, **kwargs)

    def encode_from_tokens_scheduled(self, *args: Any, **kwargs: Any) -> Any:
        if self.patcher.forced_hooks is None or not self.use_clip_schedule:  # stock then calls the method above
            return super().encode_from_tokens_scheduled(*args, **kwargs)
        return self._reported(super().encode_from_tokens_scheduled, *args, **kwargs)

    def with_encoder(self, key: str, encoder: Encoder) -> "TriptychCLIP":
        """Return a clone, with all its patches, in which this handle of the same file has the slot."""
        pipeline, clone = self.cond_stage_model.pipeline, self.clone()
        bound = replace(pipeline.encoders[key], encoder=encoder)
        built = new_clip(replace(pipeline, encoders={**pipeline.encoders, key: bound})).patcher
        clone.patcher.model, clone.patcher.parent = built.model, None
        clone.patcher.cached_patcher_init = built.cached_patcher_init
        return clone

    def load_sd(self, *args: Any, **kwargs: Any) -> None:
        self.cond_stage_model.load_sd()

    def generate(self, *args: Any, **kwargs: Any) -> None:
        raise TriptychError(
            "This CLIP only encodes prompts. To write text, load a language model such as Qwen3.5, Qwen3-VL or "
            "Gemma 4 with Triptych Load CLIP."
        )

    def decode(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("text generation")


def new_clip(pipeline: Pipeline) -> TriptychCLIP:
    skeleton = skeleton_for(pipeline)
    target = SimpleNamespace(params={}, clip=lambda **_: skeleton, tokenizer=lambda **_: Tokenizer(pipeline))
    dtypes, skeleton.dtypes = skeleton.dtypes, set()  # stock would move a model whose dtype the device lacks
    stocks = comfy.sd.CLIP(target, model_options={"initial_device": BUILD_DEVICE}, **not_dynamic(comfy.sd.CLIP))
    skeleton.dtypes = dtypes
    return adopted_clip(TriptychCLIP, NativePatcher, stocks, lambda: new_clip(pipeline))
