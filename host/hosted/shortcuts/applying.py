"""Exact shortcuts through stock's classes, whoever holds the weights.

They lean on ComfyUI's internals. So each is taken only for a class that we know, and only after a check on a tiny
model of that class has agreed with the plain pass. They are in place for the length of one pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from . import decoder as decoder_shortcuts
from . import padding as padding_shortcuts
from . import tower as tower_shortcut
from .sequences import runs_stocks_forward


@contextmanager
def _forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def _decoder_forward(scope: str, encoder: Any, first_position: int, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The encoder's layer is read now, since a root may choose another for each of its calls, as ACE-Step's does."""
    needs = decoder_shortcuts.Needs(scope, encoder.layer == "last", first_position)
    return decoder_shortcuts.forward(needs, decoder, *args, **kwargs)


@contextmanager
def shortcuts(scope: str | None, top: torch.nn.Module, tokens: Any) -> Iterator[Any]:
    """Yield the tokens to give to `top`. `scope` is a key for the model as it is now; with None, nothing is changed."""
    with ExitStack() as stack:
        if scope is not None:
            tokens, first_position = padding_shortcuts.without_leading_padding(top, tokens)
            for path, module in top.named_modules():
                forward = None
                if tower_shortcut.is_known(module):
                    forward = partial(tower_shortcut.once, scope + path, module)
                elif padding_shortcuts.zeroes_its_padding(module):
                    forward = partial(padding_shortcuts.without_trailing_padding, module)
                elif runs_stocks_forward(module) and (decoder := decoder_shortcuts.known_decoder(module)):
                    shortened = partial(_decoder_forward, scope + path, module, first_position, decoder)
                    stack.enter_context(_forward_replaced(decoder, shortened))
                if forward is not None:
                    stack.enter_context(_forward_replaced(module, forward))
        yield tokens
