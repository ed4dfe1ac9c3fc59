"""ComfyUI's quantised formats against comfy-kitchen's decoding of whole weights, and the others refused by name."""

import copy
import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import triptych
from support.checks import assert_close, error, padded_batch
from support.quantised import FORMATS, note, quantise, quantise_blocks
from support.tiny import reference
from triptych import TriptychError
from triptych.engine.linear import Weights
from triptych.model_management import CPU, Numerics, copy_to
from triptych.weights.bundle import open_bundles
from triptych.weights.quant import look_up, rotated
from triptych.weights.quant.format import Scratch
from triptych.weights.weight_set import WeightSet

pytest.importorskip("comfy_kitchen", reason="comfy-kitchen makes the files")
WO = "encoder.block.1.layer.1.DenseReluDense.wo"


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def saved(tmp_path, tensors, metadata=None):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / "a.safetensors", metadata)
    return tmp_path / "a.safetensors"


def decoded(bundle, weight, elements=1):
    with bundle.files() as files:
        tiles = [weight.floats(tile, Scratch(CPU)) for tile in weight.tiles(files, elements)]
    return torch.cat(tiles).view(weight.shape)


def assert_runs_as(path, model, state):
    (model := copy.deepcopy(model)).load_state_dict(state)
    ids, mask = padded_batch()
    assert_close(triptych.load(path).hidden_states(ids, mask)[mask == 1], reference(model, ids, mask)[mask == 1])


@pytest.mark.parametrize("format", FORMATS)
def test_any_tile_and_any_rows(tmp_path, format):
    original = randn(352, 192) * randn(352, 1, seed=1)
    tensors, expected = quantise("layer", original, format)
    assert 0 < error(expected.flatten(), original.flatten()) < 0.25  # one scale for all rounds a small row to zero
    (bundle,) = open_bundles(saved(tmp_path, tensors))
    weight = bundle.weight("layer.weight")
    for rows in (16, 80, 352):
        assert_close(decoded(bundle, weight, rows * 192), expected, 1e-6)
    with bundle.files() as files:
        ids = [351, 0, 127, 128, 33]
        assert_close(weight.floats(weight.gather(files, ids), Scratch(CPU)), expected[ids], 1e-6)
    assert_close(decoded(bundle, weight.rearranged(transposed=True)), expected.T, 1e-6)
    assert_close(decoded(bundle, weight.rearranged(order=range(100, 200))), expected[100:200], 1e-6)


