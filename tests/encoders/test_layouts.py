"""Every container, layout and quantisation gives the output of transformers on the same weights."""

import copy
import json
import shutil
import time

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import triptych
from support import ggufs
from support.checks import assert_close, padded_batch
from support.store import lend
from support.tiny import randomise, reference
from triptych.engine import cpu_matmul
from triptych.model_management import CPU
from triptych.weights import mapping
from triptych.weights.quant.format import Scratch
from triptych.weights.quant.plain import decode_floats
from triptych.weights.tensors import FLOATS

IDS, MASK = padded_batch()


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "tile_elements", lambda *sizes: 48 * 256)


def check(source, model, **arguments):
    assert_close(triptych.load(source, **arguments).hidden_states(IDS, MASK), reference(model, IDS, MASK))


def with_weights(model, state):
    model = copy.deepcopy(model)
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    return model


def saved(path, state, metadata=None):
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, path, metadata)
    return path


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_plain_dtypes(tiny, tmp_path, dtype):
    state = {key: tensor.to(dtype) for key, tensor in tiny.state("t5").items()}
    check(saved(tmp_path / "a.safetensors", state), with_weights(tiny.model("t5"), state))


@pytest.mark.parametrize("kind", ["F8_E4M3", "F8_E5M2"])
def test_every_fp8_code(kind):
    codes, out = torch.arange(256, dtype=torch.uint8)[None], torch.empty(1, 256)
    factor = decode_floats(FLOATS[kind], codes, out, Scratch(CPU)) or 1
    expected = codes.view(torch.float8_e4m3fn if kind == "F8_E4M3" else torch.float8_e5m2).float()
    torch.testing.assert_close(out * factor, expected, rtol=0, atol=0, equal_nan=True)


def test_reading_where_a_mapping_is_not_safe(tiny, monkeypatch):
    monkeypatch.setattr(mapping, "_protect", lambda file, cleanup: False)
    check(tiny.folder("t5"), tiny.model("t5"))


@pytest.mark.parametrize("dropped", ["shared.weight", "encoder.embed_tokens.weight"])
def test_either_tied_embedding(tiny, tmp_path, dropped):
    state = {key: tensor for key, tensor in tiny.state("t5").items() if key != dropped}
    check(saved(tmp_path / "a.safetensors", state), tiny.model("t5"))


