"""The errors that a user can cause, and the phrases that they share."""

import math
from collections.abc import Collection, Iterable


class TriptychError(Exception):
    """The base of every error that a user can cause. Its message says what was found, and what to do.

    >>> try:
    ...     triptych.load("clip_l.safetensors", precision="fp64")
    ... except triptych.TriptychError as error:
    ...     print(error)
    Unknown precision "fp64". Choose one of: auto, ...
    """


class FinalError(TriptychError):
    """ComfyUI's own loader would fail too, or give a wrong result. So a hosted encoder has no fallback for it."""


class PromptError(FinalError):
    """The fault lies in one prompt, so others can still be encoded."""


class SeveralEncoders(TriptychError):
    """A source holds encoders for several parts, and none was chosen."""

    def __init__(self, text: str, parts: Iterable[str] = ()) -> None:
        super().__init__(text)
        self.parts = list(parts)


class NotFiniteError(TriptychError):
    """A pass gave NaN or infinity."""

    def __init__(self, text: str, stage: str = "") -> None:
        super().__init__(text)
        self.stage = stage  # the first that did


def clip_skip_advice(label: str, block: int, depth: int) -> str:
    return (
        f"Use a CLIP Set Last Layer node at {block - depth - 1}, or another file. {label} is damaged in the last "
        f"{depth - block} of its {depth} blocks, which give NaN, as in some merged models."
    )


def is_interrupt(error: BaseException) -> bool:
    """Whether the user has cancelled the run. Older versions of ComfyUI say so with an ordinary Exception."""
    return isinstance(error, KeyboardInterrupt) or type(error).__name__ == "InterruptProcessingException"


def is_final(error: BaseException) -> bool:
    """Whether the error must end the run, with no fallback tried."""
    return isinstance(error, FinalError) or is_interrupt(error)


def first_few(items: Iterable[str], limit: int = 3) -> str:
    items = list(items)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def quoted(text: object, limit: int = 60) -> str:
    """Outside text for a message: on one line, printable and short."""
    line = " ".join(str(text).split())
    line = line if len(line) <= limit else line[: limit - 3] + "..."
    return '"' + "".join(c if c.isprintable() else "?" for c in line) + '"'


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise TriptychError(f"Unknown {what} {quoted(value)}. Choose one of: {', '.join(choices)}.")


def finite(value: object, what: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise TriptychError(f"{what} is {quoted(value)}, which is not a number. Write it like 0.5 or -1.")
    return number


def check_pickles_are_safe(name: str, torch_version: str, kind: type[TriptychError] = TriptychError) -> None:
    """Before torch 2.6, weights_only could be made to run code (CVE-2025-32434)."""
    if [int(number) for number in torch_version.split(".")[:2]] < [2, 6]:
        raise kind(
            f"{name} is a pickle, which is safe to open only with torch 2.6 or later, and this is {torch_version}. "
            "Update torch, or get the file as safetensors."
        )


def readable_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def missing_package(error: ImportError, listed_in: str = "requirements.txt") -> TriptychError:
    return TriptychError(
        f"This needs a package that is not installed ({error}). "
        f"In Triptych's folder, with ComfyUI's Python, run: python -m pip install -r {listed_in}"
    )
