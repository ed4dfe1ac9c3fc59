"""The vocabulary that stock wants inside a language model's file, from a file beside it."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ....encoders.gguf.vocabularies import tekken
from ....errors import TriptychError
from ....tokenizers.formats import MAX_BYTES
from ....tokenizers.vocabulary import SentencePiece
from ....weights.bundle import Bundle
from ....weights.identity import opened
from ....weights.sources import ENCODER_FOLDER, whole_name

_GEMMA2_TOKENS = 256_000  # Gemma 3's vocabulary is another, with the same control tokens
_TEKKEN_CONTROL = 1000


def _gemma_spiece(data: bytes, rows: int) -> bytes | None:
    pieces = SentencePiece(data)
    is_another_gemmas = pieces.size > rows or pieces.size == _GEMMA2_TOKENS != rows
    return data if (pieces.end, pieces.unknown) == (1, 3) and not is_another_gemmas else None


def _tekken(data: bytes, rows: int) -> bytes | None:
    return data if json.loads(data)["config"]["default_vocab_size"] <= rows else None


def _tekken_from_json(data: bytes, rows: int) -> bytes | None:
    ids = json.loads(data)["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    return tekken(tokens, _TEKKEN_CONTROL) if ids.get("[INST]") == 3 and len(tokens) <= rows else None


def _json_with(token: str) -> Callable[[bytes, int], bytes | None]:
    def if_it_has_the_token(data: bytes, rows: int) -> bytes | None:
        added = json.loads(data)["added_tokens"]
        return data if any(one["content"] == token and one["id"] < rows for one in added) else None

    return if_it_has_the_token


@dataclass(frozen=True)
class _Wanted:
    tensor: str
    files: Mapping[str, Callable[[bytes, int], bytes | None]]  # of its bytes and the table's rows; None if another's


_SPIECE = _Wanted("spiece_model", {"tokenizer.model": _gemma_spiece})
_TEKKEN = _Wanted("tekken_model", {"tekken.json": _tekken, "tokenizer.json": _tekken_from_json})
# By the start of stock's name for the model. It has CLIP's, T5's, Llama's and Qwen's vocabularies itself.
_WANTED = {
    **dict.fromkeys(("GEMMA_2", "GEMMA_3", "T5_GEMMA"), _SPIECE),
    **dict.fromkeys(("MISTRAL3", "MINISTRAL"), _TEKKEN),
    "GEMMA_4": _Wanted("tokenizer_json", {"tokenizer.json": _json_with("<|turn>")}),
    "GPT_OSS": _Wanted("tokenizer_json", {"tokenizer.json": _json_with("<|channel|>")}),
}


def wanted_by(model: str) -> _Wanted | None:
    return next((wanted for start, wanted in _WANTED.items() if model.startswith(start)), None)


def _places(model: Path, name: str) -> Iterator[Path]:
    folder = model.parent
    yield folder / f"{Path(whole_name(model.name)).stem}.{name}"
    if ENCODER_FOLDER.fullmatch(folder.name):  # diffusers' layout
        yield folder.with_name(folder.name.replace("text_encoder", "tokenizer")) / name
    yield from (folder / name, folder / "tokenizer" / name)


def find(bundle: Bundle, wanted: _Wanted, rows: int) -> dict[str, bytes]:
    """Find the vocabulary that fits a table of so many rows. A file that is another model's is passed over."""
    for name, adapt in wanted.files.items():
        for path in filter(Path.is_file, _places(bundle.path, name)):
            with opened(path) as file:
                data = file.read(MAX_BYTES)
            try:
                if adapted := adapt(data, rows):
                    return {wanted.tensor: adapted}
            except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):  # no vocabulary of this kind
                continue
    name = next(iter(wanted.files))
    raise TriptychError(
        f"Download {name} from the model's page, and save it as {next(_places(bundle.path, name))}. {bundle.label} has "
        "no vocabulary in or beside it."
    )
