"""What each node does. Every function returns ComfyUI's {"ui": ..., "result": ...}."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..conditioning import slots
from ..encoders.compare.measuring import compare, conversion_cost
from ..encoders.compare.report import percent
from ..encoders.encoder import Encoder, load
from ..encoders.loading.vocabularies import vocabulary_identity
from ..errors import TriptychError, check_choice
from ..model_management import dtype_name
from ..notices import gathering
from .files import fitting, folders, saved
from .runtime import host_runtime, progress
from .sockets import Arriving, required
from .ui import messages

Shown = dict[str, Any]
NO_FILE = "none"
FORMATS = {
    "safetensors, same precision": (".safetensors", "auto"),
    "safetensors fp32": (".safetensors", "fp32"),
    "safetensors bf16": (".safetensors", "bf16"),
    "safetensors fp16": (".safetensors", "fp16"),
    "safetensors scaled fp8": (".safetensors", "fp8_scaled"),
    "GGUF Q8_0": (".gguf", "q8_0"),
    "Flax msgpack": (".msgpack", "auto"),
    **{f"GGUF {kind}": (".gguf", kind) for kind in ("F16", "BF16", "Q5_1", "Q5_0", "Q4_1", "Q4_0")},
}


def as_text(lines: list[str], notices: list[str]) -> str:
    return "\n".join([*lines, *(f"Notice: {notice}" for notice in notices)])


def shown(lines: Iterable[str], *result: object, notices: Iterable[str] = ()) -> Shown:
    """Show the lines and notices on the node. The same text goes into the history, for those who use the API."""
    lines, notices = list(lines), list(notices)
    messages.show_report(lines)
    messages.show_on_node(notices)
    return {"ui": {"text": [as_text(lines, notices)]}, "result": result}


def or_changed(identity: Callable[[], object]) -> object:
    """Return the identity as text for IS_CHANGED, or NaN if it fails, so that the node runs and shows the error."""
    try:
        with gathering(logged=False):
            return str(identity())
    except TriptychError:
        return float("nan")


def _opened(name: str, part: str | None, model: str | None, device: str = "auto", precision: str = "auto") -> Encoder:
    path = folders.find_encoder(name)
    if model is None:
        encoder = load(path, None if part == "auto" else part, device=device, precision=precision)
    else:
        encoder = fitting.load_fitting(path, model, device, precision)
    return replace(encoder, host_vocabularies=folders.vocabularies())


def _identity(encoder: Encoder) -> tuple[object, ...]:
    vocabulary = vocabulary_identity(encoder.checkpoint, encoder.tokenizer, encoder.host_vocabularies)
    edits = encoder.patches(host_runtime())
    return encoder.checkpoint.identity, encoder.architecture, vocabulary, edits and edits.digest, encoder.layer


def encoder_identity(name: str | None, part: str | None, model: str | None) -> object:
    """IS_CHANGED for a loader. A linked input arrives as None."""
    return or_changed(lambda: _identity(_opened(name or "", part, model)))


def load_encoder(name: str, device: str, precision: str, part: str | None, model: str | None) -> Shown:
    with gathering() as notices:
        encoder = _opened(name, part, model, device, precision)
    chosen, numerics = encoder.resolve(host_runtime())
    lines = [
        ", ".join(
            [encoder.name, f"{encoder.architecture.depth} blocks", encoder.checkpoint.stored_as, *encoder.changes]
        ),
        f"Runs on {chosen} with {dtype_name(numerics.compute)} products",
    ]
    return shown(lines, encoder, notices=notices)


def template_text(template: str) -> str | None:
    return slots.resolve_template(template, folders.templates()) if template.strip() else None


def combine_identity(template: str | None) -> object:
    """Return a fingerprint of the embeddings and the template's file. A linked template arrives as None."""
    return folders.embeddings_identity(), template_text(template or "")


def made_slider_identity(name: str | None) -> object:
    return or_changed(lambda: saved.losses(None if name is None else folders.new_slider(name)))


def slider_identity(is_linked: bool) -> object:
    """IS_CHANGED for Apply Slider: all slider files, since a selection may mean any. Make Slider watches its own."""
    return "" if is_linked else folders.contents_identity(folders.SLIDERS)


def _destination(name: str, file_format: str) -> Path:
    check_choice("format", file_format, FORMATS)
    return folders.new_encoder(name, FORMATS[file_format][0])


def saved_encoder_identity(name: str | None, file_format: str | None) -> object:
    def identity() -> int:
        if name is None or file_format is None:
            return saved.losses(None)
        folders.check_name_is_free(destination := _destination(name, file_format))
        return saved.losses(destination)

    return or_changed(identity)


def save_encoder(arriving: Arriving, name: str, file_format: str, shard_gb: float, overwrite: bool) -> Shown:
    encoder, destination = required(arriving, "encoder"), _destination(name, file_format)
    folders.check_name_is_free(destination)

    def save(path: Path) -> list[Path]:
        return encoder.save(path, FORMATS[file_format][1], int(shard_gb * 1e9), overwrite, progress())

    with gathering() as notices, saved.replacing(destination, folders.saved_encoders()):
        must_compare = not overwrite and folders.saved_as(destination)
        paths = saved.save_unless_different(destination, save) if must_compare else save(destination)
    saved.remember(destination, (_identity(encoder), file_format, shard_gb), paths)
    lines = [f"Saved {path.name} in output/clip" for path in paths]
    return shown([*lines, conversion_cost(encoder, paths, host_runtime())], notices=notices)


def compare_encoders(reference: Arriving, other: Arriving, prompts: str) -> Shown:
    texts = [line for line in prompts.splitlines() if line.strip()]
    with gathering() as notices:
        comparison = compare(required(reference, "reference"), required(other, "other"), texts or None, host_runtime())
    if any(comparison.blocks):
        bars = [{"value": error, "label": f"Block {n}: {percent(error)}"} for n, error in enumerate(comparison.blocks)]
        messages.show_chart(f"Error after each block, up to {percent(max(comparison.blocks))}", bars)
    return shown(comparison.lines(), str(comparison), notices=notices)
