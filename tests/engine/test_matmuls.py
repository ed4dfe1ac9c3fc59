"""Decoders and products, on the CPU and on imitations of what other devices and callers do."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import triptych
from support import ggufs
from support.checks import assert_close, padded_batch
from support.shallow import randn
from support.tiny import reference
from triptych.engine import cpu_matmul, linear
from triptych.engine.transfer import Feed, Resident
from triptych.model_management import CPU, Numerics
from triptych.weights.bundle import open_bundles
from triptych.weights.quant import ggml
from triptych.weights.quant.format import Scratch, Tile
from triptych.weights.tensors import TensorRef
from triptych.weights.weight_set import WeightSet

IN_TORCH = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
OTHER = torch.device("cpu", 1)  # computes like the CPU, and is not `cpu` to the engine
META = torch.device("meta")


@pytest.fixture(scope="module")
def matrices(tmp_path_factory):
    """A weight set with a matrix of each type under its name, and their values by the gguf library."""
    stored, values = {}, {"F16": randn(72, 512).half().float()}
    for name in (*IN_TORCH, "IQ3_S"):
        blocks, values[name] = ggufs.random_blocks(ggufs.Type[name], (72, 512))
        stored[name] = blocks, ggufs.Type[name]
    stored["F16"] = values["F16"].half().numpy()
    path = ggufs.write(tmp_path_factory.mktemp("products") / "a.gguf", "none", stored)
    return WeightSet.of(*open_bundles(path)), values


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(linear, "DEVICE_TILE", 32 * 512)
    monkeypatch.setattr(cpu_matmul, "tile_elements", lambda *sizes: 16 * 512)
    monkeypatch.setattr(linear, "_UNPACKED_TILE", 48 * 512)


@pytest.mark.parametrize("width", [256, 768])
@pytest.mark.parametrize("kind", IN_TORCH)
def test_decoders_equal_the_library_at_any_size_and_offset(kind, width, monkeypatch):
    monkeypatch.setattr(ggml, "_by_library", None)
    blocks, expected = ggufs.random_blocks(ggufs.Type[kind], (64, width))
    format, scratch = ggml.Ggml(TensorRef(Path("unread.gguf"), kind, (64, width), ())), Scratch(CPU)
    for rows, offset in ((1, 0), (64, 0), (7, 2), (2, 1), (32, 8)):
        raw = torch.cat([torch.zeros(offset, dtype=torch.uint8), torch.from_numpy(blocks[:rows]).flatten()])
        before, out = raw.clone(), torch.empty(rows, width)
        format.decode(Tile(raw[offset:].view(rows, -1)), out, scratch)
        assert torch.equal(out, expected[:rows]) and torch.equal(raw, before)


@pytest.mark.parametrize("rows", [1, 8, 9, 77])
def test_products_of_few_and_many_rows(matrices, rows):
    source, values = matrices
    x = randn(rows, 512)
    with source.files() as files:
        weights = linear.Weights(source, files, Numerics())
        results = {name: weights.matmul(x, name) for name in values}
    for name, result in results.items():
        assert_close(result, x @ values[name].T)


@pytest.mark.parametrize("name", [*IN_TORCH, "IQ3_S"])
def test_no_tile_travels_to_the_device_and_back(matrices, name, monkeypatch):
    """A meta tensor raises when it is read back. Only a rare type, which the CPU decodes, crosses as floats."""
    (source, _), sent, send = matrices, set(), Feed.send
    monkeypatch.setattr(Feed, "send", lambda self, raw: (sent.add(raw.dtype), send(self, raw))[1])
    with source.files() as files:
        weights = linear.Weights(source, files, Numerics(), feed=Feed(META))
        assert weights.matmul(torch.empty(20, 512, device=META), name).device == weights.tensor(name).device == META
    assert sent == {torch.uint8 if name in IN_TORCH else torch.float32}


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
def test_a_type_that_the_cpu_decodes_is_right_on_a_device_and_does_not_stay(matrices, compute):
    (source, values), x, resident = matrices, randn(20, 512), Resident(OTHER, 0, active=True)
    with source.files() as files:
        weights = linear.Weights(source, files, Numerics(compute=compute), feed=Feed(OTHER, resident))
        assert torch.equal(weights.tensor("IQ3_S"), values["IQ3_S"])
        assert_close(weights.matmul(x, "IQ3_S"), x @ values["IQ3_S"].T, 1e-4 if compute == torch.float32 else 2e-2)
    assert resident.held == 0


class IgnoresOffsets(TorchFunctionMode):
    """macOS 14's MPS, which writes nothing to an `out=` that starts inside its storage."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = (kwargs or {}).get("out")
        if out is not None and out.storage_offset():
            return out.fill_(torch.nan if out.is_floating_point() else 0)
        return function(*args, **kwargs or {})


def test_a_device_that_ignores_an_offset_in_out(matrices):
    (source, values), x = matrices, randn(20, 512)
    with source.files() as files, IgnoresOffsets():
        weights = linear.Weights(source, files, Numerics(), feed=Feed(OTHER))
        for name, matrix in values.items():
            assert_close(weights.matmul(x, name), x @ matrix.T)
            assert torch.equal(weights.tensor(name), matrix)


@pytest.mark.parametrize("masked", [False, True])
def test_t5s_bias_suits_fused_attention_in_a_long_prompt(tiny, monkeypatch, masked):
    strides, attend = [], F.scaled_dot_product_attention
    ids, mask = torch.arange(3, 103)[None], (torch.arange(100) < (90 if masked else 100))[None].long()
    expected = reference(tiny.model("t5"), ids, mask)

    def recorded(*tensors, **options):
        strides.extend(tensor.stride(-1) for tensor in tensors)
        return attend(*tensors, **options)

    monkeypatch.setattr("triptych.encoders.models.layers._SCORES", 4 * 100 * 30)  # as T5-XXL past 362 tokens: in pieces
    monkeypatch.setattr(F, "scaled_dot_product_attention", recorded)
    assert_close(triptych.load(tiny.folder("t5"), device="cpu").hidden_states(ids, mask), expected)
    assert strides == [1] * (3 * 4 * 4)  # blocks, pieces, tensors


@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["clip", "umt5", "llama31", "qwen3", "falcon_40b"])
def test_a_callers_default_dtype_changes_nothing(tiny, name, default):
    (ids, mask), folder = padded_batch(), tiny.folder(name)
    expected = reference(tiny.model(name), ids, mask)
    torch.set_default_dtype(default)
    try:
        ours = triptych.load(folder).hidden_states(ids, mask)
    finally:
        torch.set_default_dtype(torch.float32)
    assert ours.dtype == torch.float32
    assert_close(ours, expected)


@pytest.mark.parametrize("default", [torch.float16, torch.float64])
def test_a_weighted_prompt_and_an_omitted_encoder_under_another_default_dtype(shallow, default, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", "off")
    monkeypatch.setenv("TRIPTYCH_CACHE_RAM_MB", "0")
    sd3 = triptych.combine("sd3", triptych.load(shallow.path("l")))
    expected = sd3.encode("a (red:1.2) fox")
    torch.set_default_dtype(default)
    try:
        result = sd3.encode("a (red:1.2) fox")
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.cond.dtype == result.pooled.dtype == torch.float32
    assert_close(result.cond, expected.cond, 1e-6)
