"""The CLIP of Triptych Load CLIP and of the switch: stock's own object, around a model whose weights are lazy."""

import copy
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import comfy.model_patcher
import comfy.sd
import torch

from ...engine.hashing import NoIdentity
from ...engine.stats import CallStats, measuring
from ...errors import FinalError, TriptychError
from ...model_management import CPU
from ...notices import gathering, guarded, notify
from ...tokenizers.syntax import check_prompt
from ..clip.binding import BindingCLIP, BindingPatcher, adopted, adopted_clip
from ..clip.lazy import LazyTensor, TensorSource
from ..clip.loras import lora_notices
from ..clip.patches import patches_for
from ..clip.protocols import Clip, Patcher, PatchLists
from ..compat import running_context
from ..files import folders
from ..prefetch import queued
from ..ui import messages
from ..ui.report import report_call
from . import media
from .call import Call
from .model import HostedModel
from .prompts import check_syntax, length_notices, prompt_notices
from .request import LoadRequest
from .steering import slider_would_be_lost, sliders_of, steered
from .stock_clip import injected
from .streaming.skeleton import Skeleton, build_skeleton
from .strengths import scaled


def _identity_of(skeleton: Skeleton, key: str) -> object:
    """Return a weight's identity. It leaves out the CLIP's other files, which a merge's two sides need not share."""
    stored, streaming = skeleton.origins.get(key), skeleton.streaming
    if stored is None or key in streaming.held:
        raise NoIdentity("it is merged with a model whose weights another node has changed or kept")
    files = [stamp.key() for bundle in stored.file.bundles for stamp in bundle.stamps]
    return files, key, stored.weight.stored.extents, streaming.numerics.storage_of(key)


class HostedPatcher(BindingPatcher):
    @property
    def hosted(self) -> HostedModel:
        return self.model.triptych_hosted

    def use_patches(self, hooks: PatchLists) -> None:
        self.hosted.skeleton.streaming.patches = patches_for("", self.patches, hooks, self.weight_wrapper_patches)
        self.hosted.skeleton.streaming.steered = tuple(f"{path}." for path in sliders_of(self))
        self.hosted.bound = adopted(HostedPatcher, self)  # a copy, so that the model keeps no node's patcher alive
        self.hosted.bound.parent = None

    def lazy_weights(self, patches: PatchLists, hooks: PatchLists) -> dict[str, torch.Tensor]:
        streaming, own = self.hosted.skeleton.streaming, patches_for("", patches, hooks)

        def lazy(key: str, held: torch.Tensor) -> torch.Tensor:
            if not isinstance(held, LazyTensor):
                return held
            return LazyTensor.of(held.shape, held.dtype, TensorSource(partial(streaming.read, key, own)))

        state = self.model.state_dict()
        return {key: lazy(key, held) for key, held in state.items() if key not in streaming.missing.shapes}

    def identity_of(self, key: str) -> Callable[[], object]:
        return partial(_identity_of, self.hosted.skeleton, key)


@dataclass(frozen=True)
class _PendingNotices:
    """Notices from tokenising, which are shown if the same node goes on to use the tokens."""

    node: object = None
    on_text: tuple[str, ...] = ()
    on_media: tuple[str, ...] = ()


def _can_generate(root: Any) -> bool:
    """Return whether the model can write text. Stock's wrappers only pass the call on."""
    for module in root.modules() if hasattr(root, "generate") else ():
        method = getattr(type(module), "generate", None)
        # Qwen2.5-VL has the method, but not the stop tokens that it needs.
        lacks_stop_tokens = type(module).__name__ == "Qwen25_7BVLI" and not hasattr(module.model.config, "stop_tokens")
        if method is not None and method.__module__ != "comfy.sd1_clip" and not lacks_stop_tokens:
            return True
    return False


