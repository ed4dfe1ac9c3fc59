"""Chooses how a hosted model runs one invocation, before its pass begins, and says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ...engine.hashing import NoIdentity
from ...errors import FinalError, is_final
from ...notices import cause_of
from .call import ENCODE, Call, Invocation
from .snapshot import Change

if TYPE_CHECKING:
    from .model import HostedModel


@dataclass(frozen=True)
class Route:
    weights: str  # "streamed" from the file, or held by "stock"
    key: str | None = None  # of the model as it is now; with none, nothing is cached
    shortcuts: bool = False
    reasons: tuple[str, ...] = ()  # for the node, wherever the route is not the usual one


def _why_not_streamed(model: "HostedModel", invocation: Invocation) -> str | None:
    """Return why streaming would fail, or give other numbers than stock."""
    skeleton, patches = model.skeleton, model.skeleton.streaming.patches
    if model.probes.multiplies_quantised(invocation.generates):
        return "ComfyUI multiplies in the file's own few bits here, which only it can do"
    if patches is not None and any(key in patches for key in skeleton.real_parameters()):
        return "a LoRA or merge changes a weight that is not in its file"
    return skeleton.unstreamable


def _why_not_held(model: "HostedModel", call: Call, changes: Sequence[Change]) -> str | None:
    """Return why ComfyUI cannot hold the weights."""
    if call.patcher.injections:  # these call the skeleton's own layers
        return "another node has wrapped its layers, as a bypass LoRA does"
    if not model.root_only_joins and any((change.place, change.name) == ((), ENCODE) for change in changes):
        return "another node runs its parts one by one"
    return model.stock.obstacle


def _holder(model: "HostedModel", call: Call, invocation: Invocation, changes: Sequence[Change]) -> tuple[str, str]:
    """Return who holds the weights, and a notice if that is not what the loader asks for."""
    label, asked = model.request.label, model.request.weights
    # A pack that has reached into the layers expects real tensors there. One that wraps an encode does not see them.
    is_changed = any(not change.is_setting and change.name != ENCODE for change in changes)
    wants_stock = model.request.wants_stock(call.patcher.load_device) or (asked == "auto" and is_changed)
    not_streamed, not_held = _why_not_streamed(model, invocation), _why_not_held(model, call, changes)
    if not_streamed and model.stock.obstacle:
        raise FinalError(f"{label} can neither be streamed ({not_streamed}) nor be held by ComfyUI ({not_held}).")
    if not_streamed:
        return "stock", "" if wants_stock else f"{label} is not streamed, but held by ComfyUI: {not_streamed}."
    if not_held:
        is_news = asked == "stock" and not_held != model.stock.known_obstacle  # the loader has told of that one
        return "streamed", f"{label} is streamed, not held by ComfyUI: {not_held}." if is_news else ""
    return "stock" if wants_stock or invocation.method in model.failures else "streamed", ""


def choose_route(model: "HostedModel", call: Call, invocation: Invocation, changes: Sequence[Change]) -> Route:
    """Return who holds the weights, the cache key, and whether shortcuts are taken, with the reasons to show."""
    label = model.request.label
    weights, *reasons = _holder(model, call, invocation, changes)
    try:
        key = model.key.of(call, invocation, changes, weights) + str(model.probes.are_on)
    except Exception as error:
        if is_final(error):
            raise
        reasons.append(f"{label} is not cached: {error if isinstance(error, NoIdentity) else cause_of(error)}.")
        return Route(weights, reasons=tuple(filter(None, reasons)))
    if failure := model.failures.get(invocation.method):
        return Route(weights, key, reasons=(failure,))
    try:
        import_module(".shortcuts.applying", __package__)  # only here, so that a failure costs only the shortcuts
    except (ImportError, AttributeError) as error:
        return Route(weights, key, reasons=(f"{label} is run without its shortcuts: {cause_of(error)}.",))
    return Route(weights, key, shortcuts=True, reasons=tuple(filter(None, reasons)))
