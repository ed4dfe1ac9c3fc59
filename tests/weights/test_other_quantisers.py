"""The formats of bitsandbytes and block-scaled fp8, against the libraries that write them."""

import json
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import triptych
from support import other_makers as makers
from support.checks import assert_close, padded_batch, run_cli
from support.shallow import randn
from support.tiny import reference
from triptych import TriptychError
from triptych.engine.linear import Weights
from triptych.model_management import Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet

pytest.importorskip("bitsandbytes", reason="bitsandbytes makes the files")
QUANTISERS = {
    **{name: partial(makers.bitsandbytes_4bit, **options) for name, options in makers.BITSANDBYTES.items()},
    "int8": makers.bitsandbytes_int8,
    "fp8": makers.block_fp8,
    "fp8, blocks of 1 by 32": partial(makers.block_fp8, block=(1, 32), scale_format="ue8m0"),
    "fp8, one block": partial(makers.block_fp8, block=None),
}
WO = "encoder.block.1.layer.1.DenseReluDense.wo"


def saved(tmp_path, tensors):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("name", QUANTISERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(384, 256), (300, 428)])  # in the second, blocks cross the ends of rows
def test_a_layer_has_its_librarys_values(tmp_path, name, dtype, shape):
    weight = randn(*shape) * randn(shape[0], 1, seed=1).exp() * randn(shape[1], seed=2).exp()
    tensors, expected = QUANTISERS[name]("layer", weight.to(dtype))
    (bundle,) = open_bundles(saved(tmp_path, {"odd": torch.zeros(1, dtype=torch.uint8)} | tensors))
    x = randn(5, shape[1], seed=3)
    with bundle.files() as files:
        weights = Weights(WeightSet.of(bundle), files, Numerics())
        assert_close(weights.tensor("layer.weight"), expected, 1e-6)
        assert_close(weights.rows("layer.weight", [299, 0, 129]), expected[[299, 0, 129]], 1e-6)
        assert_close(weights.matmul(x, "layer.weight", range(101, 290)), x @ expected[101:290].T, 1e-5)
        narrow = Weights(WeightSet.of(bundle), files, Numerics(compute=torch.bfloat16))
        assert_close(narrow.matmul(x, "layer.weight"), x @ expected.T, 3e-2)


@pytest.mark.parametrize(
    ("model", "options", "stored_as"),
    [
        ("qwen3", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, "nf4"),
        ("t5", {"load_in_4bit": True}, "fp4"),
        ("clip", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "nf4"),
        ("llama", {"load_in_8bit": True}, "int8"),
    ],
)
def test_a_model_that_transformers_saved_with_bitsandbytes(tiny, tmp_path, capsys, model, options, stored_as):
    kind, folder = type(tiny.model(model)), tmp_path / "quantised"
    config = hf.BitsAndBytesConfig(**options)
    kind.from_pretrained(tiny.folder(model), quantization_config=config, device_map="cpu").save_pretrained(folder)
    oracle = kind.from_pretrained(folder, device_map="cpu").dequantize(torch.float32)
    ids, mask = padded_batch()
    expected = reference(oracle, ids, mask)[mask == 1]
    assert_close(triptych.load(folder).hidden_states(ids, mask)[mask == 1], expected)

    status, out, _ = run_cli(capsys, "inspect", folder)
    assert status == 0 and f"Stored as: bitsandbytes {stored_as}" in out and "Notice" not in out and "absmax" not in out
    assert run_cli(capsys, "convert", folder, tmp_path / "plain.safetensors")[0] == 0
    assert_close(triptych.load(tmp_path / "plain.safetensors").hidden_states(ids, mask)[mask == 1], expected)


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "weight_scale"])  # Qwen's, and llm-compressor's
@pytest.mark.parametrize("model", ["qwen3", "qwen2_vl"])
def test_a_model_in_block_scaled_fp8(tiny, tmp_path, model, scale_name):
    tensors, values = makers.quantised(tiny.state(model), partial(makers.block_fp8, block=(32, 32)))
    oracle = type(tiny.model(model))(tiny.model(model).config).eval()
    oracle.load_state_dict(values)
    oracle.config.save_pretrained(tmp_path)
    static = {key.replace("weight_scale_inv", "activation_scale"): torch.ones(()) for key in tensors if "_inv" in key}
    tensors = {key.replace("weight_scale_inv", scale_name): one for key, one in tensors.items()}
    encoder, (ids, mask) = triptych.load(saved(tmp_path, tensors | static)), padded_batch()
    assert encoder.checkpoint.notices == [] and encoder.checkpoint.stored_as == "block-scaled F8_E4M3"
    assert_close(encoder.hidden_states(ids, mask)[mask == 1], reference(oracle, ids, mask)[mask == 1])


def _state(**changes):
    state = {"blocksize": 64, "dtype": "float32", "shape": [256, 512], **changes}
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nf4", {"weight.absmax": None}, "lacks its weight.absmax"),
        ("nf4", {"weight.quant_state.bitsandbytes__nf4": None}, "lacks its quant_state"),
        ("nf4", {"weight.quant_state.bitsandbytes__nf4": _state(blocksize=0)}, "quant_state cannot be read"),
        ("nf4", {"weight.quant_state.bitsandbytes__nf4": _state(shape=[256, 256])}, "bytes are not a matrix"),
        ("nf4 double", {"weight.nested_absmax": torch.ones(1)}, r"nested_absmax, F32 of shape \[1\]"),
        ("nf4 double", {"weight.quant_state.bitsandbytes__nf4": _state()}, "weight.absmax, U8"),
        ("int8", {"SCB": None}, "lacks its SCB"),
        ("int8", {"weight_format": torch.tensor(2, dtype=torch.uint8)}, "order of one kind of GPU"),
        ("fp8", {"weight_zero_point": torch.ones(2, 4)}, "zero points"),
    ],
)
def test_faulty_layers(tiny, tmp_path, name, change, message):
    state = tiny.state("t5")
    state |= QUANTISERS[name](WO, state[f"{WO}.weight"])[0] | {f"{WO}.{key}": one for key, one in change.items()}
    with pytest.raises(TriptychError, match=message):
        triptych.load(saved(tmp_path, {key: one for key, one in state.items() if one is not None}))
