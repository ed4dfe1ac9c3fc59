"""The CLIP of Triptych Load CLIP and of the switch: stock's own object around a skeleton, with stock beneath it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.model_patcher
import torch

from ...engine.tally import note_pass
from ...errors import FinalError, TriptychError
from ...notices import gathering, log, notify
from ...tokenizers.syntax import check_prompt
from .. import folders, messages
from ..ahead import encoding as ahead
from ..binding import BindingCLIP, adopted
from ..loras import lora_notices
from ..replacing import replaced
from ..reporting import reported
from . import media
from .call import ENCODE, Stats
from .floor import cause_of, is_final
from .model import HostedModel
from .patcher import HostedPatcher
from .prompts import check_syntax, prompt_notices
from .request import Request
from .steps import injected
from .weights.skeleton import build_skeleton

_OUR_OWN = ("patcher", "cond_stage_model", "stats", "_waiting", "_is_busy")


@contextmanager
def _only_for_notices() -> Iterator[None]:
    """A failure inside costs a notice and not the run, unless it is the prompt's own fault."""
    try:
        yield
    except Exception as error:
        if is_final(error):
            raise
        log.info("Triptych: the prompt could not be checked.", exc_info=True)


@dataclass(frozen=True)
class _Waiting:
    """Notices from tokenising, for the node if it goes on to use the tokens."""

    node: object = None
    on_text: tuple[str, ...] = ()
    on_media: tuple[str, ...] = ()


def _can_generate(root: torch.nn.Module) -> bool:
    """Stock's wrappers all have the method, and only pass the call on."""
    methods = (getattr(type(module), "generate", None) for module in root.modules())
    own = [method for method in methods if method is not None and method.__module__ != "comfy.sd1_clip"]
    return hasattr(root, "generate") and bool(own)


