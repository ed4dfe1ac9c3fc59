"""The token view: what each encoder reads, as data for the page and as text. No encoder runs."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ..tokenizers.chunking import Token
from ..tokenizers.reader import Reading
from .bound import BoundEncoder

Cell = dict[str, Any]  # text, weight, kind, and count where it stands for several tokens
_BROKEN = "\ufffd"  # what a part of a letter decodes to
_LONGEST_RUN = 16  # tokens in one cell


class Spelling(Protocol):
    def shown(self, *ids: int) -> str: ...


def _cell(token: Token, width: int | None, vocabulary: Spelling) -> Cell:
    if isinstance(token.id, dict):  # ComfyUI's form of a picture or a sound
        kind, text = "embedding", str(token.id.get("type", "image"))
    elif not isinstance(token.id, int):
        kind = "embedding" if width in (None, token.id.shape[-1]) else "ignored"
        text = f"embedding:{token.label}" if token.label else "embedding"
    elif token.label is not None:
        kind, text = "unreadable", token.label
    else:
        kind, text = "word" if token.word else "control", vocabulary.shown(token.id)
    return {"text": text, "weight": token.weight, "kind": kind}


def _whole_letters(cells: list[Cell], ids: list[Any], decode: Callable[[list[int]], str]) -> list[Cell]:
    """A byte-level vocabulary cuts a rare letter into tokens that spell nothing alone. They get one cell."""
    joined: list[Cell] = []
    unfinished: list[int] = []
    for cell, token in zip(cells, ids, strict=True):
        if cell["kind"] != "word" or _BROKEN not in cell["text"]:
            unfinished = []
            joined.append(cell)
            continue
        if unfinished:
            joined.pop()
        unfinished.append(token)
        joined.append({**cell, "text": decode(unfinished), "count": len(unfinished)})
        if not joined[-1]["text"].rstrip().endswith(_BROKEN) or len(unfinished) == _LONGEST_RUN:
            unfinished = []
    return joined


def token_count(encoder: dict[str, Any]) -> int:
    return sum(cell.get("count", 1) for chunk in encoder["chunks"] for cell in chunk["tokens"])


def chunk_view(tokens: list[Token], padding: int, width: int | None, vocabulary: Spelling) -> dict[str, Any]:
    """Describe one chunk of any encoder: its tokens without the padding, and how much of that there is."""
    cells = [_cell(token, width, vocabulary) for token in tokens]
    cells = _whole_letters(cells, [token.id for token in tokens], lambda ids: vocabulary.shown(*ids))
    return {"tokens": cells, "padding": padding}


def _chunk(tokens: list[Token], bound: BoundEncoder) -> dict[str, Any]:
    slot, encoder = bound.slot, bound.encoder
    shown = max((row + 1 for row, token in enumerate(tokens) if token.word), default=0 if slot.start is None else 1)
    if slot.end is not None:
        shown += 1
    return chunk_view(tokens[:shown], len(tokens) - shown, encoder.architecture.width, encoder.vocabulary)


def token_view(encoders: Mapping[str, BoundEncoder], readings: Mapping[str, Reading]) -> dict[str, Any]:
    shown = [
        {"name": bound.encoder.name, "chunks": [_chunk(chunk, bound) for chunk in readings[key].chunks]}
        for key, bound in encoders.items()
    ]
    notices = dict.fromkeys(notice for key in encoders for notice in readings[key].notices)
    return {"encoders": shown, "notices": list(notices)}


def _spelled(cell: Cell) -> str:
    text = cell["text"].strip().replace("\n", "\\n") or repr(cell["text"])
    text = f"<{cell['kind']} {text}>" if cell["kind"] in ("unreadable", "ignored") else text
    return text if cell["weight"] == 1 else f"{text}:{cell['weight']:g}"


def as_text(view: dict[str, Any]) -> str:
    lines = []
    for encoder in view["encoders"]:
        lines.append(f"{encoder['name']}: {token_count(encoder)} tokens")
        for number, chunk in enumerate(encoder["chunks"], 1):
            padding = f" (+{chunk['padding']} padding)" if chunk["padding"] else ""
            lines.append(f"  chunk {number}: {' | '.join(map(_spelled, chunk['tokens']))}{padding}")
    return "\n".join([*lines, *(f"Notice: {notice}" for notice in view["notices"])])
