"""A hosted model: stock's own classes, with our cache, checks and choice of weights around each call."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import comfy.model_management as management
import torch

from ...engine import selfcheck
from ...engine.cache import CACHE
from ...engine.linear import Weights
from ...engine.runner import Runner
from ...engine.values import all_finite, map_tensors, tensors_in
from ...model_management import CPU, release_freed_memory
from ..patches import patches_for
from ..running import host_runtime
from .identity import HOST_CODE, Pristine, code_modules, content_key, device_numerics, replaced_code, tokenizer_state
from .request import Request
from .shortcuts import sequences as stateless
from .shortcuts.applying import shortcuts
from .weights.holding import Holding
from .weights.skeleton import build_skeleton
from .weights.stock_weights import StockWeights
from .weights.streaming import Edits, Generating, Pass

ENCODE = "encode_token_weights"
_IMAGE_ROWS = 1024  # about a megapixel
_FEWEST_ROWS = 256


@dataclass
class Stats:
    """What the calls since the last `take_stats` cost."""

    passes: int = 0
    seconds: float = 0.0
    device: torch.device = CPU
    weights: str = "streamed"
    key: str | None = None  # of the last whole result, if that is in the cache
    notices: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        held = "weights held by ComfyUI" if self.weights == "stock" else "streamed"
        return f"{self.device}, {held}, {self.seconds:.2f} s" if self.passes else "cache hit"


@dataclass(frozen=True)
class _Unchecked:
    """Hides a result from the runner's NaN check: missing weights read as NaN, in outputs that stock discards."""

    value: Any


def _fresh(value: Any) -> Any:
    """New containers around the same tensors. Gemma 4 empties the dicts among its tokens."""
    if isinstance(value, dict):
        return {name: _fresh(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_fresh, value))
    return value


def _rows_in(value: Any) -> int:
    if isinstance(value, dict):
        return _IMAGE_ROWS if "type" in value else sum(map(_rows_in, value.values()))
    if isinstance(value, tuple):  # a token with its weight
        return sum(map(_rows_in, value[:1]))
    if isinstance(value, list):
        return sum(map(_rows_in, value))
    return 0 if isinstance(value, int) and value == 0 else 1


def _planned_rows(tokens: Any) -> int:
    """About how many rows a pass will have, for the memory that it needs. Long padding of id 0 is mostly left out."""
    return max(_rows_in(tokens), _FEWEST_ROWS)


def _run_on(root: Any, device: torch.device) -> None:
    for module in root.modules():
        if hasattr(module, "execution_device"):
            module.execution_device = device


