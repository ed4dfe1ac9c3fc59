"""Triptych Load CLIP beside stock's loader, on the same thin files. Runs inside ComfyUI."""

from contextlib import contextmanager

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


def load(type, *names, **options):
    files = dict(zip(("clip_name", "clip_name2", "clip_name3", "clip_name4"), names, strict=False))
    return run("TriptychLoadCLIP", type=type, **files, **options)[0]


def restart():
    """Only the disk cache is left."""
    from triptych.engine.cache import CACHE

    CACHE.forget()
