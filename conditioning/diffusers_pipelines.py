"""What diffusers' pipelines take for each target, and which of them cannot be served."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import TriptychError, quoted


@dataclass(frozen=True)
class Interface:
    """What one target's pipelines take."""

    denoisers: tuple[str, ...]  # their classes
    width: str  # the entry of the denoiser's config that is the width of a row
    mask: str | None = None  # the argument for the attention mask
    float_mask: bool = False  # whether its own encode_prompt gives one, which attention then adds to the scores
    as_list: bool = False  # of unpadded prompts, in place of a batch
    layers: int | None = None  # how many hidden states a row holds, where these have an axis of their own
    needs_negative: bool = True  # or a negative prompt turns guidance on
    unguided_if: str | None = None  # the entry of the pipeline's config that says it needs none after all
    reads: int | None = None  # rows, unless the call says otherwise
    settings: Mapping[str, object] = field(default_factory=dict)  # what the pipeline's config must say

    @property
    def takes_any_length(self) -> bool:
        return self.mask is not None or self.as_list


_UNET = Interface(("UNet2DConditionModel", "UNetMotionModel", "UNetControlNetXSModel"), "cross_attention_dim")
_WANS = ("Wan", "WanVACE", "WanAnimate", "ChronoEdit", "SkyReelsV2", "AnyFlow", "AnyFlowFAR")
INTERFACES = {
    "sd15": _UNET,
    "sdxl": _UNET,
    "sdxl_refiner": _UNET,
    "sd3": Interface(("SD3Transformer2DModel",), "joint_attention_dim"),
    "flux": Interface(("FluxTransformer2DModel",), "joint_attention_dim", needs_negative=False),
    "chroma": Interface(("ChromaTransformer2DModel",), "joint_attention_dim", "prompt_attention_mask", float_mask=True),
    "mochi": Interface(
        ("MochiTransformer3DModel",),
        "text_embed_dim",
        "prompt_attention_mask",
        settings={"force_zeros_for_empty_prompt": False},
    ),
    "wan": Interface(tuple(f"{name}Transformer3DModel" for name in _WANS), "text_dim"),
    "qwen_image": Interface(
        ("QwenImageTransformer2DModel",), "joint_attention_dim", "prompt_embeds_mask", needs_negative=False, reads=512
    ),
    "z_image": Interface(("ZImageTransformer2DModel",), "cap_feat_dim", as_list=True),
    "flux2_klein": Interface(("Flux2Transformer2DModel",), "joint_attention_dim", unguided_if="is_distilled"),
    "krea2": Interface(
        ("Krea2Transformer2DModel",),
        "text_hidden_dim",
        "prompt_embeds_mask",
        layers=12,
        settings={"text_encoder_select_layers": tuple(range(2, 36, 3))},
    ),
}

_SEES_A_PICTURE = "gives its text encoder the picture too, and Triptych's encoders read only text"
# Pipelines whose denoiser fits a target although their embeddings are made otherwise, by the start of their names.
_REFUSED = {
    ("QwenImageEdit", "BlipDiffusion"): _SEES_A_PICTURE,
    ("ZImageOmni", "VisualCloze"): "builds its prompt around its input pictures",
    ("AltDiffusion", "Kolors", "IF", "AudioLDM", "MusicLDM", "Flux2Pipeline"): "has another text encoder",
    ("StableDiffusionLatentUpscale",): "takes another output of its text encoder",
}


def _class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def _parameters(pipe: object, method: str) -> set[str]:
    """Return the names of a method's parameters, also in base classes, to which a subclass may pass **kwargs."""
    functions = [vars(kind)[method] for kind in type(pipe).__mro__ if method in vars(kind)]
    return {name for function in functions if callable(function) for name in inspect.signature(function).parameters}


def arguments_of(pipe: Any) -> set[str]:
    """Return the names of the arguments with which the pipeline can be called."""
    is_modular = "ModularPipeline" in _class_names(pipe)
    return set(pipe.blocks.input_names) if is_modular else _parameters(pipe, "__call__")


def _refusal(pipe: Any, interface: Interface) -> str | None:
    for starts, reason in _REFUSED.items():
        if any(name.startswith(starts) for name in _class_names(pipe)):
            return reason
    if _parameters(pipe, "encode_prompt") & {"image", "images"}:
        return _SEES_A_PICTURE
    if "prompt_embeds" not in arguments_of(pipe):
        return "takes no prompt_embeds"
    for name, wanted in interface.settings.items():
        if (found := pipe.config.get(name, wanted)) != wanted:
            return f"has {name} set to {found}, and Triptych encodes for {wanted}"
    return None


def checked_denoiser(pipe: Any, target: str) -> Any:
    """Return the pipeline's denoiser, or raise if the target's result is not what this pipeline needs."""
    if target not in INTERFACES:
        raise TriptychError(f"for_diffusers serves {', '.join(INTERFACES)}, not {target}.")
    models = (getattr(pipe, name, None) for name in ("unet", "transformer", "transformer_2"))
    model = next((model for model in models if isinstance(model, torch.nn.Module)), None)
    if model is None:
        raise TriptychError(f"for_diffusers takes a diffusers pipeline with its denoiser first, not {quoted(pipe)}.")
    model, interface = getattr(model, "_orig_mod", model), INTERFACES[target]  # the first under torch.compile
    if set(interface.denoisers).isdisjoint(_class_names(model)):
        raise TriptychError(
            f"The target {target} is for a {interface.denoisers[0]}, but this {type(pipe).__name__} has a "
            f"{type(model).__name__}. Combine the encoders for its own target."
        )
    if reason := _refusal(pipe, interface):
        raise TriptychError(
            f"This {type(pipe).__name__} {reason}. Load it with its own text encoder, and give it the prompt as text."
        )
    return model
