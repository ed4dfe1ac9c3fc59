"""How far one encoder's output is from another's: the figures, as text and as a plot."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...atomic import replacing
from ...errors import TriptychError, check_choice, quoted

PLOT_FORMATS = ("png", "svg", "pdf")


def percent(error: float) -> str:
    return f"{100 * error:.0f}%" if error >= 1 else f"{100 * error:.3g}%"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def plot_format(path: Path) -> str:
    """It raises if no plot could be written there, so that this is known before any encoder runs."""
    kind = path.suffix.lower().removeprefix(".")
    check_choice("plot file extension", kind, PLOT_FORMATS)
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise TriptychError("A plot needs matplotlib. Run: python -m pip install matplotlib") from error
    return kind


@dataclass(frozen=True)
class TokenError:
    error: float
    text: str
    prompt: str
    position: int  # among the prompt's tokens, from 0


@dataclass(frozen=True)
class Yardstick:
    """The errors of common formats on one real model, against its float32 weights."""

    model: str
    errors: dict[str, float]  # by format, the smallest first

    def around(self, error: float) -> str:
        """Return a line that puts an error in its place among these."""
        ranked = sorted([*self.errors.items(), ("THIS", error)], key=lambda entry: entry[1])
        return f"For scale, on {self.model}: " + " < ".join(f"{name} {percent(value)}" for name, value in ranked)


@dataclass(frozen=True)
class Comparison:
    """An error is the norm of the difference over the norm of the reference, with all tokens taken together."""

    reference: str
    other: str
    prompts: int
    tokens: int
    error: float  # of the output: the last block with the final norm
    cosine: float
    blocks: list[float]  # the error after each block; the last is the output's
    worst: list[TokenError]  # the worst first
    pooled_error: float | None = None  # of a CLIP's projected pooled vector
    yardstick: Yardstick | None = None

    @property
    def summary(self) -> str:
        sample = f"{_counted(self.prompts, 'prompt')}, {_counted(self.tokens, 'token')}"
        return f"error {percent(self.error)}, cosine {self.cosine:.6f} ({sample})"

    def lines(self) -> list[str]:
        """The report, but for the blocks."""
        lines = [f"{self.other} against {self.reference}", f"Output: {self.summary}"]
        if self.pooled_error is not None:
            lines.append(f"Pooled vector: error {percent(self.pooled_error)}")
        if not any(self.blocks) and not self.pooled_error:
            lines.append("The two give the same numbers.")
        if self.error and self.yardstick:
            lines.append(self.yardstick.around(self.error))
        if self.worst:
            lines.append("Worst tokens:")
        for token in self.worst:
            lines.append(f"  {percent(token.error)} {quoted(token.text)} in {quoted(token.prompt, 40)}")
        return lines

    def __str__(self) -> str:
        top = max(self.blocks) or 1
        bars = [f"{n:>4} {percent(error):>9} {'#' * round(30 * error / top)}" for n, error in enumerate(self.blocks)]
        return "\n".join([*self.lines(), "Error after each block:", *map(str.rstrip, bars)])

    def plot(self, destination: str | os.PathLike[str]) -> Path:
        """Write the error after each block as a .png, .svg or .pdf file."""
        path = Path(destination)
        kind = plot_format(path)
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        figure = Figure(figsize=(7, 3.6), dpi=150, layout="constrained")
        axes = figure.subplots()
        axes.bar(range(len(self.blocks)), self.blocks)
        axes.set(xlabel="Block (the last with the final norm)", ylabel="Relative error", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        title = f"{self.other}\nagainst {self.reference}\n{self.summary}"
        axes.set_title(title, fontsize=10, parse_math=False)  # a file's name may hold dollar signs
        with replacing(path) as temporary:
            figure.savefig(temporary, format=kind)
        return path