class CopiesTooLate(TorchFunctionMode):
    """MPS, which makes a copy that is not waited for when its source may be gone (pytorch/pytorch#189690)."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return torch.zeros_like(out) if (kwargs or {}).get("non_blocking") else out


@pytest.fixture
def no_tables_yet():
    makers = (look_up.table_of, look_up.codes_of_each_byte, rotated._hadamard)
    for make in makers:
        make.cache_clear()
    yield
    for make in makers:
        make.cache_clear()


@pytest.mark.parametrize("format", FORMATS)
def test_a_device_whose_copies_must_be_waited_for(tmp_path, format, no_tables_yet):
    tensors, expected = quantise("layer", randn(128, 192), format)
    (bundle,) = open_bundles(saved(tmp_path, tensors))
    with CopiesTooLate():
        assert_close(decoded(bundle, bundle.weight("layer.weight")), expected, 1e-6)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu", "privateuseone"])
def test_only_a_copy_to_cuda_is_not_waited_for(kind):
    copy_to(torch.device(kind), values := mock.Mock())
    values.to.assert_called_once_with(torch.device(kind), non_blocking=kind == "cuda")


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4 awq", "mxfp8"])
def test_padding_is_dropped_when_the_model_tells_its_shape(tmp_path, format):
    tensors, expected = quantise("layer", randn(140, 70), format)
    (bundle,) = open_bundles(saved(tmp_path, tensors))
    assert_close(decoded(bundle, bundle.weight("layer.weight").fitted((140, 70))), expected, 1e-6)
    assert bundle.weight("layer.weight").fitted((100, 70)).shape[0] >= 140


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8", "int8 convrot"])
def test_a_stack_of_experts(tmp_path, format):
    experts = [quantise("layer", randn(160, 64, seed=n) * (n + 1), format) for n in range(3)]
    tensors = {
        key: torch.stack(
            [one[key].view(torch.uint8) if one[key].itemsize == 1 else one[key] for one, _ in experts]
        ).view(first.dtype)
        for key, first in experts[0][0].items()
    }
    (bundle,) = open_bundles(saved(tmp_path, tensors | {"layer.comfy_quant": experts[0][0]["layer.comfy_quant"]}))
    expected = torch.stack([weight for _, weight in experts])
    assert_close(decoded(bundle, bundle.weight("layer.weight"), 112 * 64), expected, 1e-6)


@pytest.mark.parametrize("table", ["fp8", "int8 convrot"])
def test_a_mixed_file_with_a_quantised_table(tiny, tmp_path, table):
    tensors, state = quantise_blocks(tiny.state("t5"), *FORMATS)
    del tensors["encoder.embed_tokens.weight"]
    layer, state["shared.weight"] = quantise("shared", state["shared.weight"], table)
    state["encoder.embed_tokens.weight"], tensors = state["shared.weight"], tensors | layer
    assert_runs_as(saved(tmp_path, tensors), tiny.model("t5"), state)

    notes = {key: json.loads(bytes(tensors.pop(key).tolist())) for key in list(tensors) if "comfy_quant" in key}
    layers = {key.removesuffix(".comfy_quant"): value for key, value in notes.items()}
    path = saved(tmp_path, tensors, {"_quantization_metadata": json.dumps({"layers": layers})})
    assert_runs_as(path, tiny.model("t5"), state)
    triptych.load(path).save(tmp_path / "plain.safetensors")
    assert_runs_as(tmp_path / "plain.safetensors", tiny.model("t5"), state)


def test_a_noted_fp8_table_needs_no_scale(tiny, tmp_path):
    state = tiny.state("t5")
    table = state["shared.weight"].to(torch.float8_e4m3fn)
    path = saved(tmp_path, state | {"shared.weight": table, "shared.comfy_quant": note(format="float8_e4m3fn")})
    assert_runs_as(
        path, tiny.model("t5"), state | dict.fromkeys(("shared.weight", "encoder.embed_tokens.weight"), table)
    )


class LargestTensor(TorchDispatchMode):
    """The largest tensor that any operation makes, but for views of the file."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if torch.is_tensor(out) and not function.is_view:
            self.size = max(self.size, out.nbytes)
        return out


@pytest.mark.parametrize("format", ["nvfp4 awq", "mxfp8", "int8 convrot", "w4a4", "w4a8"])
def test_a_product_needs_no_more_memory_than_one_in_fp16(tmp_path, format):
    rows, expected = quantise("layer", randn(128, 2048), format)
    by_row = ("layer.weight", "layer.weight_scale", "layer.weight_s_rel", "layer.weight_s_channel")
    tensors = {key: torch.cat([value] * 32) if key in by_row else value for key, value in rows.items()}
    (bundle,) = open_bundles(saved(tmp_path, tensors | {"plain.weight": torch.zeros(4096, 2048).half()}))
    x, largest = randn(3, 2048), {}
    for stem in ("plain", "layer"):
        with bundle.files() as files, LargestTensor() as watch:
            out = Weights(WeightSet.of(bundle), files, Numerics()).linear(x, stem)
        largest[stem] = watch.size
    assert_close(out, (x @ expected.T).repeat(1, 32))
    assert largest["layer"] <= largest["plain"] < 4096 * 2048 * 4


def refused(message, path):
    with pytest.raises(TriptychError, match=message) as caught:
        triptych.load(path)
    assert "again" not in str(caught.value)


