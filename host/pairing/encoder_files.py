"""Which of the user's files hold a wanted encoder. Only headers are read."""

from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

import folder_paths

from ...errors import TriptychError
from ...notices import gathering
from ...walking import file_times
from .. import folders
from ..fitting import MAX_FILES_OPENED
from ..hosted.files.opening import open_files
from ..hosted.naming import encoders_in


@lru_cache(maxsize=256)
def _held(path: Path, times: object, kind: str) -> list[str]:
    """`times` only makes a changed file a new key."""
    try:
        with gathering(logged=False):
            return [title for file in open_files([path], kind) for title in encoders_in(file) or ()]
    except Exception:  # one odd file in the folder must not cost the message
        return []


def fitting_file(encoder: str, usual: str | None, kind: str, for_stock: bool) -> str | None:
    """A file of the user's that holds this encoder, of those that the loader lists. The closest in name comes first."""
    names = folder_paths.get_filename_list(folders.ENCODERS) if for_stock else folders.encoder_names()
    like = (usual or encoder).lower()
    ranked = sorted(names, key=lambda name: -SequenceMatcher(None, like, Path(name).name.lower()).ratio())
    for name in [name for name in ranked if ":" not in name][:MAX_FILES_OPENED]:
        try:
            path = folders.find_encoder(name)
        except TriptychError:  # a link to nothing
            continue
        if encoder in _held(path, file_times(path), kind):
            return name
    return None
