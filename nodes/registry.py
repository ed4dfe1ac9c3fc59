"""The node ids, which users' workflows store: they never change."""

from typing import Any

from ..host.console import escape_missing_letters
from ..host.ui import routes
from ..notices import guarded, log
from .compare import TriptychCompare
from .hosted import TriptychLoadCLIP
from .loaders import TriptychLoadClipG, TriptychLoadClipL, TriptychLoadEncoder, TriptychLoadT5XXL, TriptychSaveEncoder
from .mixing import TriptychBlendEncoders, TriptychEncoderLayer, TriptychEncoderLoRA, TriptychSplitCLIP
from .prompt_weights import TriptychPromptWeights
from .prompts import TriptychEncode, TriptychInspect
from .sliders import TriptychApplySlider, TriptychMakeSlider
from .targets import TriptychCombine, TriptychSD3

_NODES: tuple[Any, ...] = (
    TriptychLoadCLIP,
    TriptychLoadClipL,
    TriptychLoadClipG,
    TriptychLoadT5XXL,
    TriptychLoadEncoder,
    TriptychSplitCLIP,
    TriptychEncoderLoRA,
    TriptychEncoderLayer,
    TriptychBlendEncoders,
    TriptychSD3,
    TriptychCombine,
    TriptychEncode,
    TriptychInspect,
    TriptychPromptWeights,
    TriptychMakeSlider,
    TriptychApplySlider,
    TriptychSaveEncoder,
    TriptychCompare,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: node.TITLE for node in _NODES}

log.addFilter(escape_missing_letters)
routes.serve()
with guarded("hashing ComfyUI's code"):  # now, before an update can change its files
    from ..host.hosted import code  # noqa: F401
