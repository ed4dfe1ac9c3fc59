"""Calls inside a pass ask the system for no memory, however deep the pass starts."""

import sys

import pytest

from triptych.engine.stack_room import with_stack_room

resource = pytest.importorskip("resource", reason="Windows does not count page faults this way")
CALLS = 1000


def at_depth(depth, function):
    return at_depth(depth - 1, function) if depth else function()


def page_faults_of_calls():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        at_depth(5, int)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the page faults of one thread")
def test_no_depth_makes_each_call_fault():
    faults = [at_depth(depth, lambda: with_stack_room(page_faults_of_calls)) for depth in range(300)]
    assert max(faults) < CALLS / 10
