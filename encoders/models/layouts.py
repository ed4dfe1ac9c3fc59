"""Key maps: where a kind of file keeps a family's parameters. Reading and writing use the same table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..architecture import Architecture, Parameter

# Given the architecture and the number of rows: for each of our rows, the row of the file that holds it.
RowOrder = Callable[[Architecture, int], list[int]]
_FLAX_LEAVES = {"matrix": "kernel", "table": "embedding", "gain": "scale", "rms": "weight", "bias": "bias"}


@dataclass(frozen=True)
class Rule:
    name: str  # ours; {n} stands for the block
    key: str  # the file's
    transposed: bool = False
    third: int | None = None  # of a fused QKV
    order: RowOrder | None = None
    tail: tuple[int, str] | None = None  # from this row on, the rows of this key, where the file has it
    unless: str | None = None  # a key that tells a variant to which the rule does not apply
    under: str | None = None  # a pattern for the only prefixes under which it applies
    outer: bool = False  # whether the key may also lie outside the prefix, in a module around the encoder
    doubt: tuple[str, str] | None = None  # for which files it holds, and for which the transposed does


@dataclass(frozen=True)
class Layout:
    name: str
    marks: tuple[str, ...]  # any of these keys, after any prefix, shows the layout
    rules: tuple[Rule, ...]  # of several for one parameter, the first whose key exists; writers take the first
    gguf: tuple[str, ...] = ()  # values of general.architecture
    wins_under: str | None = None  # under prefixes that start so, ComfyUI prefers it to another layout in the file


def outwards(prefix: str) -> list[str]:
    """Return the prefix and those of the modules around it: "a.b.", "a." and ""."""
    stems = prefix.split(".")[:-1]
    return ["".join(f"{stem}." for stem in stems[:count]) for count in range(len(stems), -1, -1)]


def interleaved_halves(rows: int, head_size: int) -> list[int]:
    """llama.cpp interleaves the two halves of each of Llama's query and key heads."""
    heads = range(0, rows, head_size)
    return [head + 2 * i + half for head in heads for half in (0, 1) for i in range(head_size // 2)]


def same_names(parameters: Iterable[Parameter], drop: str = "") -> tuple[Rule, ...]:
    return tuple(Rule(parameter.name, parameter.name.removeprefix(drop)) for parameter in parameters)


def flax_names(parameters: Iterable[Parameter], drop: str = "") -> tuple[Rule, ...]:
    rules = []
    for parameter in parameters:
        stem = parameter.name.removeprefix(drop).rpartition(".")[0]
        rules.append(Rule(parameter.name, f"{stem}.{_FLAX_LEAVES[parameter.role]}", parameter.role == "matrix"))
    return tuple(rules)


def renamed(ours: str, theirs: str, stems: dict[str, str], unless: str | None = None) -> Iterable[Rule]:
    """Renamed modules, whose weight and bias keep those names. `ours` and `theirs` go before the stems."""
    for stem, key in stems.items():
        for leaf in (".weight", ".bias"):
            yield Rule(ours + stem + leaf, theirs + key + leaf, unless=unless)


def written_rules(architecture: Architecture, container: str) -> dict[str, Rule]:
    """The rule by which each parameter is written. A family that GGUF has no names for keeps ours."""
    family = architecture.family
    rules = flax_names(family.parameters) if container == "msgpack" else same_names(family.parameters)
    if container == "gguf":
        gguf_name = family.gguf_name(architecture)
        rules = next((layout.rules for layout in family.layouts if gguf_name in layout.gguf), rules)
    written: dict[str, Rule] = {}
    for rule in rules:
        for n in range(architecture.depth):
            name = rule.name.format(n=n)
            if name in architecture.parameters:
                written.setdefault(name, replace(rule, name=name, key=rule.key.format(n=n)))
    return written
