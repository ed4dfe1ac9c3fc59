"""Triptych Load CLIP beside stock's loader, on the same thin files. Runs inside ComfyUI."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import hosted_kinds
from comfy_host import run
from support.stock import mapped_weights


@contextmanager
def thin(name):
    """Gives the kind and its files' names."""
    kind = hosted_kinds.KINDS[name]
    with hosted_kinds.thin(kind) as names:
        yield kind, names


def stock(kind, names):
    with mapped_weights():
        return hosted_kinds.stock(kind, names)


@contextmanager
def pair(name, weights="streamed"):
    """(ours, stock's)"""
    with thin(name) as (kind, names):
        yield hosted_kinds.ours(kind, names, weights), stock(kind, names)


@contextmanager
def switch_on():
    """As from the moment that a graph is submitted with the switch on."""
    from triptych.host.hosted import switch

    try:
        with mock.patch.dict(os.environ, TRIPTYCH_REPLACE_LOADERS="1"):
            switch.on_prompt({})
            yield
    finally:
        with mock.patch.dict(os.environ, TRIPTYCH_REPLACE_GGUF_LOADERS="0"):
            switch.on_prompt({})


def switched(kind, names):
    """What stock's loader node gives with the switch on."""
    hosted_kinds.add_loader(kind)
    with switch_on():
        return hosted_kinds.stock(kind, names)


@contextmanager
def logged():
    """Gives the list of the notices that are logged inside."""
    from triptych.notices import log

    notices = []
    with mock.patch.object(log, "warning", lambda pattern, *texts, **_: notices.append(pattern % texts)):
        yield notices


def load(type, *names, **options):
    files = dict(zip(("clip_name", "clip_name2", "clip_name3", "clip_name4"), names, strict=False))
    return run("TriptychLoadCLIP", type=type, **files, **options)[0]


def restart():
    """Only the disk cache is left."""
    from triptych.engine.cache import CACHE

    CACHE.forget()


@contextmanager
def simulated_gpu(free):
    """A device that computes like the CPU, with free[0] bytes. Gives the mock of ComfyUI's loading."""
    import comfy.model_management as management

    device = torch.device("cpu", 1)
    management.unload_all_models()
    with ExitStack() as patches:
        for name, value in (("text_encoder_device", device), ("get_torch_device", device)):
            patches.enter_context(mock.patch.object(management, name, return_value=value))

        def free_memory(dev=None, torch_free_too=False):
            return (free[0], 0) if torch_free_too else free[0]

        patches.enter_context(mock.patch.object(management, "get_free_memory", free_memory))
        yield patches.enter_context(mock.patch.object(management, "free_memory", wraps=management.free_memory))
        management.unload_all_models()


def lenient():
    """As for users, a fallback works around any error inside. Elsewhere in the tests, such an error is raised."""
    return mock.patch.dict(os.environ, TRIPTYCH_STRICT="0")
