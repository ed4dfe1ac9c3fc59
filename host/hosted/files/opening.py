"""Any file that we read, as stock's loader would have to see it: each encoder apart, under stock's names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import comfy.sd

from ....configs.recipes import RECIPES
from ....encoders.gguf.decoder_names import architecture_of
from ....encoders.gguf.mmproj import is_tower
from ....encoders.loading.candidates import Candidate, candidates
from ....encoders.loading.strangers import no_encoder
from ....encoders.loading.vocabularies import find_vocabulary
from ....errors import TriptychError
from ....tokenizers import formats
from ....weights.bundle import Bundle, open_bundles
from ....weights.quant.absent import Absent
from ....weights.quant.detection import COMPANIONS
from ....weights.weight import Weight
from .encoder_file import EncoderFile
from .from_gguf import gguf_file

VOCABULARIES = ("spiece_model", "tekken_model", "tokenizer_json")
_IN_CHECKPOINT = re.compile(r"text_encoders\.(?P<slot>\w+)\.transformer\.")
_LTX_PROJECTION = "text_embedding_projection."
_MULTILINGUAL = 250_000  # rows of a T5's embedding table
_NOT_WEIGHTS = (*COMPANIONS, *VOCABULARIES, "scaled_fp8")
# Google's own release of Gemma 3, as transformers 4 and 5 name it, and stock's names.
_WRAPPED_GEMMA = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "vision_tower.vision_model.": "vision_model.",
    "model.vision_tower.vision_model.": "vision_model.",
    "model.vision_tower.": "vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}


def _is_wrapped_gemma(bundle: Bundle) -> bool:
    marks = (f"{root}multi_modal_projector.mm_soft_emb_norm.weight" for root in ("", "model."))
    return any(mark in bundle.tensors for mark in marks) and "model.embed_tokens.weight" not in bundle.tensors


def _gemma_vocabulary_beside(bundle: Bundle) -> dict[str, bytes]:
    folder = bundle.path.parent
    for path in (folder / "tokenizer.model", folder.with_name("tokenizer") / "tokenizer.model"):
        if path.is_file():
            return dict([formats.from_file(path).serialised()])
    raise TriptychError(f"{bundle.label} is a Gemma with no vocabulary. Put the model's tokenizer.model beside it.")


class _Renamed(Mapping[str, Weight]):
    """Stock's names for a file's keys. A weight's format is detected when it is asked for: checkpoints are large."""

    def __init__(self, bundle: Bundle, prefix: str = "") -> None:
        keys = [key for key in bundle.tensors if key.startswith(prefix) and key.rpartition(".")[2] not in _NOT_WEIGHTS]
        self._bundle, self._keys = bundle, {key.removeprefix(prefix): key for key in keys}
        for theirs, stocks in _WRAPPED_GEMMA.items() if _is_wrapped_gemma(bundle) else ():
            for name in [name for name in self._keys if name.startswith(theirs)]:
                self._keys[stocks + name.removeprefix(theirs)] = self._keys.pop(name)
        # Old versions of CLIPSave wrote the projection transposed, and with no `.weight`.
        self._bare_projection = "text_projection" in self._keys
        if self._bare_projection:
            self._keys["text_projection.weight"] = self._keys.pop("text_projection")

    def __getitem__(self, name: str) -> Weight:
        weight = self._bundle.weight(self._keys[name])
        return weight.rearranged(transposed=self._bare_projection and name == "text_projection.weight")

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _vocabulary_for(candidate: Candidate) -> dict[str, bytes]:
    """A multilingual T5's vocabulary, which stock wants inside the file. It has CLIP's, T5's, Llama's and Qwen's."""
    family = candidate.measured.family
    if family.vocabulary_maker(candidate.measured) is None:
        return {}
    return dict([find_vocabulary(candidate.open(), None, ()).serialised()])


def _under(bundle: Bundle, prefix: str, label: str) -> EncoderFile:
    """Tensors that have stock's names after the prefix."""

    def vocabularies() -> dict[str, bytes]:
        stems = prefix.split(".")
        places = ["".join(f"{stem}." for stem in stems[:count]) for count in range(len(stems))]
        found = {name: data for place in places for name in VOCABULARIES if (data := bundle.embedded(place + name))}
        if not found and _is_wrapped_gemma(bundle):
            return _gemma_vocabulary_beside(bundle)
        if found or prefix + "shared.weight" not in bundle.tensors:
            return found
        own = [candidate for candidate in candidates(bundle) if candidate.found.prefix == prefix]
        return _vocabulary_for(own[0]) if own else {}

    bundle.refuse_foreign_formats(prefix)
    return EncoderFile(label, (bundle,), _Renamed(bundle, prefix), vocabularies)


