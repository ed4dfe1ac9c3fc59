import gc
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from support.processors import quickest_at
from support.store import Store
from triptych.encoders import encoder
from triptych.engine.cache import CACHE

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["TRIPTYCH_STRICT"] = "1"  # an error that a fallback would work around fails the test
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # far fewer page faults, in processes that we start
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each of those would compile ComfyUI and Triptych anew
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # more threads than cores would wait on each other
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def pytest_configure(config):
    """Unless TRIPTYCH_TEST_FILES names a folder to keep, the store lasts for one run. Workers inherit the variable."""
    if not os.environ.get("TRIPTYCH_TEST_FILES"):
        folder = os.environ["TRIPTYCH_TEST_FILES"] = tempfile.mkdtemp(prefix="triptych-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.option.loadscopereorder = False  # the longest groups, ComfyUI's, are collected first


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker, and so their fixtures, unless they have a group of their own."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise walk through all of torch, transformers and diffusers


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Every test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(folder))
    CACHE.forget()
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def float32_is_quickest():
    with quickest_at():
        yield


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
def store():
    return Store(os.path.abspath(os.environ["TRIPTYCH_TEST_FILES"]))


@pytest.fixture(scope="session")
def shallow(tmp_path_factory, store):
    from support.shallow import Shallow

    files = Shallow(tmp_path_factory.mktemp("shallow"), store)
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
