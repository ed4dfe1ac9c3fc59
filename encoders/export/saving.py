"""Save an encoder in another container or dtype."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...atomic import staging
from ...engine.runtime import Runtime
from ...errors import TriptychError, check_choice, first_few, quoted
from ...notices import notify
from ...tokenizers import gguf_vocabulary
from ...weights.containers import gguf_file, msgpack_file, safetensors_file
from ...weights.containers.contents import PendingTensor
from ..architecture import Architecture
from ..checkpoint import EMBEDDED_CONFIG, Checkpoint
from ..gguf import metadata as gguf_metadata
from ..models import config_json
from ..models.layouts import written_rules
from . import destination as place
from .conversion import BLOCK_TYPES, PLAIN, Converter, constant

if TYPE_CHECKING:
    from ..encoder import Encoder

_LAYER = "triptych_layer"  # metadata or, in msgpack, a tensor of bytes
_WRITERS = {"safetensors": safetensors_file.write, "gguf": gguf_file.write, "msgpack": msgpack_file.write}
DTYPES_BY_CONTAINER = {
    "safetensors": ("auto", *PLAIN, "fp8_scaled"),
    "gguf": ("auto", *PLAIN, *BLOCK_TYPES),
    "msgpack": ("auto", *PLAIN),
}
_GGUF_SPELLINGS = {"f32": "fp32", "f16": "fp16"}
_ONLY_BY_LLAMA_CPP = re.compile(r"q[2-6]_k(_[sml])?|iq[1-4]_[a-z]{1,3}")
_OUTPUT_LAYERS = ("lm_head.weight", "output.weight")


def parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([kmg]?)(i?)b?", text.strip().lower())
    if size is None or float(size[1]) == 0:
        raise TriptychError(f"{quoted(text)} is not a size. Write it like 2GB or 500MB.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmg".index(size[2] or " "))


def _chosen_dtype(dtype: str, container: str) -> str:
    name = str(dtype).lower()
    name = _GGUF_SPELLINGS.get(name, name)
    if container == "gguf" and _ONLY_BY_LLAMA_CPP.fullmatch(name):
        raise TriptychError(
            f"Only llama.cpp can make {name.upper()}. Convert to an fp16 GGUF first, then run: "
            f"llama-quantize FP16.gguf NEW.gguf {name.upper()}"
        )
    check_choice(f"dtype for {container}", name, DTYPES_BY_CONTAINER[container])
    return "q8_0" if container == "gguf" and name == "auto" else name


def _needs_config(architecture: Architecture) -> bool:
    """Whether the shapes alone would be read as some other model."""
    if architecture.family.stated_flags((), config_json.to_config(architecture)):
        return True
    shapes_show_heads = any("heads" in parameter.dims for parameter in architecture.family.parameters)
    bare = replace(architecture, heads=architecture.heads if shapes_show_heads else 0, head_size=0)
    try:
        return config_json.settle(bare, {}, "") != architecture
    except TriptychError:
        return True


def saved_layer(checkpoint: Checkpoint) -> int | None:
    """Return the layer that the encoder had when this file was saved, if it had one."""
    text = checkpoint.bundle.metadata.get(_LAYER) or checkpoint.bundle.embedded(_LAYER)
    try:
        return None if text is None else int(text)
    except (ValueError, TypeError) as error:
        raise TriptychError(f"{checkpoint.bundle.label} is damaged: its layer cannot be read.") from error


def _contents(
    converter: Converter, config: str, vocabulary: Mapping[str, Any], layer: int | None
) -> tuple[list[PendingTensor], dict[str, Any]]:
    """The tensors and the metadata."""
    architecture = converter.checkpoint.architecture
    rules = written_rules(architecture, converter.container)
    tensors = [tensor for name in architecture.parameters for tensor in converter.convert(rules[name])]
    metadata = {EMBEDDED_CONFIG: config} if layer is None else {EMBEDDED_CONFIG: config, _LAYER: str(layer)}
    if converter.container == "gguf":
        if (factors := gguf_metadata.rope_tensor(architecture)) is not None:
            tensors.append(constant(gguf_metadata.ROPE_TENSOR, "F32", factors.shape, factors.tobytes()))
        tokens = gguf_vocabulary.filled(vocabulary, architecture.vocab)
        return tensors, {**gguf_metadata.to_gguf(architecture, converter.dtype), **metadata, **tokens}
    blobs = dict(vocabulary)
    if converter.container == "msgpack" and _needs_config(architecture):
        blobs[EMBEDDED_CONFIG] = config.encode()
    if converter.container == "msgpack" and layer is not None:
        blobs[_LAYER] = str(layer).encode()
    tensors += [constant(name, "U8", (len(data),), data) for name, data in blobs.items()]
    if converter.dtype == "fp8_scaled":  # the marker, which ComfyUI 0.3.64 takes only if it is empty
        tensors.append(constant("scaled_fp8", "F8_E4M3", (0,), b""))
    return tensors, metadata


def _caveats(converter: Converter, destination: Path) -> Iterator[str]:
    checkpoint, dtype = converter.checkpoint, converter.dtype
    family = checkpoint.architecture.family
    if dtype == "fp8_scaled" and not family.stock_applies_scales:
        yield "ComfyUI's own loaders ignore the scales of a CLIP, so this one is saved as fp8 with scales of 1."
    elif dtype == "fp8_scaled" and place.config_path(destination):
        yield "Scaled fp8 is for ComfyUI: transformers would ignore its scales. For transformers, choose bf16."
    if converter.misfits:
        yield (
            f"The rows of {first_few(converter.misfits)} do not divide into the blocks of {dtype.upper()}, "
            "so they are kept in a larger type."
        )
    if converter.container == "gguf":
        yield from gguf_metadata.caveats(checkpoint.architecture)
        if family.causal and any(key in checkpoint.bundle.tensors for key in _OUTPUT_LAYERS):
            yield "An encoder has no output layer, so in llama.cpp the new file can embed text but not write any."


def _counted(tensors: list[PendingTensor], progress: Callable[[int, int], None]) -> list[PendingTensor]:
    total, done = sum(tensor.size for tensor in tensors), 0

    def counted(tensor: PendingTensor) -> PendingTensor:
        def pieces() -> Iterator[bytes]:
            nonlocal done
            for piece in tensor.pieces():
                yield piece
                done += len(piece)
                progress(done, total)

        return replace(tensor, pieces=pieces)

    return [counted(tensor) for tensor in tensors]


def _gguf_shard_metadata(metadata: dict[str, Any], number: int, shards: place.Shards) -> dict[str, Any]:
    kept = metadata if number == 0 else {"general.architecture": metadata["general.architecture"]}
    return {
        **kept,
        "split.no": np.uint16(number),
        "split.count": np.uint16(len(shards)),
        "split.tensors.count": np.int32(sum(map(len, shards.values()))),
    }


def save(
    encoder: "Encoder",
    destination: Path,
    dtype: str,
    shard_size: int | None,
    overwrite: bool,
    vocabulary: Mapping[str, Any],
    progress: Callable[[int, int], None],
) -> list[Path]:
    """Write the files, and return them. `vocabulary` holds tensors of bytes by name, or GGUF's metadata."""
    checkpoint, container = encoder.checkpoint, destination.suffix.lower().removeprefix(".")
    check_choice("file extension", container, _WRITERS)
    dtype = _chosen_dtype(dtype, container)
    config = json.dumps(config_json.to_config(checkpoint.architecture))
    with staging(destination) as stage, checkpoint.bundle.files() as files:
        converter = Converter(checkpoint, files, container, dtype, encoder.patches(Runtime()))
        tensors, metadata = _contents(converter, config, vocabulary, encoder.layer)
        shards = place.split(destination, _counted(tensors, progress), shard_size)
        texts, outdated = {}, []
        if len(shards) > 1 and container != "gguf":
            texts[place.index_path(destination)] = place.index_text(shards, "/" if container == "msgpack" else ".")
        beside = place.config_path(destination)
        if beside and not place.config_can_stay(beside, config, checkpoint):
            outdated = [beside] if os.path.lexists(beside) else []
            if dtype != "fp8_scaled":  # with no config.json, transformers refuses what it would misread
                texts[beside] = config

        def replaced() -> list[Path]:
            paths = [*place.earlier_files(destination), *outdated]
            place.check_replaceable(paths, [source.checkpoint for source in encoder.sources], overwrite)
            return paths

        replaced()
        place.check_room(destination, sum(tensor.size for tensor in tensors))
        for number, (path, shard) in enumerate(shards.items()):
            in_gguf_set = container == "gguf" and len(shards) > 1
            own = _gguf_shard_metadata(metadata, number, shards) if in_gguf_set else metadata
            _WRITERS[container](stage.add(path), shard, own)
        for path, text in texts.items():
            stage.add(path).write_text(text, encoding="utf-8")
        stage.commit(replaced())  # looked at again, since minutes may have passed
    notify(*_caveats(converter, destination))
    if encoder.layer is not None:
        notify(
            "Set the layer again after any loader but Triptych's loaders of one encoder. The file keeps every block, "
            f"with a note of layer {encoder.layer} that only those follow."
        )
    return [*shards, *texts]
