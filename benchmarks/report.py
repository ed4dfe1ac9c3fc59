"""The tables and the chart of docs/benchmarks-library.md, from what run.py, limits.py and gguf_peers.py wrote."""

import json
import sys
from pathlib import Path
from statistics import median

# (row, our turn, our steps, stock's steps).
SD3_ROWS = (
    ("New prompt, the first of its process", "fp16", ["new"], ["new"]),
    ("Load alone", "fp16", ["load"], ["load"]),
    ("Load and that prompt", "fp16", ["load", "new"], ["load", "new"]),
    ("Only CLIP-L's text changed", "fp16", ["clip_l"], ["new"]),
    ("Known prompt after a restart", "restart", ["load", "new"], ["load", "new"]),
)


def times(turns, *steps):
    return [sum(turn[step] for step in steps) for turn in turns]


def short(number, digits=3):
    return f"{float(f'{number:.{digits}g}'):g}"


def spread(numbers, digits=3):
    return f"{short(median(numbers), digits)} ({short(min(numbers), digits)} to {short(max(numbers), digits)})"


def ratios(above, below):
    """Round by round."""
    return [a / b for a, b in zip(above, below, strict=True)]


def table(head, rows):
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n")


def chart(bars, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for side, (name, colour) in enumerate((("Triptych", "#d9730d"), ("Stock ComfyUI", "#8a8f98"))):
        lengths = [pair[side] for pair in bars.values()]
        places = [row + 0.2 - 0.4 * side for row in range(len(bars))]
        drawn = axes.barh(places, lengths, 0.38, color=colour, label=name)
        axes.bar_label(drawn, [f"{short(length)} s" for length in lengths], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), bars)
    axes.set(xlabel="seconds; SD3, all three encoders, full-size random weights", ylim=(len(bars) - 0.4, -0.6))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=110)


def every_turn(results, folder):
    rows = []
    for name, turns in results.items():
        memory = [str(max(turn.get(f"MiB {what}", 0) for turn in turns)) for what in ("before", "peak", "read", "VRAM")]
        rows.append([name, spread(times(turns, "load")), spread(times(turns, "new")), *memory])
    table(["", "Load, s", "New prompt, s", "MiB before", "MiB at the peak", "MiB from disk", "MiB VRAM"], rows)


def sd3(results, folder):
    rows, bars = [], {}
    for label, turn, our_steps, steps in SD3_ROWS:
        ours, stock = times(results[f"{turn}/ours"], *our_steps), times(results["fp16/stock"], *steps)
        bars[label] = median(ours), median(stock)
        rows.append([label, spread(stock), spread(ours), short(median(stock) / median(ours), 2)])
        if "fp16/baseline" in results:
            taken = turn == "fp16" and set(our_steps) <= results["fp16/baseline"][0].keys()
            rows[-1].append(spread(times(results["fp16/baseline"], *our_steps)) if taken else "")
    table(["", "Stock, s", "Triptych, s", "Times as fast", "Baseline, s"][: len(rows[0])], rows)
    chart(bars, folder / "benchmark.png")
    every_turn(results, folder)


def targets(results, folder):
    rows = []
    for target in dict.fromkeys(name.split("/")[0] for name in results):
        stock, ours = results[f"{target}/stock"], results[f"{target}/ours"]
        each = [ratios(times(stock, *steps), times(ours, *steps)) for steps in (["new"], ["first"], ["load", "first"])]
        rows.append([f"`{target}`", *(spread(values, 2) for values in each)])
    table(["Times as fast as stock", "New prompt", "First prompt", "Load and first prompt"], rows)


def rate(results, folder):
    rows = []
    best = max(turn["best"] for result in results.values() for turn in result["rounds"])
    for count, result in results.items():
        ours, matrix = times(result["rounds"], "ours"), times(result["rounds"], "matrix")
        share = spread([100 * value for value in ratios(ours, matrix)], 2)
        parts = [*result["profile"].values(), 1 - sum(result["profile"].values())]
        rows.append([count, spread(ours), spread(matrix), share, *(f"{100 * part:.0f}" for part in parts)])
    table(["Rows", "Encode, GFLOP/s", "Matrix rate", "Share, %", "Products, %", "Widening, %", "The rest, %"], rows)
    print(f"\nThe fastest single product: {best:.0f} GFLOP/s")


def cold(rounds, folder):
    over = [turn["cold"] / max(turn["read"], turn["warm"]) for turn in rounds]
    row = [*(spread(times(rounds, step)) for step in ("read", "warm", "cold")), spread(over)]
    table(["The read alone, s", "Warm encode, s", "Cold encode, s", "Cold, over the larger"], [row])


def cache(results, folder):
    table(["Entries", "A miss, ms"], [[count, spread([1000 * s for s in each], 2)] for count, each in results.items()])


def gguf(results, folder):
    rows, peers = [], ("ComfyUI-GGUF", "llama.cpp")
    for kind, result in results.items():
        rounds = result["rounds"]
        ours = times(rounds, "ours")
        each = [ratios(ours, times(rounds, "our fp16"))]
        each += [[turn[peer] / turn["ours"] for turn in rounds if peer in turn] for peer in peers]
        errors = [f"{result['errors'][who]:.0e}" for who in ("ours", *peers)]
        rows.append([kind, short(median(ours), 2), spread(each[0]), *(spread(one, 2) for one in each[1:]), *errors])
    faster = [f"Times as fast as {peer}" for peer in peers]
    table(["Type", "Ours, s", "Over our fp16", *faster, "Our error", *(f"{peer}'s" for peer in peers)], rows)


REPORTS = {"sd3": sd3, "targets": targets, "extras": every_turn, "rate": rate, "cold": cold, "cache": cache}
REPORTS |= {"gguf_*": gguf}

if __name__ == "__main__":
    for pattern, report in REPORTS.items():
        for path in sorted(Path(sys.argv[1]).glob(f"{pattern}.json")):
            print(f"\n{path.stem}")
            report(json.loads(path.read_text()), path.parent)
