"""Stock's CLIPs, built once in each ComfyUI process. The savings here change no number that stock computes."""

from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from unittest import mock

import torch

from comfy_host import stock_clip


@contextmanager
def mapped_weights():
    """Stock takes a file's mapped tensors as its weights where the dtypes agree, and so never reads a whole table."""
    load = torch.nn.Module._load_from_state_dict

    def adopt(module, state, prefix, *more):
        for name, parameter in module.named_parameters(recurse=False):
            given = state.get(prefix + name)
            plain = type(given) is torch.Tensor and type(parameter) is torch.nn.Parameter and not parameter.is_meta
            if plain and (given.shape, given.dtype) == (parameter.shape, parameter.dtype):
                parameter.data = given  # the copy that follows is then of a tensor onto itself, which torch skips
        return load(module, state, prefix, *more)

    with mock.patch.object(torch.nn.Module, "_load_from_state_dict", adopt):
        yield


def share_tokenizers(comfy):
    """From here on, each tokenizer that ships with this ComfyUI is built once. The servers' tests share none."""
    import transformers

    built = {}

    def once(kind, build):
        def from_pretrained(folder, *arguments, **options):
            if not Path(folder).resolve().is_relative_to(Path(comfy).resolve()):
                return build(folder, *arguments, **options)
            key = kind, repr((folder, arguments, options))
            if key not in built:
                tokenizer = built[key] = build(folder, *arguments, **options)
                tokenizer.get_vocab = cache(tokenizer.get_vocab)
            return built[key]

        return from_pretrained

    for kind in (transformers.CLIPTokenizer, transformers.T5TokenizerFast, transformers.Qwen2Tokenizer):
        kind.from_pretrained = once(kind, kind.from_pretrained)


def fresh_stock(target, *names):
    """A CLIP of the test's own: for files that the test wrote, or to change its modules."""
    with torch.inference_mode(), mapped_weights():
        return stock_clip(target, *names)


@lru_cache(8)  # one whose table stock has cast holds up to 500 MB
def _kept_stock(target, names, flags):
    return fresh_stock(target, *names)


def shared_stock(target, *names):
    """A clone of the one CLIP for these files under ComfyUI's present flags. The files must never change."""
    from comfy.cli_args import args

    return _kept_stock(target, names, repr(args)).clone()
