"""Whole jobs in real servers, with the switch off and on. On small encoders, Triptych's own work counts most.

COMFY/.venv/bin/python benchmarks/jobs.py COMFY FOLDER [--rounds 5]

A job has a loader and one prompt of 45 words. Its time is ComfyUI's own, and a round is the mean of ten jobs.
"""

import time
from contextlib import ExitStack
from functools import partial
from statistics import mean

import _testbed  # noqa: F401
import comfy_host
import gpu_comfy
import hosted_cases
import hosted_kinds
from hosted_cases import full_width, prompt, written
from measuring import interleaved, ratio, spread, table

CASES = {
    "CLIP-L": full_width("sd15", 0),
    "A thin Qwen3-0.6B": hosted_kinds.KINDS["anima"],
}
_NODES = """
import sys
sys.path += {folders!r}
import hosted_kinds, jobs

(files := hosted_kinds.thin(jobs.CASES[{case!r}])).__enter__()

class Use:
    FUNCTION, OUTPUT_NODE, RETURN_TYPES = "use", True, ()
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"value": ("CONDITIONING",)}}}})
    use = lambda self, value: ()

NODE_CLASS_MAPPINGS = {{"Use": Use}}
"""


def milliseconds(server, loader, seeds):
    def graph(text):
        encode = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["clip", 0], "text": text}}
        return {"clip": loader, "encode": encode, "use": {"class_type": "Use", "inputs": {"value": ["encode", 0]}}}

    return 1000 * mean(server.run(graph(prompt(seed, 45)))[0] for seed in seeds)


def measure(options, case, names):
    base, stocks = options.folder, hosted_kinds.stock_node(CASES[case], names)
    held = {"class_type": "TriptychLoadCLIP", "inputs": {**stocks["inputs"], "weights": "stock"}}
    (base / "custom_nodes").mkdir(exist_ok=True)
    folders = [str(comfy_host.ROOT / name) for name in ("benchmarks", "testbed")]
    (base / "custom_nodes/use.py").write_text(_NODES.format(folders=folders, case=case), "utf-8")
    with ExitStack() as stack:
        serving = partial(gpu_comfy.serving, options.comfy, base, ["--cpu"], time.monotonic() + 3600)
        off, on, holding = (stack.enter_context(serving(switch=switch)) for switch in (False, True, False))

        def ten(number, first=0):
            return range(first + 10 * number, first + 10 * number + 10)

        turns = {
            "stock": lambda number: milliseconds(off, stocks, ten(number)),
            "idle": lambda number: milliseconds(off, stocks, [ten(number)[-1]] * 10),
            "switch": lambda number: milliseconds(on, stocks, ten(number)),
            "known": lambda number: milliseconds(on, stocks, ten(number)),
            "held": lambda number: milliseconds(holding, held, ten(number, 1000)),
        }
        times = interleaved(turns, options.rounds)
    own = [known - idle for known, idle in zip(times["known"], times["idle"], strict=True)]
    return [
        case,
        spread(times["stock"]),
        *(ratio(times["stock"], times[who]) for who in ("switch", "held")),
        spread(own, 2),
    ]


def jobs(options):
    """The last column is what a known prompt adds to a job that has nothing to do, with stock's tokenizer"""
    rows = []
    for case, kind in CASES.items():
        with written(kind) as names:
            rows.append(measure(options, case, names))
    table(["Encoder", "Stock, ms", "Stock over the switch", "Stock over `weights=stock`", "Own work, ms"], rows)


if __name__ == "__main__":
    hosted_cases.run_parts(hosted_cases.parser(__doc__, [jobs]).parse_args(), [jobs])
