"""Both of the CPU's kernels, whichever this processor would choose."""

from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from support.checks import assert_close
from support.shallow import randn
from triptych.engine import cpu_matmul
from triptych.engine.linear import Weights
from triptych.model_management import Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet

# As Python describes them on Windows.
AMD = "AMD64 Family 25 Model 97 Stepping 2, AuthenticAMD"
INTEL = "Intel64 Family 6 Model 106 Stepping 6, GenuineIntel"
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
MATRICES = {"half": randn(1300, 96).half(), "float": randn(700, 96, seed=1), "short": randn(200, 96, seed=2).half()}


@pytest.fixture
def matmul(tmp_path, monkeypatch):
    """On an AMD processor with AVX-512, in a process that has not yet tried oneDNN."""
    monkeypatch.setattr(cpu_matmul, "has_avx512", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_describe_processor", lambda: AMD)
    monkeypatch.setattr(cpu_matmul, "_is_amd", cache(cpu_matmul._is_amd.__wrapped__))
    monkeypatch.setattr(cpu_matmul, "_onednn_works", cache(cpu_matmul._onednn_works.__wrapped__))
    save_file(MATRICES, tmp_path / "a.safetensors")
    source = WeightSet.of(*open_bundles(tmp_path / "a.safetensors"))
    with source.files() as files:
        yield Weights(source, files, Numerics()).matmul


@pytest.fixture
def onednn_rows(monkeypatch):
    """The rows of each of MATRICES' tiles that oneDNN was given."""
    seen, by_onednn = [], cpu_matmul._by_onednn

    def recorded(x, matrix):
        if matrix.shape[1] == 96:
            seen.append(len(matrix))
        return by_onednn(x, matrix)

    monkeypatch.setattr(cpu_matmul, "_by_onednn", recorded)
    return seen


def check(matmul, rows):
    x = randn(rows, 96, seed=3)
    for name, matrix in MATRICES.items():
        assert_close(matmul(x, name), (x.double() @ matrix.double().T).float(), 1e-5)


@needs_onednn
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [9, 77, 300])
def test_onednn_takes_every_row(matmul, onednn_rows, rows, mode):
    with mode():
        check(matmul, rows)
    assert sum(onednn_rows) == 1300 + 700 + 200


@needs_onednn
def test_nan_stays_in_its_own_row(matmul):
    x = randn(20, 96)
    x[3, 5] = torch.nan
    assert matmul(x, "half").isnan().sum(1).tolist() == [0, 0, 0, 1300, *[0] * 16]


@pytest.mark.parametrize("reason", ["few rows", "no AVX-512", "Intel", "turned off"])
def test_where_onednn_is_not_used(matmul, onednn_rows, reason, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "has_avx512", lambda: reason != "no AVX-512")
    monkeypatch.setattr(cpu_matmul, "_describe_processor", lambda: INTEL if reason == "Intel" else AMD)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", reason != "turned off")
    check(matmul, 8 if reason == "few rows" else 77)
    assert not onednn_rows


@pytest.mark.parametrize(("is_amd", "elements"), [(True, 1 << 20), (False, 1 << 21)])
def test_only_amd_gets_the_small_tile(is_amd, elements, monkeypatch):
    """On a Xeon it makes SD3 8% slower."""
    monkeypatch.setattr(cpu_matmul, "_is_amd", lambda: is_amd)
    monkeypatch.setattr(cpu_matmul, "has_avx512", lambda: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert cpu_matmul.tile_elements(48, 4096) == elements


def absent(x, matrix):
    raise AttributeError("'mkldnn' object has no attribute '_linear_pointwise'")


def untransposed(x, matrix):
    return x @ matrix.reshape(matrix.shape[::-1])


@pytest.mark.parametrize("operator", [absent, untransposed])
def test_another_torch_whose_operator_is_gone_or_differs(matmul, operator, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_by_onednn", operator)
    check(matmul, 77)
