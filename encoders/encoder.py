"""The Encoder handle, and `load`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..configs.known_models import model_name
from ..configs.recipes import PART_CHOICES
from ..engine.linear import Patches, Weights
from ..engine.runner import Runner
from ..engine.runtime import Runtime
from ..errors import TriptychError, check_choice, finite, missing_package, quoted
from ..model_management import PRECISIONS, Numerics, negotiate, pick_device
from ..notices import notify
from ..sliders.steering import Blocks, Slider, Steering
from ..tokenizers import formats
from ..tokenizers.syntax import check_prompt
from ..tokenizers.vocabulary import Vocabulary
from ..weights import hub
from .architecture import Architecture
from .batch import Outputs, OutputSpec, TokenSequence
from .blend import Blend, check_alike
from .checkpoint import Checkpoint
from .edits import Edit, Edits
from .export import saving
from .forward import forward
from .loading.candidates import open_checkpoint
from .loading.vocabularies import VocabularyCache
from .lora import read_lora

Source = str | os.PathLike[str]
MAX_ROWS = 16_384  # of one sequence, padding included


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Where an encoder's tensors are, and how to run them. It holds no weights and no open file."""

    checkpoint: Checkpoint
    runner: Runner  # copies share it, and with it any weights that are on a device
    device: str = "auto"
    precision: str = "auto"
    tokenizer: Source | None = None
    host_vocabularies: tuple[Path, ...] = ()
    steering: Steering = field(default_factory=Steering)
    edits: tuple[Edit, ...] = ()  # LoRAs and blends, in their order
    layer: int | None = None  # where its output is taken, counted from the top; None leaves that to the target
    _vocabulary: VocabularyCache = field(default_factory=VocabularyCache)  # copies share it

    def __repr__(self) -> str:
        return f"<Encoder {self.name} from {self.checkpoint.bundle.label}>"

    @property
    def architecture(self) -> Architecture:
        return self.checkpoint.architecture

    @cached_property
    def name(self) -> str:
        return model_name(self.architecture)

    @property
    def complete(self) -> Checkpoint:
        """The reading of its file that has every block. A config.json may state fewer than a target runs."""
        return self.checkpoint.for_stock or self.checkpoint

    @property
    def sources(self) -> list["Encoder"]:
        """This encoder, and all that are blended into it."""
        return [self, *(one for edit in self.edits if isinstance(edit, Blend) for one in edit.other.sources)]

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.name, self.architecture.width, self.architecture.depth)

    @property
    def changes(self) -> list[str]:
        """What was done to it since it was loaded, for reports."""
        slider, layer = ["a slider"] if self.steering else [], [] if self.layer is None else [f"layer {self.layer}"]
        return [*(edit.description for edit in self.edits), *slider, *layer]

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary.get(self.checkpoint, self.tokenizer, self.host_vocabularies)

    def tokenize(self, text: str) -> list[int]:
        """Ids with the start and end tokens, and no padding. Brackets are text."""
        check_prompt(text)
        return self.vocabulary.wrapped(text)

    def hidden_states(self, ids: Any, mask: Any = None, layer: int | None = None) -> torch.Tensor:
        """Float32 [batch, tokens, width]: the last block with the final norm, or transformers' hidden_states[layer].

        The layer is by default the one that `at_layer` chose.
        """
        depth = self.architecture.depth
        if layer is not None and (not isinstance(layer, int) or not -depth - 1 <= layer <= depth):
            raise TriptychError(f"{self.name} has layers {-depth - 1} to {depth}, not {layer}.")
        try:
            ids = torch.as_tensor(ids)
            seen = torch.ones_like(ids) if mask is None else torch.as_tensor(mask)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TriptychError("ids and mask must be numbers in rows of one length. Pad the shorter rows.") from error
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or seen.shape != ids.shape:
            raise TriptychError(
                f"ids must be whole numbers of shape [batch, tokens], and the mask of the same shape; "
                f"found {list(ids.shape)} and {list(seen.shape)}."
            )
        rows = zip(ids.long().tolist(), seen.bool().tolist(), strict=True)
        jobs = [TokenSequence(tuple(row), None if all(visible) else tuple(visible)) for row, visible in rows]
        outputs = self.run_alone(jobs, self.output_spec(layer), Runtime())
        return torch.stack([output["hidden"] for output in outputs])

    def output_spec(self, layer: int | None = None) -> OutputSpec:
        """Return where the output is taken with no target: at this layer, at its own, or else at the end."""
        depth, layer = self.architecture.depth, self.layer if layer is None else layer
        if layer is None:
            return OutputSpec(depth)
        blocks = layer % (depth + 1)
        return OutputSpec(blocks, norm=blocks == depth and self.architecture.family.last_state_is_normed)

    def steer(
        self, source: Source | Slider, weight: float = 1.0, keep_norm: bool = True, select: str | None = None
    ) -> "Encoder":
        """A new handle with one more slider: a file, or those that `select` names in a folder."""
        return replace(self, steering=self.steering.with_sliders(source, weight, keep_norm, select, self.blocks))

    def lora(self, file: Source, strength: float = 1.0) -> "Encoder":
        """A new handle with one more LoRA. Of a file for a whole model, only this encoder's layers are taken."""
        if not isinstance(file, (str, os.PathLike)):
            raise TriptychError(f"A LoRA is a file or its folder, not {file!r}.")
        lora = read_lora(Path(file).expanduser(), strength, self.complete.architecture, self.name)
        return replace(self, edits=(*self.edits, lora)) if lora.strength else self

    def at_layer(self, layer: int) -> "Encoder":
        """A new handle whose output is taken after this block. -1 is the last, as in ComfyUI's clip skip."""
        depth = self.architecture.depth
        if type(layer) is not int or not 1 <= abs(layer) <= depth:
            raise TriptychError(f"{self.name} has layers -1 (the last) to {-depth} (the first), not {quoted(layer)}.")
        return replace(self, layer=layer if layer < 0 else layer - depth - 1)

    def blend(self, other: "Encoder", amount: float = 0.5) -> "Encoder":
        """A new handle whose weights and sliders have this share of the other's. All else stays this one's."""
        if not isinstance(other, Encoder):
            raise TriptychError(f"A blend takes an encoder from triptych.load; {quoted(other)} is not one.")
        amount = finite(amount, "The amount of a blend")
        check_alike(self, other)
        if other.layer not in (None, self.layer):
            notify(f"The second encoder's layer ({other.layer}) is not used. Choose the layer after the blend.")
        if not amount:
            return self
        steering = self.steering.blended(other.steering, amount)
        return replace(self, edits=(*self.edits, Blend(other, amount)), steering=steering)

    def release(self) -> int:
        """Take this encoder's weights off the GPU, and return the bytes freed. It stays usable."""
        return self.runner.release()

    def save(
        self,
        destination: Source,
        dtype: str = "auto",
        shard_size: int | None = None,
        overwrite: bool = False,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[Path]:
        """Write the encoder, with its edits, in the container that the extension names, and return the files."""
        if self.steering:
            raise TriptychError("A slider is not part of an encoder's weights. Save the encoder without it.")
        self.verify()
        path = Path(destination)
        try:
            vocabulary = self._vocabulary_to_save(path.suffix.lower().removeprefix("."))
            return saving.save(self, path, dtype, shard_size, overwrite, vocabulary, progress)
        except ImportError as error:
            raise missing_package(error) from error

    def _vocabulary_to_save(self, container: str) -> dict[str, Any]:
        try:
            vocabulary = self.vocabulary
        except TriptychError as error:
            if self.tokenizer is not None:
                raise
            notify(f"The new file holds no vocabulary. {error}")
            return {}
        if self.architecture.family.vocabulary_is_implied(self.architecture, vocabulary, container):
            return {}
        return formats.to_gguf(vocabulary) if container == "gguf" else dict([vocabulary.serialised()])

    def resolve(self, runtime: Runtime, storage_rule: str = "file") -> tuple[torch.device, Numerics]:
        device = runtime.forced_device or pick_device(self.device, runtime.default_device)
        dtypes = (self.checkpoint.dtype, storage_rule, runtime.base_dtype, runtime.uncastable(device))
        return device, negotiate(self.precision, *dtypes)

    def patches(self, runtime: Runtime, storage_rule: str = "file") -> Edits | None:
        """Return its edits as the engine takes them, or None if it has none."""
        steps = [edit.resolved(runtime, storage_rule) if isinstance(edit, Blend) else edit for edit in self.edits]
        return Edits(tuple(steps)) if steps else None

    def verify(self) -> None:
        """Raise if one of its files has changed since it was loaded."""
        for source in self.sources:
            source.checkpoint.verify()

    def _check(self, job: TokenSequence) -> None:
        architecture = self.architecture
        limit = architecture.positions or MAX_ROWS
        if not 0 < len(job.tokens) <= limit:
            raise TriptychError(f"{self.name} takes 1 to {limit:,} tokens at once, not {len(job.tokens):,}.")
        for token in job.tokens:
            if isinstance(token, int) and not 0 <= token < architecture.vocab:
                raise TriptychError(f"{self.name} has token ids 0 to {architecture.vocab - 1}, not {token}.")

    def run(
        self,
        jobs: list[TokenSequence],
        spec: OutputSpec,
        device: torch.device,
        numerics: Numerics,
        runtime: Runtime,
        patches: Patches | None = None,
    ) -> tuple[list[Outputs], torch.device]:
        """One pass over the weights. The outputs are on the CPU; the device is the one that made them.

        `patches` take the place of this handle's edits, and so must include them.
        """
        patches = patches or self.patches(runtime)
        for job in jobs:
            self._check(job)

        def one_pass(weights: Weights) -> list[Outputs]:
            return forward(self.architecture, weights, jobs, spec, self.steering, runtime.tick)

        rows = sum(len(job.tokens) for job in jobs)
        return self.runner.run(one_pass, device, numerics, runtime, rows, patches, bool(self.steering))

    def run_alone(self, jobs: list[TokenSequence], spec: OutputSpec, runtime: Runtime) -> list[Outputs]:
        """One pass with no target and no cache."""
        self.verify()
        return self.run(jobs, spec, *self.resolve(runtime), runtime)[0]


def locate(source: Source, subfolder: str | None = None, part: str | None = None) -> Path:
    """The local path of a file, a folder or a hub id."""
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source) or "\0" in os.fspath(source):
        raise TriptychError(f"An encoder's source must be a file, a folder or a hub id, not {source!r}.")
    if hub.is_hub_id(source):
        return hub.fetch_model(str(source), subfolder, part)
    # Links are not followed: the files that belong to a model lie beside the link.
    return Path(os.path.expanduser(source), subfolder or "").absolute()


def _check_placement(device: str, precision: str) -> None:
    check_choice("precision", precision, PRECISIONS)
    if device != "auto":
        pick_device(device)


def load(
    source: Source,
    part: str | None = None,
    subfolder: str | None = None,
    tokenizer: Source | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Encoder:
    """Read a header. `source` is a file, an index file, a folder or a hub id."""
    if part is not None:
        check_choice("part", part, PART_CHOICES)
    _check_placement(device := str(device), precision)  # before anything is downloaded
    checkpoint = open_checkpoint(locate(source, subfolder, part and part.partition(":")[0]), part)
    notify(*checkpoint.notices)
    encoder, layer = encoder_of(checkpoint, device, precision, tokenizer), saving.saved_layer(checkpoint)
    return encoder if layer is None else encoder.at_layer(layer)


def encoder_of(checkpoint: Checkpoint, device: str, precision: str, tokenizer: Source | None = None) -> Encoder:
    _check_placement(device, precision)
    runner = Runner(checkpoint.weight_set, model_name(checkpoint.architecture))
    return Encoder(checkpoint, runner, device, precision, tokenizer)
