"""The switch on other systems: Windows' build of Python and torch, and macOS's way of reading files, on Linux.

COMFY/.venv/bin/python benchmarks/systems.py COMFY FOLDER [--windows PYTHON] [--fill-heap] [--rounds 5]

PYTHON starts Windows' Python with ComfyUI's requirements, as `comfy-python` of scripts/wine.sh does. Each system has
a process of its own, and they take turns on the same files of random weights.
"""

import ctypes
import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import _testbed  # noqa: F401
import hosted_cases
import hosted_kinds
from hosted_cases import SMALL_VOCABULARY, encode, forget, full_width, generate, ids_of, prompt, written
from measuring import interleaved, ratio, spread, table, timed

CASES = {
    "CLIP-G": full_width("sdxl_refiner", 0),
    "SDXL": full_width("sdxl", 0),
    "T5-XXL, 6 blocks": full_width("sd3_t5", 6),
    "SD3, with those 6 blocks": full_width("sd3", 6),
    "Qwen3-4B, 6 blocks": full_width("z_image", 6),
    "Generation, Qwen3-0.6B in int8": full_width("anima", 28, "int8_convrot", vocab_size=SMALL_VOCABULARY),
}
AGAINST_STOCK = ("SDXL", "SD3, with those 6 blocks", "Qwen3-4B, 6 blocks")
_ANSWER = "seconds: "


def fill_heap():
    """Use up the gaps that a tokenizer leaves in the heap. Wine 8's malloc walks through them all, for every call."""
    malloc = ctypes.CDLL("ucrtbase").malloc
    for _ in range(600_000):
        malloc(256)


def serve(comfy, folder, system, fills_heap):
    """Take turns in this process: each is a line that names a case, who runs it, and the round."""
    hosted_cases.start(Path(comfy), Path(folder))
    if system == "macOS":
        sys.modules["triptych.weights.mapping"]._protect = lambda *_: False
    clips, files = {}, ExitStack()
    for case, who, number in map(json.loads, sys.stdin):
        kind = CASES[case]
        if (case, who) not in clips:
            if not any(known == case for known, _ in clips):
                clips.clear()
                files.close()
                names = files.enter_context(hosted_kinds.thin(kind))
            hosted_cases.set_switch(who == "ours")
            clips[case, who] = hosted_kinds.stock(kind, names)
            if system == "Windows" and fills_heap == "True":
                fill_heap()
        forget()
        work = (generate, ids_of(number, 2), 32) if "Generation" in case else (encode, prompt(number, 45))
        print(f"{_ANSWER}{timed(work[0], clips[case, who], *work[1:])[0]}", flush=True)


def take_turn(process, case, who, number):
    print(json.dumps([case, who, number]), file=process.stdin, flush=True)
    return next(float(line.removeprefix(_ANSWER)) for line in process.stdout if line.startswith(_ANSWER))


def systems(options):
    """Seconds for a new prompt of 45 words, or for 32 tokens"""
    pythons = {"Linux": sys.executable, "macOS": sys.executable} | (
        {"Windows": options.windows} if options.windows else {}
    )
    pipes, rows = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, []
    with ExitStack() as stack:
        processes = {}
        for system, python in pythons.items():
            command = [python, __file__, "--serve", options.comfy, options.folder, system, str(options.fill_heap)]
            processes[system] = stack.enter_context(subprocess.Popen(command, **pipes))
        for case, kind in CASES.items():
            turns = {system: partial(take_turn, process, case, "ours") for system, process in processes.items()}
            if options.windows and case in AGAINST_STOCK:
                turns["stock"] = partial(take_turn, processes["Windows"], case, "stock")
            with written(kind):
                times = interleaved(turns, options.rounds)
            pairs = ("macOS", "Linux"), ("Windows", "Linux"), ("stock", "Windows")
            rows.append(
                [case, spread(times["Linux"]), *(ratio(times[a], times[b]) if a in times else "" for a, b in pairs)]
            )
    table(["", "Linux, s", "macOS's way over Linux", "Windows over Linux", "On Windows, stock over Triptych"], rows)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        sys.exit(serve(*sys.argv[2:]))
    parser = hosted_cases.parser(__doc__, [systems])
    parser.add_argument("--windows", type=Path)
    parser.add_argument("--fill-heap", action="store_true", help="for stock and Triptych alike; see fill_heap")
    hosted_cases.run_parts(parser.parse_args(), [systems])
