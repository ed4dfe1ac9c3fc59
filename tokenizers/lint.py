"""Notices for prompts that will not be read as their writer meant. Every pattern is bounded, so time is linear."""

import re
from collections.abc import Iterator

from ..errors import first_few, quoted
from .syntax import hide_escapes, show_escapes, weigh

_WORDS = r"[^()（）]{1,200}"
_NUMBER = r"[+-]?\d{0,9}\.?\d{1,9}"
_WEIGHT = re.compile(rf"\({_WORDS}:\s?{_NUMBER}\s?\)")
_WEIGHT_END = re.compile(rf":\s?{_NUMBER}(?=\s?\))")
_LOST = re.compile(rf"\(({_WORDS}?:\s?{_NUMBER})|([^\s()]{{1,30}}:{_NUMBER})\)")
_SPELLING = re.compile(rf"[(（]({_WORDS})[:：]\s?([+-]?\d{{1,3}}(?:[.,，。．]\d{{1,3}})?)\s?[)）]")
_RATIO = re.compile(r"\((?:[^()]{0,200}[^()\w.])?\d{1,4}(?:\.\d{1,3})?:(\d{1,4})\)")
_HUGE = re.compile(rf"\({_WORDS}:\s?([+-]?[1-9]\d{{1,9}})\s?\)")
_LORA = re.compile(r"<(?:lora|lyco|hypernet):[^<>]{1,200}>", re.IGNORECASE)
_SQUARE = re.compile(r"(?<!\\)\[[^][]{1,200}\]")
_SCHEDULE = re.compile(rf":\s?{_NUMBER}\s?\]|\|")


def _shown(text: str) -> str:
    return quoted(show_escapes(text))


def _unmatched(hidden: str, syntax: str) -> Iterator[str]:
    depth = strays = 0
    for bracket in re.findall(r"[()]", hidden):
        strays += bracket == ")" and depth == 0
        depth = depth + 1 if bracket == "(" else max(depth - 1, 0)
    if syntax == "a1111":
        if depth:
            yield "A bracket is unmatched, so its weight reaches to the end of the prompt. Close it, or write \\(."
        return
    if not depth and not strays:
        return
    left = [piece for piece, _ in weigh(hidden) if "(" in piece or _WEIGHT_END.search(piece)]
    lost = [_shown(match[1] or match[2]) for piece in left for match in _LOST.finditer(piece)]
    if left or depth:  # a lone smiley costs nothing
        effect = f"these weights were lost: {first_few(lost)}" if lost else "it is read as text and gives no weight"
        yield f"A bracket is unmatched, so {effect}. Match it, or write it as \\( or \\)."


def _weights(hidden: str) -> Iterator[str]:
    for match in _SPELLING.finditer(hidden):
        if not _WEIGHT.fullmatch(match[0]):
            working = f"({match[1]}:{re.sub('[,，。．]', '.', match[2])})"
            yield f"{_shown(match[0])} is not read as that weight. Write {_shown(working)}."
    for match in (*_RATIO.finditer(hidden), *_HUGE.finditer(hidden)):
        escaped = f"\\{match[0][:-1]}\\)"
        yield f"{_shown(match[0])} is read as weight {match[1]}. To keep it as text, write {_shown(escaped)}."


def _foreign(text: str, syntax: str, weights: bool) -> Iterator[str]:
    for match in _LORA.finditer(text):
        yield f"{quoted(match[0])} is read as text here. Load the LoRA with a Load LoRA node."
    understood = syntax == "a1111" and weights
    advice = "Use the Triptych Encode node with a1111 syntax" if weights else "This model takes no prompt syntax"
    if not understood and re.search(r"\bBREAK\b", text):
        yield f"BREAK is read as text here. {advice}."
    for match in _SQUARE.finditer(text):
        if _SCHEDULE.search(match[0]):
            yield f"{quoted(match[0])} is read as text here, not as a schedule. Use ConditioningSetTimestepRange."
        elif not understood and weights:
            yield f"{quoted(match[0])} is read as text here. Write {quoted(f'({match[0][1:-1]}:0.9)')} to weaken it."


def lint(text: str, syntax: str, weights: bool, limit: int = 8) -> list[str]:
    if syntax == "plain":
        return []
    hidden = hide_escapes(text)
    if weights:
        found = [*_unmatched(hidden, syntax), *_weights(hidden)]
    else:
        found = [f"{_shown(m[0])} is read as text: this model takes no weights." for m in _WEIGHT.finditer(hidden)]
    return list(dict.fromkeys([*found, *_foreign(text, syntax, weights)]))[:limit]