@pytest.mark.parametrize("wrap", [None, "state_dict", "module"])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles(tiny, tmp_path, wrap, zipped):
    state = tiny.model("t5").state_dict()  # the tied embeddings share a storage
    key = "encoder.block.1.layer.1.DenseReluDense.wo.weight"
    state[key] = torch.cat([state[key].T] * 2)[512:].T  # a strided view into a larger storage
    content = {"optimizer": [torch.ones(9)], wrap: state, "step": 3} if wrap else state
    torch.save(content, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    check(tmp_path / "a.ckpt", tiny.model("t5"))
    notices = triptych.load(tmp_path / "a.ckpt").checkpoint.notices
    assert notices == [] if zipped else "convert" in notices[0]


def test_content_counts_and_not_the_name(tiny, tmp_path):
    torch.save(tiny.state("t5"), tmp_path / "a.pt")
    check((tmp_path / "a.pt").rename(tmp_path / "pickle.safetensors"), tiny.model("t5"))
    (tmp_path / "mes modèles 模型").mkdir()
    odd = shutil.copy(tiny.folder("t5") / "model.safetensors", tmp_path / "mes modèles 模型" / "CLIP G.GGUF")
    lend(odd, tmp_path / "link.SAFETENSORS")
    for source in (odd, odd.parent, tmp_path / "link.SAFETENSORS"):
        check(source, tiny.model("t5"))


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_shards(tiny, tmp_path, variant):
    tiny.model("t5").save_pretrained(tmp_path, max_shard_size="2MB", variant=variant)
    shards = sorted(tmp_path.glob("*-of-*"))
    assert len(shards) > 2
    for source in (tmp_path, shards[1], next(tmp_path.glob("*.index.*"))):
        check(source, tiny.model("t5"))


def test_pickle_shards(tiny, tmp_path):
    from huggingface_hub import save_torch_state_dict

    save_torch_state_dict(tiny.state("t5"), tmp_path, max_shard_size="2MB", safe_serialization=False)
    check(tmp_path / "pytorch_model.bin.index.json", tiny.model("t5"))


def test_diffusers_folder(tiny, tmp_path):
    tiny.model("clip").save_pretrained(tmp_path / "text_encoder", variant="fp16")
    shutil.copytree(tiny.folder("t5"), tmp_path / "text_encoder_3")
    randomise(copy.deepcopy(tiny.model("t5")), 1).save_pretrained(tmp_path / "text_encoder_3", variant="fp16")
    check(tmp_path, tiny.model("clip"), part="clip_l")
    check(tmp_path, tiny.model("t5"), subfolder="text_encoder_3")
    with pytest.raises(triptych.TriptychError, match="several encoders.*clip_l.*t5"):
        triptych.load(tmp_path)


def open_clip_model(positions=77):
    import open_clip

    vision = {"layers": 2, "width": 64, "image_size": 8, "patch_size": 4}
    text = {"context_length": positions, "width": 64, "heads": 1, "layers": 2}
    return randomise(open_clip.CLIP(64, vision, text, quick_gelu=True))


def check_open_clip(source, model, **arguments):
    """The projected pooled vector goes through every tensor, the transposed square one included."""
    from triptych.encoders.batch import OutputSpec, TokenSequence
    from triptych.engine.runtime import Runtime

    encoder = triptych.load(source, **arguments)
    ids = encoder.tokenize("a red fox " * 9)
    job, tap = TokenSequence(tuple(ids), pool=len(ids) - 1), OutputSpec(None, pooled="projected")
    (out,), _ = encoder.run([job], tap, *encoder.resolve(Runtime()), Runtime())
    assert_close(out["pooled"], model.encode_text(torch.tensor([ids + [0] * (model.context_length - len(ids))]))[0])


def test_open_clip(tmp_path):
    model = open_clip_model()
    torch.save(model.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    check_open_clip(tmp_path, model)
    check_open_clip(saved(tmp_path / "nested.safetensors", prefixed("text.", model.state_dict())), model)


def test_long_clip_with_two_position_tables(tmp_path):
    model = open_clip_model(248)
    state = model.state_dict()
    table, early = state["positional_embedding"], (torch.arange(248) < 20)[:, None]
    state |= {"positional_embedding": table.where(early, 7.0), "positional_embedding_res": table.where(~early, 7.0)}
    torch.save(state, tmp_path / "longclip.pt")
    check_open_clip(tmp_path / "longclip.pt", model)


@pytest.mark.parametrize(
    "prefix",
    ["cond_stage_model.transformer.", "conditioner.embedders.0.transformer.", "text_encoders.clip_l.transformer."],
)
@pytest.mark.parametrize("name", ["clip", "clip_no_prefix"])
def test_one_encoder_of_a_checkpoint(tiny, tmp_path, prefix, name):
    state = {
        "model.diffusion_model.x.weight": torch.full((4, 4), torch.nan),
        "first_stage_model.decoder.a": torch.ones(1),
    }
    state |= prefixed(prefix, {**tiny.state(name), "text_model.embeddings.position_ids": torch.arange(77.0)})
    path = saved(tmp_path / "all.safetensors", state | prefixed("text_encoders.t5xxl.transformer.", tiny.state("t5")))
    check(path, tiny.model(name), part="clip_l")
    check(path, tiny.model("t5"), part="t5")


def test_sdxl_checkpoint(tiny, tmp_path):
    import open_clip

    text = {"width": 1280, "heads": 20, "layers": 1, "mlp_ratio": 0.1}
    g = randomise(open_clip.CLIP(1280, {"layers": 1, "width": 64, "image_size": 8, "patch_size": 4}, text))
    state = prefixed("conditioner.embedders.0.transformer.", tiny.state("clip"))
    path = saved(tmp_path / "xl.safetensors", state | prefixed("conditioner.embedders.1.model.", g.state_dict()))
    check_open_clip(path, g, part="clip_g")
    check(path, tiny.model("clip"), part="clip_l")


def test_bare_text_projection_is_transposed(shallow, tmp_path):
    from safetensors.torch import load_file

    state = load_file(shallow.path("g"))
    state["text_projection"] = state.pop("text_projection.weight").T
    paths = (saved(tmp_path / "old.safetensors", state), shallow.path("g"))
    assert_close(*(triptych.combine("sdxl_refiner", triptych.load(path)).encode("a fox").pooled for path in paths))


def test_wans_own_names(tiny, tmp_path):
    renames = {
        "encoder.block": "blocks",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
        "layer.1.DenseReluDense.wi_1": "ffn.fc1",
        "layer.1.DenseReluDense.wo": "ffn.fc2",
        "encoder.final_layer_norm": "norm",
        "shared": "token_embedding",
        "encoder.embed_tokens": "token_embedding",
    }
    state = tiny.state("umt5")
    for old, new in renames.items():
        state = {key.replace(old, new): tensor for key, tensor in state.items()}
    torch.save(state, tmp_path / "models_t5_umt5-xxl-enc-bf16.pth")
    check(tmp_path, tiny.model("umt5"))


def flax_tree(state, dtype):
    import jax.numpy as jnp
    from flax.traverse_util import unflatten_dict

    flat = {}
    for key, tensor in state.items():
        *path, leaf = key.split(".")
        if leaf == "weight" and tensor.ndim == 2:
            table = any(word in path[-1] for word in ("embed", "shared", "bias"))
            leaf, tensor = ("embedding", tensor) if table else ("kernel", tensor.T)
        elif leaf == "weight" and path[0] == "text_model":
            leaf = "scale"
        flat[(*path, leaf)] = np.asarray(jnp.asarray(tensor.float().numpy(), dtype))
    return unflatten_dict(flat)


@pytest.mark.parametrize("name", ["t5", "clip"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_flax_with_chunked_arrays(tiny, tmp_path, monkeypatch, name, dtype):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 20_004)  # more than ten chunks, cut inside rows
    state = {key: tensor.to(getattr(torch, dtype)) for key, tensor in tiny.state(name).items()}
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize({"params": flax_tree(state, dtype)}))
    check(tmp_path, with_weights(tiny.model(name), state))


def test_flax_shards(tiny, tmp_path):
    from flax import serialization

    items = list(tiny.state("t5").items())
    for number, half in enumerate((items[::2], items[1::2]), 1):
        data = serialization.to_bytes(flax_tree(dict(half), "float32"))
        (tmp_path / f"flax_model-0000{number}-of-00002.msgpack").write_bytes(data)
    check(tmp_path, tiny.model("t5"))


def fp8_state(state, dtype, per_row=False):
    """({key: (fp8 values, scale)} for the matrices, the decoded weights)"""
    pairs = {}
    for key, tensor in state.items():
        if tensor.ndim == 2 and "bias" not in key:
            scale = (tensor.abs().amax(1, keepdim=True) if per_row else tensor.abs().max()) / 400
            pairs[key.removesuffix(".weight")] = (tensor / scale).to(dtype), scale
    return pairs, state | {f"{stem}.weight": values.float() * scale for stem, (values, scale) in pairs.items()}


@pytest.mark.parametrize("generation", ["first", "tensor note", "header note", "per row"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_scaled_fp8(tiny, tmp_path, generation, dtype):
    state, note = tiny.state("t5"), {"format": str(dtype).removeprefix("torch.")}
    pairs, decoded = fp8_state(state, dtype, generation == "per row")
    for stem, (values, scale) in pairs.items():
        scales = ("scale_weight", "scale_input") if generation == "first" else ("weight_scale", "input_scale")
        state |= {f"{stem}.weight": values, f"{stem}.{scales[0]}": scale, f"{stem}.{scales[1]}": torch.tensor(3.0)}
        if generation == "tensor note":
            state[f"{stem}.comfy_quant"] = torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)
    state |= {"scaled_fp8": torch.zeros(2, dtype=dtype)} if generation == "first" else {}
    header = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(pairs, note)})}
    path = saved(tmp_path / "a.safetensors", state, header if generation == "header note" else None)
    check(path, with_weights(tiny.model("t5"), decoded))


