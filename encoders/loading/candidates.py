"""From a path to a Checkpoint: found, measured and checked from the headers alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...configs.known_models import model_name, recognise
from ...configs.recipes import targets_for
from ...errors import SeveralEncoders, TriptychError, first_few, quoted
from ...weights.bundle import Bundle, open_bundles
from ...weights.quant.absent import Absent
from ...weights.quant.detection import is_companion
from ...weights.weight import Weight
from ..architecture import TRUNCATED, Architecture
from ..checkpoint import Checkpoint
from ..models import config_json
from ..models.family import Config
from .choosing import without_leftovers
from .discovery import Found, discover, measure
from .stated_settings import differences, read_stated, stock_config
from .strangers import HOSTED_ADVICE, no_encoder
from .unused import unused_notices


def _with_stated_flags(measured: Architecture, bundle: Bundle, config: Config) -> Architecture:
    flags = {*measured.flags, *measured.family.stated_flags(bundle.tensors, config)}
    return replace(measured, flags=tuple(sorted(flags)))


@dataclass(frozen=True, eq=False)
class Candidate:
    """An encoder that a file seems to hold. `open` checks it."""

    bundle: Bundle
    found: Found
    measured: Architecture
    reading: str = ""  # when this is the right one, of two ways to read the same tensors

    def __str__(self) -> str:
        return f"{model_name(self.measured)} ({self.measured.part})"

    def faults(self, architecture: Architecture) -> tuple[list[str], list[str]]:
        """The tensors that are missing, and those of the wrong shape."""
        missing, wrong = [], []
        for name in architecture.parameters:
            weight, expected = self.found.weights.get(name), architecture.shape(name)
            if weight is None:
                missing.append(name)
            elif weight.shape != expected or 0 in expected:
                wrong.append(f"{self.found.rules[name].key} is {list(weight.shape)} instead of {list(expected)}")
            elif weight.tail and (weight.tail[1].shape != expected or expected[0] <= weight.tail[0]):
                wrong.append(f"the second table of {name} is {list(weight.tail[1].shape)} instead of {list(expected)}")
        return missing, wrong

    @property
    def _stray_key(self) -> str | None:
        prefix, used = self.found.prefix, self.found.keys
        unused = [key for key in self.bundle.tensors if key not in used and not is_companion(key)]
        stray = self.found.family.stray_key([key.removeprefix(prefix) for key in unused if key.startswith(prefix)])
        return None if stray is None else prefix + stray

    @cached_property
    def _on_unused(self) -> tuple[str, ...]:
        rules, parameters = self.found.rules, self.measured.parameters
        passed_over = {rule.key for name, rule in rules.items() if name not in parameters}  # another variant's
        return unused_notices(self.bundle, self.found, self.found.keys - passed_over)

    @property
    def has_forward_pass(self) -> bool:
        """False for a model that only looks like one of ours."""
        return self._stray_key is None

    def _refuse_lookalikes(self) -> None:
        if not self.has_forward_pass:
            raise TriptychError(
                f"{HOSTED_ADVICE} {self.bundle.label} is a kind of language model for which Triptych has no forward "
                f"pass of its own (it has the tensor {quoted(self._stray_key)})."
            )

    def _absent_blocks(self, architecture: Architecture) -> dict[str, Weight]:
        held = replace(architecture, depth=self.measured.depth).parameters
        error = (
            f"{self.bundle.label} has only {self.measured.depth} of {model_name(architecture)}'s {architecture.depth} "
            f"blocks, and this needs more. Use a complete file or, for SD1.5, a clip skip of "
            f"{self.measured.depth - architecture.depth - 1}."
        )
        names = [name for name in architecture.parameters if name not in held]
        return {name: Weight(Absent.of(self.bundle.path, architecture.shape(name), error)) for name in names}

    def _checkpoint(self, measured: Architecture, config: Config, own_folder: bool) -> Checkpoint:
        """`measured` has the depth to run, which may differ from the file's."""
        label, absent = self.bundle.label, {}
        if self.measured.depth < measured.depth == measured.family.full_depth(self.measured):
            measured = replace(measured, flags=(*measured.flags, TRUNCATED))
            absent = self._absent_blocks(measured)
        missing, wrong = self.faults(measured)
        if missing := [name for name in missing if name not in absent]:
            raise TriptychError(f"Get a complete file. {label} lacks tensors that it needs: {first_few(missing)}.")
        if wrong:
            raise TriptychError(f"Get a sound file. {label} has tensors of the wrong shape: {first_few(wrong)}.")
        architecture = config_json.settle(measured, config, label)
        weights = {name: absent.get(name) or self.found.weights[name] for name in architecture.parameters}
        for name, rule in self.found.rules.items():
            if rule.order and name in weights:
                weights[name] = weights[name].rearranged(order=rule.order(architecture, weights[name].shape[0]))
        checkpoint = Checkpoint(self.bundle, self.found.prefix, architecture, weights, own_folder, reading=self.reading)
        return replace(checkpoint, on_unused=self._on_unused)

    def _as_stated(self, config: Config, own_folder: bool) -> Checkpoint:
        """As transformers reads it: fewer stated blocks than the file has leave the last ones out."""
        depth = max(config_json.stated_depth(config), 0) or self.measured.family.full_depth(self.measured)
        measured = _with_stated_flags(replace(self.measured, depth=depth), self.bundle, config)
        return self._checkpoint(measured, config, own_folder)

    def _as_stock(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """None where ComfyUI does not know the model, or would run it as it is."""
        stated, known = checkpoint.architecture, recognise(checkpoint.architecture)
        if known is None:
            return None
        depth = max(stated.depth, self.measured.family.full_depth(self.measured))
        measured = replace(self.measured, depth=depth, flags=tuple(f for f in stated.flags if f != TRUNCATED))
        try:
            stock = self._checkpoint(measured, stock_config(known, stated), checkpoint.own_folder)
        except TriptychError:  # only the stated settings fit the file
            return None
        if not (changes := differences(stated, stock.architecture)):
            return None
        notice = (
            f"The settings of {self.bundle.label} state {' and '.join(changes)}. ComfyUI does not read them for "
            f"{known.name}, and a target follows ComfyUI."
        )
        return replace(stock, remarks=(*checkpoint.remarks, notice))

    def _only_for_stock(self, config: Config, own_folder: bool, error: TriptychError) -> Checkpoint:
        """A model that ComfyUI knows, with a rope scaling that we cannot run and it ignores. Any other is an error."""
        rope = config_json.first_of(config, "rope_parameters", "rope_scaling")
        if not isinstance(rope, dict) or recognise(self.measured) is None:
            raise error
        unscaled = {name: value for name, value in rope.items() if name == "rope_theta"}
        plain = self._as_stated({**config, "rope_parameters": unscaled, "rope_scaling": None}, own_folder)
        stock = self._as_stock(plain) or plain
        notice = (
            f"The settings of {self.bundle.label} state a rope scaling. ComfyUI does not read that for "
            f"{model_name(plain.architecture)}, and a target follows ComfyUI."
        )
        table = next(name for name, parameter in plain.architecture.parameters.items() if parameter.role == "table")
        refused = Weight(Absent.of(self.bundle.path, plain.architecture.shape(table), str(error)))
        stock = replace(stock, remarks=(*stock.remarks, notice))
        return replace(plain, weights={**plain.weights, table: refused}, for_stock=stock)

    def _overruled(self, checkpoint: Checkpoint, beside: Config) -> list[str]:
        """A notice, if a config.json says otherwise than the settings inside the file."""
        try:
            changes = differences(self._as_stated(beside, True).architecture, checkpoint.architecture)
        except TriptychError:
            changes = ["settings that Triptych cannot run"]
        if not changes:
            return []
        label = self.bundle.label
        return [f"The config.json beside {label} states {' and '.join(changes)}. The file's own settings are used."]

    @property
    def _never_zero(self) -> set[str]:
        """The keys of floats that are not all zero in any trained model. An unused projection may be."""
        keys = set()
        for name, rule in self.found.rules.items():
            parameter = self.measured.parameters.get(name)
            is_vital = parameter is not None and parameter.role != "bias" and "projection" not in parameter.dims
            if is_vital and self.found.weights[name].stored.dtype not in ("I8", "U8"):
                keys.add(rule.key)
        return keys

    def open(self) -> Checkpoint:
        bundle = self.bundle
        bundle.refuse_foreign_formats(self.found.prefix)
        bundle.refuse_unfinished(self._never_zero)
        for name, weight in self.found.weights.items():
            weight.check(bundle.label, name)
        stated = read_stated(bundle, self.measured, bool(self.found.layout.gguf))
        self._refuse_lookalikes()
        own_folder = stated.inside is None and stated.beside is not None
        try:
            checkpoint = self._as_stated(stated.config, own_folder)
        except TriptychError as error:
            return self._only_for_stock(stated.config, own_folder, error)
        remarks = list(stated.notices)
        if stated.inside is not None and stated.beside is not None:
            remarks += self._overruled(checkpoint, stated.beside)
        checkpoint = replace(checkpoint, remarks=tuple(remarks))
        return replace(checkpoint, for_stock=self._as_stock(checkpoint))


def _readings(candidate: Candidate) -> list[Candidate]:
    """Two, where the file does not show which way round a matrix lies."""
    found = candidate.found
    for name, rule in found.rules.items():
        if rule.doubt:
            turned = candidate.bundle.weight(rule.key).rearranged(not rule.transposed)
            other = replace(found, weights={**found.weights, name: turned})
            return [replace(candidate, reading=rule.doubt[0]), replace(candidate, found=other, reading=rule.doubt[1])]
    return [candidate]


def candidates(bundle: Bundle) -> list[Candidate]:
    held = [Candidate(bundle, found, _with_stated_flags(measure(found), bundle, {})) for found in discover(bundle)]
    return [one for candidate in without_leftovers(held, bundle.tensors) for one in _readings(candidate)]


def refuse_rivals(label: str, rivals: Sequence[Candidate]) -> None:
    """Raise if there are several for one part, and say how to choose."""
    if len(rivals) > 1:
        part, ways = rivals[0].measured.part, [one.reading or f"for {quoted(one.found.prefix)}" for one in rivals]
        choices = ", or ".join(f"{part}:{number} {way}" for number, way in enumerate(ways, 1))
        raise TriptychError(
            f"{label} can give more than one {model_name(rivals[0].measured)}, and does not show which is right. "
            f"In Triptych Load Encoder, triptych.load or the command line, set part to {choices}."
        )


def where_it_fits(*architectures: Architecture) -> str:
    targets = targets_for(*architectures)
    subject = "It fits" if len(architectures) == 1 else "Together they fit"
    return f"{subject} {'these targets: ' + ', '.join(targets) if targets else 'no target'}."


def open_checkpoint(path: Path, part: str | None = None) -> Checkpoint:
    """`part` may end in a number, as in clip_l:2, which chooses among several of that part."""
    part, _, number = (part or "").partition(":")
    bundles = open_bundles(path)
    held = [candidate for bundle in bundles for candidate in candidates(bundle)]
    if not held:
        raise no_encoder(bundles[0])
    wanted = [candidate for candidate in held if part in ("", candidate.measured.part)]
    if len(wanted) == 1 and not number:
        return wanted[0].open()
    if number and int(number) <= len(wanted):
        return wanted[int(number) - 1].open()
    label, listed = bundles[0].label if len(bundles) == 1 else path.name, ", ".join(map(str, held))
    if wanted and number:
        raise TriptychError(f"{label} has no {part}:{number}. Set part to {part}.")
    if len({candidate.measured.part for candidate in wanted}) == 1:
        refuse_rivals(label, wanted)
    if wanted:
        parts = [candidate.measured.part for candidate in wanted]
        raise SeveralEncoders(f"Choose one with part. {label} holds several encoders: {listed}.", parts)
    advice = where_it_fits(held[0].measured) if len(held) == 1 else "Choose another file."
    raise TriptychError(f"{label} holds {listed}, not {part}. {advice}")
