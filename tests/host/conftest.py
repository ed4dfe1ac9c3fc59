"""A test that takes `comfy` runs inside each installed ComfyUI; one that takes `new_comfy`, inside 0.33 and later."""

import pytest

import comfy_host
from support.inside import Inside

INSTALLED = comfy_host.installations()
RECENT = [path for path in INSTALLED if tuple(map(int, comfy_host.version(path).split(".")[:2])) >= (0, 33)]


def pytest_generate_tests(metafunc):
    for name, paths in (("comfy", INSTALLED), ("new_comfy", RECENT), ("served", INSTALLED), ("new_served", RECENT)):
        if name in metafunc.fixturenames:
            reason = f"no ComfyUI{' 0.33' * (paths is RECENT)} in COMFYUI_PATH or under ~/comfy"
            skipped = [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
            metafunc.parametrize(name, [pytest.param(path, id=comfy_host.version(path)) for path in paths] or skipped)


@pytest.fixture(scope="package")
def insides(shallow):
    started = {}

    def inside(path):
        if path not in started or started[path].process.poll() is not None:
            started[path] = Inside(path, shallow.base)
        return started[path]

    yield inside
    for process in started.values():
        process.close()


@pytest.fixture(autouse=True)
def _with_insides(insides):
    """Puts `insides` within reach of the hook below."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    given, function = pyfuncitem.funcargs, pyfuncitem.function
    path = given.get("comfy") or given.get("new_comfy")
    if path is None:
        return None
    arguments = {name: given[name] for name in function.__code__.co_varnames[: function.__code__.co_argcount]}
    if failure := given["insides"](path).call(function.__module__, function.__name__, arguments):
        pytest.fail(failure, pytrace=False)
    return True