def decodable():
    kinds = {*gguf.quants._type_traits} - {ggufs.Type.BF16}
    return sorted(kinds, key=lambda kind: kind.name)


@pytest.mark.parametrize("kind", decodable(), ids=lambda kind: kind.name)
def test_every_gguf_type(tiny, tmp_path, kind):
    state = tiny.state("t5")
    del state["encoder.embed_tokens.weight"]
    tensors = {}
    for seed, (name, key) in enumerate(ggufs.names("t5encoder", state).items()):
        tensors[name] = state[key].numpy()
        if state[key].ndim == 2 and "bias" not in key:
            blocks, state[key] = ggufs.random_blocks(kind, state[key].shape, seed)
            tensors[name] = blocks, kind
    check(ggufs.write(tmp_path / "a.gguf", "t5encoder", tensors), with_weights(tiny.model("t5"), state))


def as_llama_cpp(architecture, key, tensor, config):
    """The reorderings of llama.cpp's converter."""
    heads = config.num_attention_heads
    if architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
        count = heads if "q_proj" in key else config.num_key_value_heads
        return tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    if "query_key_value" in key:
        groups = config.num_kv_heads if config.new_decoder_architecture else 1
        fused = tensor.view(groups, heads // groups + 2, -1, tensor.shape[1])
        return torch.cat([part.reshape(-1, tensor.shape[1]) for part in (fused[:, :-2], fused[:, -2], fused[:, -1])])
    return tensor


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("llama", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3"), ("falcon_7b", "falcon"), ("falcon_40b", "falcon")],
)
def test_gguf_decoders(tiny, tmp_path, name, architecture):
    state, config = tiny.state(name), tiny.model(name).config
    names = ggufs.names(architecture, state)
    tensors = {new: as_llama_cpp(architecture, key, state[key], config).numpy() for new, key in names.items()}

    def describe(writer):
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-5))

    check(ggufs.write(tmp_path / "a.gguf", architecture, tensors, describe), tiny.model(name))


