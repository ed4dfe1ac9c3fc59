"""What we write gives the same numbers in llama.cpp and transformers, or a notice says that it will not."""

import json

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers as hf

import triptych
from support import ggufs, llama_cpp, tiny_vocabularies
from support.checks import assert_close, padded_batch
from support.tiny import MODELS, randomise, reference
from triptych import TriptychError
from triptych.notices import gathering

IDS, MASK = padded_batch()
TEXT = "A red fox läuft, 12345 runs in the (snow)."
_SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_LLAMA = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 2}
_ODD_BANDS = {"factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0, "original_max_position_embeddings": 100}


def _llama(**rope):
    return hf.LlamaModel(hf.LlamaConfig(**_LLAMA, rope_parameters={"rope_theta": 1e4, **rope}))


def _qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return hf.Qwen3VLTextModel(hf.Qwen3VLTextConfig(**_LLAMA, head_dim=128, rope_parameters=rope))


MORE = {
    "llama_linear": lambda: _llama(rope_type="linear", factor=4.0),
    "llama_odd_bands": lambda: _llama(rope_type="llama3", **_ODD_BANDS),
    "qwen3_vl": _qwen3_vl,
    "falcon_multi_head": lambda: hf.FalconModel(hf.FalconConfig(**_SIZES, multi_query=False)),
    "falcon_11b": lambda: hf.FalconModel(
        hf.FalconConfig(**_SIZES, new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1)
    ),
}


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """By a model's name: transformers' model, our handle with a vocabulary, and TEXT's ids by that one's library."""
    base = tmp_path_factory.mktemp("sources")
    pieces, pairs = tiny_vocabularies.spiece(), tiny_vocabularies.byte_pairs()
    (base / "spiece.model").write_bytes(pieces)
    pairs.save(str(base / "tokenizer.json"))

    def source(name):
        if name in MODELS:
            model, folder = tiny.model(name), tiny.folder(name)
        else:
            model, folder = randomise(MORE[name]()), base / name
            model.save_pretrained(folder)
        if "t5" in name:
            ids = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(TEXT, add_eos=True)
            return model, triptych.load(folder, tokenizer=base / "spiece.model"), torch.tensor([ids])
        return model, triptych.load(folder, tokenizer=base / "tokenizer.json"), torch.tensor([pairs.encode(TEXT).ids])

    return source


@pytest.mark.parametrize(
    "name",
    ["t5", "t5_v10", "umt5", "llama31", "llama_linear", "qwen2", "qwen3", "qwen3_vl", "falcon_7b", "falcon_40b"],
)
def test_llama_cpp_runs_our_gguf(source, tmp_path, name):
    model, encoder, ids = source(name)
    first = encoder.save(tmp_path / "a.gguf", "fp32", shard_size=1_000_000 if name == "umt5" else None)[0]
    tokens, states = llama_cpp.encode(first, TEXT)
    assert torch.equal(tokens, ids[:, :-1] if "t5" in name else ids)
    assert_close(states, reference(model, tokens), 2e-3)  # its GELU is a table of fp16


@pytest.mark.parametrize(("name", "kind"), [("t5", "Q4_K_M"), ("umt5", "Q3_K_M"), ("t5", "IQ4_XS")])
def test_we_read_what_llama_quantize_makes_of_our_gguf(source, tmp_path, name, kind):
    model, encoder, ids = source(name)
    (ours,) = encoder.save(tmp_path / "a.gguf", "F16")
    llama_cpp.run("llama-quantize", ours, tmp_path / "b.gguf", kind, 1)
    tensors, names = gguf.GGUFReader(tmp_path / "b.gguf").tensors, ggufs.names("t5encoder", model.state_dict())
    assert kind.removesuffix("_M") in {tensor.tensor_type.name for tensor in tensors}
    decoded = type(model)(model.config).eval()
    state = {names[t.name]: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}
    decoded.load_state_dict(state, strict=False)
    quantised = triptych.load(tmp_path / "b.gguf")
    assert quantised.tokenize(TEXT) == ids[0].tolist()
    assert_close(quantised.hidden_states(ids), reference(decoded, ids))


def test_llama_cpp_runs_and_quantises_a_real_model(tmp_path):
    llama_cpp.program("llama-quantize")
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = torch.tensor([hf.AutoTokenizer.from_pretrained(repo)(TEXT).input_ids])
    expected = reference(hf.AutoModel.from_pretrained(repo, dtype=torch.float32), ids)
    (ours,) = triptych.load(repo).save(tmp_path / "a.gguf", "fp16")
    tokens, states = llama_cpp.encode(ours, TEXT)
    assert torch.equal(tokens, ids)
    assert_close(states, expected, 5e-3)
    llama_cpp.run("llama-quantize", ours, tmp_path / "b.gguf", "Q8_0", 1)
    quantised = triptych.load(tmp_path / "b.gguf")
    assert quantised.checkpoint.stored_as == "Q8_0" and quantised.tokenize(TEXT) == ids[0].tolist()
    assert (quantised.hidden_states(ids) - expected).norm() / expected.norm() < 0.05
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("name", "kind", "advice"),
    [
        ("t5", hf.T5EncoderModel, {"dense_act_fn": "gelu_new"}),
        ("t5_v10", hf.T5EncoderModel, {"is_gated_act": False}),
        ("umt5", hf.UMT5EncoderModel, {}),
        ("llama", hf.AutoModel, {}),
        ("qwen2", hf.AutoModel, {}),
        ("falcon_7b", hf.AutoModel, {}),
    ],
)
def test_transformers_opens_our_gguf(source, tmp_path, name, kind, advice):
    """The vocabulary has fewer tokens than the table has rows, as T5's has."""
    pytest.importorskip("accelerate")
    model, encoder, ids = source(name)
    with gathering() as notices:
        encoder.save(tmp_path / "a.gguf", "fp32")
    told = [notice for notice in notices if "transformers" in notice]
    assert len(told) == len(advice) and all(key in told[0] for key in advice)
    assert_close(reference(kind.from_pretrained(tmp_path, gguf_file="a.gguf", **advice), ids), reference(model, ids))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama31", "transformers ignores the rope scaling"),
        ("t5_with_decoder", "relative_attention_max_distance (16)"),
        ("llama", "can embed text but not write"),
        ("falcon_40b", "transformers cannot run"),
        ("clip", "do not run a CLIP"),
    ],
)
def test_what_gguf_cannot_carry_gets_a_notice(tiny, tmp_path, name, words):
    with gathering() as notices:
        triptych.load(tiny.folder(name)).save(tmp_path / "a.gguf")
    assert any(words in notice for notice in notices), notices


