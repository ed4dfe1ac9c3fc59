"""How many queued prompts go along with the running one. The time is simulated, so the machine's speed has no say."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from test_queue import assert_as_stock, both, loader, queue, reports

from support import hosted
from support.simulated import GIB


@dataclass
class Clock:
    now: float = 0.0
    products: int = 0
    pauses: dict[int, float] = field(default_factory=dict)  # further seconds, by the product's number


@contextmanager
def products_taking(fixed, per_row):
    """Inside, time passes only in matrix products, ours and stock's. Gives the clock."""
    from triptych.engine.linear import Weights
    from triptych.host.lazy import LazyTensor

    clock, product = Clock(), Weights._product

    def spend(rows):
        clock.products += 1
        clock.now += fixed + per_row * rows + clock.pauses.get(clock.products, 0)

    def ours(weights, name, columns, *args):
        spend(columns.shape[1])
        return product(weights, name, columns, *args)

    class Stocks(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and not isinstance(args[1], LazyTensor):
                spend(args[0].shape[:-1].numel())
            return function(*args, **kwargs or {})

    with (
        Stocks(),
        mock.patch.object(Weights, "_product", ours),
        mock.patch.object(time, "perf_counter", lambda: clock.now),
    ):
        yield clock


@pytest.mark.parametrize(("fixed", "least", "most"), [(10.0, 2, 2), (0.3, 4, 6), (0.0, 16, 16)])
def test_the_running_job_waits_at_most_twice_its_own_time(new_comfy, fixed, least, most):
    """With no fixed cost nothing is saved, and each job is left to itself."""
    with hosted.thin("z_image") as (kind, names), queue(unnoticed=0) as jobs, products_taking(fixed, per_row=0.01):
        graphs = [both(loader(kind, names), f"{number} " + "red " * 22, "") for number in range(17)]
        own = jobs.one_by_one(graphs[0], both(loader(kind, names), "x " + "red " * 22, ""))[1].seconds
        jobs.passes.reset_mock()
        done = jobs.run(*graphs[1:])
    assert least <= jobs.passes.call_count <= most, jobs.passes.call_count
    assert max(job.seconds for job in done) <= 3 * own and sum(job.seconds for job in done) <= 16.5 * own


def on_a_gpu_too_small_for_both(weights, eviction_seconds, pauses=None):
    """Runs sixteen jobs, whose sampler fills the GPU each time. Gives the number of evictions, and the jobs."""
    import comfy.model_management as management

    free, evictions = [0], []

    def evict():
        if not free[0]:
            evictions.append(clock.now)
            clock.now += eviction_seconds
            free[0] = 4 * GIB
        return []

    def sample():
        management.unload_all_models()
        free[0] = 0

    with hosted.thin("anima") as (kind, names), queue(unnoticed=0) as jobs:
        graphs = [both(loader(kind, names, weights=weights), f"fox number {number}") for number in range(16)]
        with hosted.simulated_gpu(free) as made_room, products_taking(fixed=5e-4, per_row=1e-4) as clock:
            clock.pauses = pauses or {}
            plain = made_room._mock_wraps
            made_room.side_effect = lambda size, *a, **k: plain(size, *a, **k) if size > 1e20 else evict()
            done = jobs.run(*graphs, after_each=sample)
        assert_as_stock(jobs, done, graphs, kind, names)
    return len(evictions), done


@pytest.mark.parametrize("weights", ["stock", "auto"])
def test_on_a_gpu_too_small_for_both_the_diffusion_model_is_evicted_once(new_comfy, weights):
    evictions, done = on_a_gpu_too_small_for_both(weights, eviction_seconds=3)
    assert evictions == 1, (evictions, [reports(job) for job in done])


@pytest.mark.parametrize("weights", ["stock", "auto"])
def test_a_quick_eviction_does_not_justify_the_wait_for_the_whole_queue(new_comfy, weights):
    evictions, done = on_a_gpu_too_small_for_both(weights, eviction_seconds=0.2)
    assert evictions > 1, [reports(job) for job in done]


@pytest.mark.parametrize("product", [2, 8, 20])
def test_one_pause_is_not_taken_for_the_pace_of_the_whole_pass(new_comfy, product):
    """Such as a garbage collection, or a GPU's first use of a kernel."""
    evictions, done = on_a_gpu_too_small_for_both("auto", eviction_seconds=3, pauses={product: 0.5})
    assert evictions == 1, (evictions, [reports(job) for job in done])
