"""Notices for prompts that will not be read as their writer meant. One mistake gets one notice."""

import re
from collections.abc import Iterable

from ..errors import first_few
from . import habits
from .habits import NUMBER, WORDS, Habit, shown
from .syntax import hide_escapes, show_escapes, weigh

MAX_NOTICES = 8
_WEIGHT_END = re.compile(rf":\s?{NUMBER}(?=\s?\))")
_LOST = re.compile(rf"\(({WORDS}?:\s?{NUMBER})|([^\s()]{{1,30}}:{NUMBER})\)")


def _find(known: Iterable[Habit], hidden: str, notices: list[str]) -> str:
    """Add the notices of these habits. Return the text without what they named, so that no other names it again."""
    for habit in known:
        kept, done = [], 0
        for match in habit.pattern.finditer(hidden):
            if notice := habit.notice(match):
                notices.append(notice)
                kept.append(hidden[done : match.start()])
                done = match.end()
        hidden = " ".join([*kept, hidden[done:]])
    return hidden


def _unmatched(hidden: str, syntax: str) -> str | None:
    depth, has_stray = 0, False
    for bracket in re.findall(r"[()]", hidden):
        if bracket == "(":
            depth += 1
        elif depth:
            depth -= 1
        else:
            has_stray = True
    if syntax == "a1111":
        reaches = (
            "Close the bracket, or write \\(. A bracket is unmatched, so its weight reaches to the end of the prompt."
        )
        return reaches if depth else None
    if not depth and not has_stray:
        return None
    left = [piece for piece, _ in weigh(hidden) if "(" in piece or _WEIGHT_END.search(piece)]
    if not left and not depth:  # a lone smiley costs nothing
        return None
    lost = [shown(match[1] or match[2]) for piece in left for match in _LOST.finditer(piece)]
    effect = f"these weights were lost: {first_few(lost)}" if lost else "it is read as text and gives no weight"
    return f"Match the bracket, or write it as \\( or \\). A bracket is unmatched, so {effect}."


def examine(text: str, syntax: str, weights: bool) -> tuple[list[str], str]:
    """The notices, and the text that none of them names. `weights` says whether the model takes any."""
    if syntax == "plain":
        return [], text
    notices: list[str] = []
    hidden = _find(habits.COMMANDS, hide_escapes(text), notices)
    if weights:
        hidden = _find((*habits.MISSPELLED_WEIGHTS, habits.AND), hidden, notices)
        if unmatched := _unmatched(hidden, syntax):
            notices.insert(0, unmatched)
        else:
            hidden = _find(habits.MISREAD_BRACKETS, hidden, notices)
        if syntax != "a1111":
            hidden = _find(habits.A1111_ONLY, hidden, notices)
    else:
        hidden = _find(habits.NO_SYNTAX, hidden, notices)
    return list(dict.fromkeys(notices))[:MAX_NOTICES], show_escapes(hidden)
