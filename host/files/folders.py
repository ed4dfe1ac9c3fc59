"""ComfyUI's model folders: the names that the nodes offer, and the paths behind them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import folder_paths

from ...engine.hashing import digest
from ...errors import TriptychError, quoted
from ...walking import file_times, real_path
from ...weights.sources import is_shard_index, is_weight_file
from .listings import files_under

ENCODERS, SLIDERS = "text_encoders", "control_vectors"
_OTHERS = ("checkpoints", "diffusers")


def roots(kind: str) -> list[Path]:
    """Return the folders of this kind, with those in extra_model_paths.yaml. ComfyUI need not know the kind."""
    listed = folder_paths.folder_names_and_paths.get(kind, ([],))[0]
    return list(dict.fromkeys(map(Path, [*listed, os.path.join(folder_paths.models_dir, kind)])))


def _listed(kind: str) -> Iterator[tuple[Path, list[str]]]:
    for root in roots(kind):
        yield from files_under(root).items()


def encoder_names() -> list[str]:
    names = []
    for kind in (ENCODERS, *_OTHERS):
        found = set()
        for place, files in _listed(kind):
            held = [place / name for name in files if is_weight_file(name) or is_shard_index(name)]
            is_model = "model_index.json" in files or (held and "config.json" in files)
            found.update([*held, place] if is_model and place.parts else held)
        names += sorted(("" if kind == ENCODERS else f"{kind}:") + path.as_posix() for path in found)
    return names


def slider_names() -> list[str]:
    paths = {place / name for place, files in _listed(SLIDERS) for name in files if name.lower().endswith(".gguf")}
    return sorted(path.as_posix() for path in paths if not path.stem.endswith("__debias"))


def _relative(name: str) -> Path:
    """Return the name as a path inside a folder. A workflow saved on Windows has backslashes."""
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not path.parts or any(mark in name for mark in "\0:"):
        raise TriptychError(f"{quoted(name)} is not a name inside the folder. Choose or type a plain file name.")
    return Path(*path.parts)


def find(kind: str, name: str) -> Path:
    relative = _relative(name)
    for root in roots(kind):
        if os.path.exists(root / relative):
            return root / relative
    raise TriptychError(f"{quoted(name, 200)} is not in models/{kind}. Put the file there, or choose another.")


def find_encoder(name: str) -> Path:
    kind, colon, rest = name.partition(":")
    known = colon and kind in folder_paths.folder_names_and_paths and kind != "custom_nodes"
    return find(kind, rest) if known else find(ENCODERS, name)


def _new_file(folder: Path, name: str, extension: str) -> Path:
    if not name.strip():
        raise TriptychError("name is empty. Type a name for the new file.")
    relative = _relative(name.strip())
    if any(mark in name for mark in '<>"|?*') or not name.isprintable():
        raise TriptychError(f'{quoted(name)} cannot be a file name. Leave out < > " | ? and *.')
    return folder / (relative if relative.suffix.lower() == extension else f"{relative}{extension}")


def new_slider(name: str) -> Path:
    return _new_file(roots(SLIDERS)[0], name, ".gguf")


def saved_encoders() -> Path:
    """output/clip, which ComfyUI counts among its text-encoder folders."""
    return Path(folder_paths.get_output_directory(), "clip")


def new_encoder(name: str, extension: str) -> Path:
    return _new_file(saved_encoders(), name, extension)


def saved_as(destination: Path) -> list[Path]:
    """Return the files that a save under this name leaves: the one file, or its shards and their index."""
    stem, ending = re.escape(destination.stem), re.escape(destination.suffix)
    own = re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}})?{ending}(\.index\.json)?", re.IGNORECASE)
    names = os.listdir(destination.parent) if os.path.isdir(destination.parent) else []
    return [destination.with_name(name) for name in sorted(names) if own.fullmatch(name)]


def check_name_is_free(destination: Path) -> None:
    """Refuse a name that another folder has: the loaders know a file by its name alone, and would open that one."""
    relative = destination.relative_to(saved_encoders())
    for root in roots(ENCODERS):
        if real_path(root) != real_path(saved_encoders()) and (taken := saved_as(root / relative)):
            raise TriptychError(
                f"{taken[0].name} is already in {taken[0].parent}, and the loaders would open that file instead of "
                "the new one. Choose another name."
            )


def contents_identity(kind: str) -> str:
    """Return a fingerprint that changes when any file in the folders of this kind is added, removed or replaced."""
    paths = [
        root / place / name for root in roots(kind) for place, names in files_under(root).items() for name in names
    ]
    return digest([(str(path), file_times(path)) for path in paths])


def loadable_identity() -> list[str]:
    """Return fingerprints of the folders that stock's text-encoder loaders read."""
    return [contents_identity(kind) for kind in (ENCODERS, "checkpoints")]


def embeddings_identity() -> str:
    """Return a fingerprint of the embeddings, for the node that makes a CLIP: stock's encode nodes ignore them."""
    return contents_identity("embeddings")


def embeddings() -> list[str]:
    return list(folder_paths.get_folder_paths("embeddings"))


def templates() -> Path:
    return Path(folder_paths.get_input_directory())


def vocabularies() -> tuple[Path, ...]:
    """Return the LLM vocabularies that come with ComfyUI."""
    folder = Path(folder_paths.__file__).parent / "comfy" / "text_encoders"
    return folder / "llama_tokenizer", folder / "qwen25_tokenizer"
