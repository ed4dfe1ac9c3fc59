"""Each of the CPU's kernels against float64, and the choice between them. No test here reads the clock."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import triptych
from support.checks import assert_close
from support.processors import quickest_at
from support.quantised import quantise
from support.shallow import randn
from triptych.engine import kernel_choice, kernels
from triptych.engine.linear import Weights
from triptych.model_management import Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.quant.format import Scratch
from triptych.weights.weight_set import WeightSet

AUTO, BF16, FAST = Numerics(), Numerics(compute=torch.bfloat16), Numerics(is_fast=True)
ALL = ("Int8", "Int8WithoutVnni", "Int8ByBFloat16", "BFloat16", "Int8InSlices")
ROTATED = ("int8 convrot", "w4a4", "w4a8", "w6a8")
OTHERS = ("int8", "int8 rows", "w4a8 offsets", "nvfp4", "fp8")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A weight set with a layer in each format under its name, and their values by comfy-kitchen."""
    tensors, values = {"f16.weight": randn(304, 512).half()}, {"f16": randn(304, 512).half().float()}
    for format in (*ROTATED, *OTHERS):
        layer, values[format] = quantise(format, randn(304, 512, seed=1), format)
        tensors |= layer
    odd, values["odd"] = quantise("odd", randn(40, 72, seed=2), "int8 rows")
    save_file(tensors | odd, path := tmp_path_factory.mktemp("kernels") / "a.safetensors")
    return WeightSet.of(*open_bundles(path)), values


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(kernels.Kernel, "tile_elements", staticmethod(lambda *sizes: 128 * 512))


def product(layers, format, rows, numerics, x=None):
    """The arithmetic that ran, and the worst row's error."""
    source, values = layers
    x = randn(rows, values[format].shape[1], seed=3) if x is None else x
    with source.files() as files:
        weights = Weights(source, files, numerics)
        found, expected = weights.matmul(x, f"{format}.weight"), x.double() @ values[format].double().T
    (name,) = weights.arithmetic
    return name, ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def needs(name):
    if not kernel_choice.adds_up(getattr(kernels, name), 48):
        pytest.skip(f"{name} does not add up with this processor and torch, so it is never chosen")


@pytest.mark.parametrize("rows", [1, 2, 3, 17, 77, 260])
@pytest.mark.parametrize("name", ["Int8", "Int8WithoutVnni"])
def test_int8_by_int8_costs_only_the_inputs_rounding(layers, name, rows):
    """A normal input in 127 steps up to 4 deviations is 0.9% off, and 1.3% if two values share that range."""
    needs(name)
    with quickest_at(name):
        for format in ROTATED if rows > 2 else ROTATED[:1]:
            arithmetic, error = product(layers, format, rows, FAST)
            assert arithmetic == "int8 by int8" and 0.004 < error < 0.017, format


