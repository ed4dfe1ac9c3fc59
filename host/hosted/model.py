"""A hosted model. Each call of it gets a route, asks the cache, and on a miss runs one pass or else the fallback."""

import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import torch

from ...engine import selfcheck
from ...engine.cache import CACHE
from ...engine.hashing import digest
from ...engine.values import map_tensors
from ...errors import FinalError, TriptychError, is_final
from ...model_management import exact_arithmetic, is_out_of_ram, release_freed_memory
from ...notices import cause_of, notify
from ..clip.protocols import Patcher
from . import media
from .cache_key import ModelKey
from .call import ENCODE, Call, Invocation
from .checks import check_result
from .passes import held_pass, streamed_pass
from .request import LoadRequest
from .route import Route, choose_route
from .shortcuts import sequences
from .snapshot import Change, Interceptor, Snapshot
from .stock_clip import StockClip
from .streaming.quantised_matmul import Probes
from .streaming.skeleton import Skeleton

_current_call: ContextVar[Call | None] = ContextVar("triptych_call", default=None)


def _state_for_a_copy(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's attributes without ours, so that a pack's copy of it is a plain module of stock's."""
    return {name: v for name, v in vars(module).items() if type(v) is not Interceptor and "triptych" not in name}


class HostedModel:
    bound: Patcher  # the clone that was bound last, for packs that call the model directly

    def __init__(self, request: LoadRequest, skeleton: Skeleton, device: torch.device) -> None:
        self.request, self.skeleton, self.root = request, skeleton, skeleton.root
        self.stock = StockClip(request, skeleton, device)
        self.probes = Probes(skeleton, needed=self.stock.obstacle is None)
        self.failures: dict[str, str] = {}  # by the method whose usual route has failed: the notice that says so
        self._stateless = sequences.paths_in(self.root)
        self.root_only_joins = sequences.are_all_of(self.root, self._stateless)
        # Interceptors are set on the instances, so the classes stay stock's for whoever asks.
        for path, module in self.root.named_modules():
            methods = ("encode",) if hasattr(module, "process_tokens") else ()
            for method in methods if path else (ENCODE, "generate"):
                if hasattr(module, method):
                    vars(module)[method] = Interceptor(self._intercept, path, method)
                    vars(module)["__getstate__"] = Interceptor(_state_for_a_copy, module)
        self.as_built = Snapshot(self.root)
        self.key = ModelKey(request, skeleton, self.as_built)

    @property
    def current_call(self) -> Call | None:
        call = _current_call.get()
        return call if call is not None and call.patcher.model is self.root else None

    def changes(self) -> list[Change]:
        """Return what nodes have done to the model, with the weights that they have written to or kept a view of."""
        changes = self.as_built.changes()
        for key, values in self.skeleton.streaming.held.items():
            *modules, name = key.split(".")
            place = (*(step for module in modules for step in ("_modules", module)), "_parameters")
            changes.append(Change(place, name, values, torch.nn.Parameter(values, requires_grad=False)))
        return changes

    def serve(self, call: Call, ours: Callable[[], Any], fallback: Callable[[], Any]) -> Any:
        """Make a call that comes from a node."""
        token = _current_call.set(call)
        try:
            self.skeleton.streaming.start_call()
            return self._with_fallback(call, ours, lambda failure: fallback())
        finally:
            _current_call.reset(token)

    def _with_fallback(self, call: Call, ours: Callable[[], Any], fallback: Callable[[Exception], Any]) -> Any:
        """Return the result of `ours` or, if that fails and stock might not, of the fallback. It is tried only once."""
        try:
            return ours()
        except Exception as error:
            if is_final(error) or call.has_fallen_back:
                raise
            failure, call.has_fallen_back = error, True
        traceback.clear_frames(failure.__traceback__)  # they hold the failed pass's tensors
        try:
            result = fallback(failure)
        except Exception as error:
            if is_final(error):
                raise
            if is_out_of_ram(error):
                label = self.request.label
                raise FinalError(f"Close other programs. There is not enough free RAM to run {label}.") from error
            raise (failure if isinstance(failure, TriptychError) or self.stock.obstacle else error) from None
        notify(self._notice_of(failure))
        call.has_fallen_back = False  # the call's next encoder may need it too
        return result

    def _notice_of(self, failure: Exception) -> str:
        way = "streamed without its shortcuts" if self.stock.obstacle or is_out_of_ram(failure) else "held by ComfyUI"
        return f"{self.request.label} was {way}, after a quicker way failed: {cause_of(failure)}."

    def _intercept(self, path: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the root's encode and generate, and for each encoder's own encode."""
        invocation, call = Invocation.of(self.root, path, method, *args, **kwargs), self.current_call
        if call is None:
            call = Call(self.bound)
            fallback = partial(held_pass, self, call, invocation, Route("stock"))
            return self.serve(call, partial(self._invoke, call, invocation), fallback)
        if call.running is not None:
            return invocation.run_on(call.running, invocation.tokens)
        return self._invoke(call, invocation)

    def _invoke(self, call: Call, invocation: Invocation) -> Any:
        changes = self.changes()
        if invocation.method == ENCODE and self.root_only_joins and not any(one.replaces_weights for one in changes):
            result = invocation.run_on(self.root, invocation.tokens)  # each encoder is intercepted in its turn
            check_result(self.skeleton, result, {}, generated=False, final=True)
            return result
        self.request.verify()
        route = choose_route(self, call, invocation, changes)
        notify(*route.reasons)
        with exact_arithmetic(call.patcher.load_device):
            result = self._cached(invocation, route, partial(self._compute, call, route, changes))
        return map_tensors(result, lambda tensor: tensor.to(management.intermediate_device()))

    def _cached(self, invocation: Invocation, route: Route, compute: Callable[[Invocation], tuple[Any, bool]]) -> Any:
        """Cache CLIP and T5 by sequence. Cache other models whole, since some pass state from encoder to root."""
        is_by_sequence = invocation.path in self._stateless and not invocation.args and not invocation.kwargs
        if route.key is None or (invocation.path and not is_by_sequence):
            return compute(invocation)[0]
        if is_by_sequence:
            return sequences.encode_cached(
                route.key, invocation.tokens, lambda t: compute(replace(invocation, tokens=t))
            )
        return CACHE.fetch(digest(route.key, *vars(invocation).values()), partial(compute, invocation))

    def _compute(self, call: Call, route: Route, changes: Sequence[Change], invocation: Invocation) -> tuple[Any, bool]:
        """Run one pass. Return its result, and whether that may be cached under the route's key."""
        random_state = torch.get_rng_state()

        def run(route: Route) -> tuple[Any, bool]:
            try:
                with media.refusing_bad_pictures(invocation.tokens):
                    if route.weights == "stock":
                        return held_pass(self, call, invocation, route), selfcheck.is_sound(call.patcher.load_device)
                    result, device = streamed_pass(self, call, invocation, route)
                    return result, device == call.patcher.load_device
            finally:
                if call.code is not None and not invocation.path:  # some leave notes on themselves; a pack's must stay
                    self.as_built.restore(self.root, changes)
                release_freed_memory()

        def fall_back(failure: Exception) -> tuple[Any, bool]:
            cannot_hold = self.stock.obstacle or is_out_of_ram(failure)
            result, may_cache = run(Route("streamed" if cannot_hold else "stock", route.key))
            is_the_routes_fault = not is_out_of_ram(failure) and not (cannot_hold and route.weights == "stock")
            if is_the_routes_fault and not self.request.is_away:
                self.failures[invocation.method] = self._notice_of(failure)
            return result, may_cache and self.skeleton.streaming.patches is None

        result, may_cache = self._with_fallback(call, partial(run, route), fall_back)
        call.is_cached &= may_cache and route.key is not None and torch.equal(random_state, torch.get_rng_state())
        return result, call.is_cached
