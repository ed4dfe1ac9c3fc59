"""Exact shortcuts through stock's classes, whoever holds the weights.

They lean on ComfyUI's internals. So each is taken only for a class that we know, and only after a check on a tiny
model of that class has agreed with the plain pass. They are in place for the length of one pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy.sd1_clip import SDClipModel

from ...compat import replaced
from ..snapshot import is_own_method
from . import decoder, padding, tower


def _is_watched(module: torch.nn.Module) -> bool:
    """Return whether a hook or a forward of its own would see fewer rows than in the plain pass."""
    has_own_forward = "forward" in vars(module) and not is_own_method(module, "forward", module.forward)
    return has_own_forward or bool(module._forward_hooks or module._forward_pre_hooks)


def _decoder_forward(needs: decoder.Needs, encoder: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the decoder's `forward`. The layer is read now: ACE-Step's root chooses one for each call."""
    uses_last = encoder.layer == "last" or type(encoder).forward is not SDClipModel.forward
    return decoder.forward(replace(needs, last=uses_last), model, *args, **kwargs)


@contextmanager
def shortcuts(scope: str, top: torch.nn.Module, tokens: Any, generates: bool, keeps_norm: bool) -> Iterator[Any]:
    """Yield the tokens to give to `top`, with its shortcuts in place. `scope` is a key for the model as it is now.

    `keeps_norm` says that a slider restores the norm of each whole prompt, which it never does in generation.
    """
    if any(_is_watched(module) for module in top.modules()):
        yield tokens
        return
    with ExitStack() as stack:
        tokens, first_position = (tokens, 0) if generates else padding.without_leading_padding(top, tokens)
        for path, module in top.named_modules():
            if tower.is_known(module):
                stack.enter_context(replaced(module, "forward", partial(tower.once, scope + path, generates, module)))
            elif padding.zeroes_its_padding(module):
                stack.enter_context(replaced(module, "forward", partial(padding.without_trailing_padding, module)))
            elif isinstance(module, SDClipModel) and (model := decoder.known_decoder(module)):
                needs = decoder.Needs(scope + path, True, first_position, is_causal=generates or not keeps_norm)
                stack.enter_context(replaced(model, "forward", partial(_decoder_forward, needs, module, model)))
        yield tokens
