"""A loader's encoders against its type, and against the diffusion models that get their conditioning."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import folder_paths

from ...configs.known_models import PROJECTION, title_of
from ...configs.pairings import PAIRINGS, Pairing
from ...encoders.encoder import Encoder
from ...errors import FinalError
from ...notices import guarded, notify
from .. import compat
from ..files import folders, index
from ..graph import Graph, jobs, running_node
from ..hosted.files.opening import open_files
from ..hosted.naming import encoders_in
from .diffusion_files import needs
from .links import Use, uses_of

_STOCK_LOADERS = {1: "Load CLIP", 2: "Load CLIP (Dual)", 3: "Load CLIP (Triple)", 4: "Load CLIP (Quadruple)"}
_LTX_LOADER = "Load LTXV Audio Text Encoder"
_MOST_ADVISED = 4
_HALVES = {"Qwen3-4B": "Qwen3-VL-4B", "Qwen3-8B": "Qwen3-VL-8B"}  # the second without its tower looks like the first


def _listed(items: Iterable[str], last: str = "and") -> str:
    *first, final = dict.fromkeys(items)
    return f"{', '.join(first)} {last} {final}" if first else final


def _needs(pairings: Sequence[Pairing], given: Sequence[str]) -> str:
    """List the encoders of any one of these. LTX-2's projection is named only when it alone is missing."""

    def of(pairing: Pairing) -> str:
        named = [one for one in pairing.encoders if one != PROJECTION or pairing.encoders[0] in given]
        return _listed(named, "with" if len(pairings) > 1 else "and")

    return _listed(map(of, pairings), "or")


def _titles_in(path: Path, kind: str) -> list[str]:
    return [title for file in open_files([path], kind) for title in encoders_in(file) or ()]


@dataclass(frozen=True)
class Chosen:
    """What a loader was given."""

    files: Sequence[tuple[str, Sequence[str]]]  # each one's name, and the titles of its encoders
    kind: str  # its type, or Triptych Combine's target
    node: str = ""  # its class, if it runs in a graph

    @property
    def encoders(self) -> list[str]:
        return [title for _, titles in self.files for title in titles]

    @property
    def is_combined(self) -> bool:
        return self.node in ("TriptychCombine", "TriptychSD3")

    def __str__(self) -> str:
        files = [(name, titles) for name, titles in self.files if list(titles) != [PROJECTION]] or self.files
        if len(files) == 2 and files[0][1] == files[1][1]:
            return f"both files are {_listed(self.encoders)}"
        return _listed(f"{name} is {_listed(titles)}" for name, titles in files)

    def _file_to_get(self, encoder: str, pairing: Pairing) -> str:
        usual = pairing.usual_file(encoder)
        if encoder == PROJECTION:
            return "choose the LTX checkpoint as the second file"
        is_ours = self.node.startswith("Triptych")
        listed = folders.encoder_names() if is_ours else folder_paths.get_filename_list(folders.ENCODERS)
        for name in index.likeliest([name for name in listed if ":" not in name], usual or encoder):
            if encoder in index.contents(name, _titles_in, pairing.type):
                return f"choose {name}"
        return f"download {usual or f'a {encoder} file'} into models/text_encoders and choose it"

    def _steps_on_loader(self, pairing: Pairing) -> tuple[list[str], list[str]]:
        """Return what to do before the files are chosen, and after."""
        count = len(pairing.encoders)
        count_fits = len(self.files) in (count, 1 if pairing.in_one_file else count)
        set_type = [f"set type to {pairing.type}"] if count < 3 else []
        after = set_type if pairing.type != self.kind else []
        if "Checkpoint" in self.node:
            return [f"take the CLIP from the {_STOCK_LOADERS[count]} node"], set_type
        if self.node.startswith("Triptych"):
            return [], ["set the other files to none"] * (len(self.files) > count) + after
        if PROJECTION in pairing.encoders and PROJECTION not in self.encoders and not pairing.in_one_file:
            return [f"use the {_LTX_LOADER} node"], []
        if not count_fits or (self.node == "LTXAVTextEncoderLoader" and after):
            return [f"use the {_STOCK_LOADERS[count]} node"], set_type
        return [], after

    def advice(self, pairing: Pairing) -> str:
        """Say what to change for the loader to fit this pairing."""
        lacking = [one for one in pairing.encoders[: pairing.needed or None] if one not in self.encoders]
        if pairing.in_one_file and lacking:
            lacking = [pairing.encoders[0]]
        before, after = self._steps_on_loader(pairing)
        if self.is_combined and pairing.target is None:
            before, after = ["use Triptych Load CLIP"], [f"set type to {pairing.type}"]
        elif self.is_combined:
            before, after = [], [f"use Triptych Combine with target {pairing.target}"] * (pairing.target != self.kind)
        steps = [*before, *(self._file_to_get(encoder, pairing) for encoder in lacking), *after]
        return ", then ".join(steps or ["choose each of them once"])

    def advice_for_each(self, pairings: Sequence[Pairing]) -> str:
        if len(pairings) > 1:
            return " ".join(f"For {one.model}{one.version}, {self.advice(one)}." for one in pairings[:_MOST_ADVISED])
        advice = self.advice(pairings[0])
        stripped = [one for one in self.encoders if _HALVES.get(one) in pairings[0].encoders]
        if stripped and not self.is_combined:
            advice += f". If the file is {_HALVES[stripped[0]]} for text only, put that model's config.json beside it"
        return f"{advice[0].upper()}{advice[1:]}."

    def wrong_type(self) -> str | None:
        """Return the message for files that are not what the type is for, or None if they are or the type is new."""
        of_type = [one for one in PAIRINGS if one.type == self.kind]
        if len(self.files) > 2:  # stock builds one model for each number, whatever the type
            of_type = [one for one in PAIRINGS if len(one.encoders) == len(self.files)]
        usual = [one for one in of_type if one.is_usual]
        if not usual or any(one.takes(self.encoders) for one in of_type):
            return None
        usual = [one for one in usual if len(one.encoders) >= len(self.files)] or usual
        needed = _needs(usual, self.encoders)
        text = f"{self}, but {f'type {self.kind}' if len(self.files) < 3 else usual[0].model} needs {needed}."
        others = [one for one in PAIRINGS if one.is_usual and one.needed != 0 and one.takes(self.encoders)]
        ways = [f"{one.type} for {one.model}{one.version}" for one in others[:_MOST_ADVISED]]
        keep = f" Or keep the file{'s' * (len(self.files) > 1)}, and set type to {_listed(ways, 'or')}." if ways else ""
        return f"{text.replace('both files', 'Both files', 1)} {self.advice_for_each(usual)}{keep}"

    def wrong_for(self, use: Use) -> str:
        """Return the message for a diffusion model that needs other files, or another type."""
        usual = [one for one in use.needs if one.is_usual] or list(use.needs)
        fitting = [one for one in use.needs if one.takes(self.encoders)]
        usual = fitting[:1] or usual
        model, needed = _listed((one.model for one in usual), "or"), _needs(usual, self.encoders)
        setting = "target" if self.is_combined else "type"
        if fitting:
            return (
                f"{use.file} is {model}, which does not work with {setting} {self.kind}. {self.advice_for_each(usual)}"
            )
        kind = "" if self.is_combined else f" (type {usual[0].type})"
        return f"{use.file} is {model}, which needs {needed}{kind}, but {self}. {self.advice_for_each(usual)}"


