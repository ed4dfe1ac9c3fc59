"""The cache key of a hosted model: a hash of everything but the prompt that its result depends on."""

from collections.abc import Sequence
from functools import cached_property

import comfy.model_management as management
import torch

from ...engine.hashing import NoIdentity, digest
from ...engine.values import map_tensors
from ..clip.patches import patches_for
from . import code
from .call import Call, Invocation
from .request import LoadRequest
from .snapshot import Change, Snapshot
from .steering import sliders_of
from .streaming.skeleton import Skeleton


def _numerics(device: torch.device) -> tuple[object, ...]:
    """Return what decides the arithmetic on this device, of all that `exact_arithmetic` leaves as it is."""
    dtypes = management.text_encoder_dtype(device), management.should_use_bf16(device), torch.get_default_dtype()
    return device.type, *dtypes, getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", None)


class ModelKey:
    def __init__(self, request: LoadRequest, skeleton: Skeleton, as_built: Snapshot) -> None:
        self._request, self._streaming, self._as_built = request, skeleton.streaming, as_built

    @cached_property
    def _built(self) -> str:
        if self._as_built.opaque:
            raise NoIdentity(f"this model holds a {self._as_built.opaque[0]}, which Triptych cannot look into")
        return digest(repr(self._as_built.description), self._request.precision, self._request.weights)

    def of(self, call: Call, invocation: Invocation, changes: Sequence[Change], holder: str) -> str:
        """Return the key for the invoked module as it is now, or raise NoIdentity with the reason why it has none."""
        if call.clip is not None and call.clip.cond_stage_model is not call.patcher.model:
            raise NoIdentity("another node has put a model of its own in this CLIP")
        if foreign := next((change for change in changes if not change.is_setting), None):
            raise NoIdentity(f"another node has changed or kept a part of it ({foreign})")
        if call.patcher.injections:
            raise NoIdentity("it has a bypass LoRA or a like patch")
        if not all(type(value) in code.PLAIN for value in (*invocation.args, *invocation.kwargs.values())):
            raise NoIdentity("the node gives it an object that it may write to")
        digest(map_tensors(invocation.tokens, lambda tensor: None))  # it raises for tokens of an unknown kind
        patches = self._streaming.patches
        if call.code is None:
            call.code = digest(code.HOST_CODE, code.describe_code(self._as_built.code.values()))
        if patches is not None and invocation.path:  # a LoRA on one encoder leaves the others' entries valid
            patches = patches_for(f"{invocation.path}.", patches.ordinary, patches.hooks, patches.wrappers)
        if patches is not None and patches.digest is None:
            raise NoIdentity(patches.why_no_digest)
        # Stock rounds a patched weight otherwise than streaming does, so who holds it counts.
        patched = patches and (patches.digest, holder, code.describe_patching())
        settings = sorted(repr((change.place, change.name, change.after)) for change in changes)
        numerics = _numerics(call.patcher.load_device)
        sliders = {path: steering.digest for path, steering in sliders_of(call.patcher, invocation.path).items()}
        strengths = {} if invocation.path else dict(call.strengths)  # they act on what an encoder's `encode` returns
        changed = settings, patched, sliders, strengths
        return digest(call.code, self._request.identity, self._built, numerics, invocation.path, changed)