def _whole_file(bundle: Bundle) -> EncoderFile:
    one_file = len(bundle.containers) == 1 and bundle.container_format == "safetensors"
    table = bundle.tensors.get("shared.weight")
    lacks_vocabulary = table is not None and table.shape[0] > _MULTILINGUAL and "spiece_model" not in bundle.tensors
    by_stock = one_file and bundle.path.suffix.lower() in (".safetensors", ".sft") and not lacks_vocabulary
    by_stock = by_stock and not _is_wrapped_gemma(bundle)
    return replace(_under(bundle, "", bundle.label), is_stocks=by_stock, notes=bundle.notes() if by_stock else {})


def _by_key_map(candidate: Candidate, label: str) -> EncoderFile:
    """An encoder in a layout of its own. Our key maps give Hugging Face's names, which are stock's too."""
    if not candidate.has_forward_pass:
        raise TriptychError(
            f"{label} is a language model under names that ComfyUI does not know. "
            "Use the file that the workflow's notes name, or a GGUF of the model."
        )
    checkpoint = candidate.open()
    checkpoint = checkpoint.for_stock or checkpoint
    weights = {name: weight for name, weight in checkpoint.weights.items() if not isinstance(weight.format, Absent)}
    return EncoderFile(label, (candidate.bundle,), weights, lambda: _vocabulary_for(candidate), candidate.measured.part)


def _part_of_slot(slot: str) -> str:
    if slot in ("clip_l", "clip_g"):
        return slot
    return "t5" if "t5" in slot else "llm"


def _files_of(bundle: Bundle, wanted: Sequence[str]) -> list[EncoderFile]:
    """`wanted` names the parts to take from a file that has several. If it is empty, all are taken."""
    has_stock_names = comfy.sd.detect_te_model(_Renamed(bundle)) is not None
    if has_stock_names or any(key.startswith(_LTX_PROJECTION) for key in bundle.tensors):
        return [_whole_file(bundle)]
    slots = {found["slot"]: found[0] for key in bundle.tensors if (found := _IN_CHECKPOINT.match(key))}
    if slots:
        chosen = [slot for slot in slots if _part_of_slot(slot) in wanted] or list(slots)
        return [
            replace(_under(bundle, slots[slot], f"{slot} of {bundle.label}"), part=_part_of_slot(slot))
            for slot in chosen
        ]
    held = candidates(bundle)
    if len(held) == 1:
        return [replace(_by_key_map(held[0], bundle.label), part=None)]
    if held:
        picked = [candidate for candidate in held if candidate.measured.part in wanted] or held
        return [_by_key_map(candidate, f"{candidate.measured.part} of {bundle.label}") for candidate in picked]
    return [_whole_file(bundle)]  # stock knows some files only by the type, such as a second file of LTX-2


def open_files(paths: Sequence[Path], kind: str) -> list[EncoderFile]:
    """`kind` is the loader's type. An encoder that has a file of its own replaces the same one in a checkpoint."""
    wanted = [slot.part for slot in RECIPES[kind].slots] if kind in RECIPES else []
    bundles = [bundle for path in paths for bundle in open_bundles(path)]
    towers = [bundle for bundle in bundles if is_tower(bundle)]
    files: list[EncoderFile] = []
    for bundle in bundles:
        bundle.refuse_unfinished()
        if (architecture := architecture_of(bundle)) is not None:
            files.append(gguf_file(bundle, architecture, kind, towers))
        elif bundle not in towers:
            files += _files_of(bundle, wanted)
    for tower in towers:
        if not any(tower in file.bundles for file in files):
            raise TriptychError(
                f"{tower.label} is a vision tower (an mmproj file), and none of the chosen files is a GGUF that it "
                "fits. Choose the model's main GGUF file, and leave this one beside it."
            )
    alone = {comfy.sd.detect_te_model(file.weights) for file in files if file.part is None}
    files = [s for s in files if s.part is None or comfy.sd.detect_te_model(s.weights) not in alone - {None}]
    if not any(file.is_recognised for file in files):
        raise not_an_encoder(files[0])
    return files


def not_an_encoder(file: EncoderFile) -> TriptychError:
    bundle = file.bundles[0]
    if held := candidates(bundle):
        return TriptychError(
            f"{file.label} holds {held[0]}, which this version of ComfyUI has no model for. "
            "Choose another file, or update ComfyUI."
        )
    return no_encoder(bundle)