def uses_in(graph: Graph, node_id: str) -> list[Use]:
    """Return the diffusion models that get this loader's conditioning, as far as that can be told."""
    with guarded("following the graph"):
        run = compat.current_run().prompt_id
        outputs = next((job.outputs for job in jobs() if job.id == run), None)
        return uses_of(graph, node_id, outputs) if node_id in graph else []
    return []


def running_uses() -> list[Use]:
    context = compat.running_context()
    return [] if context is None else uses_in(compat.current_run().dynprompt.get_original_prompt(), context.node_id)


def uses_identity(graph: Graph, node_id: str, checkpoint: Path | None) -> list[tuple[str, bool]]:
    """Return a fingerprint of a loader's diffusion models. A checkpoint's leaves out those of its own kind."""
    own = () if checkpoint is None else needs(checkpoint)
    return sorted({(use.needs[0].model, use.is_direct) for use in uses_in(graph, node_id) if use.needs != own})


def check_against_models(chosen: Chosen, built: Sequence[Pairing], uses: Sequence[Use]) -> None:
    """Raise where a sampler is certain to fail, and give a notice for any other misfit. `built` fit the CLIP."""
    for use in {use.needs: use for use in sorted(uses, key=lambda use: use.is_direct)}.values():
        if {(one.tokenizer, one.encoders) for one in built} & {(one.tokenizer, one.encoders) for one in use.needs}:
            continue
        given, taken = {one.width for one in built}, {one.width for one in use.needs}
        if use.is_direct and None not in given | taken and not given & taken:
            raise FinalError(chosen.wrong_for(use))
        notify(chosen.wrong_for(use))


def check_combined(target: str, encoders: Mapping[str, Encoder]) -> None:
    files = [(one.checkpoint.bundle.label, [title_of(one.name)]) for one in encoders.values()]
    chosen = Chosen(files, target, running_node().get("class_type", ""))
    of_target = [one for one in PAIRINGS if one.target == target]
    built = [one for one in of_target if set(chosen.encoders) <= set(one.encoders)]
    if files and built:
        check_against_models(chosen, built, running_uses())
