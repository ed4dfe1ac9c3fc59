"""Which files fit which loader, and what to say when a file or a socket is the wrong one. Only headers are read."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from ...configs.known_models import KNOWN, USUAL_FILES, model_name
from ...configs.recipes import targets_for
from ...encoders.architecture import Architecture
from ...encoders.encoder import Encoder, load
from ...encoders.loading.candidates import candidates, open_bundles
from ...errors import TriptychError, first_few
from . import folders, index

LOADERS = {"CLIP-L": "clip_l", "CLIP-G": "clip_g", "T5-XXL": "t5"}  # the models that have a node, each with its part


def _architectures_in(path: Path) -> list[Architecture]:
    return [candidate.measured for bundle in open_bundles(path) for candidate in candidates(bundle)]


def _fitting_files(model: str, names: list[str]) -> Iterator[str]:
    for name in index.likeliest(names, USUAL_FILES[model]):
        if any(map(KNOWN[model].admits, index.contents(name, _architectures_in))):
            yield name


def first_choice(model: str | None, names: list[str]) -> str | None:
    """Return the file that a new loader starts on. With no model, that is the first file that holds one encoder."""
    if model is not None:
        return next(_fitting_files(model, names), None)
    opened = names[: index.MOST_FILES_OPENED]
    return next((name for name in opened if len(index.contents(name, _architectures_in)) == 1), None)


def _other_loader(architecture: Architecture) -> str:
    for model in LOADERS:
        if KNOWN[model].admits(architecture):
            return f"the Triptych Load {model} node"
    targets = [target for target in targets_for(architecture) if target != "raw"]
    return "the Triptych Load Encoder node" + (f" (it is for {first_few(targets)})" if targets else "")


def _check_file_fits(path: Path, model: str) -> None:
    """Refuse a file that holds only other encoders. Any other fault is for the loading itself to name."""
    held = index.header_of(path, _architectures_in)
    if not held or any(map(KNOWN[model].admits, held)):
        return
    if fitting := list(islice(_fitting_files(model, folders.encoder_names()), 3)):
        advice = f"Choose {' or '.join(fitting)} here"
    else:
        advice = f"Put a {model} file, such as {USUAL_FILES[model]}, in models/text_encoders and choose it here"
    raise TriptychError(
        f"{advice}, or open this file with {_other_loader(held[0])}. {path.name} holds "
        f"{first_few(map(model_name, held))}, not {model}."
    )


def load_fitting(path: Path, model: str, device: str, precision: str) -> Encoder:
    try:
        encoder = load(path, LOADERS[model], device=device, precision=precision)
    except TriptychError:
        _check_file_fits(path, model)
        raise
    if not KNOWN[model].admits(encoder.architecture):
        _check_file_fits(path, model)
    return encoder


def check_sockets(connected: Mapping[str, Encoder], sockets: Mapping[str, str]) -> None:
    """Raise if an encoder is on the wrong socket. `sockets` gives the node's name for each part's socket."""
    for socket, encoder in connected.items():
        right = sockets.get(encoder.architecture.part)
        if right != socket:
            advice = f"Connect the encoder to {right}" if right else "Use the Triptych Combine node for this encoder"
            raise TriptychError(
                f"{advice}. {socket} is connected to {encoder.name} ({encoder.checkpoint.bundle.label})."
            )
