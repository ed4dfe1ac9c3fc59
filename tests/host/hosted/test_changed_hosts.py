"""The switch on other versions of ComfyUI: each gives that host's own result."""

import os
import shutil
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from torch.overrides import TorchFunctionMode

import comfy_host
import hosted_kinds
import kind_parity
import thin_quant
from support import hosted
from support.changed_hosts import CHANGES, GENERATION, TEXT, Change, changed_copy
from support.inside import Inside
from support.quantised import note

RECENT = [path for path in comfy_host.installations() if comfy_host.version(path) == "0.33.0"]
FORKS = sorted(Path(os.environ.get("COMFYUI_FORKS", Path.home() / "comfy-forks")).glob("*/main.py"))


def in_a_new_format(stem, weight):
    return thin_quant.FORMATS["nvfp4_awq"](stem, weight) | {f"{stem}comfy_quant": note(format="next_fp4")}


class Arithmetic(TorchFunctionMode):
    """Counts matmuls by a weight. A hook on the layers would turn the cache off."""

    total = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("linear", "matmul", "__matmul__") and args[1].ndim == 2:
            self.total += result.numel() * args[0].shape[-1]
        return result


def counted(kind, clip, step, lora):
    """(the result, the CLIP that gave it, the arithmetic of its linear layers)"""
    with Arithmetic() as arithmetic:
        return *kind_parity.take(kind, clip, step, lora), arithmetic.total


def compare_inside(change):
    import triptych

    assert "TriptychLoadCLIP" in triptych.NODE_CLASS_MAPPINGS  # the pack loads
    name, _, other_type = change.kind.partition(" as ")
    kind = hosted_kinds.quantised(name, change.quant) if change.quant else hosted_kinds.KINDS[name]
    kind = replace(kind, type=other_type or kind.type)
    with mock.patch.dict(thin_quant.FORMATS, next_fp4=in_a_new_format), hosted_kinds.thin(kind) as names:
        stock = hosted_kinds.stock(kind, names)
        lora = kind_parity.write_lora(kind, stock)
        expected = [counted(kind, stock, step, lora) for step in change.steps]
        for restarted in (False, True):
            hosted.restart()
            with hosted.logged() as notices, hosted.lenient() if change.notice else nullcontext():
                clip = hosted.switched(kind, names)
                results = [counted(kind, clip, step, lora) for step in change.steps]
            for (result, _, _), (stocks, _, _) in zip(results, expected, strict=True):
                assert kind_parity.error(result, stocks) <= kind_parity.LIMIT
            if not restarted:
                assert change.notice in " ".join(notices) and bool(notices) == bool(change.notice), notices
                assert results[1][2] <= change.edit_costs * expected[1][2]
            if change.runs == "loader":
                assert type(clip) is type(stock)
            elif not restarted:
                assert results[0][1].stats.weights == change.runs
            elif "quicker way failed" not in change.notice:
                assert [arithmetic for _, _, arithmetic in results] == [0] * len(results)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Apart from other tests', since another version may write a thin file otherwise."""
    folder = tmp_path_factory.mktemp("models")
    yield folder
    shutil.rmtree(folder)


def compare_on(comfy, base, *changes, python=None):
    with closing(Inside(comfy, base, python)) as inside:
        for change in changes:
            if failure := inside.call(__name__, "compare_inside", {"change": change}):
                pytest.fail(failure, pytrace=False)


@pytest.mark.skipif(not RECENT, reason="no ComfyUI 0.33.0 in COMFYUI_PATH or under ~/comfy")
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_copy(name, base, tmp_path):
    copy = changed_copy(RECENT[0], tmp_path / "ComfyUI", CHANGES[name])
    compare_on(copy, base, CHANGES[name], python=comfy_host.python_of(RECENT[0]))


@pytest.mark.skipif(not FORKS, reason="no other versions in COMFYUI_FORKS or under ~/comfy-forks")
@pytest.mark.parametrize("fork", FORKS, ids=lambda fork: comfy_host.version(fork.parent))
def test_a_version_in_between(fork, base):
    compare_on(fork.parent, base, Change({}, "sd3"), Change({}, steps=(*TEXT, *GENERATION), edit_costs=0.7))
