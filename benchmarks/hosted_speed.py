"""Triptych Load CLIP beside stock's loaders: time and memory on the CPU, on random weights of the real width.

COMFY/.venv/bin/python benchmarks/hosted_speed.py COMFY FOLDER [CASE[=DEPTH]...] [--rounds 3]

In each round ours and stock get a process each, one after the other, with the files read into the page cache first.
Each loads, encodes a first prompt of 45 words, then a new one. Qwen-Image gets a new 384-pixel image each time. A third
process loads ours again and encodes the first prompt, which stands against stock's load and first prompt. Memory is the
most private memory that a process added after its imports. Ours must be within 1e-4 of stock.

The default depths are the greatest at which the files and stock's copy of them fit in 24 GB together. Each case writes
up to 10 GB to FOLDER, and removes them afterwards.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_cases
import hosted_kinds
from contestant import disk_reads, into_page_cache, watch_memory
from kind_parity import LIMIT, error
from report import short, spread, table

DEPTHS = {"z_image": 36, "qwen_image": 16, "ltx2": 14}


def _timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def take_turn(comfy, folder, name, depth, who, prompts, output):
    """In a process of its own. `who` is stock, ours, or write."""
    hosted_kinds.start(Path(comfy), Path(folder))
    comfy_host.add_nodes("nodes_lt_audio")
    if who == "ours":
        assert comfy_host.import_pack().NODE_CLASS_MAPPINGS  # as a server does when it starts
    kind = hosted_cases.full_width(name, depth)
    with hosted_kinds.thin(kind) as names:
        if who == "write":
            return
        added, read = watch_memory(), disk_reads()
        load, clip = _timed(hosted_kinds.ours if who == "ours" else hosted_kinds.stock, kind, names)
        encodes = [
            _timed(hosted_cases.encode, clip, hosted_cases.prompt(seed, 45), seed if name == "qwen_image" else None)
            for seed in range(prompts)
        ]
        seconds, results = zip(*encodes, strict=True)
        turn = {"load": load, "encodes": seconds, "added": added(), "read": disk_reads() - read, "results": results}
        torch.save(turn, output)


def _in_a_process(scratch, **turn):
    output = Path(scratch, "turn.pt")
    command = [sys.executable, __file__, "--turn", json.dumps({**turn, "output": str(output)})]
    subprocess.run(command, check=True, env={**os.environ, "TRIPTYCH_CACHE_DIR": str(Path(scratch, "cache"))})
    return torch.load(output) if turn["who"] != "write" else None


def _flush(path):
    """So that the system does not write it out in the middle of a turn."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _round(case, paths):
    """With a cache of its own."""
    turns = {}
    with tempfile.TemporaryDirectory() as scratch:
        for who in ("ours", "stock"):
            for path in paths:
                into_page_cache(path)
            turns[who] = _in_a_process(scratch, **case, who=who, prompts=2)
        turns["restart"] = _in_a_process(scratch, **case, who="ours", prompts=1)
    expected = turns["stock"]["results"]
    turns["error"] = max(error(turns["ours"]["results"], expected), error(turns["restart"]["results"], expected[:1]))
    return turns


def measure(comfy, folder, name, depth, rounds):
    case = {"comfy": str(comfy), "folder": str(folder), "name": name, "depth": depth}
    paths = hosted_kinds.paths(hosted_cases.full_width(name, depth), folder / "models")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        _in_a_process(scratch, **case, who="write", prompts=0)
        for path in paths:
            cleanup.callback(path.unlink)
            _flush(path)
        return [_round(case, paths) for _ in range(rounds)]


def report(name, depth, rounds):
    def new(who):
        return [turns[who]["encodes"][1] for turns in rounds]

    def start(who):
        return [turns[who]["load"] + turns[who]["encodes"][0] for turns in rounds]

    def memory(who):
        return [turns[who]["added"] / 2**30 for turns in rounds]

    def mib_read(who):
        return max(turns[who]["read"] for turns in rounds) >> 20

    figures = {
        "New prompt, s": (new("stock"), new("ours")),
        "Load and first prompt, s": (start("stock"), start("ours")),
        "Load and known prompt, s": (start("stock"), start("restart")),
        "Added private memory, GiB": (memory("stock"), memory("ours")),
    }
    rows = [
        [label, spread(stock), spread(ours), short(median(stock) / median(ours))]
        for label, (stock, ours) in figures.items()
    ]
    table([f"{name}, {depth} of {hosted_cases.REAL_DEPTH[name]} blocks", "Stock", "Ours", "Stock over ours"], rows)
    reads = ", ".join(f"{who} {mib_read(who)} MiB" for who in ("stock", "ours", "restart"))
    worst = max(turns["error"] for turns in rounds)
    print(f"Largest error of a token: {worst:.0e}. Most read from the disk: {reads}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE[=DEPTH]", help=f"of {', '.join(DEPTHS)}; all by default")
    parser.add_argument("--rounds", type=int, choices=range(1, 13), default=3)
    arguments = parser.parse_args()
    cases = [case.partition("=")[::2] for case in arguments.cases or DEPTHS]
    if any(name not in DEPTHS or not (depth or "1").isdecimal() for name, depth in cases):
        parser.error(f"a case is one of {', '.join(DEPTHS)}, with =DEPTH if you wish")
    status = 0
    for name, given in cases:
        depth = int(given or DEPTHS[name])
        rounds = measure(arguments.comfy, arguments.folder, name, depth, arguments.rounds)
        report(name, depth, rounds)
        if any(turns["error"] > LIMIT for turns in rounds):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(take_turn(**json.loads(sys.argv[2])) if sys.argv[1:2] == ["--turn"] else main())
