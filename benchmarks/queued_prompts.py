"""Sixteen queued prompts beside the same one by one, on random nvfp4 weights of the real width. Rounds are interleaved.

COMFY/.venv/bin/python benchmarks/queued_prompts.py COMFY FOLDER [--case minimax] [--depth 2] [--rounds 3]
"""

import argparse
import logging
import os
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

import _testbed  # noqa: F401
import comfy_host
import comfy_queue
import hosted_kinds
from comfy_queue import kept, node
from hosted_cases import full_width, prompt
from kind_parity import LIMIT, error
from quantised import forget, written
from report import ratios, spread, table


@contextmanager
def counted_passes():
    from triptych.engine import runner

    with mock.patch.object(runner, "place", wraps=runner.place) as place:
        yield place


def _measured(work, *graphs):
    forget()
    with counted_passes() as passes:
        done = work(*graphs)
    assert not any(job.error for job in done), done
    return done, passes.call_count


def _alone(queue, graph, ahead):
    with mock.patch.dict(os.environ, TRIPTYCH_ENCODE_AHEAD=ahead):
        return _measured(queue.run, graph)[0][0].seconds


def measure(queue, loader, rounds):
    def graph(seed):
        return kept({"clip": loader, "text": node("CLIPTextEncode", clip=["clip", 0], text=prompt(seed, 30))}, "text")

    queue.run(graph(0))
    figures = {}
    for number in range(rounds):
        graphs = [graph(100 * (number + 1) + seed) for seed in range(16)]
        (apart, reads_apart), (together, reads) = _measured(queue.one_by_one, *graphs), _measured(queue.run, *graphs)
        assert all(error(a.values["text"], b.values["text"]) <= LIMIT for a, b in zip(together, apart, strict=True))
        single = [[_alone(queue, graph(50 + 2 * seed + int(on)), on) for on in "01"] for seed in range(5)]
        measured = {
            "One by one, s": sum(job.seconds for job in apart),
            "Queued, s": sum(job.seconds for job in together),
            "Passes one by one": reads_apart,
            "Passes queued": reads,
            "The longest job over one alone": max(job.seconds for job in together) / median(j.seconds for j in apart),
            "A single job, over one with the setting off": median(on / off for off, on in single),
        }
        for name, value in measured.items():
            figures.setdefault(name, []).append(value)
    figures["Queued over one by one"] = ratios(figures["Queued, s"], figures["One by one, s"])
    table(["", "Sixteen prompts of 30 words"], [[name, spread(values)] for name, values in figures.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--case", choices=("minimax", "z_image"), default="minimax")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(TRIPTYCH_CACHE_DIR="off")
    hosted_kinds.start(options.comfy, options.folder)
    comfy_host.import_pack()
    logging.getLogger().setLevel(logging.WARNING)
    kind = full_width(options.case, options.depth, "nvfp4_awq")
    with written(kind) as names, comfy_queue.queue() as queue:
        measure(queue, node("TriptychLoadCLIP", clip_name=names[0], type=kind.type), options.rounds)
