"""Hub ids: download only what one encoder needs. ComfyUI's nodes never come here, since they pass paths."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import SeveralEncoders, TriptychError, first_few, quoted
from .sources import ENCODER_FOLDER, choose_weights, is_weight_file, read_json, weight_sets, whole_name

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<file>([^/\\.][^/\\]*/)*[^/\\]+))?")
_VOCABULARIES = ("spiece.model", "tokenizer.json", "vocab.json")
_SMALL_FILES = (*_VOCABULARIES, "config.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt")
_PATIENT, _IMPATIENT = 15, 1  # seconds to wait for the hub: with nothing to fall back on, and with something

Names = list[PurePosixPath]


def is_hub_id(source: object) -> bool:
    """`owner/name`, or `owner/name/file` for one weight file of a repository that has several."""
    found = _HUB_ID.fullmatch(source) if isinstance(source, str) and not os.path.exists(source) else None
    if found is None:
        return False
    if found["file"]:
        return is_weight_file(found["file"]) and not os.path.isdir(found["repo"].split("/")[0])
    return not is_weight_file(found["repo"]) and not found["repo"].endswith((".json", ".model"))


def repository_of(source: object) -> str | None:
    """Return the `owner/name` of a hub id, or None for any other source."""
    return "/".join(str(source).split("/")[:2]) if is_hub_id(source) else None


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None  # a branch, tag or commit; None is the main branch

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name} at revision {self.revision}"


def _downloaded(repo: _Repository) -> tuple[Path, Names]:
    """The snapshot in the hub's cache, and its files, of which there may be none."""
    from huggingface_hub import snapshot_download

    try:
        root = Path(snapshot_download(repo.name, revision=repo.revision, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return Path(), []
    return root, [PurePosixPath(path.relative_to(root).as_posix()) for path in root.rglob("*") if path.is_file()]


def _listed(repo: _Repository, timeout: float) -> Names:
    """Unlike the hub client's other calls, this one takes a time limit and does not retry."""
    from huggingface_hub import model_info

    try:
        files = model_info(repo.name, revision=repo.revision, timeout=timeout).siblings
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        revision = "" if repo.revision is None else f"the revision {quoted(repo.revision)}, "
        raise TriptychError(
            f"{quoted(repo.name)} is no file or folder here, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, {revision}your connection, and that you may use the model."
        ) from error
    return [PurePosixPath(file.rfilename) for file in files or ()]


def _download(repo: _Repository, names: Names) -> Path:
    """Fetch the files in order, and return their snapshot. By name, since some mirrors cannot list a commit's files."""
    from huggingface_hub import constants, hf_hub_download

    try:
        files = {name: Path(hf_hub_download(repo.name, str(name), revision=repo.revision)) for name in names}
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise TriptychError(
            f"{repo} is on the hub, but its download failed ({reason}). Check the free space in "
            f"{constants.HF_HUB_CACHE} (HF_HOME moves it), your connection, and that you may use the model."
        ) from error
    snapshots = [file.parents[len(name.parts) - 1] for name, file in files.items()]
    commits = {snapshot.name for snapshot in snapshots}
    if len(commits) > 1:
        raise TriptychError(f"{repo} was changed on the hub during its download. Try again.")
    return snapshots[0]


def _part_of(config: Path) -> str:
    settings = read_json(config)
    kind = str(settings.get("model_type"))
    if "clip" in kind:
        return "clip_g" if settings.get("hidden_size") == 1280 else "clip_l"
    return "t5" if "t5" in kind else "llm"


def _encoder_configs(names: Names) -> Names:
    return [name for name in names if ENCODER_FOLDER.fullmatch(str(name.parent)) and name.name == "config.json"]


def _encoder_folder(repo: _Repository, names: Names, part: str | None, have: Callable[[Names], Path]) -> PurePosixPath:
    configs = _encoder_configs(names)
    if not configs:
        return PurePosixPath()
    root = have(configs)
    parts = {config.parent: _part_of(root / config) for config in sorted(configs)}
    wanted = [folder for folder in parts if part in (None, parts[folder])]
    if len(wanted) != 1:
        listed = ", ".join(f"{parts[folder]} in {folder}" for folder in parts)
        text = f"{repo} holds {listed}. Choose one with part or subfolder."
        raise SeveralEncoders(text, parts.values()) if part is None else TriptychError(text)
    return wanted[0]


def _weights_at(repo: _Repository, names: Names, place: PurePosixPath) -> Names:
    """The files of one model. `place` is a folder, or a weight file that stands for all its shards."""
    try:
        if is_weight_file(place.name):
            chosen = [name for name in names if whole_name(str(name)) == whole_name(str(place))]
        else:
            chosen = [place / name for name in choose_weights([n.name for n in names if n.parent == place], repo.name)]
    except TriptychError:  # several models
        chosen = []
    if chosen:
        return chosen
    offered = sorted(str(name) for name in names if is_weight_file(name.name))
    if not offered:
        raise TriptychError(f"{repo} holds no weight file. Check the name.")
    is_there = any(place in name.parents for name in names)
    found = "holds" if is_there else f"has no {place}: it holds"
    raise TriptychError(f"{repo} {found} {first_few(offered, 8)}. Name one, as in {repo.name}/{offered[0]}")


def _small_files(names: Names, place: PurePosixPath) -> Names:
    folder = place.parent if is_weight_file(place.name) else place
    tokenizer = folder.parent / folder.name.replace("text_encoder", "tokenizer")
    return [name for name in names if name.parent in (folder, tokenizer) and name.name in _SMALL_FILES]


def _usable_copy(repo: _Repository, named: str | None, part: str | None) -> tuple[Path | None, bool]:
    """The model as it was downloaded before, if all its weights were; and whether its small files are there too."""
    root, names = _downloaded(repo)
    try:
        place = PurePosixPath(named) if named else _encoder_folder(repo, names, part, lambda _: root)
        _weights_at(repo, names, place)
        weight_sets(root / place)
    except TriptychError:
        return None, False
    small = {name.name for name in _small_files(names, place)}
    return root / place, "config.json" in small and not small.isdisjoint(_VOCABULARIES)


def fetch_model(source: str, subfolder: str | None, part: str | None, revision: str | None = None) -> Path:
    """A model that is wholly here is opened with no word to the hub. One that may lack files asks, briefly."""
    owner, name, *file = source.split("/", 2)
    repo, named = _Repository(f"{owner}/{name}", revision), "/".join(filter(None, [subfolder, *file]))
    copy, complete = _usable_copy(repo, named, part)
    if copy is not None and complete:
        return copy
    root, held = _downloaded(repo)
    holds_several = not named and part is None and len(_encoder_configs(held)) > 1
    try:
        names = _listed(repo, _PATIENT if copy is None and not holds_several else _IMPATIENT)
    except TriptychError:
        if holds_several:
            _encoder_folder(repo, held, part, lambda _: root)  # raises, with the parts that are known here
        if copy is None:
            raise
        return copy
    place = PurePosixPath(named) if named else _encoder_folder(repo, names, part, lambda some: _download(repo, some))
    weights = _weights_at(repo, names, place)
    # Small files first, so that an interrupted download leaves no weights without them. Every encoder's config is
    # among them, so that the copy shows what else the repository holds.
    small = sorted({*_small_files(names, place), *_encoder_configs(names)})
    return _download(repo, small + weights) / place


def fetch_tokenizer(source: str, revision: str | None = None) -> Path:
    repo = _Repository(source, revision)
    root, names = _downloaded(repo)
    if any(str(name) in _VOCABULARIES for name in names):
        return root
    small = _small_files(_listed(repo, _PATIENT), PurePosixPath())
    if not small:
        raise TriptychError(f"{repo} holds no vocabulary. Name a repository that has a tokenizer.json or spiece.model.")
    return _download(repo, small)