# The endings of a layer's keys, as each library saves them.
OTHERS = [
    ("AWQ", ["qweight", "qzeros", "scales"]),
    ("AWQ", ["qweight", "scaled_zeros", "scales"]),  # Nunchaku's T5
    ("quanto", ["weight._data", "weight._scale", "input_scale", "output_scale"]),
    ("quanto", ["weight._data._data", "weight._scale", "weight._shift"]),
    ("compressed-tensors", ["weight_packed", "weight_scale", "weight_shape"]),
    ("HQQ", ["W_q", "scale", "zero"]),
    ("SDNQ", ["weight", "scale", "zero_point"]),
    ("MLX", ["weight", "scales", "biases"]),
    ("ModelOpt", ["weight", "weight_scale", "weight_scale_2"]),
]


@pytest.mark.parametrize(("name", "endings"), OTHERS)
@pytest.mark.parametrize("which", [".block.", ".wi_"])
def test_other_programs_quantisations_are_named(tiny, tmp_path, name, endings, which):
    state = tiny.state("t5")
    for key in [key for key in state if which in key and state[key].ndim == 2 and "bias" not in key]:
        del state[key]
        state |= {key.removesuffix("weight") + ending: torch.zeros(4, 4, dtype=torch.uint8) for ending in endings}
    refused(f"a.safetensors is quantised as .*{name}", saved(tmp_path, state))


@pytest.mark.parametrize("format", ["fp8", "int8", "mxfp8", None])
@pytest.mark.parametrize("stranger", ["scale", "pre_quant_scale", "weight.zero", "input_quantizer._pre_quant_scale"])
def test_an_unknown_tensor_beside_a_quantised_weight(tiny, tmp_path, format, stranger):
    state = tiny.state("t5")
    weight = state[f"{WO}.weight"]
    state |= quantise(WO, weight, format)[0] if format else {f"{WO}.weight": weight.to(torch.float8_e4m3fn)}
    assert triptych.load(saved(tmp_path, state | {f"{WO}.input_scale": torch.ones(())}))
    refused(f'"{WO}.{stranger}" beside a weight in', saved(tmp_path, state | {f"{WO}.{stranger}": torch.ones(512)}))


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("nvfp4", {"weight_scale_2": None}, "nvfp4.*lacks its weight_scale_2"),
        ("nvfp4", {"weight_scale": torch.ones(256, 32)}, "weight_scale, F32 of shape"),
        ("nvfp4 awq", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
        ("mxfp8", {"weight": torch.ones(256, 512)}, "its weight is F32"),
        ("int8", {"comfy_quant": None}, "I8 with no note"),
        ("int8", {"comfy_quant": note(convrot=True)}, "convrot"),
        ("int8", {"comfy_quant": note(format="int8_tensorwise", convrot=True, convrot_groupsize=128)}, "groupsize"),
        ("fp8", {"comfy_quant": note(format="float8_e4m3fn", convrot=True)}, "with convrot"),
        ("fp8", {"comfy_quant": note(format="int3_next_year")}, "int3_next_year"),
        ("w4a8", {"weight_s_channel": None}, "lacks its weight_s_channel"),
        ("w4a8", {"weight_codebook": torch.ones(8)}, r"weight_codebook.*\[8\] instead of \[16\]"),
    ],
)
def test_faulty_layers(tiny, tmp_path, format, change, message):
    state = tiny.state("t5")
    state |= quantise(WO, state[f"{WO}.weight"], format)[0] | {f"{WO}.{key}": value for key, value in change.items()}
    refused(message, saved(tmp_path, {key: value for key, value in state.items() if value is not None}))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_products_without_comfy_kitchen(tmp_path, monkeypatch, format, rows):
    tensors, expected = quantise("layer", randn(352, 192), format)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    (bundle,) = open_bundles(saved(tmp_path, {"odd": torch.zeros(1, dtype=torch.uint8)} | tensors))
    with bundle.files() as files:
        weights, x = Weights(WeightSet.of(bundle), files, Numerics()), randn(rows, 192, seed=1)
        assert_close(weights.matmul(x, "layer.weight"), x @ expected.T, 1e-5)
        assert_close(weights.matmul(x, "layer.weight", range(101, 300)), x @ expected[101:300].T, 1e-5)
