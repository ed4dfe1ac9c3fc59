"""Stock's loaders with the switch on and off: time and memory on the CPU, on random weights of the real size.

COMFY/.venv/bin/python benchmarks/hosted_speed.py COMFY FOLDER [CASE[=DEPTH]...] [--rounds 3]

In each round ours and stock get a process each, one after the other, with the files read into the page cache first.
Each loads, and encodes a prompt of 45 words. A third process loads ours again and encodes the same prompt. Memory is
the most that a process added after its imports. Ours must be within 1e-4 of stock.

Each case writes up to 16 GB to FOLDER, and removes them afterwards.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_cases
import hosted_kinds
from kind_parity import LIMIT, error
from measuring import disk_reads, into_page_cache, resident_bytes, short, spread, table, timed, watch_memory

# The four most used files of the official templates, and SD3.
FORMATS = {
    "minimax": "nvfp4_awq",
    "qwen3vl_8b": "int8_convrot",
    "qwen35_9b": "int8_convrot",
    "ltx2": "fp4_mixed",
    "sd3": "",
    "sd3_nodes": "",  # through one loader for each encoder and Triptych SD3, in place of the switch
}


def _kind(name, depth):
    return hosted_cases.full_width(name.removesuffix("_nodes"), depth, FORMATS[name])


def _by_our_nodes(kind, names):
    clip_l, clip_g, t5xxl = (comfy_host.run("TriptychLoadEncoder", name=name)[0] for name in names)
    return comfy_host.run("TriptychSD3", clip_l=clip_l, clip_g=clip_g, t5xxl=t5xxl)[0]


def take_turn(comfy, folder, name, depth, who, output):
    """In a process of its own. `who` is stock, ours, or write."""
    hosted_kinds.start(Path(comfy), Path(folder))
    comfy_host.add_nodes("nodes_lt_audio", "nodes_sd3")
    if who == "ours":
        assert comfy_host.import_pack().NODE_CLASS_MAPPINGS  # as a server does when it starts
        hosted_cases.set_switch(True)
    kind = _kind(name, depth)
    with hosted_kinds.thin(kind) as names:
        if who == "write":
            return
        added, resident, read = watch_memory(), watch_memory(resident_bytes), disk_reads()
        load, clip = timed(_by_our_nodes if (name, who) == ("sd3_nodes", "ours") else hosted_kinds.stock, kind, names)
        seconds, result = timed(hosted_cases.encode, clip, hosted_cases.prompt(0, 45))
        turn = {"load": load, "encode": seconds, "private": added() / 2**30, "resident": resident() / 2**30}
        turn |= {"read": disk_reads() - read, "results": result}
        torch.save(turn, output)


def _in_a_process(scratch, **turn):
    output = Path(scratch, "turn.pt")
    command = [sys.executable, __file__, "--turn", json.dumps({**turn, "output": str(output)})]
    subprocess.run(command, check=True, env={**os.environ, "TRIPTYCH_CACHE_DIR": str(Path(scratch, "cache"))})
    return torch.load(output) if turn["who"] != "write" else None


def _round(case, paths):
    """With a cache of its own."""
    turns = {}
    with tempfile.TemporaryDirectory() as scratch:
        for who in ("ours", "stock"):
            for path in paths:
                into_page_cache(path)
            turns[who] = _in_a_process(scratch, **case, who=who)
        turns["restart"] = _in_a_process(scratch, **case, who="ours")
    expected = turns["stock"]["results"]
    turns["error"] = max(error(turns["ours"]["results"], expected), error(turns["restart"]["results"], expected))
    return turns


def measure(comfy, folder, name, depth, rounds):
    case = {"comfy": str(comfy), "folder": str(folder), "name": name, "depth": depth}
    paths = hosted_kinds.paths(_kind(name, depth), folder / "models")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        _in_a_process(scratch, **case, who="write")
        for path in paths:
            cleanup.callback(path.unlink)
        return [_round(case, paths) for _ in range(rounds)]


def report(name, depth, rounds):
    def figure(who, *names):
        return [sum(turns[who][name] for name in names) for turns in rounds]

    def mib_read(who):
        return max(turns[who]["read"] for turns in rounds) >> 20

    figures = {
        "A new prompt, s": (figure("stock", "encode"), figure("ours", "encode")),
        "Load and a new prompt, s": (figure("stock", "load", "encode"), figure("ours", "load", "encode")),
        "Load and a known prompt, s": (figure("stock", "load", "encode"), figure("restart", "load", "encode")),
        "Added private memory, GiB": (figure("stock", "private"), figure("ours", "private")),
        "The same with mapped pages, GiB": (figure("stock", "resident"), figure("ours", "resident")),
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
    parser.add_argument("cases", nargs="*", metavar="CASE[=DEPTH]", help=f"of {', '.join(FORMATS)}; all by default")
    parser.add_argument("--rounds", type=int, choices=range(1, 13), default=3)
    arguments = parser.parse_args()
    cases = [case.partition("=")[::2] for case in arguments.cases or FORMATS]
    if any(name not in FORMATS or not (depth or "1").isdecimal() for name, depth in cases):
        parser.error(f"a case is one of {', '.join(FORMATS)}, with =DEPTH if you wish")
    status = 0
    for name, given in cases:
        depth = int(given or hosted_cases.REAL_DEPTH[name])
        rounds = measure(arguments.comfy, arguments.folder, name, depth, arguments.rounds)
        report(name, depth, rounds)
        if any(turns["error"] > LIMIT for turns in rounds):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(take_turn(**json.loads(sys.argv[2])) if sys.argv[1:2] == ["--turn"] else main())
