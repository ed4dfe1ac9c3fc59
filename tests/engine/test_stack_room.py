"""Calls inside a pass ask the system for no memory, however deep the pass starts."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from triptych.engine.runner import Runner
from triptych.engine.runtime import Runtime
from triptych.model_management import CPU, Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet

resource = pytest.importorskip("resource", reason="Windows does not count page faults this way")
CALLS = 1000


def at_depth(depth, function):
    return at_depth(depth - 1, function) if depth else function()


def page_faults_of_calls(weights):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        at_depth(5, int)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the page faults of one thread")
def test_no_depth_makes_each_call_fault(tmp_path):
    save_file({"up.weight": torch.ones(2, 2)}, tmp_path / "a.safetensors")
    runner = Runner(WeightSet.of(open_bundles(tmp_path / "a.safetensors")[0]), "A model")

    def one_pass():
        return runner.run(page_faults_of_calls, CPU, Numerics(), Runtime(), rows=1)[0]

    assert max(at_depth(depth, one_pass) for depth in range(300)) < CALLS / 10