@pytest.mark.parametrize("rows", [1, 5, 48, 300])
@pytest.mark.parametrize("name", ["Int8", "Int8WithoutVnni", "Int8InSlices"])
def test_a_kernel_that_passes_its_trial_overflows_at_no_other_shape(name, rows):
    needs(name)
    for height, length in ((16, 16), (50, 4096), (2048, 256)):
        matrix = torch.tensor([127, -128], dtype=torch.int8).repeat(height // 2)[:, None].repeat(1, length)
        x = torch.ones(rows, length) * torch.tensor([1.0, -3.0]).repeat(rows)[:rows, None]
        kernel = getattr(kernels, name)(x, height, Scratch(x.device))
        kernel.multiply(matrix)
        assert_close(kernel.result, x.double() @ matrix.double().T, 1e-6)


def test_slices_are_as_exact_as_float32_even_beside_an_outlier(layers):
    needs("Int8InSlices")
    x = randn(2, 512, seed=4)
    x[1, 7] = 3e4
    with quickest_at("Int8InSlices"):
        assert kernel_choice.kernel_for(layers[0].weights["int8.weight"].format, 1, AUTO, x.device).dtype == torch.int8
        assert all(product(layers, format, 2, AUTO, x)[1] < 2e-6 for format in ("int8", "int8 rows", "int8 convrot"))


@pytest.mark.parametrize("name", ALL)
def test_a_row_of_zeros_stays_so_and_nan_stays_in_its_row(layers, name):
    x = randn(2, 512)
    x[0], x[1, 5] = 0, torch.nan
    with quickest_at(name), layers[0].files() as files:
        out = Weights(layers[0], files, FAST).matmul(x, "int8 convrot.weight")
    assert not out[0].any() and out[1].isnan().all()


@pytest.mark.parametrize(
    ("quick", "numerics", "format", "rows", "arithmetic"),
    [
        (ALL, AUTO, "int8 convrot", 20, "float32"),
        (ALL, AUTO, "int8 convrot", 1, "float32"),
        (ALL, AUTO, "f16", 1, "float32"),
        (ALL, BF16, "int8 convrot", 20, "bf16"),
        ((), BF16, "f16", 20, "float32"),
        ((), FAST, "int8 convrot", 20, "float32"),
        *((ALL, FAST, format, 20, "bf16") for format in ("f16", "odd", *OTHERS)),
        (ALL, FAST, "int8 rows", 1, "int8 by bf16"),
        (ALL, FAST, "odd", 1, "bf16"),
        (ALL, FAST, "w4a4", 1, "bf16"),
    ],
)
def test_the_arithmetic_that_each_precision_may_take(layers, quick, numerics, format, rows, arithmetic):
    with quickest_at(*quick):
        name, error = product(layers, format, rows, numerics)
    assert name == arithmetic and (error < 2e-6 if name == "float32" else 1e-4 < error < 5e-3)


def saturating(x, columns):
    """As AVX2's instruction adds: one side unsigned, and each two products in 16 bits."""
    pairs = (x.int() + 128)[:, :, None] * columns.int()
    return pairs.unflatten(1, (-1, 2)).sum(2).clamp(-32768, 32767).sum(1) - 128 * columns.int().sum(0)


def absent(*operands):
    raise AttributeError("module 'torch' has no attribute '_int_mm'")


@pytest.mark.parametrize("operator", [saturating, absent])
def test_a_quick_kernel_that_is_wrong_or_absent_is_not_taken(layers, operator, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", operator)
    monkeypatch.setattr(kernel_choice, "_TRIAL_SHAPE", (64, 2048))
    monkeypatch.setattr(kernel_choice, "adds_up", kernel_choice.adds_up.__wrapped__)
    with quickest_at("Int8", "Int8InSlices"):
        for rows, numerics in ((20, FAST), (1, FAST), (1, AUTO)):
            assert product(layers, "int8 convrot", rows, numerics)[1] < 2e-6


_WITH_AVX2 = """
import json, torch
from triptych.engine import kernel_choice, kernels
from triptych.weights.quant.format import Scratch
torch.manual_seed(0)
matrix, x, errors = torch.randint(-128, 128, (512, 1024), dtype=torch.int8), torch.randn(64, 1024).sign(), {}
for name in ("Int8", "Int8InSlices", "Int8WithoutVnni", "Int8ByBFloat16", "BFloat16"):
    for rows, trial in ((1, 1), (64, 48)):
        if kernel_choice.adds_up(kind := getattr(kernels, name), trial):
            (kernel := kind(x[:rows], 512, Scratch(x.device))).multiply(matrix)
            expected = x[:rows] @ matrix.float().T
            errors[f"{name} {rows}"] = ((kernel.result - expected).norm() / expected.norm()).item()
print(json.dumps(errors))
"""


def test_with_onednn_held_to_avx2_whatever_passes_its_trial_is_right():
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-c", _WITH_AVX2], env=environment, capture_output=True, check=True)
    errors = json.loads(done.stdout)
    assert "BFloat16 64" in errors
    assert all(error < (5e-3 if "BFloat16" in name else 1e-6) for name, error in errors.items()), errors


def test_the_cache_and_the_report_tell_the_arithmetic_apart(shallow):
    def encode(precision):
        return triptych.combine("sd15", triptych.load(shallow.path("l"), device="cpu", precision=precision)).encode("a")

    exact = encode("auto").cond
    with quickest_at("BFloat16"):
        rounded = encode("fast")
        assert torch.equal(encode("auto").cond, exact) and not torch.equal(rounded.cond, exact)
        assert "bf16 arithmetic" in rounded.report and "cache hit" in encode("fast").report
    elsewhere = encode("fast")  # the same cache, on a processor with no bf16
    assert torch.equal(elsewhere.cond, exact) and "float32 arithmetic" in elsewhere.report
