"""The tables and the chart of docs/benchmarks.md, from the results that run.py left in a folder."""

import json
import sys
from pathlib import Path
from statistics import median

import run

# (row, our turn, our steps, stock's turn, its steps, transformers' steps, 77-row sequences through each encoder)
SD3_ROWS = (
    ("New prompt, fp16 files", "fp16", ["new"], "fp16", ["new"], ["new"], 1),
    ("New prompt, fp8 T5", "fp8", ["new"], "fp8", ["new"], None, 1),
    ("New prompt with a weight", "fp16", ["next weight"], "fp16", ["first weight"], None, 1),
    ("The same, the very first time", "fp16", ["first weight"], "fp16", ["first weight"], None, 2),
    ("Load and first prompt", "fp16", ["load", "first"], "fp16", ["load", "first"], ["load", "new"], 1),
    ("Load alone", "fp16", ["load"], "fp16", ["load"], ["load"], 0),
    ("Only CLIP-L's text changed", "fp16", ["clip_l"], "fp16", ["clip_l"], ["new"], 0),
    ("Only a weight changed", "fp16", ["weight changed"], "fp16", ["weight changed"], None, 0),
    ("Known prompt after a restart", "restart", ["load", "new"], "fp16", ["load", "first"], ["load", "new"], 0),
)


def value(turns, *steps):
    return median(sum(turn[step] for step in steps) for turn in turns)


def short(number):
    return f"{float(f'{number:.3g}'):g}"


def table(head, rows):
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n")


def sd3_gflop():
    """Of the blocks' matrix products on 77 rows. A CLIP's last block is left out, since we run little of it."""
    total = 0
    for model in map(run.model_of, (run.L, run.G, run.T5)):
        sizes = [model.shape(name) for name, p in model.parameters.items() if p.role == "matrix" and "{n}" in p.name]
        total += sum(rows * columns for rows, columns in sizes) * (1 - (model.family == "clip") / model.depth)
    return 2 * 77 * total / 1e9


def sd3(results, chart):
    import matplotlib.pyplot as plt

    rate = max(turn["GFLOP/s"] for turns in results.values() for turn in turns)
    rows, bars = [], {}
    for label, ours, our_steps, stock, steps, their_steps, sequences in SD3_ROWS:
        a, b = value(results[f"{ours}/ours"], *our_steps), value(results[f"{stock}/stock"], *steps)
        theirs = short(value(results["fp16/transformers"], *their_steps)) if their_steps else ""
        share = f"{sequences * sd3_gflop() / a / rate:.0%}" if sequences else ""
        rows.append([label, short(b), short(a), short(b / a), theirs, share])
        bars[label] = a, b
    table(["SD3", "Stock, s", "Triptych, s", "Times as fast", "transformers, s", "Share of matrix rate"], rows)
    print(f"\nMatrix rate: {rate:.0f} GFLOP/s; torch {results['fp16/ours'][0]['torch']}")
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for side, (name, colour) in enumerate((("Triptych", "#d9730d"), ("Stock ComfyUI", "#8a8f98"))):
        times = [pair[side] for pair in bars.values()]
        drawn = axes.barh([row + 0.2 - 0.4 * side for row in range(len(bars))], times, 0.38, color=colour, label=name)
        axes.bar_label(drawn, [f"{short(time)} s" for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), bars)
    axes.set(xlabel="seconds; SD3, all three encoders, full-size random weights", ylim=(len(bars) - 0.4, -0.6))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(chart, dpi=110)


def every_turn(suite, results):
    rows = []
    for name, turns in results.items():
        step = "all" if "all" in turns[0] else "new"
        times, stock = [turn[step] for turn in turns], results.get(f"{name.split('/')[0]}/stock")
        row = [
            name,
            f"{short(median(times))} ({short(min(times))} to {short(max(times))})",
            short(value(turns, "load")),
        ]
        row += [short(value(stock, step) / median(times)) if stock else ""]
        row += [" / ".join(f"{max(turn[f'MiB {when}'] for turn in turns)}" for when in ("before", "peak", "after"))]
        row += [str(max(turn.get(f"MiB {what}", 0) for turn in turns) or "") for what in ("read", "VRAM")]
        pairs = zip(turns[0].get(f"{step} sample", ()), stock[0][f"{step} sample"] if stock else (), strict=False)
        gaps = [(abs(ours - theirs), abs(theirs)) for ours, theirs in pairs]
        rows.append([*row, f"{max(gaps)[0] / max(size for _, size in gaps):.0e}" if gaps and "ours" in name else ""])
    memory = ["MiB before / peak / after", "MiB from disk", "MiB VRAM"]
    table([suite, "Encode, s", "Load, s", "Times stock", *memory, "Error"], rows)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for path in sorted(folder.glob("*.json")):
        if path.stem == "sd3":
            sd3(json.loads(path.read_text()), folder / "benchmark.png")
        every_turn(path.stem, json.loads(path.read_text()))