class HostedModel:
    def __init__(self, request: Request) -> None:
        self.request, self.skeleton = request, build_skeleton(request)
        self.root, self.streaming = self.skeleton.root, self.skeleton.streaming
        self.runner = Runner(self.streaming.source, type(self.root).__name__.rstrip("_"))
        self.code_modules = code_modules(*self.root.modules(), self.skeleton.tokenizer)
        self.stats = Stats()
        self.bound: Any = None  # what patcher.py keeps of the clone that was bound last
        self.replaced_objects: list[tuple[Any, str, list[Any]]] = []  # by its object patches, to be put back
        self._holding = Holding(request, self.skeleton)
        self._running = self._generates = False
        self._stateless = stateless.paths_in(self.root)
        self._wrap()
        self._pristine = Pristine(self.root)
        self._tokenizer_as_built = tokenizer_state(self.skeleton.tokenizer)

    def _wrap(self) -> None:
        """The methods are set on the instances, so their classes stay stock's for whoever asks."""
        for path, module in self.root.named_modules():
            if path in self._stateless:
                module.encode = partial(self._encode_sequences, path)
            elif path and hasattr(module, "process_tokens"):  # packs call an encoder of the model directly
                module.encode = partial(self._call, path, "encode")
        for method in (ENCODE, "generate"):
            if hasattr(self.root, method):
                setattr(self.root, method, partial(self._whole, method))

    def bind(self, patcher: Any) -> None:
        """Take a clone's patches and hooks."""
        self.bound = patcher.as_plain_values()
        patches = patches_for("", patcher.patches, patcher.get_combined_hook_patches(patcher.current_hooks))
        self.streaming.edits = Edits(patches, self.streaming.written, dict(patcher.weight_wrapper_patches))

    def take_stats(self) -> Stats:
        stats, self.stats = self.stats, Stats()
        return stats

    @property
    def device(self) -> torch.device:
        return self.request.device if self.bound is None else self.bound.load_device

    def is_as_built(self) -> bool:
        """Whether the last encode had no patches and no settings but clip skip, so that a new model would repeat it."""
        self.root.reset_clip_options()
        changed = self._pristine.changed_settings() or self.streaming.edits or self.device != self.request.device
        return not changed and tokenizer_state(self.skeleton.tokenizer) == self._tokenizer_as_built

    def _is_altered(self, path: str) -> bool:
        """Whether another pack's code would run at or below this path."""
        injected = self.bound is not None and bool(self.bound.injections)
        return injected or self._pristine.is_rewired(path, harmless=ENCODE if path else "")

    def _scope(self, path: str) -> str | None:
        """A key for everything but the input. None where that has no cheap identity."""
        edits = self.streaming.edits
        if path and edits.patches is not None:  # a LoRA on one encoder leaves the others' entries valid
            own = patches_for(f"{path}.", edits.patches.ordinary, edits.patches.hooks)
            edits = Edits(own, edits.written, edits.wrappers)
        if edits.digest is None or self._is_altered(path) or replaced_code(self.code_modules):
            return None
        request = self.request
        settings = {
            place: value for place, value in self._pristine.changed_settings().items() if place[0].startswith(path)
        }
        options = (request.precision, request.weights, device_numerics(self.device))
        return content_key(HOST_CODE, request.identity, options, path, edits.digest, list(settings.items()))

    def _ran_as_planned(self) -> bool:
        """A key names the device. And on ComfyUI's weights, a pass runs even where the device has failed its check."""
        checked = self.stats.weights == "streamed" or selfcheck.is_sound(self.device)
        return checked and self.stats.device == self.device

    def _whole(self, method: str, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        """The root's result is cached whole, since some models keep state between their encoder and their root."""
        if self._running:
            return getattr(type(self.root), method)(self.root, tokens, *args, **kwargs)
        self.request.verify()
        scope = self._scope("")
        key = scope and content_key(scope, method, tokens, args, kwargs)
        result = CACHE.get(key) if key else None
        if result is None:
            self.streaming.missing.read.clear()
            random_state, self.stats.device = torch.get_rng_state(), self.device
            if method == ENCODE and stateless.are_all_of(self.root, self._stateless):
                result = getattr(type(self.root), method)(self.root, tokens, *args, **kwargs)
            else:
                result = self._call("", method, tokens, *args, **kwargs)
            self._check(result, {}, generated=method == "generate")
            release_freed_memory()
            if key and self._ran_as_planned() and torch.equal(random_state, torch.get_rng_state()):
                CACHE.put({key: result})
        self.stats.key = key
        return map_tensors(result, lambda tensor: tensor.to(management.intermediate_device()))

    def _encode_sequences(self, path: str, sequences: list[list[Any]]) -> Any:
        """Below the weighting, so that changing a weight, or another encoder's text, runs nothing here."""
        scope = None if self._running else self._scope(path)
        if scope is None:
            return self._call(path, "encode", sequences)
        self.request.verify()

        def compute(wanted: list[list[Any]]) -> tuple[Any, bool]:
            return self._call(path, "encode", wanted), self._ran_as_planned()

        return stateless.encode_cached(scope, sequences, compute)

    def _check(self, result: Any, stages: dict[str, torch.Tensor], generated: bool = False) -> None:
        """Generation picks a token from NaN as it would from numbers, so there no missing weight may be read."""
        missing, finite = self.streaming.missing, all(all_finite(tensor) for tensor in tensors_in(result))
        if generated and missing.read:
            raise missing.error()
        if not finite and missing.shapes and (missing.read or not stages):
            raise missing.error()
        if generated or not finite:
            self.runner.check_finite(stages, result, bool(self.streaming.edits))

    def _call(self, path: str, method: str, *args: Any, **kwargs: Any) -> Any:
        """One pass of stock's own method, on whichever weights are best now."""
        if self._running:
            module = self.root.get_submodule(path)
            return getattr(type(module), method)(module, *args, **kwargs)
        scope = self._scope(path)

        def on(root: torch.nn.Module, device: torch.device) -> Any:
            module = root.get_submodule(path)
            _run_on(root, device)
            exact = scope if method != "generate" and device == self.device and selfcheck.is_sound(device) else None
            with shortcuts(exact, module, _fresh(args[0])) as tokens:
                return getattr(type(module), method)(module, tokens, *args[1:], **kwargs)

        rows, generating = _planned_rows(args[0]), method == "generate" or self._generates
        edits = self.streaming.edits
        altered = (scope is None and self._is_altered(path)) or bool(edits.written or edits.wrappers)
        began, self._running = time.perf_counter(), True
        try:
            stock = self._holding.choose(self.device, rows, generating, altered)
            if stock is None:
                watchful = not generating and self._holding.would_hold_for_generation(self.device)
                try:
                    return self._streamed(on, path, method, rows, watchful)
                except Generating:  # the music models generate inside their encode
                    self._generates = True
                    stock = self._holding.choose(self.device, rows, True, altered)
            if stock is None:
                return self._streamed(on, path, method, rows, watchful=False)
            return self._on_stock(stock, on, None if path else args[0])
        finally:
            self._running = False
            self.stats.passes += 1
            self.stats.seconds += time.perf_counter() - began

    def _on_stock(self, stock: StockWeights, on: Callable[..., Any], tokens: Any) -> Any:
        stock.load(self.bound, tokens)
        with stock.set_like(self._pristine.changed_settings()):
            result = on(stock.root, stock.device)
        self.stats.device, self.stats.weights = stock.device, "stock"
        return map_tensors(result, lambda tensor: tensor.to(management.intermediate_device()))

    @contextmanager
    def _prepared(self, device: torch.device) -> Iterator[None]:
        """Buffers are real tensors, and follow the pass. A bypass LoRA wraps the layers for its length."""
        for module in self.root.modules():
            module._buffers.update(
                {name: held.to(device) for name, held in module._buffers.items() if held is not None}
            )
        patcher = self.bound and self.bound.patcher()
        if patcher is not None:
            patcher.inject_model()
        try:
            yield
        finally:
            if patcher is not None:
                patcher.eject_model()

    def _streamed(self, on: Callable[..., Any], path: str, method: str, rows: int, watchful: bool) -> Any:
        """With `watchful`, a pass that turns out to generate is given up."""
        runtime, streaming = host_runtime(), self.streaming

        def one_pass(weights: Weights) -> _Unchecked:
            current = Pass(weights, runtime.tick, watchful)
            with streaming.during(current), self._prepared(weights.device):
                result = on(self.root, weights.device)
            result = map_tensors(result, lambda tensor: tensor.to(management.intermediate_device()))
            # Of an encoder inside the model, the root may discard all but the hidden states.
            self._check(result[0] if path else result, current.totals, generated=method == "generate")
            return _Unchecked(result)

        edits = streaming.edits or None
        result, device = self.runner.run(one_pass, self.device, streaming.numerics, runtime.memory, rows, edits)
        self.stats.device, self.stats.weights = device, "streamed"
        return result.value