class HostedCLIP(BindingCLIP):
    stats = Stats()  # of the last encode or generation
    _waiting = _Waiting()
    _is_busy = False

    def get_models(self) -> list[Any]:
        """The patchers that hold weights. ComfyUI asks, so that it spares those of the running workflow."""
        return [twin.clip.patcher for twin in self.patcher.hosted.steps.choice.twins.values()]

    def tokenize(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(text, str):  # some packs pass objects of their own to a tokenizer of their own
            return super().tokenize(text, *args, **kwargs)
        with _only_for_notices():
            check_prompt(text)
            check_syntax(self.tokenizer, text)
        with media.explaining_failures(kwargs):
            tokens = super().tokenize(text, *args, **kwargs)
        with _only_for_notices():
            running = messages.running_context()
            waiting = self._waiting if self._waiting.node == running else _Waiting(running)
            on_media = media.unseen(kwargs, tokens, partial(super().tokenize, text, *args))
            on_text = prompt_notices(self, text, tokens, folders.embeddings())
            self._waiting = _Waiting(running, (*waiting.on_text, *on_text), (*waiting.on_media, *on_media))
        return tokens

    def _by_stock(self, call: Callable[[Any], Any]) -> Any:
        """Make the call on stock's own CLIP, with all that nodes have set on this one."""
        steps = self.patcher.hosted.steps
        twin = steps.choice.twin(self.patcher)
        self.patcher.bind_objects()
        with injected(self.patcher), twin.like(self.patcher, steps.as_built.changes()) as clip:
            own = {name: value for name, value in vars(self).items() if name not in _OUR_OWN and not callable(value)}
            stock = adopted(type(clip), clip)
            vars(stock).update(own)
            with replaced(steps, "running", twin.root):
                return call(stock)

    def _or_by_stock(self, ours: Callable[[], Any], call: Callable[[Any], Any]) -> Any:
        """The result of `ours` or, if that fails, of the call on stock's own CLIP."""
        hosted = self.patcher.hosted
        try:
            return ours()
        except Exception as error:
            if is_final(error) or hosted.steps.choice.obstacle:
                raise
            failure, began = error, time.perf_counter()
        try:
            result = self._by_stock(call)
        except Exception as error:
            if isinstance(failure, TriptychError) and not is_final(error):
                raise failure from error
            raise
        hosted.steps.check(result, {}, generated=False, final=True)
        notify(f"ComfyUI itself ran {hosted.request.label}, with no streaming and no cache: {cause_of(failure)}.")
        note_pass(self.patcher.load_device, "held by ComfyUI")
        hosted.stats = Stats(1, time.perf_counter() - began, self.patcher.load_device, "stock")
        return result

    def _public(self, name: str, root_method: str, *args: Any, **kwargs: Any) -> Any:
        """Run one of stock's public methods, which leads to this method of the root, and tell the node about it."""
        hosted = self.patcher.hosted

        def call(clip: Any) -> Any:
            return getattr(clip, name)(*args, **kwargs)

        def ours() -> Any:
            with replaced(hosted, "public", {root_method: call}):
                return getattr(super(HostedCLIP, self), name)(*args, **kwargs)

        if self._is_busy:  # one public method calls another
            return ours()
        if ahead.is_looking():  # a queued node's call, whose faults and notices are for its own job
            with replaced(hosted, "stats", Stats()):
                return ours()
        waiting, self._waiting, hosted.stats = self._waiting, _Waiting(), Stats()
        with gathering() as notices, replaced(self, "_is_busy", True):
            with suppress(Exception):
                if waiting.node == messages.running_context():
                    notify(*waiting.on_text, *waiting.on_media)
                notify(*lora_notices(self.patcher))
            with media.explaining_failures(args[:1]), reported(hosted.name):
                result = self._or_by_stock(ours, call)
        self.stats, hosted.stats = hosted.stats, Stats()
        self.stats.notices = notices
        with suppress(Exception):
            messages.show_on_node(notices)
        return result

    def encode_from_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._public("encode_from_tokens", ENCODE, *args, **kwargs)

    def encode_from_tokens_scheduled(self, *args: Any, **kwargs: Any) -> Any:
        return self._public("encode_from_tokens_scheduled", "", *args, **kwargs)  # it may call the root many times

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = replace(self._waiting, on_text=())  # an instruction to a language model is no image prompt
        if not _can_generate(self.cond_stage_model) and not any(
            "generate" in name for name in self.patcher.object_patches
        ):
            raise FinalError(
                f"{self.patcher.hosted.request.label} cannot write text: it only encodes prompts. "
                "For this node, load a language model such as Qwen3.5, Qwen3-VL or Gemma 4."
            )
        return self._public("generate", "generate", *args, **kwargs)

    def _is_quantised_for_stock(self) -> bool:
        hosted = self.patcher.hosted
        is_quantised = any(weight.format.plain_dtype is None for weight in hosted.streaming.source.weights.values())
        return is_quantised and hosted.steps.choice.obstacle is None

    def get_sd(self) -> dict[str, torch.Tensor]:
        """The patched weights. Those of a quantised file are stock's to give, since it saves them in their format."""

        def by_stock(clip: Any) -> Any:
            clip.load_model()
            return getattr(clip, "state_dict_for_saving", clip.get_sd)()

        if self._is_quantised_for_stock():
            with suppress(TriptychError):  # stock misreads the file
                return self._by_stock(by_stock)
        return super().get_sd()

    def get_key_patches(self) -> Any:
        if self.patcher.hosted.skeleton.unstreamable:
            return self._by_stock(lambda clip: clip.get_key_patches())
        return super().get_key_patches()


def new_clip(request: Request) -> HostedCLIP:
    stocks, skeleton = build_skeleton(request)
    if type(stocks.patcher).__module__ != comfy.model_patcher.__name__:
        raise TriptychError(f"its patcher is a {type(stocks.patcher).__name__}, which Triptych does not know")
    clip = adopted(HostedCLIP, stocks)
    clip.patcher = adopted(HostedPatcher, stocks.patcher)
    clip.patcher.cached_patcher_init = _new_patcher, (request,)  # for SelectCLIPDevice
    vars(skeleton.root)["triptych_hosted"] = HostedModel(request, skeleton, clip.patcher.load_device)
    clip.patcher.bind()
    return clip


def _new_patcher(request: Request, **ignored: Any) -> HostedPatcher:
    return new_clip(request).patcher