class HostedCLIP(BindingCLIP):
    stats = CallStats()  # of the last encode or generation
    _pending = _PendingNotices()

    @property
    def cond_stage_model(self) -> Any:
        """A pack's own model, if it has set one. Otherwise it is the patcher's, which SelectCLIPDevice replaces."""
        own = vars(self)["cond_stage_model"]
        return self.patcher.model if hasattr(own, "triptych_hosted") else own

    @cond_stage_model.setter
    def cond_stage_model(self, model: torch.nn.Module) -> None:
        self.__dict__["cond_stage_model"] = model

    def __setattr__(self, name: str, value: Any) -> None:
        """Become stock's plain CLIP if a pack puts in a patcher of its own: ComfyUI must then load that one."""
        is_a_packs = name == "patcher" and not isinstance(value, HostedPatcher)
        if is_a_packs:
            self._refuse_sliders("Another node replaces this CLIP's patcher")
        super().__setattr__(name, value)
        if is_a_packs:
            self.__class__ = comfy.sd.CLIP

    def _refuse_sliders(self, action: str) -> None:
        if sliders_of(self.patcher):
            raise slider_would_be_lost(action)

    def __deepcopy__(self, memo: dict[int, Any]) -> Clip:
        self._refuse_sliders("Another node copies this CLIP")
        return self._on_stock(Call(self.patcher, self), copy.deepcopy)

    def get_models(self) -> list[Patcher]:
        """Return the patchers that hold weights. ComfyUI asks, so that it spares those of the running workflow."""
        return self.patcher.hosted.stock.patchers

    def tokenize(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(text, str):  # some packs pass objects of their own to a tokenizer of their own
            return super().tokenize(text, *args, **kwargs)
        with guarded("checking the prompt"):
            check_prompt(text)
            check_syntax(self.tokenizer, text)
        with media.refusing_bad_pictures(kwargs):
            tokens = super().tokenize(text, *args, **kwargs)
        with guarded("checking the prompt"):
            node = running_context()
            pending = self._pending if self._pending.node == node else _PendingNotices(node)
            on_media = media.unseen(kwargs, tokens, partial(super().tokenize, text, *args))
            on_text = prompt_notices(self, text, tokens, folders.embeddings())
            self._pending = _PendingNotices(node, (*pending.on_text, *on_text), (*pending.on_media, *on_media))
        return tokens

    def _on_stock(self, call: Call, use: Callable[[Clip], Any]) -> Any:
        if self.cond_stage_model is not self.patcher.model:
            raise TriptychError("Another node has put a model of its own in this CLIP, and it failed.")
        self.patcher.bind_objects()
        with injected(self.patcher):
            return self.patcher.hosted.stock.run(call, self.patcher.hosted.changes(), use)

    def _public(self, name: str, strengths: Mapping[str, float], /, *args: Any, **kwargs: Any) -> Any:
        """Run one of stock's public methods on this CLIP, and tell the node what happened."""
        hosted, ours = self.patcher.hosted, partial(getattr(super(), name), *args, **kwargs)
        if hosted.current_call is not None:  # one public method calls another
            return ours()
        public = methodcaller(name, *args, **kwargs)
        call, pending, self._pending = Call(self.patcher, self, public, strengths), self._pending, _PendingNotices()

        def by_stock(clip: Clip) -> Any:
            with steered(clip.cond_stage_model, call.patcher, clip.patcher.load_device):
                return public(clip)

        with gathering() as notices, measuring() as stats, scaled(self.cond_stage_model, strengths):
            if pending.node == running_context():
                notify(*pending.on_text, *pending.on_media)
            notify(*lora_notices(self.patcher))
            if self.cond_stage_model is not hosted.root:  # its copies of our encoders never reach `choose_route`
                notify(f"{hosted.request.label} is not cached: another node has put a model of its own in this CLIP.")
            result = hosted.serve(call, ours, partial(self._on_stock, call, by_stock))
            with guarded("checking the prompt's length"):
                notify(*length_notices(self.tokenizer, result))
        self.stats = replace(stats, notices=notices)
        report_call(hosted.skeleton.runner.name, self.stats)
        with guarded("showing notices"):
            messages.show_on_node(notices)
        if self.patcher.load_device != CPU:
            with guarded("encoding queued prompts"):
                queued.after_call(self, stats.seconds if call.has_moved_weights and call.is_cached else 0)
        return result

    def encode_from_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._public("encode_from_tokens", {}, *args, **kwargs)

    def encode_from_tokens_scheduled(self, *args: Any, **kwargs: Any) -> Any:
        return self._public("encode_from_tokens_scheduled", {}, *args, **kwargs)

    def encode_with_strengths(self, tokens: Any, strengths: Mapping[str, float]) -> Any:
        """Return a conditioning in which the output of each of these modules is multiplied by its strength."""
        return self._public("encode_from_tokens_scheduled", strengths, tokens)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._pending = replace(self._pending, on_text=())  # an instruction to a language model is no image prompt
        is_patched = any("generate" in name for name in self.patcher.object_patches)
        if not is_patched and not _can_generate(self.cond_stage_model):
            raise FinalError(
                f"{self.patcher.hosted.request.label} cannot write text: it only encodes prompts. "
                "For this node, load a language model such as Qwen3.5, Qwen3-VL or Gemma 4."
            )
        return self._public("generate", {}, *args, **kwargs)

    def get_sd(self) -> dict[str, torch.Tensor]:
        """Return the patched weights. Those of a quantised file come from stock, which saves them in their format."""

        def by_stock(clip: Clip) -> dict[str, torch.Tensor]:
            clip.load_model()
            return getattr(clip, "state_dict_for_saving", clip.get_sd)()

        self._refuse_sliders("This node takes the CLIP's weights")
        weights = self.patcher.hosted.skeleton.streaming.source.weights.values()
        if any(weight.format.plain_dtype is None for weight in weights):
            with suppress(TriptychError):  # stock cannot read the file, or misreads it
                return self._on_stock(Call(self.patcher, self), by_stock)
        return super().get_sd()

    def get_key_patches(self) -> Any:
        self._refuse_sliders("This node takes the CLIP's weights")
        if self.patcher.hosted.skeleton.unstreamable:
            return self._on_stock(Call(self.patcher, self), methodcaller("get_key_patches"))
        return super().get_key_patches()


def new_clip(request: LoadRequest) -> HostedCLIP:
    stocks, skeleton = build_skeleton(request)
    if type(stocks.patcher).__module__ != comfy.model_patcher.__name__:
        raise TriptychError(f"its patcher is a {type(stocks.patcher).__name__}, which Triptych does not know")
    clip = adopted_clip(HostedCLIP, HostedPatcher, stocks, lambda: new_clip(request))
    vars(skeleton.root)["triptych_hosted"] = HostedModel(request, skeleton, clip.patcher.load_device)
    clip.patcher.bind()
    # The model is in a reference cycle. The garbage collector would free stock's weights late, at any moment.
    weakref.finalize(clip.patcher, clip.patcher.hosted.stock.release).atexit = False
    return clip
