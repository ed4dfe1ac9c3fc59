"""Find an encoder's vocabulary: the one named, one that ships, its own, the host's, then any that fits beside it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...configs.known_models import model_name, recognise
from ...errors import TriptychError
from ...tokenizers import formats
from ...tokenizers.vocabulary import Vocabulary
from ...walking import file_times
from ...weights import hub
from ...weights.sources import ENCODER_FOLDER, whole_name
from ..checkpoint import Checkpoint
from ..models.layouts import outwards

_SPARE_ROWS = 1024  # embedding tables are rounded up by less than this


def _in_folder(folder: Path, checkpoint: Checkpoint) -> list[Path]:
    names = checkpoint.architecture.family.vocabulary_files
    return [folder / name for name in names if os.path.isfile(folder / name)]


def _named(source: str | os.PathLike[str], checkpoint: Checkpoint) -> Vocabulary:
    path = hub.fetch_tokenizer(str(source)) if hub.is_hub_id(source) else Path(source)
    files = _in_folder(path, checkpoint) if os.path.isdir(path) else [path]
    if not files or not os.path.isfile(files[0]):
        raise TriptychError(f"There is no vocabulary at {source}. Name a tokenizer.json, a spiece.model or its folder.")
    return formats.from_file(files[0])


def _embedded(checkpoint: Checkpoint) -> Vocabulary | None:
    bundle = checkpoint.bundle
    name = checkpoint.architecture.family.vocabulary_tensor
    for key in (*(place + name for place in outwards(checkpoint.prefix)), "tokenizer_json"):
        if (data := bundle.embedded(key)) is not None:
            return formats.from_bytes(data, bundle.label)
    return formats.from_gguf(bundle.metadata, bundle.label)


def _nearby(checkpoint: Checkpoint, host_folders: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Files, each with whether it is sure to be this model's."""
    path = checkpoint.bundle.path
    stem, folder = Path(whole_name(path.name)).stem, path.parent
    for ending in (".spiece.model", ".model", ".tokenizer.json"):
        if os.path.isfile(own := folder / (stem + ending)):
            yield own, True
    if ENCODER_FOLDER.fullmatch(folder.name):
        sibling = folder.with_name(folder.name.replace("text_encoder", "tokenizer"))
        yield from ((file, True) for file in _in_folder(sibling, checkpoint))
    if checkpoint.own_folder:
        yield from ((file, True) for file in _in_folder(folder, checkpoint))
    # In a folder that models share, a file may be another's. The last place is that of Wan's release.
    for other in (*host_folders, folder, folder / "tokenizer", folder / "google" / "umt5-xxl"):
        yield from ((file, False) for file in _in_folder(other, checkpoint))


def _usual_rows(checkpoint: Checkpoint) -> int:
    """Return how many rows the token table had before any were trimmed off or added."""
    return (recognise(checkpoint.architecture) or checkpoint.architecture).vocab


def _found(checkpoint: Checkpoint, host_folders: Sequence[Path]) -> Vocabulary | None:
    architecture = checkpoint.architecture
    if vocabulary := architecture.family.fixed_vocabulary(architecture) or _embedded(checkpoint):
        return vocabulary
    for path, sure in _nearby(checkpoint, host_folders):
        vocabulary = formats.from_file(path)
        spare = (rows - vocabulary.size for rows in (architecture.vocab, _usual_rows(checkpoint)))
        if sure or any(0 <= rows < _SPARE_ROWS for rows in spare):
            return vocabulary
    return architecture.family.usual_vocabulary(architecture)


def find_vocabulary(
    checkpoint: Checkpoint, named: str | os.PathLike[str] | None, host_folders: Sequence[Path]
) -> Vocabulary:
    architecture, bundle = checkpoint.architecture, checkpoint.bundle
    family = architecture.family
    vocabulary = _found(checkpoint, host_folders) if named is None else _named(named, checkpoint)
    if vocabulary is None:
        file, repository = family.vocabulary_files[0], family.vocabulary_maker(architecture)
        maker = f" ({repository} has it)" if repository else ""
        beside = bundle.path.with_name(f"{Path(whole_name(bundle.path.name)).stem}.{file}")
        # Only a host has folders of vocabularies, and its nodes have no such option.
        option = "" if host_folders else ", or name it or its hub id with tokenizer= (--tokenizer in a command)"
        raise TriptychError(
            f"Save the model's {file}{maker} as {beside}{option}. {bundle.label} is a {model_name(architecture)} "
            "with no vocabulary in or beside it."
        )
    vocabulary = family.adapt_vocabulary(architecture, vocabulary)
    if vocabulary.size > max(architecture.vocab, _usual_rows(checkpoint)):
        raise TriptychError(
            f"The vocabulary for {bundle.label} has {vocabulary.size} tokens, but the model has only "
            f"{architecture.vocab}. Use the model's own vocabulary."
        )
    return vocabulary


def vocabulary_identity(
    checkpoint: Checkpoint, named: str | os.PathLike[str] | None, host_folders: Sequence[Path]
) -> tuple[object, ...]:
    """It changes when a file that the search could take is added, removed or replaced. No vocabulary is read."""
    if named is None:
        files = [path for path, _ in _nearby(checkpoint, host_folders)]
    else:
        files = [Path(named), *_in_folder(Path(named), checkpoint)]
    files += [path.with_name("merges.txt") for path in files if path.name == "vocab.json"]
    return tuple((str(path), file_times(path)) for path in files if not os.path.isdir(path))


class VocabularyCache:
    """An encoder's vocabulary, found at first use and again whenever its files have changed."""

    def __init__(self) -> None:
        self._found: tuple[object, Vocabulary] | None = None

    def get(
        self, checkpoint: Checkpoint, named: str | os.PathLike[str] | None, host_folders: Sequence[Path]
    ) -> Vocabulary:
        architecture = checkpoint.architecture
        if named is None and self._found and architecture.family.fixed_vocabulary(architecture):
            return self._found[1]
        identity = vocabulary_identity(checkpoint, named, host_folders)
        if self._found is None or self._found[0] != identity:
            self._found = identity, find_vocabulary(checkpoint, named, host_folders)
        return self._found[1]
