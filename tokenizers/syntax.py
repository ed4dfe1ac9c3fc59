"""Prompt syntax: from text to weighted segments."""

import math
import re
from dataclasses import dataclass

from ..errors import PromptError, TriptychError, quoted

SYNTAXES = ("comfy", "a1111", "plain")
MAX_CHARACTERS = 65_536
MAX_NESTING = 100
EMPHASIS = 1.1

# Escaped brackets hide behind characters that check_prompt keeps out of any prompt.
_OPEN, _CLOSE = "\ud800", "\ud801"
_BRACKET = re.compile(r"[()]")
_A1111 = re.compile(r"\\[][()\\]|[][()]|:\s{0,9}([+-]?[\d.]{1,20})\s{0,9}\)|\bBREAK\b")


@dataclass(frozen=True)
class Segment:
    text: str
    weight: float = 1.0
    breaks: bool = False  # a new chunk starts here
    literal: tuple[int, int] | None = None  # a span of the text in which nothing is special


def check_prompt(text: object) -> None:
    if not isinstance(text, str):
        raise PromptError(f"The prompt must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise PromptError(f"Shorten the prompt. It has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    if broken := re.search("[\ud800-\udfff]", text):
        raise PromptError(f"Type the prompt again. It has a broken character at position {broken.start() + 1}.")


def _too_deep() -> PromptError:
    return PromptError(f"Remove some brackets. The prompt nests brackets more deeply than the limit of {MAX_NESTING}.")


def hide_escapes(text: str) -> str:
    return text.replace("\\)", _CLOSE).replace("\\(", _OPEN)


def show_escapes(text: str) -> str:
    return text.replace(_CLOSE, ")").replace(_OPEN, "(")


def _top_level(text: str) -> list[str]:
    """Cut before and after each outermost bracket. As in ComfyUI, a stray `)` takes the depth below zero."""
    cuts, depth = [0], 0
    for bracket in _BRACKET.finditer(text):
        opens = bracket[0] == "("
        depth += 1 if opens else -1
        if depth == opens:
            cuts.append(bracket.start() if opens else bracket.end())
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True) if start < stop]


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def weigh(hidden: str, weight: float = 1.0, depth: int = 0) -> list[tuple[str, float]]:
    """ComfyUI's rules, on text with hidden escapes: `(x)` multiplies the weight, and `(x:n)` sets it."""
    if depth > MAX_NESTING:
        raise _too_deep()
    weighed = []
    for piece in _top_level(hidden):
        if piece[0] + piece[-1] != "()":
            weighed.append((piece, weight))
            continue
        words, _, tail = piece[1:-1].rpartition(":")
        number = _number(tail) if words else None
        inner = (piece[1:-1], weight * EMPHASIS) if number is None else (words, number)
        weighed += weigh(*inner, depth + 1)
    return weighed


def _a1111(text: str) -> list[Segment]:
    """Nested weights multiply, `[x]` divides, and a bracket that is never closed reaches to the end."""
    parents, factors = [0], [1.0]  # one entry for each bracket, after that of no bracket
    stacks = {"(": [0], "[": [0]}
    pieces: list[tuple[str | None, int, int]] = []
    done = 0

    def add(piece: str | None) -> None:
        if piece != "":
            pieces.append((piece, stacks["("][-1], stacks["["][-1]))

    for match in _A1111.finditer(text):
        add(text[done : match.start()])
        mark, done = match[0], match.end()
        stack = stacks["[" if mark in "[]" else "("]
        if mark in stacks:
            parents.append(stack[-1])
            factors.append(EMPHASIS if mark == "(" else 1 / EMPHASIS)
            stack.append(len(factors) - 1)
            if len(stack) > MAX_NESTING + 1:
                raise _too_deep()
        elif mark[0] == "\\" or mark == "BREAK":
            add(None if mark == "BREAK" else mark[1])
        elif len(stack) == 1:
            add(mark)
        elif match[1] and (number := _number(match[1])) is not None:
            factors[stack.pop()] = number
        else:
            add(mark[:-1])
            stack.pop()
    add(text[done:])
    for index, parent in enumerate(parents):
        factors[index] *= factors[parent]
    runs: list[tuple[list[str], float, bool]] = []
    for piece, round_bracket, square_bracket in pieces:
        weight = 1.0 if piece is None else factors[round_bracket] * factors[square_bracket]
        if piece is not None and runs and runs[-1][1] == weight:
            runs[-1][0].append(piece)
        else:
            runs.append(([piece or ""], weight, piece is None))
    return [Segment("".join(texts), weight, breaks) for texts, weight, breaks in runs]


def split_template(template: str) -> tuple[str, str]:
    """The text before and after the prompt's place. No other brace means anything."""
    places = re.split(r"\{(?:prompt)?\}", template)
    if len(places) != 2:
        raise TriptychError(f"The template {quoted(template)} must have one {{}}, where the prompt goes.")
    return places[0], places[1]


def parse(text: str, syntax: str, weights: bool = True, template: str | None = None) -> list[Segment]:
    before, after = split_template(template) if template else ("", "")
    if syntax == "plain":
        return [Segment(before + text + after, literal=(len(before), len(before) + len(text)))]
    if not weights:
        return [Segment(before + show_escapes(hide_escapes(text)) + after)]
    if syntax == "a1111":
        escape = {ord(mark): "\\" + mark for mark in "()[]\\"}
        segments = _a1111(before.translate(escape) + text + after.translate(escape))
    else:
        escape = {ord("("): _OPEN, ord(")"): _CLOSE}
        hidden = before.translate(escape) + hide_escapes(text) + after.translate(escape)
        segments = [Segment(show_escapes(piece), weight) for piece, weight in weigh(hidden)]
    for segment in segments:
        if not math.isfinite(segment.weight):
            raise PromptError(f"Use a weight near 1. The weight of {quoted(segment.text)} is too large.")
    return segments
