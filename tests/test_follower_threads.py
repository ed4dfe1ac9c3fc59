"""A queued pass takes helper threads only for long inputs, and leaves every other thread's as they are."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from triptych.engine.joint.follower import Follower
from triptych.model_management import CPU


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def threads_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every pass keeps its helpers")
def test_only_the_queued_pass_goes_without_helpers(two_threads):
    its_own = []

    def run(follower):
        its_own.append(torch.get_num_threads())
        for rows in (40, 1024, 1):
            follower.wait_for(SimpleNamespace(rows=rows))
            its_own.append(torch.get_num_threads())
        return {}

    follower = Follower(run, CPU, cost_of_a_pass=64)
    for _ in range(4):
        follower.go_on()
        assert (torch.get_num_threads(), threads_of_a_new_thread()) == (2, 2)
    assert its_own == [1, 1, 2, 1] and follower.result == {}
