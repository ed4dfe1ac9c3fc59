"""Sliders on stock's model classes. A clone's patcher carries them, and they are hooks for the length of one pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...errors import FinalError
from ...sliders.steering import Steering
from ..clip.protocols import Patcher
from ..compat import without_cuda_graphs

_ATTACHMENT = "triptych_sliders"
_BLOCK_LISTS = ("text_model.encoder.layers", "encoder.block", "model.layers")  # of CLIP, T5 and the decoders


def sliders_of(patcher: Patcher, path: str = "") -> Mapping[str, Steering]:
    """Return the sliders by their encoder's module: all of them, or those of the module at this path."""
    return {name: one for name, one in (patcher.get_attachment(_ATTACHMENT) or {}).items() if path in ("", name)}


def set_sliders(patcher: Patcher, name: str, steering: Steering) -> None:
    sliders = {**sliders_of(patcher), name: steering}
    patcher.set_attachments(_ATTACHMENT, {name: sliders[name] for name in sorted(sliders) if sliders[name]})


def slider_would_be_lost(action: str) -> FinalError:
    return FinalError(f"{action}, and a slider is no part of the weights, so it would be lost. Apply it afterwards.")


def blocks_of(encoder: Any) -> Any:
    """Return an encoder's list of blocks, or None for a kind that sliders do not know."""
    for path in _BLOCK_LISTS:
        with suppress(AttributeError):
            return encoder.transformer.get_submodule(path)
    return None


@dataclass
class _Hooks:
    """One encoder's. A step of generation sees only its own row, so there the norm is not kept, as in llama.cpp."""

    steering: Steering
    is_encoding: bool = False
    visible: torch.Tensor | None = None

    def before_transformer(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.is_encoding = kwargs.get("past_key_values") is None
        self.visible = args[1] if len(args) > 1 else kwargs.get("attention_mask")

    def after_transformer(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        self.is_encoding, self.visible = False, None

    def after_block(self, n: int, block: torch.nn.Module, args: Any, output: Any) -> Any:
        x, *rest = output if isinstance(output, tuple) else (output,)
        moved = self.steering.moved(n, x, self.visible, self.is_encoding).to(x.dtype)
        return (moved, *rest) if isinstance(output, tuple) else moved


@contextmanager
def steered(root: torch.nn.Module, patcher: Patcher, device: torch.device) -> Iterator[None]:
    """Apply the patcher's sliders to the skeleton, or to stock's model of the same build."""
    with ExitStack() as stack:
        for name, steering in sliders_of(patcher).items():
            encoder, hooks = root.get_submodule(name), _Hooks(steering.to(device))
            transformer = encoder.get_submodule("transformer")
            stack.enter_context(without_cuda_graphs())
            stack.enter_context(transformer.register_forward_pre_hook(hooks.before_transformer, with_kwargs=True))
            stack.enter_context(transformer.register_forward_hook(hooks.after_transformer))
            for n, block in enumerate(blocks_of(encoder)):
                stack.enter_context(block.register_forward_hook(partial(hooks.after_block, n)))
        yield
