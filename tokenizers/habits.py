"""What people type out of habit, often from another tool, and the notice that each gets.

Patterns run on text with hidden escapes. Every one is bounded, so time is linear.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import quoted
from .syntax import show_escapes

WORDS = r"[^()（）]{1,200}"
NUMBER = r"[+-]?\d{0,9}\.?\d{1,9}"
_LETTER = r"[^\W\d_]"
_USUAL_WEIGHT = r"-?[0-2]?\.\d{1,3}"
_TAG = r"(?<![\w'-])[\w'-]{1,40}"
_WEIGHT = re.compile(rf"\({WORDS}:\s{{0,9}}{NUMBER}\s{{0,9}}\)")
_SENTENCES = re.compile(r"[a-z)]\.\s{1,3}[A-Z]")
# Words whose number is a measurement and no weight.
_MEASURED = re.compile(r"[a-z]|aperture|version|ratio|scale|zoom|speed|duration|height|width|size", re.IGNORECASE)


@dataclass(frozen=True)
class Habit:
    pattern: re.Pattern[str]
    notice: Callable[[re.Match[str]], str | None]  # None where a closer look finds no mistake


def shown(text: str) -> str:
    return quoted(show_escapes(text))


def _habit(pattern: str, notice: Callable[[re.Match[str]], str | None]) -> Habit:
    return Habit(re.compile(pattern), notice)


def _as_text(pattern: str, advice: str) -> Habit:
    return _habit(pattern, lambda match: f"{shown(match[0])} is read as text here. {advice}")


def _respelled(match: re.Match[str], words: str, weight: str) -> str:
    return f"{shown(match[0])} is not read as that weight. Write {shown(f'({words.strip()}:{weight})')}."


def _misspelled_weight(match: re.Match[str]) -> str | None:
    if _WEIGHT.fullmatch(match[0]):
        return None
    return _respelled(match, match["words"], re.sub("[.,，。．]+", ".", match["weight"]))


def _weight_elsewhere(match: re.Match[str]) -> str | None:
    return None if _MEASURED.fullmatch(match["words"]) else _respelled(match, match["words"], match["weight"])


def _plus_or_minus(match: re.Match[str]) -> str:
    factor = 1.1 if match["signs"][0] == "+" else 0.9
    return _respelled(match, match["words"], f"{factor ** len(match['signs']):.2f}".rstrip("0"))


def _escaped(bracketed: str) -> str:
    return quoted(show_escapes(bracketed).replace("(", "\\(").replace(")", "\\)"))


def _read_as_weight(match: re.Match[str]) -> str:
    return f"{shown(match[0])} is read as weight {match['weight']}. To keep it as text, write {_escaped(match[0])}."


def _huge_weight(match: re.Match[str]) -> str:
    return f"{_read_as_weight(match)} Usual weights lie between 0.5 and 1.5."


def _emoticon(match: re.Match[str]) -> str:
    kept = shown(f"{match[0][:-1]}:1.1)")
    return f"{shown(match[0])} is read as weight {match['weight']}, not as a face. To keep the face, write {kept}."


def _name_with_brackets(match: re.Match[str]) -> str:
    return f"The brackets of {shown(match[0])} are read as emphasis. To keep them as text, write {_escaped(match[0])}."


def _takes_no_weights(match: re.Match[str]) -> str:
    return (
        f"{shown(match[0])} is read as text: this model takes no weights. "
        "The Triptych Prompt Weights node adds them to most such models. Or say in words what matters."
    )


def _in_prose(match: re.Match[str]) -> bool:
    """Among sentences, AND is emphasis and {{name}} is a placeholder. The look is bounded, like the patterns."""
    return _SENTENCES.search(match.string, max(0, match.start() - 500), match.end() + 500) is not None


def _braces(match: re.Match[str]) -> str | None:
    return None if _in_prose(match) else _respelled(match, match["words"], f"{1.05 ** len(match['braces']):.2f}")


def _blend(match: re.Match[str]) -> str | None:
    text, start, end = match.string, match.start(), match.end()
    before, after = text[max(0, start - 40) : start].split()[-1:], text[end : end + 40].split()[:1]
    if not before or not after or (before[0].isupper() and after[0].isupper()) or _in_prose(match):
        return None
    return (
        "AND is read as text here. To blend two prompts, encode each and join them with Conditioning (Combine), "
        "or use the encode node of the pack comfyui-prompt-control, which reads AND."
    )


def _schedule(match: re.Match[str]) -> str | None:
    if not re.search(_LETTER, match[0]) or '"' in match[0]:  # a time, or JSON
        return None
    return (
        f"{shown(match[0])} is read as text here, not as a schedule. To change the prompt partway, encode each "
        "prompt on its own and use the ConditioningSetTimestepRange node, or the pack comfyui-prompt-control."
    )


def _weakened(match: re.Match[str]) -> str | None:
    """Lyrics and structured prompts head their sections with [Chorus] or [SPEECH]:, which is meant as text."""
    text, words = match.string, match["words"]
    starts_line = match.start() == 0 or text[match.start() - 1] == "\n"
    follows = text[match.end() : match.end() + 3].lstrip(" \r")[:1]
    alone = starts_line and "\n" in (follows, text[match.start() - 1 : match.start()]) and follows in ("", "\n")
    if words.isupper() or follows == ":" or alone or (starts_line and words[0].isupper() and follows != ","):
        return None
    return f"{shown(match[0])} is read as text here. Write {shown(f'({words}:0.9)')} to weaken it."


# Other tools' commands, which no syntax here takes.
COMMANDS = (
    _as_text(
        r"(?m)^(?:Negative prompt:|Steps: \d{1,4}, Sampler:)(?s:.*)",
        "It looks like another tool's settings. Remove them, and put the negative prompt in a node of its own.",
    ),
    _as_text(r"(?i)<(?:lora|lyco|hypernet):[^<>]{1,200}>", "Remove it, and load the LoRA with a Load LoRA node."),
    _habit(
        r"(?i)<(?:embed|embedding):([^<>\s]{1,200})>",
        lambda match: f"{shown(match[0])} is read as text here. Write {shown('embedding:' + match[1])}.",
    ),
    _habit(
        r"(?<![\w<])(?!embedding:)(?i:embed{1,2}ings?|embeds?|emb)[:：;](?P<name>[^\s,():]{1,200})",
        lambda match: (
            f"{shown(match[0])} is read as text. For an embedding, write {shown('embedding:' + match['name'])}."
        ),
    ),
    _as_text(r"<(?:segment|wildcard|random|region|preset):[^<>]{1,200}>", "It is SwarmUI's. Remove it."),
    _as_text(
        r"(?<!\S)(?:(?:--|—)(?:ar|aspect|v|q|s|c|stylize|chaos|style|niji|no|seed|sref|cref|iw) [^\s()]{1,40} ?){1,20}",
        "It is Midjourney's. Remove it; size, seed and the negative prompt are set in other nodes.",
    ),
    _as_text(r"(?<!\w)__[^\W_][\w/*.-]{0,100}__(?!\w)", "A wildcard needs a wildcard node before this one."),
    _as_text(r'\{[^{}|"\n]{1,200}\|[^{}"\n]{0,200}\}', "A choice is made only in a text box on ComfyUI's page."),
    _habit(r"(?<!\\)\[(?:[^][\n]{1,200}:(?:\d{1,3}| ?\d?\.\d{1,3}) ?|[^][|\n]{1,200}\|[^][\n]{0,200})\]", _schedule),
)

# These look like weights and give none.
MISSPELLED_WEIGHTS = (
    _habit(
        rf"[(（](?P<words>{WORDS})[:：]\s?(?P<weight>[+-]?\d{{1,3}}(?:[.,，。．]{{1,2}}\d{{1,3}})?)[.,]?\s?[)）]",
        _misspelled_weight,
    ),
    _habit(rf"\((?P<words>{WORDS}?{_LETTER})[;,] ?(?P<weight>{_USUAL_WEIGHT})\)", _weight_elsewhere),
    # InvokeAI's (red)1.3 and (red)++, and a weight that slipped out of its brackets.
    _habit(rf"\((?P<words>[^():]{{1,200}})\):?(?P<weight>{_USUAL_WEIGHT})(?![\w:.]|\s?\))", _weight_elsewhere),
    _habit(r"\((?P<words>[^():]{1,200})\)(?P<signs>\+{1,6}|-{1,6})(?=,|\s|$)", _plus_or_minus),
    _habit(rf"(?<![\w'-])(?P<words>{_LETTER}{{3,40}})(?P<signs>\+{{2,6}})(?=,|\s|$)", _plus_or_minus),
    # NovelAI's 1.3::red:: and {{red}}, and Midjourney's red::2.
    _habit(r"(?<![\w.])(?P<weight>-?\d(?:\.\d{1,3})?)::(?P<words>[^:()]{1,200})::", _weight_elsewhere),
    _habit(r'(?P<braces>\{{2,9})(?P<words>[^\W\d_][^{}"_:()]{0,200})\}{2,9}', _braces),
    _habit(rf"(?P<words>{_TAG}) ?::(?P<weight>-?\d?\.?\d{{1,2}})(?![\w:.]|\s?\))", _weight_elsewhere),
)

# These give a weight that was not meant, or none. They assume that the brackets match.
MISREAD_BRACKETS = (
    _habit(
        rf"\({WORDS}?{_LETTER}:\s?{_USUAL_WEIGHT}\s?:\s?{NUMBER}\s?\)",
        lambda match: f"{shown(match[0])} has two weights, and only the last counts. Keep one.",
    ),
    _habit(r"\([^()]{1,200}[\s>]:(?P<weight>[30])\)", _emoticon),
    _habit(r"\((?:[^()]{0,200}[^()\w.])?\d{1,4}(?:\.\d{1,3})?:(?P<weight>\d{1,4})\)", _read_as_weight),
    _habit(rf"\({WORDS}:\s?(?P<weight>[+-]?[1-9]\d{{1,9}})\s?\)", _huge_weight),
    _habit(rf"{_TAG}(?<=_)\([\w'!/-]{{1,60}}\)", _name_with_brackets),
    _habit(
        rf"(?<![:/\\.])(?P<words>{_TAG})(?<={_LETTER})[:：](?P<weight>{_USUAL_WEIGHT})(?=,|\.?$|\.?\s(?!\s{{0,9}}\)))",
        _weight_elsewhere,
    ),
)

AND = _habit(r"(?<=[\s,)\]])AND(?:_PERP|_SALT|_TOPK)?(?=[\s(\[])", _blend)

# What the a1111 syntax understands and the comfy syntax does not.
A1111_ONLY = (
    _habit(
        r"\bBREAK\b",
        lambda match: "BREAK is read as text here. Use the Triptych Encode node with a1111 syntax, or remove it.",
    ),
    _habit(rf"(?<![\\\w])\[{{1,9}}(?P<words>{_LETTER}(?:{_LETTER}|[ ,'_-]){{0,200}})\]{{1,9}}", _weakened),
)

# For a model that takes no prompt syntax at all.
NO_SYNTAX = (
    _habit(
        rf"\({WORDS}(?::\s?-?\d?\.\d{{1,3}}|(?<={_LETTER}):-?\d)\s?\)",
        _takes_no_weights,
    ),
    _habit(rf"\({WORDS}?{_LETTER}:{_USUAL_WEIGHT}(?![\w.])(?![^()]{{0,200}}\))", _takes_no_weights),  # left open
    _habit(rf"（{WORDS}[:：]{_USUAL_WEIGHT}[)）]|\({WORDS}：{_USUAL_WEIGHT}[)）]", _takes_no_weights),
    _habit(r"\bBREAK\b", lambda match: "BREAK is read as text: this model takes no prompt syntax. Remove it."),
)
