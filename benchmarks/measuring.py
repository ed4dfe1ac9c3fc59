"""What the benchmarks share: interleaved rounds, memory, and tables in Markdown."""

import os
import threading
import time
from statistics import median

import psutil

GIB = 1 << 30


def timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def interleaved(turns, rounds):
    """Each turn takes the round's number and gives a figure. A first round, which warms up, is not counted."""
    figures = [{name: turn(number) for name, turn in turns.items()} for number in range(rounds + 1)][1:]
    return {name: [one[name] for one in figures] for name in turns}


def private_bytes():
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", None) or memory.rss - getattr(memory, "shared", 0)


def resident_bytes():
    """With the pages of mapped files."""
    return psutil.Process().memory_info().rss


def watch_memory(measure=private_bytes):
    """Gives a function that ends the watch, and returns the most memory that was added."""
    before = peak = measure()
    ended = threading.Event()

    def watch():
        nonlocal peak
        while not ended.wait(0.02):
            peak = max(peak, measure())

    def added():
        ended.set()
        return max(peak, measure()) - before

    threading.Thread(target=watch, daemon=True).start()
    return added


def disk_reads():
    """A system may drop a file's pages in the middle of a turn that began with them cached."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else 0


def into_page_cache(path):
    """It is flushed too, so that the system does not write it out in the middle of a turn."""
    with open(path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())
        buffer = bytearray(1 << 24)
        while file.readinto(buffer):
            pass


def short(number, digits=3):
    return f"{float(f'{number:.{digits}g}'):g}"


def spread(numbers, digits=3):
    return f"{short(median(numbers), digits)} ({short(min(numbers), digits)} to {short(max(numbers), digits)})"


def ratio(above, below):
    """Round by round."""
    return spread([a / b for a, b in zip(above, below, strict=True)], 2)


def table(head, rows):
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n", flush=True)
