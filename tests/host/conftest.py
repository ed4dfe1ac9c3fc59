"""A test that takes `comfy` runs inside each installed ComfyUI; one that takes `new_comfy`, inside 0.33 and later.

One that takes `served` or `new_served` runs outside, and talks to that version's `server`.
"""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import comfy_host
from support.inside import Inside
from support.page import opened
from support.page_server import furnished
from support.server import serving

INSTALLED = comfy_host.installations()
RECENT = [path for path in INSTALLED if tuple(map(int, comfy_host.version(path).split(".")[:2])) >= (0, 33)]

_processes, _insides, _servers, _pages = ExitStack(), {}, {}, {}


def _parameter(path, kind):
    """The tests that need one process go to one worker, so that it starts once."""
    version = comfy_host.version(path)
    return pytest.param(path, id=version, marks=pytest.mark.xdist_group(f"{kind}-{version}"))


def pytest_generate_tests(metafunc):
    for name, paths in (("comfy", INSTALLED), ("new_comfy", RECENT), ("served", INSTALLED), ("new_served", RECENT)):
        if name in metafunc.fixturenames:
            reason = f"no ComfyUI{' 0.33' if paths is RECENT else ''} in COMFYUI_PATH or under ~/comfy"
            skipped = [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
            metafunc.parametrize(name, [_parameter(path, name.removeprefix("new_")) for path in paths] or skipped)


def _group(item):
    return item.get_closest_marker("xdist_group").args


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A ComfyUI takes a gigabyte or two, so it ends with its last test. Only xdist runs a group's tests in a row."""
    done = nextitem is None or not nextitem.path.is_relative_to(Path(__file__).parent)
    if done or ("PYTEST_XDIST_WORKER" in os.environ and _group(nextitem) != _group(item)):
        _processes.close()
        _insides.clear()
        _servers.clear()
        _pages.clear()


@pytest.fixture
def server(request, shallow, tmp_path_factory, monkeypatch):
    """The running server of `served` or `new_served`. Other tests use it too, so put back what you change."""
    path = request.getfixturevalue("served" if "served" in request.fixturenames else "new_served")
    if path not in _servers:
        cache = tmp_path_factory.mktemp("cache")  # outlives this test's own
        with monkeypatch.context() as patch:
            patch.setenv("TRIPTYCH_CACHE_DIR", str(cache))
            _servers[path] = _processes.enter_context(serving(path, tmp_path_factory.mktemp("server"), shallow))
        _servers[path].cache = cache
    return _servers[path]


@pytest.fixture
def page(request, new_served, shallow, tmp_path_factory):
    """One browser for all tests, on a server of its own. A test starts with the switch off."""
    if new_served not in _pages:
        server = _processes.enter_context(furnished(new_served, tmp_path_factory.mktemp("page"), shallow))
        _pages[new_served] = _processes.enter_context(opened(server))
    (page := _pages[new_served]).reset()
    page.style = request.node.callspec.params.get("either_page", "classic")
    page.setting("Comfy.VueNodes.Enabled", page.style != "classic")
    yield page
    errors, page.script_errors[:] = [error for error in page.script_errors if "triptych" in error], []
    assert errors == []


@pytest.fixture(params=["classic", "Nodes 2.0"])
def either_page(page):
    return page


@pytest.fixture(autouse=True, scope="module")
def _with_shallow(shallow):
    """Puts `shallow` within reach of the hook below. What a module's tests write there would add up to gigabytes."""
    yield
    shallow.remove_large_files()


def _inside(path, base):
    if path not in _insides or _insides[path].process.poll() is not None:
        _insides[path] = _processes.enter_context(closing(Inside(path, base)))
    return _insides[path]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    given, function = pyfuncitem.funcargs, pyfuncitem.function
    path = given.get("comfy") or given.get("new_comfy")
    if path is None:
        return None
    arguments = {name: given[name] for name in function.__code__.co_varnames[: function.__code__.co_argcount]}
    if failure := _inside(path, given["shallow"].base).call(function.__module__, function.__name__, arguments):
        pytest.fail(failure, pytrace=False)
    return True


def pytest_sessionfinish():
    _processes.close()  # after an interrupt
