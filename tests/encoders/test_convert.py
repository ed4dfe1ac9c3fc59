"""What we write opens in the format's own library, and again in Triptych."""

import json
import os
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import triptych
from support import ggufs
from support.checks import assert_close, error, padded_batch, run_cli
from support.tiny import reference
from triptych import TriptychError
from triptych.weights.containers import msgpack_file

IDS, MASK = padded_batch()
FAMILIES = ["clip_gelu", "t5_v10", "umt5", "llama31", "qwen2", "qwen3", "falcon_7b", "falcon_40b"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("file", "dtype", "limit"),
    [
        ("a.safetensors", "auto", 1e-4),
        ("a.msgpack", "fp32", 1e-4),
        ("a.safetensors", "fp16", 5e-3),
        ("a.msgpack", "bf16", 4e-2),
        ("a.gguf", "auto", 5e-2),
        ("a.safetensors", "fp8_scaled", 0.25),
    ],
)
def test_every_family_in_every_format(tiny, tmp_path, name, file, dtype, limit):
    (path,) = triptych.load(tiny.folder(name)).save(tmp_path / file, dtype)
    assert_close(triptych.load(path).hidden_states(IDS, MASK), reference(tiny.model(name), IDS, MASK), limit)


@pytest.mark.parametrize("file", ["a.safetensors", "a.gguf", "a.msgpack"])
def test_shards(tiny, tmp_path, file):
    encoder = triptych.load(tiny.folder("t5"))
    (whole,) = encoder.save(tmp_path / file)
    paths = encoder.save(tmp_path / "shards" / file, shard_size=1_000_000)
    assert len(paths) > 2
    for source in (paths[0], paths[-1], tmp_path / "shards"):
        assert torch.equal(triptych.load(source).hidden_states(IDS), triptych.load(whole).hidden_states(IDS))


@pytest.mark.parametrize("name", ["t5", "clip_gelu", "qwen3", "falcon_40b"])
def test_transformers_opens_a_folder_of_shards(tiny, tmp_path, name):
    triptych.load(tiny.folder(name)).save(tmp_path / "model.safetensors", shard_size=100_000)
    model = type(tiny.model(name)).from_pretrained(tmp_path).eval()
    assert_close(reference(model, IDS, MASK), reference(tiny.model(name), IDS, MASK))


def test_the_gguf_library_reads_our_file(tiny, tmp_path):
    state = tiny.state("umt5")
    (path,) = triptych.load(tiny.folder("umt5")).save(tmp_path / "a.gguf")
    reader, names = gguf.GGUFReader(path), ggufs.names("t5encoder", state)
    assert reader.fields["general.architecture"].contents() == "t5encoder"
    assert {tensor.name for tensor in reader.tensors} == set(names)
    for tensor in reader.tensors:
        assert np.array_equal(tensor.data, gguf.quantize(state[names[tensor.name]].numpy(), tensor.tensor_type))
    assert sum(tensor.tensor_type == ggufs.Type.Q8_0 for tensor in reader.tensors) == 1 + 3 * 7


