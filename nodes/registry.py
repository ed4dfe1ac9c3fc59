"""The node ids, which users' workflows store: they never change."""

from contextlib import suppress
from typing import Any

from ..host import routes
from ..host.doctor import serve_doctor
from ..host.hosted import switch
from ..host.memory import follow_free_memory
from .compare import TriptychCompare
from .hosted import TriptychLoadCLIP
from .loaders import TriptychLoadClipG, TriptychLoadClipL, TriptychLoadEncoder, TriptychLoadT5XXL, TriptychSaveEncoder
from .prompts import TriptychEncode, TriptychInspect
from .sliders import TriptychApplySlider, TriptychMakeSlider
from .targets import TriptychCombine, TriptychSD3

_NODES: tuple[Any, ...] = (
    TriptychLoadCLIP,
    TriptychLoadClipL,
    TriptychLoadClipG,
    TriptychLoadT5XXL,
    TriptychLoadEncoder,
    TriptychSD3,
    TriptychCombine,
    TriptychEncode,
    TriptychInspect,
    TriptychMakeSlider,
    TriptychApplySlider,
    TriptychSaveEncoder,
    TriptychCompare,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: node.TITLE for node in _NODES}

routes.serve()
serve_doctor()
follow_free_memory()
switch.install()
with suppress(Exception):  # now, before an update can change ComfyUI's files; a loader reports any failure
    from ..host.hosted import code  # noqa: F401
