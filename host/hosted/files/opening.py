"""Any file that we read, as stock's loader would have to see it: each encoder apart, under stock's names."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ....configs.known_models import KNOWN
from ....configs.recipes import RECIPES
from ....encoders.gguf.decoder_names import architecture_of
from ....encoders.gguf.mmproj import is_tower
from ....encoders.loading.candidates import Candidate, candidates, refuse_rivals
from ....encoders.loading.strangers import no_encoder
from ....encoders.loading.tied import tied_tables
from ....encoders.loading.unused import HOMES_IN_CHECKPOINTS, VOCABULARIES, is_side_data
from ....encoders.loading.vocabularies import find_vocabulary
from ....encoders.models.layouts import outwards
from ....errors import TriptychError
from ....weights.bundle import Bundle, open_bundles
from ....weights.quant.absent import Absent
from ....weights.quant.derived import Derived
from ....weights.weight import Weight
from . import stock_names, vocabulary_beside
from .encoder_file import T5_PROJECTION, T5_XXL_MARK, EncoderFile, stocks_model
from .from_gguf import gguf_file

_IN_CHECKPOINT = re.compile(r"text_encoders\.(?P<slot>\w+)\.transformer\.")
LTX_PROJECTION = "text_embedding_projection."
_MULTILINGUAL = 250_000  # rows of a T5's embedding table
_FOLDED_KERNEL = "visual.patch_embed.proj.weight"  # GGUF has at most four dimensions, so its first two are joined
_COLOURS = 3
_SECOND_TABLE = (
    "is Long-CLIP with its second table of positions, which ComfyUI's own loader ignores. "
    "Triptych uses it as its makers do, so the picture differs from ComfyUI's."
)


class _Renamed(Mapping[str, Weight]):
    """Stock's names for a file's keys. A weight's format is detected when it is asked for: checkpoints are large."""

    def __init__(self, bundle: Bundle, kind: str, prefix: str = "") -> None:
        held = {key: key for key in bundle.tensors if not is_side_data(key)} | tied_tables(bundle)
        keys = {name.removeprefix(prefix): key for name, key in held.items() if name.startswith(prefix)}
        starts = stock_names.renaming(keys, kind, bundle.label)
        self._bundle = bundle
        self._keys = {stock_names.stocks_name(name, starts): key for name, key in keys.items()}
        self.is_renamed = any(prefix + name != key for name, key in self._keys.items())
        # Old versions of CLIPSave wrote the projection transposed, and with no `.weight`.
        self._bare_projection = "text_projection" in self._keys
        if self._bare_projection:
            self._keys["text_projection.weight"] = self._keys.pop("text_projection")

    def __getitem__(self, name: str) -> Weight:
        weight = self._bundle.weight(self._keys[name])
        if name.endswith(_FOLDED_KERNEL) and len(weight.shape) == 4 and weight.shape[0] % _COLOURS == 0:
            return Weight(Derived.of([weight.format], (weight.shape[0] // _COLOURS, _COLOURS, *weight.shape[1:])))
        return weight.rearranged(transposed=self._bare_projection and name == "text_projection.weight")

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _vocabulary_for(candidate: Candidate) -> dict[str, bytes]:
    """Find a multilingual T5's vocabulary, which stock wants inside the file. It ships the others itself."""
    family = candidate.measured.family
    if family.vocabulary_maker(candidate.measured) is None:
        return {}
    return dict([find_vocabulary(candidate.open(), None, ()).serialised()])


def _distilled_t5(bundle: Bundle) -> Candidate | None:
    """Find a small T5 that stands in for T5-XXL. Stock would take it for T5-Base, and drop its projection."""
    if not any(key.endswith(T5_PROJECTION) for key in bundle.tensors):
        return None
    return next((one for one in candidates(bundle) if _is_distilled(one)), None)


def _is_distilled(candidate: Candidate) -> bool:
    return bool(candidate.measured.output) and KNOWN["T5-XXL"].admits(candidate.measured)


def _under(bundle: Bundle, prefix: str, label: str, kind: str) -> EncoderFile:
    """Present the tensors under this prefix as one encoder's file, and note whether stock can read it as it is."""
    bundle.refuse_foreign_formats(prefix)
    if (distilled := _distilled_t5(bundle)) and distilled.found.prefix in (prefix, f"{prefix}encoder."):
        return replace(_by_key_map(distilled, label), part=None)
    renamed, places = _Renamed(bundle, kind, prefix), outwards(prefix)[::-1]
    is_blind = stock_names.is_qwen3vl_without_tower(bundle, prefix, kind)
    weights = ChainMap(stock_names.qwen3vl_marks(renamed), renamed) if is_blind else renamed  # type: ignore[arg-type]
    wanted = vocabulary_beside.wanted_by(stocks_model(weights) or "")
    has_vocabulary = any(place + name in bundle.tensors for place in places for name in VOCABULARIES)
    t5_table = weights.get("shared.weight")

    def vocabularies() -> dict[str, bytes]:
        found = {name: data for place in places for name in VOCABULARIES if (data := bundle.embedded(place + name))}
        if not found and wanted is not None:
            rows = next((weights[name].shape[0] for name in weights if name.endswith("embed_tokens.weight")), 0)
            return vocabulary_beside.find(bundle, wanted, rows)
        if found or t5_table is None:
            return found
        own = [candidate for candidate in candidates(bundle) if candidate.found.prefix == prefix]
        return _vocabulary_for(own[0]) if own else {}

    needs_vocabulary = wanted is not None or (t5_table is not None and t5_table.shape[0] > _MULTILINGUAL)
    is_one_file = len(bundle.containers) == 1 and bundle.container_format == "safetensors" and not prefix
    is_as_stock_wants = not renamed.is_renamed and not is_blind and (has_vocabulary or not needs_vocabulary)
    by_stock = is_one_file and is_as_stock_wants and bundle.path.suffix.lower() in (".safetensors", ".sft")
    by_stock = by_stock and bundle.stock_reads()
    notes = bundle.notes() if by_stock else {}
    return EncoderFile(label, (bundle,), weights, vocabularies, is_stocks=by_stock, notes=notes)


def _by_key_map(candidate: Candidate, label: str) -> EncoderFile:
    """Present an encoder of another layout under Hugging Face's names, which are stock's too."""
    if not candidate.has_forward_pass:
        raise TriptychError(
            f"Use the file that the workflow's notes name, or a GGUF of the model. {label} is a language model under "
            "names that ComfyUI does not know."
        )
    checkpoint = candidate.open()
    checkpoint = checkpoint.for_stock or checkpoint
    weights = {name: weight for name, weight in checkpoint.weights.items() if not isinstance(weight.format, Absent)}
    remarks = (f"{label} {_SECOND_TABLE}",) if any(weight.tail for weight in weights.values()) else ()
    vocabularies, part = partial(_vocabulary_for, candidate), candidate.measured.part
    file = EncoderFile(label, (candidate.bundle,), weights, vocabularies, part, remarks=remarks + checkpoint.on_unused)
    if not _is_distilled(candidate):
        return file
    marked = {T5_XXL_MARK: stock_names.stand_in(weights["encoder.final_layer_norm.weight"], 1), **weights}
    return replace(file, weights=marked, distilled_t5=checkpoint.architecture)


def _part_of_slot(slot: str) -> str:
    if slot in ("clip_l", "clip_g"):
        return slot
    return "t5" if "t5" in slot else "llm"


def _files_of(bundle: Bundle, kind: str) -> list[EncoderFile]:
    """Return a file's encoders. If it has several, return those that this type takes, or else all."""
    wanted = [slot.part for slot in RECIPES[kind].slots] if kind in RECIPES else []
    has_stock_names = stocks_model(_Renamed(bundle, kind)) or stock_names.is_qwen3vl_without_tower(bundle, "", kind)
    if has_stock_names or any(key.startswith(LTX_PROJECTION) for key in bundle.tensors):
        return [_under(bundle, "", bundle.label, kind)]
    slots = {found["slot"]: found[0] for key in bundle.tensors if (found := _IN_CHECKPOINT.match(key))}
    if slots:
        chosen = [slot for slot in slots if _part_of_slot(slot) in wanted] or list(slots)
        return [
            replace(_under(bundle, slots[slot], f"{slot} of {bundle.label}", kind), part=_part_of_slot(slot))
            for slot in chosen
        ]
    held = candidates(bundle)
    if len(held) == 1:
        return [replace(_by_key_map(held[0], bundle.label), part=None)]
    if held:
        picked = [candidate for candidate in held if candidate.measured.part in wanted] or held
        for part in {candidate.measured.part for candidate in picked}:
            refuse_rivals(bundle.label, [candidate for candidate in picked if candidate.measured.part == part])
        return [_by_key_map(candidate, f"{candidate.measured.part} of {bundle.label}") for candidate in picked]
    return [_under(bundle, "", bundle.label, kind)]  # stock knows some files only by the type


def open_files(paths: Sequence[Path], kind: str) -> list[EncoderFile]:
    """Open the files for this type. An encoder that has a file of its own replaces the same one in a checkpoint."""
    bundles = [bundle for path in paths for bundle in open_bundles(path)]
    towers = [bundle for bundle in bundles if is_tower(bundle)]
    files: list[EncoderFile] = []
    for bundle in bundles:
        bundle.refuse_unfinished()
        if (architecture := architecture_of(bundle)) is not None:
            files.append(gguf_file(bundle, architecture, kind, towers))
        elif bundle not in towers:
            files += _files_of(bundle, kind)
    for tower in towers:
        if not any(tower in file.bundles for file in files):
            raise TriptychError(
                f"Choose the model's main GGUF file, and leave this one beside it. {tower.label} is a vision tower (an "
                "mmproj file), and none of the chosen files is a GGUF that it fits."
            )
    alone = {stocks_model(file.weights) for file in files if file.part is None}
    files = [s for s in files if s.part is None or stocks_model(s.weights) not in alone - {None}]
    if not any(file.is_recognised for file in files):
        raise not_an_encoder(files[0])
    return files


def open_checkpoint(path: Path) -> EncoderFile | None:
    """Open a whole checkpoint, in which stock finds the encoders itself. Return None if it has none."""
    (bundle,) = open_bundles(path)
    if not any(key.startswith(HOMES_IN_CHECKPOINTS) for key in bundle.tensors):
        return None
    if any(stored.loaded is not None for stored in bundle.tensors.values()):
        raise TriptychError(f"{bundle.label} is in an old format, which cannot be read a part at a time")

    def vocabularies() -> dict[str, bytes]:
        return {key: data for key in bundle.tensors if key.endswith(VOCABULARIES) and (data := bundle.embedded(key))}

    weights, distilled = _Renamed(bundle, ""), _distilled_t5(bundle)
    file = EncoderFile(bundle.label, (bundle,), weights, vocabularies, is_stocks=True, notes=bundle.notes())
    if distilled is not None:
        file = replace(file, distilled_t5=distilled.open().architecture)
    if not tied_tables(bundle) and bundle.stock_reads(HOMES_IN_CHECKPOINTS):
        return file
    # Stock can then hold the encoders only if we read the file for it, and the diffusion model need not be read.
    unneeded = {one for key, one in bundle.tensors.items() if ".diffusion_model." in key and len(one.shape) > 1}
    return replace(file, is_stocks=False, unneeded=unneeded)


def not_an_encoder(file: EncoderFile) -> TriptychError:
    bundle = file.bundles[0]
    if held := candidates(bundle):
        return TriptychError(
            f"Choose another file, or update ComfyUI. {file.label} holds {held[0]}, which this version of ComfyUI has "
            "no model for."
        )
    return no_encoder(bundle)