def test_flax_and_back_keeps_bf16(tiny, tmp_path, monkeypatch):
    from flax import serialization

    monkeypatch.setattr(msgpack_file, "CHUNK_BYTES", 20_001)
    state = {key: tensor.bfloat16() for key, tensor in tiny.state("t5").items() if "embed_tokens" not in key}
    save_file(state, tmp_path / "a.safetensors")
    triptych.load(tmp_path / "a.safetensors").save(tmp_path / "b.msgpack")
    tree = serialization.msgpack_restore((tmp_path / "b.msgpack").read_bytes())
    kernel = tree["encoder"]["block"]["1"]["layer"]["1"]["DenseReluDense"]["wo"]["kernel"]
    assert kernel.dtype.name == "bfloat16" and set(tree) == {"encoder", "shared"}
    assert np.array_equal(kernel.astype("f4").T, state["encoder.block.1.layer.1.DenseReluDense.wo.weight"].float())
    triptych.load(tmp_path / "b.msgpack").save(tmp_path / "c.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "c.safetensors"), state, rtol=0, atol=0)


FLAX_CHECK = """
import json, sys, numpy, transformers
kind, folder, ids = getattr(transformers, sys.argv[1]), sys.argv[2], numpy.array(json.loads(sys.argv[3]))
model = kind.from_pretrained(folder)
assert not model._missing_keys, model._missing_keys
print(json.dumps(model(ids).last_hidden_state.tolist()))
model.save_pretrained(folder + "/again", max_shard_size="1MB")
"""


@pytest.mark.skipif("TRIPTYCH_FLAX_PYTHON" not in os.environ, reason="opt-in: see docs/development.md")
@pytest.mark.parametrize("shard_size", [None, 1_000_000])
@pytest.mark.parametrize(("name", "kind"), [("t5", "FlaxT5EncoderModel"), ("clip", "FlaxCLIPTextModelWithProjection")])
def test_transformers_4_opens_our_flax_files(tiny, tmp_path, name, kind, shard_size):
    triptych.load(tiny.folder(name)).save(tmp_path / "flax_model.msgpack", shard_size=shard_size)
    command = [os.environ["TRIPTYCH_FLAX_PYTHON"], "-c", FLAX_CHECK, kind, tmp_path, json.dumps(IDS.tolist())]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = reference(tiny.model(name), IDS)
    assert_close(torch.tensor(json.loads(done.stdout)), expected)
    assert_close(triptych.load(tmp_path / "again").hidden_states(IDS), expected)


@pytest.mark.parametrize("file", ["a.safetensors", "a.gguf", "a.msgpack"])
def test_the_vocabulary_travels_with_the_model(tmp_path, file):
    import random_files

    repo, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "Zwölf <|im_end|> foxes, 1234"
    model = random_files.architecture("Qwen3-4B", depth=1, width=32, ffn=32, inner=128, kv_inner=128, vocab=49152)
    encoder = triptych.load(random_files.write(tmp_path / "in" / "a.safetensors", model), tokenizer=repo)
    (path,) = encoder.save(tmp_path / file)
    assert triptych.load(path).tokenize(text) == hf.AutoTokenizer.from_pretrained(repo)(text).input_ids


def test_nothing_is_overwritten_or_left_half_written(tiny, tmp_path):
    encoder, path = triptych.load(tiny.folder("t5")), tmp_path / "a.safetensors"
    path.write_text("mine")
    with pytest.raises(TriptychError, match="already exists"):
        encoder.save(path)

    def interrupt(done, total):
        if done > total * 0.9:
            raise KeyboardInterrupt

    for shard_size in (None, 1_000_000):
        with pytest.raises(KeyboardInterrupt):
            encoder.save(path, overwrite=True, shard_size=shard_size, progress=interrupt)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.safetensors", "mine")]
    encoder.save(path, overwrite=True)
    with pytest.raises(TriptychError, match="being converted"):
        triptych.load(path).save(path, "fp16", overwrite=True)


def test_values_that_fp16_cannot_hold(tiny, tmp_path):
    state = tiny.state("t5")
    state["shared.weight"][0, 0] = 1e6
    save_file(state, tmp_path / "a.safetensors")
    with pytest.raises(TriptychError, match="shared.weight.*too large"):
        triptych.load(tmp_path / "a.safetensors").save(tmp_path / "b.safetensors", "fp16")


def test_a_block_scale_that_fp16_cannot_hold(tiny, tmp_path):
    state = tiny.state("t5")
    state["shared.weight"][0, 0] = -1e5
    save_file(state, tmp_path / "a.safetensors")
    triptych.load(tmp_path / "a.safetensors").save(tmp_path / "b.gguf", "q8_0")  # which keeps 1/127 of it
    with pytest.raises(TriptychError, match="shared.weight.*too large for Q4_1"):  # which keeps the least value
        triptych.load(tmp_path / "a.safetensors").save(tmp_path / "c.gguf", "q4_1")


def test_scaled_fp8_keeps_its_embeddings_in_16_bits(tiny, tmp_path):
    (path,) = triptych.load(tiny.folder("t5")).save(tmp_path / "a.safetensors", "fp8_scaled")
    assert torch.equal(load_file(path)["shared.weight"], tiny.state("t5")["shared.weight"].bfloat16())


def test_an_fp8_t5_with_nan_in_its_embeddings_converts_as_it_runs(tiny, tmp_path):
    state = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tiny.state("t5").items()}
    state["shared.weight"].view(torch.uint8)[IDS[0, 0], 0] = 0x7F  # NaN
    save_file(state, tmp_path / "a.safetensors")
    (path,) = triptych.load(tmp_path / "a.safetensors").save(tmp_path / "b.safetensors")
    assert torch.equal(load_file(path)["shared.weight"].float(), state["shared.weight"].float().nan_to_num())


def test_convert_and_inspect_commands(tiny, tmp_path, capsys):
    source = tiny.folder("t5_with_decoder")
    status, out, _ = run_cli(capsys, "inspect", source)
    assert status == 0 and "3 blocks, width 256" in out and "Fits: raw" in out and "Unused: decoder." in out
    assert run_cli(capsys, "convert", source, tmp_path / "a.gguf", "--shard-size", "1MB")[0] == 0
    status, out, _ = run_cli(capsys, "inspect", tmp_path)
    assert status == 0 and "shards" in out and "Q8_0" in out and "Unused: none" in out
    assert error(triptych.load(tmp_path).hidden_states(IDS), reference(tiny.model("t5_with_decoder"), IDS)) < 0.05
    for arguments in (["b.onnx"], ["b.gguf", "--dtype", "fp8_scaled"], ["b.gguf", "--shard-size", "big"]):
        status, _, err = run_cli(capsys, "convert", source, tmp_path / arguments[0], *arguments[1:])
        assert status == 1 and "Error: " in err
    state = tiny.state("t5")
    del state["encoder.final_layer_norm.weight"]
    save_file(state, tmp_path / "broken.safetensors")
    status, out, _ = run_cli(capsys, "inspect", tmp_path / "broken.safetensors")
    assert status == 1 and "Missing: encoder.final_layer_norm.weight" in out