@pytest.mark.parametrize("name", ["llama31", "qwen2_vl", "falcon_7b", "t5_v10", "umt5", "t5_with_decoder", *MORE])
def test_transformers_opens_our_folder(source, tmp_path, name):
    model, encoder, _ = source(name)
    encoder.save(tmp_path / "model.safetensors")
    kind = hf.AutoModelForTextEncoding if "t5" in name else hf.AutoModel
    assert_close(reference(kind.from_pretrained(tmp_path), IDS, MASK), reference(model, IDS, MASK))
    assert_close(triptych.load(tmp_path).hidden_states(IDS, MASK), reference(model, IDS, MASK))


def test_rope_scaling_survives_a_gguf_that_keeps_only_its_factors(source, tmp_path):
    model, encoder, _ = source("llama31")
    (ours,) = encoder.save(tmp_path / "a.gguf", "fp32")
    plain = tmp_path / "b.gguf"  # as llama.cpp's converter would write it, without our settings
    plain.write_bytes(ours.read_bytes().replace(b"triptych_config", b"something_other"))
    triptych.load(plain).save(tmp_path / "model.safetensors")
    assert json.loads((tmp_path / "config.json").read_text())["rope_scaling"]["rope_type"] == "llama3"
    assert_close(reference(hf.AutoModel.from_pretrained(tmp_path), IDS), reference(model, IDS))


def _library_writes(kind):
    try:
        gguf.quantize(np.ones((1, 256), np.float32), kind)
    except NotImplementedError:
        return False
    return True


@pytest.mark.parametrize("kind", list(filter(_library_writes, ggufs.Type)), ids=lambda kind: kind.name)
def test_every_type_that_the_gguf_library_writes(source, tmp_path, kind):
    model, encoder, _ = source("t5")
    (path,) = encoder.save(tmp_path / "a.gguf", kind.name)
    state = model.state_dict()
    tensors, names = gguf.GGUFReader(path).tensors, ggufs.names("t5encoder", state)
    assert {tensor.name for tensor in tensors} == set(names)
    for tensor in tensors:
        small = "norm" in tensor.name or "rel_b" in tensor.name
        assert tensor.tensor_type == (ggufs.Type.F32 if small else kind)
        assert tensor.data.tobytes() == gguf.quantize(state[names[tensor.name]].numpy(), tensor.tensor_type).tobytes()
    tokens, states = llama_cpp.encode(path, TEXT)
    assert_close(states, triptych.load(path).hidden_states(tokens), 0.05)  # it rounds the activations to 8 bits


def test_types_that_do_not_fit_or_that_only_llama_cpp_makes(tiny, tmp_path):
    encoder = triptych.load(tiny.folder("qwen3"))  # 64 wide, and a ternary block has 256 elements
    with gathering() as notices:
        (path,) = encoder.save(tmp_path / "a.gguf", "tq2_0")
    assert triptych.load(path).checkpoint.stored_as == "Q8_0" and any("do not divide" in text for text in notices)
    with pytest.raises(TriptychError, match="llama-quantize FP16.gguf NEW.gguf Q4_K_M"):
        encoder.save(tmp_path / "b.gguf", "q4_k_m")
