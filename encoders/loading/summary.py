"""What `triptych inspect` says about a file. It also describes files that would not load."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...configs.recipes import targets_for
from ...errors import TriptychError, first_few, readable_size
from ...weights.bundle import Bundle, open_bundles
from .candidates import Candidate, candidates
from .strangers import no_encoder
from .unused import is_side_data


def _encoder(candidate: Candidate) -> Iterator[tuple[str, bool]]:
    measured, found = candidate.measured, candidate.found
    yield f"{candidate}: {measured.depth} blocks, width {measured.width}, {found.layout.name} names", True
    missing, wrong = candidate.faults(measured)
    yield f"  Fits: {', '.join(targets_for(measured))}", True
    missing += measured.family.optional_tensors(measured)
    missing += [f"block {n}" for n in range(measured.depth, measured.family.full_depth(measured))]
    yield f"  Missing: {first_few(missing, 8) or 'none'}", True
    if wrong:
        yield f"  Wrong shape: {first_few(wrong, 8)}", True
    try:
        checkpoint = candidate.open()
        yield f"  Stored as: {checkpoint.stored_as}", True
        yield from ((f"  Notice: {notice}", True) for notice in (checkpoint.for_stock or checkpoint).notices)
    except TriptychError as error:
        yield f"  Cannot be used: {error}", False


def _bundle(bundle: Bundle) -> Iterator[tuple[str, bool]]:
    count, size = len(bundle.containers), sum(container.stamp.status[0] for container in bundle.containers)
    shards = f" in {count} shards" if count > 1 else ""
    yield f"{bundle.label}: {bundle.container_format}{shards}, {readable_size(size)}", True
    dtypes = Counter(stored.dtype for stored in bundle.tensors.values())
    yield "Tensors: " + ", ".join(f"{number} {dtype}" for dtype, number in dtypes.most_common()), True
    held = candidates(bundle)
    if not held:
        yield str(no_encoder(bundle)), False
        return
    for candidate in held:
        yield from _encoder(candidate)
    used = {key for candidate in held for key in candidate.found.keys}
    unused = [key for key in bundle.tensors if key not in used and not is_side_data(key)]
    yield f"Unused: {first_few(unused, 5) or 'none'}", True


def summarise(path: Path) -> tuple[str, bool]:
    """The description, and whether all that it lists can be used."""
    lines = [line for bundle in open_bundles(path) for line in _bundle(bundle)]
    printable = ("".join(c if c.isprintable() else "?" for c in text) for text, _ in lines)
    return "\n".join(printable), all(usable for _, usable in lines)
