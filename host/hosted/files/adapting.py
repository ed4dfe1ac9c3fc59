"""Fit the model that stock builds to its files, where stock would refuse them or silently leave weights out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ....configs.known_models import is_resized_table, is_trimmed_t5_table
from ....encoders.loading.unused import notices_on
from ....errors import PromptError
from ....notices import notify
from ... import compat
from .encoder_file import EncoderFile, is_distilled_t5

# The layers that have a row for each token, and whether so many rows may take the place of the usual number.
_ROW_RULES = {"embed_tokens": is_resized_table, "lm_head": is_resized_table, "shared": is_trimmed_t5_table}
_BLOCK = re.compile(r".*?\b(layers|block)\.\d+\.")


def _resize(fits: Callable[[int, int], bool], layer: Any, state: Mapping[str, Any], prefix: str, *ignored: Any) -> None:
    """Give a layer as many rows as the tensor that is about to be loaded into it."""
    given, own = state.get(f"{prefix}weight"), getattr(layer, "weight", None)
    if given is None or own is None or given.shape == own.shape or given.shape[1:] != own.shape[1:]:
        return
    if fits(given.shape[0], own.shape[0]):
        empty = torch.empty(given.shape, dtype=own.dtype, device=own.device)
        layer.weight = torch.nn.Parameter(empty, requires_grad=False)


def _refuse_absent_tokens(label: str, table: Any, inputs: tuple[Any, ...]) -> None:
    """On a GPU, looking up a row that is not there would end every later run too."""
    ids, rows = inputs[0], table.weight.shape[0]
    if ids.numel() and ids.max() >= rows:
        raise PromptError(
            f"Use a file with the whole token table. The prompt has token {ids.max()}, but the token table of {label} "
            f"was trimmed to {rows} rows."
        )


def _stops_short(module: torch.nn.Module) -> bool:
    """Return whether this is a decoder that ends in an inner block, and so needs no later one and no final norm."""
    return hasattr(module, "embed_tokens") and getattr(module, "norm", module) is None


def _left_out(model: torch.nn.Module, unused: Sequence[str]) -> list[str]:
    """Return the unused keys that may matter. A lone tensor of a block that the model lacks computes nothing."""
    names = [name for name, _ in model.named_modules()]
    blocks = {key: found[0] for key in unused if (found := _BLOCK.match(key))}
    counts = Counter(blocks.values())
    absent = {block for block in counts if not any(f"{name}.".endswith(f".{block}") for name in names)}
    if any(map(_stops_short, model.modules())):
        return [key for key in unused if blocks.get(key) not in absent and not key.endswith("model.norm.weight")]
    return [key for key in unused if blocks.get(key) not in absent or counts[blocks[key]] > 1]


def _load(label: str, model: torch.nn.Module, tensors: Mapping[str, Any], load: Callable[[], Any]) -> Any:
    """Load one state dict into stock's model, and return stock's report of the missing and the unused keys."""
    names = {layer: path.rpartition(".")[2] for path, layer in model.named_modules()}
    layers, given = {layer: _ROW_RULES[name] for layer, name in names.items() if name in _ROW_RULES}, len(tensors)
    with ExitStack() as stack:
        for layer, fits in layers.items():
            stack.callback(layer._register_load_state_dict_pre_hook(partial(_resize, fits, layer)).remove)
        report = load()
    for layer in layers:
        weight = getattr(layer, "weight", None)
        # A streamed table checks its rows itself.
        is_trimmed = weight is not None and not weight.is_meta and len(weight) < getattr(layer, "num_embeddings", 0)
        if is_trimmed and not layer._forward_pre_hooks:
            layer.register_forward_pre_hook(partial(_refuse_absent_tokens, label))
    unused = list(report[1]) if isinstance(report, tuple) and len(report) == 2 else []
    if len(unused) < given:  # a file that is wholly unused has a notice of its own
        notify(*notices_on(label, _left_out(model, unused)))
    return report


@contextmanager
def adapted_to(files: Sequence[EncoderFile], label: str) -> Iterator[None]:
    """Run stock's loader for these files inside this block."""
    with ExitStack() as stack:
        stack.enter_context(compat.around_loading(partial(_load, label)))
        if architecture := next((file.distilled_t5 for file in files if file.distilled_t5), None):
            from .distilled_t5 import DistilledT5  # only here, since it leans on ComfyUI's own class

            stack.enter_context(compat.building_as_t5_xxl(partial(DistilledT5, architecture), is_distilled_t5))
        yield