@pytest.mark.parametrize(("name", "architecture"), [("t5_v10", "t5encoder"), ("umt5", "t5encoder"), ("t5", "t5")])
def test_gguf_t5_in_shards(tiny, tmp_path, name, architecture):
    state = tiny.state(name)
    tensors = {new: state[key].numpy() for new, key in ggufs.names(architecture, state).items()}
    ggufs.write(tmp_path / "a.gguf", architecture, tensors, split_max_tensors=12)
    check(tmp_path / "a-00002-of-00003.gguf", tiny.model(name))


def test_a_large_gguf_vocabulary_is_not_decoded_on_opening(tiny, tmp_path):
    state = tiny.state("umt5")
    tensors = {new: state[key].numpy() for new, key in ggufs.names("t5encoder", state).items()}
    tokens = [f"token{n}" for n in range(256_384)]
    path = ggufs.write(tmp_path / "a.gguf", "t5encoder", tensors, lambda writer: writer.add_token_list(tokens))
    began = time.process_time()
    encoder = triptych.load(path)
    assert time.process_time() - began < 1
    assert encoder.checkpoint.bundle.metadata["tokenizer.ggml.tokens"].tolist() == tokens


def test_a_bare_decoder_gets_its_known_models_settings(tmp_path):
    from huggingface_hub import hf_hub_download

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shutil.copy(hf_hub_download(repo, "model.safetensors"), tmp_path / "bare.safetensors")
    check(tmp_path / "bare.safetensors", hf.AutoModel.from_pretrained(repo, dtype=torch.float32))
