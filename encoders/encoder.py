"""The Encoder handle, and `load`."""

import os
import threading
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
from ..errors import TriptychError, check_choice, finite, first_few, missing_package, quoted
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
# Passes take turns. Each changes torch's process-wide settings until it ends, and may move weights on a shared GPU.
_ONE_PASS = threading.RLock()


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """A text encoder, as `load` returns it. It holds no open file, and reads its weights when it runs.

    An encoder never changes: `lora`, `blend`, `at_layer` and `steer` each return a new one.

    >>> clip_l.lora("style.safetensors", 0.8).at_layer(-2)
    <Encoder CLIP-L from clip_l.safetensors, with ..., layer -2>
    """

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
        changes = f", with {first_few(self.changes)}" if self.changes else ""
        return f"<Encoder {self.name} from {self.checkpoint.bundle.label}{changes}>"

    @property
    def architecture(self) -> Architecture:
        """Its family and sizes, as measured from the file."""
        return self.checkpoint.architecture

    @cached_property
    def name(self) -> str:
        """The model's name, such as "T5-XXL"."""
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
        """The width and number of its blocks, which a slider must fit."""
        return Blocks(self.name, self.architecture.width, self.architecture.depth)

    @property
    def changes(self) -> list[str]:
        """What was done to it since it was loaded, for reports."""
        slider, layer = ["a slider"] if self.steering else [], [] if self.layer is None else [f"layer {self.layer}"]
        return [*(edit.description for edit in self.edits), *slider, *layer]

    @property
    def vocabulary(self) -> Vocabulary:
        """Its vocabulary, which is looked for at first use."""
        return self._vocabulary.get(self.checkpoint, self.tokenizer, self.host_vocabularies)

    def tokenize(self, text: str) -> list[int]:
        """Return a text's token ids, with the start and end tokens and no padding. Brackets are read as text.

        >>> t5.tokenize("Hello world")
        [8774, 296, 1]
        """
        check_prompt(text)
        return self.vocabulary.wrapped(text)

    def hidden_states(self, ids: Any, mask: Any = None, layer: int | None = None) -> torch.Tensor:
        """Run the encoder on ids of shape [batch, tokens], and return float32 [batch, tokens, width].

        `mask` has zeros where the ids are padding. `layer` counts as in transformers' `hidden_states`. By default the
        output is that of the layer that `at_layer` chose, or else of the last block with the final norm.

        >>> t5.hidden_states([t5.tokenize("Hello world")]).shape
        torch.Size([1, 3, 4096])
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
        """Return a new encoder with one more slider, from a file that `make_slider` wrote.

        `keep_norm` restores the size of each block's output afterwards. For a folder of control vectors, `select`
        names those to use, as in "mood:dark:0.5,tone:warm:1".

        >>> night = triptych.make_slider(clip_l, "at night", "at noon", "night.gguf")
        >>> clip_l.steer(night, 1.5)
        <Encoder CLIP-L from clip_l.safetensors, with a slider>
        """
        return replace(self, steering=self.steering.with_sliders(source, weight, keep_norm, select, self.blocks))

    def lora(self, file: Source, strength: float = 1.0) -> "Encoder":
        """Return a new encoder with one more LoRA. From a LoRA for a whole model, only this encoder's layers are taken.

        >>> styled = clip_l.lora("style.safetensors", 0.8)
        """
        if not isinstance(file, (str, os.PathLike)):
            raise TriptychError(f"A LoRA is a file or its folder, not {file!r}.")
        lora = read_lora(Path(file).expanduser(), strength, self.complete.architecture, self.name)
        return replace(self, edits=(*self.edits, lora)) if lora.strength else self

    def at_layer(self, layer: int) -> "Encoder":
        """Return a new encoder whose output is taken after this block. -1 is the last, as in ComfyUI's clip skip.

        >>> clip_l.at_layer(-2)
        <Encoder CLIP-L from clip_l.safetensors, with layer -2>
        """
        depth = self.architecture.depth
        if type(layer) is not int or not 1 <= abs(layer) <= depth:
            raise TriptychError(f"{self.name} has layers -1 (the last) to {-depth} (the first), not {quoted(layer)}.")
        return replace(self, layer=layer if layer < 0 else layer - depth - 1)

    def blend(self, other: "Encoder", amount: float = 0.5) -> "Encoder":
        """Return a new encoder whose weights and sliders are mixed with the other's, which has the share `amount`.

        >>> mixed = clip_l.blend(triptych.load("finetune.safetensors"), 0.3)
        """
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
        """Take this encoder's weights off the GPU, and return the bytes freed. It stays usable.

        >>> freed = t5.release()
        """
        with _ONE_PASS:
            return self.runner.release()

    def save(
        self,
        destination: Source,
        dtype: str = "auto",
        shard_size: int | None = None,
        overwrite: bool = False,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[Path]:
        """Write the encoder with its LoRAs and blends as a .safetensors, .gguf or .msgpack file, and return the files.

        `dtype` is as for `triptych convert`, and `shard_size` is in bytes. `progress` is called with the work done so
        far and the total.

        >>> [path.name for path in clip_l.save("clip_l_q8.gguf", dtype="q8_0")]
        ['clip_l_q8.gguf']
        """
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
        """Return the device and the dtypes with which a pass would run."""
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
        with _ONE_PASS:
            return self.runner.run(one_pass, device, numerics, runtime, rows, patches, bool(self.steering))

    def run_alone(self, jobs: list[TokenSequence], spec: OutputSpec, runtime: Runtime) -> list[Outputs]:
        """One pass with no target and no cache."""
        self.verify()
        return self.run(jobs, spec, *self.resolve(runtime), runtime)[0]


def locate(source: Source, subfolder: str | None = None, part: str | None = None, revision: str | None = None) -> Path:
    """Return the local path of a file, a folder or a hub id. What a hub id needs is downloaded."""
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source) or "\0" in os.fspath(source):
        raise TriptychError(f"An encoder's source must be a file, a folder or a hub id, not {source!r}.")
    if revision is not None and (not isinstance(revision, str) or not revision.strip()):
        raise TriptychError(f"A revision is the name of a branch, a tag or a commit, not {revision!r}.")
    if hub.is_hub_id(source):
        return hub.fetch_model(str(source), subfolder, part and part.partition(":")[0], revision)
    if revision is not None:
        raise TriptychError(f"A revision is for a hub id, and {source} names a file or folder. Leave the revision out.")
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
    revision: str | None = None,
) -> Encoder:
    """Open a text encoder from a file, a folder or a hub id. Its weights are read when it first runs.

    Args:
        source: A file, a shard index, a folder, or a hub id: "owner/name", or "owner/name/FILE" for one of its files.
        part: Which encoder to take from a source that holds several: "clip_l", "clip_g", "t5" or "llm".
        subfolder: A folder inside the source, such as "text_encoder_3".
        tokenizer: The file, folder or hub id of the vocabulary, if it lies neither in nor beside the weights.
        device: "auto", "cpu", or a torch device such as "cuda:1".
        precision: "auto" gives ComfyUI's numbers. docs/comfyui.md has the other values.
        revision: For a hub id, the branch, tag or commit from which all its files are taken.

    >>> triptych.load("google/flan-t5-small", revision="main").tokenize("Hello world")
    [8774, 296, 1]
    """
    if part is not None:
        check_choice("part", part, PART_CHOICES)
    _check_placement(device := str(device), precision)  # before anything is downloaded
    checkpoint = open_checkpoint(locate(source, subfolder, part, revision), part)
    if revision is not None and tokenizer == hub.repository_of(source):
        tokenizer = hub.fetch_tokenizer(str(tokenizer), revision)
    notify(*checkpoint.notices)
    encoder, layer = encoder_of(checkpoint, device, precision, tokenizer), saving.saved_layer(checkpoint)
    return encoder if layer is None else encoder.at_layer(layer)


def encoder_of(checkpoint: Checkpoint, device: str, precision: str, tokenizer: Source | None = None) -> Encoder:
    _check_placement(device, precision)
    runner = Runner(checkpoint.weight_set, model_name(checkpoint.architecture))
    return Encoder(checkpoint, runner, device, precision, tokenizer)
