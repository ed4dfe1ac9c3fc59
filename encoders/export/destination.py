"""The files of a conversion: their names, the index and config.json beside them, and what earlier ones left there."""

import json
import os
import shutil
from pathlib import Path

from ...atomic import refuse_existing
from ...errors import TriptychError, readable_size
from ...weights.containers.contents import PendingTensor
from ...weights.sources import MAX_SHARDS, SHARD, read_json, whole_name
from ..checkpoint import Checkpoint

Shards = dict[Path, list[PendingTensor]]
_TRANSFORMERS_NAMES = ("model.safetensors", "flax_model.msgpack")


def split(destination: Path, tensors: list[PendingTensor], limit: int | None) -> Shards:
    groups: list[list[PendingTensor]] = [[]]
    for tensor in tensors:
        if limit and groups[-1] and sum(held.size for held in groups[-1]) + tensor.size > limit:
            groups.append([])
        groups[-1].append(tensor)
    count = len(groups)
    if count > MAX_SHARDS:
        raise TriptychError(f"That would make {count} shards; the limit is {MAX_SHARDS}. Choose a larger size.")
    if count == 1:
        return {destination: tensors}
    return {destination.with_stem(f"{destination.stem}-{n:05}-of-{count:05}"): g for n, g in enumerate(groups, 1)}


def index_path(destination: Path) -> Path:
    return destination.with_name(destination.name + ".index.json")


def index_text(shards: Shards, separator: str) -> str:
    where = {tensor.name.replace(".", separator): path.name for path, shard in shards.items() for tensor in shard}
    total = sum(tensor.size for shard in shards.values() for tensor in shard)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=1)


def config_path(destination: Path) -> Path | None:
    """Only a file with a name that transformers looks for has a config.json."""
    return destination.with_name("config.json") if destination.name in _TRANSFORMERS_NAMES else None


def config_can_stay(path: Path, config: str, checkpoint: Checkpoint) -> bool:
    """Whether the config.json that is there is the one that we would write, or the model's own."""
    try:
        held = read_json(path)
        is_own = checkpoint.own_folder and held == read_json(checkpoint.bundle.path.with_name(path.name))
    except TriptychError:
        return False
    return is_own or held == json.loads(config)


def earlier_files(destination: Path) -> list[Path]:
    """What goes by this name now, whole or in shards. Any of it could be loaded in place of the new files."""
    shards = [path for path in destination.parent.iterdir() if SHARD.fullmatch(path.name)]
    own_shards = sorted(path for path in shards if path.with_name(whole_name(path.name)) == destination)
    return [path for path in (destination, index_path(destination), *own_shards) if os.path.lexists(path)]


def check_replaceable(paths: list[Path], checkpoints: list[Checkpoint], overwrite: bool) -> None:
    sources = [stamp.path for checkpoint in checkpoints for stamp in checkpoint.bundle.stamps if stamp.path.exists()]
    for path in paths:
        if path.is_dir():
            raise TriptychError(f"{path} is a folder. Choose another name.")
        if path.exists() and any(os.path.samefile(path, source) for source in sources):
            raise TriptychError(f"{path} is the file being converted. Choose another name.")
    for path in paths:
        refuse_existing(path, overwrite)


def check_room(destination: Path, size: int) -> None:
    free = shutil.disk_usage(destination.parent).free
    if size > free:
        raise TriptychError(
            f"{destination} needs {readable_size(size)}, and its disk has {readable_size(free)} free. "
            "Make room, or choose another folder."
        )
