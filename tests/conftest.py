import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from triptych.conditioning.cache import CACHE
from triptych.encoders import encoder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # more threads than cores would wait on each other
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Every test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(folder))
    CACHE.forget()
    return folder


@pytest.fixture
def passes(monkeypatch):
    """Each forward pass, as (part, the rows of each sequence, blocks run)."""
    seen, forward = [], encoder.forward

    def counted(architecture, weights, jobs, tap, steering, tick):
        ticks = []
        out = forward(architecture, weights, jobs, tap, steering, lambda n, total: (ticks.append(n), tick(n, total)))
        seen.append((architecture.part, [len(job.tokens) for job in jobs], ticks[-1]))
        return out

    monkeypatch.setattr(encoder, "forward", counted)
    return seen


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    from support.shallow import Shallow

    files = Shallow(tmp_path_factory.mktemp("shallow"))
    yield files
    files.remove()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def sd3(shallow):
    import triptych

    encoders = [triptych.load(shallow.path(name), device="cpu") for name in ("l", "g", "t5")]
    return triptych.combine("sd3", *encoders, embeddings=shallow.embeddings())
