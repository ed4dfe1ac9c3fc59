"""The engine on a file of arbitrary tensors that is no known model."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import triptych
from support.checks import assert_close
from support.shallow import randn
from triptych.engine.cache import CACHE
from triptych.engine.runner import Runner
from triptych.engine.runtime import Runtime
from triptych.engine.values import all_finite
from triptych.model_management import CPU, Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet

TENSORS = {
    "words": randn(50, 24).half(),
    "up.weight": randn(40, 24, seed=1).bfloat16(),
    "up.bias": randn(40, seed=2),
    "down.weight": (randn(7, 40, seed=3) * 50).to(torch.float8_e4m3fn),
    "down.weight_scale": randn(7, 1, seed=4) / 50,
    "temperature": torch.tensor(0.25, dtype=torch.float16),
    "kernel": randn(3, 2, 4, 4, seed=5).half(),
    "counts": torch.tensor([[1, 2], [3, 1 << 40]]),
    "nothing": torch.zeros(0, 3),
}
IDS = torch.tensor([[[3, 49, 3], [0, 7, 8]]])


@pytest.fixture
def source(tmp_path):
    save_file(TENSORS, tmp_path / "odd.safetensors")
    (bundle,) = open_bundles(tmp_path / "odd.safetensors")
    return WeightSet.of(bundle)


def run(source, function):
    return Runner(source, "The odd model").run(function, CPU, Numerics(), Runtime(), rows=6)[0]


def test_a_file_that_is_no_known_model_runs(source, tmp_path):
    def model(weights):
        inner = weights.linear(weights.rows("words", IDS), "up").relu()
        return {"out": weights.linear(inner, "down") * weights.tensor("temperature"), "steps": 2, "mask": None}

    with pytest.raises(triptych.TriptychError, match="no text encoder"):
        triptych.load(tmp_path / "odd.safetensors")
    plain = {name: tensor.float() for name, tensor in TENSORS.items()}
    inner = F.linear(plain["words"][IDS], plain["up.weight"], plain["up.bias"]).relu()
    result = run(source, model)
    assert_close(result.pop("out"), F.linear(inner, plain["down.weight"] * plain["down.weight_scale"]) / 4)
    assert result == {"steps": 2, "mask": None}


@pytest.mark.parametrize("shape", [(24,), (1, 24), (2, 3, 24), (2, 1, 3, 24), (0, 24)])
def test_a_linear_layer_takes_any_rank(source, shape):
    x = randn(*shape)
    expected = F.linear(x, TENSORS["up.weight"].float(), TENSORS["up.bias"])
    torch.testing.assert_close(run(source, lambda weights: weights.linear(x, "up")), expected)


@pytest.mark.parametrize("name", ["temperature", "kernel", "counts", "nothing"])
def test_tensors_of_any_rank_and_dtype(source, name):
    assert torch.equal(run(source, lambda weights: weights.tensor(name)), TENSORS[name].float())
    with source.files() as files:
        exact = source.weights[name].stored.read(files)
    assert exact.dtype == TENSORS[name].dtype and torch.equal(exact, TENSORS[name])


def test_nan_is_named_by_its_first_stage(source):
    def staged(weights):
        for stage, value in (("the start", 1.0), ("the middle", torch.inf), ("the end", torch.nan)):
            weights.watch(stage, torch.tensor(value))

    with pytest.raises(triptych.TriptychError, match="The odd model from odd.safetensors .* first in the middle"):
        run(source, staged)
    with pytest.raises(triptych.TriptychError, match="first in its output"):
        run(source, lambda weights: (1, [weights.tensor("kernel") / 0]))


@pytest.mark.parametrize("tier", ["RAM", "disk"])
def test_the_cache_keeps_none_numbers_and_integer_tensors(tier):
    tensors = {"ids": TENSORS["counts"], "mask": torch.tensor([True, False]), "scalar": TENSORS["temperature"]}
    others = (None, True, 3, 0.1, "text", [1, (2,)], {"tensor": "0"})
    CACHE.put({"a" * 64: (tensors, others), "b" * 64: (object(),)})
    if tier == "disk":
        CACHE.forget()
    held_tensors, held_others = CACHE.get("a" * 64)
    assert repr(held_others) == repr(others) and CACHE.get("b" * 64) is None
    torch.testing.assert_close(held_tensors, tensors, rtol=0, atol=0)
    held_tensors["ids"] += 1
    assert torch.equal(CACHE.get("a" * 64)[0]["ids"], TENSORS["counts"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_found_wherever_it_lies(dtype, bad):
    for size in (1, 7, 100_003):  # torch takes small tensors, whole vectors and their remainder by different code
        good = randn(size).to(dtype)
        good[0], good[-1] = torch.finfo(dtype).min, torch.finfo(dtype).max
        assert all_finite(good)
        for place in {0, size // 2, size - 1}:
            damaged = good.clone()
            damaged[place] = bad
            assert not all_finite(damaged)
            assert not all_finite(damaged[place]) and not all_finite(damaged.expand(3, size).T)


def test_empty_and_integer_tensors_are_finite():
    assert all(map(all_finite, [torch.zeros(1, 0, 8), torch.arange(3), torch.tensor([True])]))
