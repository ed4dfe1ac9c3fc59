"""How near T5-XXL comes to the processor's and the disk's own rates, and what a miss costs in a large cache.

.venv/bin/python benchmarks/limits.py FOLDER [rate cold cache] [--rounds 3]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import mean
from unittest import mock

import torch

import run
import triptych
from contestant import into_page_cache
from triptych.engine import cpu_matmul
from triptych.engine.cache import Cache
from triptych.engine.disk_cache import disk_cap, shrink_disk
from triptych.weights.quant.plain import Plain

BLOCKS = 6  # few, so that the processor's rate is taken within seconds of the encode


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def matrix_rates():
    """GFLOP/s of a few 2048-cube float32 products."""
    square, out = torch.randn(2048, 2048), torch.zeros(2048, 2048)
    return [2 * 2048**3 / seconds(torch.mm, square, square, out=out) / 1e9 for _ in range(4)]


def ids_of(rows):
    return torch.arange(5, 5 + rows)[None]


def profiled(encoder, rows):
    """The shares of the time in the products, and in reading and widening the weights."""
    spent = {"products": 0.0, "widening": 0.0}

    def timed(name, work):
        def with_a_clock(*arguments):
            began = time.perf_counter()
            result = work(*arguments)
            spent[name] += time.perf_counter() - began
            return result

        return with_a_clock

    with (
        mock.patch.object(cpu_matmul, "multiply", timed("products", cpu_matmul.multiply)),
        mock.patch.object(Plain, "decode", timed("widening", Plain.decode)),
    ):
        total = seconds(encoder.hidden_states, ids_of(rows), layer=BLOCKS)
    return {name: part / total for name, part in spent.items()}


def rate(folder, rounds):
    path, model = run.written(folder, run.T5), run.model_of(run.T5)
    into_page_cache(path)
    encoder, per_block = triptych.load(path, device="cpu"), 4 * model.width * model.inner + 3 * model.width * model.ffn
    encoder.hidden_states(ids_of(77), layer=BLOCKS)
    results, before = {rows: {"rounds": []} for rows in (77, 256)}, matrix_rates()
    for _ in range(rounds):
        for rows, result in results.items():
            spent, after = seconds(encoder.hidden_states, ids_of(rows), layer=BLOCKS), matrix_rates()
            ours = 2 * rows * per_block * BLOCKS / spent / 1e9
            result["rounds"].append({"ours": ours, "matrix": mean(before + after), "best": max(before + after)})
            before = after
    return {rows: {**result, "profile": profiled(encoder, rows)} for rows, result in results.items()}


def cold(folder, rounds):
    """The whole encoder on 77 rows. Only Linux lets a program take one file out of the page cache."""
    path = run.written(folder, run.T5)
    encoder, results = triptych.load(path, device="cpu"), []

    def evict():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    for _ in range(rounds):
        evict()
        times = {"read": seconds(into_page_cache, path), "warm": seconds(encoder.hidden_states, ids_of(77))}
        evict()
        results.append({**times, "cold": seconds(triptych.load(path, device="cpu").hidden_states, ids_of(77))})
    return results


def cache(folder, rounds):
    """Seconds to look for and store a CLIP-L result, in folders that hold this many other entries."""
    results = {0: [], 50_000: []}

    def miss(store):
        store.get(key := os.urandom(32).hex())
        store.put({key: {"hidden": torch.zeros(77, 768)}})

    with tempfile.TemporaryDirectory(dir=folder) as top:
        for entries in results:
            (place := Path(top, str(entries))).mkdir()
            for number in range(entries):
                (place / f"{number:064x}.entry").touch()
            shrink_disk(place, disk_cap())  # the one listing that a new folder gets
        for _ in range(10 * rounds):
            for entries, times in results.items():
                os.environ["TRIPTYCH_CACHE_DIR"] = str(Path(top, str(entries)))
                times.append(seconds(miss, Cache()))
    return results


def main():
    known = {"rate": rate, "cold": cold, "cache": cache}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="run.py's folder")
    parser.add_argument("parts", nargs="*", default=list(known), help=f"of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"no such part: {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        if part == "cold" and not hasattr(os, "posix_fadvise"):
            continue
        results = json.dumps(known[part](arguments.folder.resolve(), arguments.rounds))
        (arguments.folder / f"{part}.json").write_text(results)
        print(part, results, flush=True)


if __name__ == "__main__":
    main()
