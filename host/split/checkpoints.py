"""One encoder of stock's model, opened as our own loaders open a file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import folder_paths

from ...encoders.checkpoint import EMBEDDED_CONFIG, Checkpoint
from ...encoders.loading.candidates import Candidate
from ...encoders.loading.discovery import discover, measure
from ...engine.hashing import tensor_bytes
from ...errors import TriptychError
from ...weights.bundle import Bundle
from ...weights.tensors import TensorRef
from ...weights.weight import Weight
from ..clip.protocols import Clip
from ..hosted.clip import HostedCLIP
from ..hosted.prompts import tokenizer_of
from .held import HeldStamp, held_weights

_NO_FORWARD_PASS = "Triptych has no forward pass of its own for this kind of model"
_SETTINGS = ("num_attention_heads", "head_dim", "rope_theta", "rms_norm_eps")  # of a decoder


@dataclass(frozen=True, eq=False)
class _Presented(Bundle):
    """Weights under stock's names, as if they had a file to themselves."""

    name: str
    weights: Mapping[str, Weight]
    sources: tuple[Any, ...]  # the stamps of their real files, or a HeldStamp
    source_format: str
    small_files: Mapping[str, bytes]

    @cached_property
    def label(self) -> str:
        return self.name

    @property
    def path(self) -> Path:
        """A place where no other model's settings or vocabulary lie."""
        return Path(folder_paths.get_temp_directory(), "split", "encoder")

    @property
    def stamps(self) -> tuple[Any, ...]:
        return self.sources

    @property
    def container_format(self) -> str:
        return self.source_format

    @cached_property
    def tensors(self) -> dict[str, TensorRef]:
        return {name: weight.stored for name, weight in self.weights.items()}

    def weight(self, key: str) -> Weight:
        return self.weights[key]

    def embedded(self, key: str) -> bytes | None:
        return self.small_files.get(key)


def _small_files(clip: Clip, name: str) -> dict[str, bytes]:
    """Return the vocabulary and the settings that stock's model has, as a file would hold them."""
    files, vocabulary = {}, getattr(tokenizer_of(clip.tokenizer, name), "tokenizer", None)
    if vocabulary is not None and hasattr(vocabulary, "serialize_model"):
        files["spiece_model"] = bytes(tensor_bytes(vocabulary.serialize_model()))
    decoder = getattr(getattr(clip.cond_stage_model, name).transformer, "model", None)
    if (config := getattr(decoder, "config", None)) is not None:
        is_unusual = getattr(config, "rope_scale", None) or getattr(config, "sliding_attention", None)
        if is_unusual or not getattr(config, "final_norm", True):
            raise TriptychError(_NO_FORWARD_PASS)
        files[EMBEDDED_CONFIG] = json.dumps({key: getattr(config, key, None) for key in _SETTINGS}).encode()
    return files


def _presented(clip: Clip, name: str, title: str) -> _Presented:
    encoder, prefix = getattr(clip.cond_stage_model, name), f"{name}.transformer."
    if not isinstance(clip, HostedCLIP):
        if not type(getattr(encoder, "transformer", None)).__module__.startswith("comfy."):
            raise TriptychError(_NO_FORWARD_PASS)
        weights = held_weights(clip, name)
        stamp = HeldStamp(clip.patcher, [prefix + key for key in weights])
        return _Presented((), f"{title} of ComfyUI's CLIP", weights, (stamp,), "memory", _small_files(clip, name))
    origins = {key: one for key, one in clip.patcher.hosted.skeleton.origins.items() if key.startswith(prefix)}
    if not origins:
        raise TriptychError("none of the CLIP's files holds it")
    weights, file = (
        {key.removeprefix(prefix): one.weight for key, one in origins.items()},
        next(iter(origins.values())).file,
    )
    for key, weight in weights.items():
        weight.check(file.label, key)
    stamps = tuple(stamp for bundle in file.bundles for stamp in bundle.stamps)
    return _Presented((), file.label, weights, stamps, file.bundles[0].container_format, _small_files(clip, name))


def checkpoint_of(clip: Clip, name: str, title: str) -> Checkpoint:
    """Return the encoder that is this module of a hosted CLIP or of stock's, with no patches."""
    bundle = _presented(clip, name, title)
    for found in discover(bundle):
        # As they are: `discover` would undo the cut of a checkpoint's fused attention.
        found.weights = {own: bundle.weights[rule.key] for own, rule in found.rules.items()}
        if (candidate := Candidate(bundle, found, measure(found), f"{name} of a CLIP")).has_forward_pass:
            return candidate.open()
    raise TriptychError(_NO_FORWARD_PASS)
