"""Which files fit which loader, and what to say when a file or a socket is the wrong one. Only headers are read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from ..configs.known_models import KNOWN, model_name
from ..configs.recipes import targets_for
from ..encoders.architecture import Architecture
from ..encoders.encoder import Encoder, load
from ..encoders.loading.candidates import candidates, open_bundles
from ..errors import TriptychError, first_few
from ..notices import gathering
from ..walking import file_times
from . import folders

MAX_FILES_OPENED = 32  # for one search


@dataclass(frozen=True)
class Loader:
    part: str
    usual_file: str
    hint: str  # names that match are opened first; only a file's content decides


LOADERS = {
    "CLIP-L": Loader("clip_l", "clip_l.safetensors", r"clip.?l|vit.?l"),
    "CLIP-G": Loader("clip_g", "clip_g.safetensors", r"clip.?g|bigg"),
    "T5-XXL": Loader("t5", "t5xxl_fp16.safetensors", r"(?<!m)t5.*xxl"),
}


def _held(path: Path) -> list[Architecture]:
    """The encoders in a file, and none for one that cannot be read."""
    try:
        with gathering(logged=False):
            return [candidate.measured for bundle in open_bundles(path) for candidate in candidates(bundle)]
    except Exception:  # one odd file in the folder must not keep the loaders off the page
        return []


@lru_cache(maxsize=256)
def _remembered(path: Path, times: object) -> list[Architecture]:
    """`times` only makes a changed file a new key."""
    return _held(path)


def _encoders_in(name: str) -> list[Architecture]:
    try:
        path = folders.find_encoder(name)
    except TriptychError:  # a link to nothing
        return []
    return _remembered(path, file_times(path))


def _fitting_files(model: str, names: list[str]) -> Iterator[str]:
    ranked = sorted(names, key=lambda name: re.search(LOADERS[model].hint, name, re.IGNORECASE) is None)
    return (name for name in ranked[:MAX_FILES_OPENED] if any(map(KNOWN[model].admits, _encoders_in(name))))


def first_choice(model: str | None, names: list[str]) -> str | None:
    """The file that a new loader starts on. The loader for any family starts on the first that holds one encoder."""
    if model is not None:
        return next(_fitting_files(model, names), None)
    return next((name for name in names[:MAX_FILES_OPENED] if len(_encoders_in(name)) == 1), None)


def _other_loader(architecture: Architecture) -> str:
    for model in LOADERS:
        if KNOWN[model].admits(architecture):
            return f"the Triptych Load {model} node"
    targets = [target for target in targets_for(architecture) if target != "raw"]
    return "the Triptych Load Encoder node" + (f" (it is for {first_few(targets)})" if targets else "")


def _check_file_fits(path: Path, model: str) -> None:
    """Refuse a file that holds only other encoders. Any other fault is for the loading itself to name."""
    held = _held(path)
    if not held or any(map(KNOWN[model].admits, held)):
        return
    if fitting := list(islice(_fitting_files(model, folders.encoder_names()), 3)):
        advice = f"Choose {' or '.join(fitting)} here"
    else:
        advice = f"Put a {model} file, such as {LOADERS[model].usual_file}, in models/text_encoders and choose it here"
    raise TriptychError(
        f"{path.name} holds {first_few(map(model_name, held))}, not {model}. "
        f"{advice}, or open this file with {_other_loader(held[0])}."
    )


def load_fitting(path: Path, model: str, device: str, precision: str) -> Encoder:
    try:
        encoder = load(path, LOADERS[model].part, device=device, precision=precision)
    except TriptychError:
        _check_file_fits(path, model)
        raise
    if not KNOWN[model].admits(encoder.architecture):
        _check_file_fits(path, model)
    return encoder


def check_sockets(connected: Mapping[str, Encoder], sockets: Mapping[str, str]) -> None:
    """`connected` goes by the node's own socket names, and `sockets` gives that name for each part."""
    for socket, encoder in connected.items():
        right = sockets.get(encoder.architecture.part)
        if right != socket:
            advice = f"Connect it to {right}" if right else "Use the Triptych Combine node for it"
            raise TriptychError(
                f"{socket} is connected to {encoder.name} ({encoder.checkpoint.bundle.label}). {advice}."
            )
