"""What Make Slider and Apply Slider do, on an encoder or on a whole CLIP."""

from pathlib import Path
from typing import Any

from ..errors import TriptychError
from ..notices import gathering
from ..sliders import making
from ..sliders.steering import Blocks, Slider, Steering, chosen_sliders
from .actions import NO_FILE, Shown, shown
from .files import folders, saved
from .hosted import sliders as hosted
from .hosted.any_clip import check_is_clip
from .hosted.clip import HostedCLIP
from .hosted.steering import sliders_of
from .mixing import ABSENT
from .native.clip import TriptychCLIP
from .runtime import host_runtime
from .sockets import Arriving, Unavailable, optional, required
from .split.splitting import split


def _steerable(clip: Any) -> dict[str, Blocks]:
    check_is_clip(clip)
    if isinstance(clip, HostedCLIP):
        return hosted.steerable(clip)
    if isinstance(clip, TriptychCLIP) and (encoders := clip.cond_stage_model.pipeline.encoders):
        return {key: bound.encoder.blocks for key, bound in encoders.items()}
    raise TriptychError(
        "Sliders need a CLIP whose encoders Triptych runs. Load it with Triptych Load CLIP, or turn on "
        "Settings > Triptych > Run ComfyUI's text-encoder loaders with Triptych."
    )


def _probe(clip: Any) -> making.Probe:
    """Return the probe of the CLIP's largest encoder."""
    encoders = _steerable(clip)
    key = max(encoders, key=lambda key: (encoders[key].width, encoders[key].depth))
    if isinstance(clip, HostedCLIP):
        return hosted.probe_of(clip, key)
    part = clip.cond_stage_model.pipeline.encoders[key].slot.part
    return making.probe_of(required(split(clip)[part], "clip"), host_runtime())


def make_slider(encoder: Arriving, clip: Any, toward: str, away: str, name: str, overwrite: bool) -> Shown:
    if encoder is not None and clip is not None:
        raise TriptychError("This node has both an encoder and a clip. Disconnect one: a slider is for one model.")
    probe = making.probe_of(required(encoder, "encoder"), host_runtime()) if clip is None else _probe(clip)
    path = folders.new_slider(name)
    with gathering() as notices, saved.replacing(path, folders.roots(folders.SLIDERS)[0]):
        slider = making.save_slider(probe, toward, away, path, overwrite)
    saved.remember(path, Steering(slider.directions).digest, [path])
    return shown([f"Saved {path.name} in models/{folders.SLIDERS}, for {probe.name}"], slider, notices=notices)


def _encoder_for(slider: Slider, encoders: dict[str, Blocks]) -> str:
    """Return the one that the slider fits. HiDream's T5 and Llama are as wide, so then its depth must be theirs."""
    fitting = [key for key, blocks in encoders.items() if slider.fits(blocks)]
    if not fitting:
        raise slider.misfit(*encoders.values())
    exact = fitting if len(fitting) == 1 else [key for key in fitting if encoders[key].depth - 1 in slider.directions]
    if len(exact) != 1:
        names = " and ".join(encoders[key].name for key in fitting)
        raise TriptychError(f"{slider.name} fits both {names}. Use Triptych Split CLIP, and apply it to one of them.")
    return exact[0]


def _steered(clip: Any, sliders: list[tuple[Slider, float]], keep_norm: bool) -> tuple[Any, list[str]]:
    """Return a clone with these sliders, and the names of the encoders that got them."""
    encoders, names = _steerable(clip), []
    for slider, weight in sliders:
        key = _encoder_for(slider, encoders)
        names.append(encoders[key].name)
        if isinstance(clip, HostedCLIP):
            before = sliders_of(clip.patcher).get(key, Steering())
            clip = hosted.with_sliders(clip, key, before.with_sliders(slider, weight, keep_norm, None, encoders[key]))
        else:
            encoder = clip.cond_stage_model.pipeline.encoders[key].encoder
            clip = clip.with_encoder(key, encoder.steer(slider, weight, keep_norm))
    return clip, names


def _source(name: str, select: str, made: Slider | None) -> Path | Slider | None:
    """Return the slider, its file, the folder of a selection, or None for no slider."""
    if select and made is not None:
        raise TriptychError("This node has both a link to slider and a text in select. Clear one, or chain two nodes.")
    if select:
        held = folders.slider_names()
        beside = name if name in held else next(iter(held), None)
        return folders.find(folders.SLIDERS, beside).parent if beside else folders.roots(folders.SLIDERS)[0]
    return made or (None if name == NO_FILE else folders.find(folders.SLIDERS, name))


def apply_slider(
    arriving: Arriving, clip: Any, name: str, weight: float, keep_norm: bool, select: str, made: Slider | None
) -> Shown:
    encoder, select, names = optional(arriving), select.strip(), []
    if encoder is None and clip is None:
        return shown([ABSENT], None, None, notices=["Connect an encoder or a clip to this node."])
    if (source := _source(name, select, made)) is None:
        line = f"No slider: the {'encoder' if clip is None else 'CLIP'} passes through unchanged"
    else:
        if encoder is not None:
            encoder, names = encoder.steer(source, weight, keep_norm, select or None), [encoder.name]
        if clip is not None:
            widths = [blocks.width for blocks in _steerable(clip).values()]
            clip, more = _steered(clip, chosen_sliders(source, weight, select or None, *widths), keep_norm)
            names += more
        line = f"{select or source.name} x {weight:g}, on {' and '.join(dict.fromkeys(names))}"
    no_encoder = Unavailable("Apply Slider has only a clip connected. Use its clip output, or connect an encoder.")
    return shown([line], encoder or no_encoder, clip)
