"""Files that other tools leave in odd forms. What ComfyUI runs rightly is run, and no setting is dropped silently."""

import argparse
import json
import pathlib
import shutil
import sys
import types

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import triptych
from support import ggufs
from support.checks import assert_close, error, padded_batch
from support.store import lend
from support.tiny import randomise, reference
from triptych import TriptychError
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.engine.runtime import Runtime
from triptych.notices import gathering
from triptych.tokenizers.shipped import t5_vocabulary

IDS, _ = padded_batch()


def saved(path, state):
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.clone().contiguous() for key, tensor in state.items()}, path)
    return path


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def negated(state):
    return {key: -tensor for key, tensor in state.items()}


def check(source, model, **arguments):
    """Gives the notices."""
    with gathering() as notices:
        assert_close(triptych.load(source, **arguments).hidden_states(IDS), reference(model, IDS))
    return notices


def with_config(source, folder, **changes):
    shutil.copytree(source, folder, symlinks=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("tail", [b"\n", bytes(13), b"hash changed by a mirror", bytes(range(256)) * 1000])
def test_bytes_after_the_last_tensor(tiny, tmp_path, tail):
    with open(path := saved(tmp_path / "a.safetensors", tiny.state("t5")), "ab") as file:
        file.write(tail)
    notices = check(path, tiny.model("t5"))
    assert ["belong to no tensor" in notice for notice in notices] == ([True] if len(tail) > 100 else [])


def test_metadata_that_is_null(tiny, tmp_path):
    """As in a released model that other readers refused (fastsafetensors, issue 96)."""
    data = saved(tmp_path / "a.safetensors", tiny.state("t5")).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps({**json.loads(data[8:end]), "__metadata__": None}).encode()
    (tmp_path / "b.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert check(tmp_path / "b.safetensors", tiny.model("t5")) == []


SD15, SDXL = "cond_stage_model.transformer.", "conditioner.embedders.0.transformer."


@pytest.mark.parametrize(
    ("right", "leftover", "diffusion_keys"),
    [
        (SDXL, SD15, ["label_emb.0.0.weight", "input_blocks.0.0.weight"]),
        (SD15, SDXL, ["input_blocks.0.0.weight"]),
        ("text_encoders.clip_l.transformer.", SDXL, ["joint_blocks.0.x.weight"]),
        ("", SD15, []),
    ],
)
def test_a_merge_with_another_checkpoints_clip(tiny, tmp_path, right, leftover, diffusion_keys):
    state = prefixed(right, tiny.state("clip")) | prefixed(leftover, negated(tiny.state("clip")))
    state |= {f"model.diffusion_model.{key}": torch.ones(2) for key in diffusion_keys}
    assert check(saved(tmp_path / "merge.safetensors", state), tiny.model("clip"), part="clip_l") == []


def test_both_generations_of_sd15s_names(tiny, tmp_path):
    """ComfyUI's loader renames the old keys over the new."""
    new = negated(tiny.state("clip_no_prefix"))
    state = prefixed(SD15, tiny.state("clip_no_prefix")) | prefixed(SD15 + "text_model.", new)
    check(saved(tmp_path / "merge.safetensors", state), tiny.model("clip_no_prefix"))


def test_two_clips_between_which_nothing_decides(tiny, tmp_path):
    state = prefixed("a.", tiny.state("clip")) | prefixed("b.", tiny.state("clip"))
    with pytest.raises(TriptychError, match="more than one CLIP"):
        triptych.load(saved(tmp_path / "two.safetensors", state))


@pytest.fixture(scope="module")
def clip_l():
    """CLIP-L's width and depth. Its table is mostly one row, to be made quickly."""
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 8, "num_hidden_layers": 12}
    with torch.device("meta"):
        model = hf.CLIPTextModel(hf.CLIPTextConfig(**sizes, vocab_size=1000))
    model = randomise(model.to_empty(device="cpu")).half()
    embeddings = model.embeddings
    embeddings.position_ids = torch.arange(77)[None]
    embeddings.token_embedding.weight.data = embeddings.token_embedding.weight.repeat(50, 1)[:49408]
    state = prefixed("text_model.", {key: tensor.clone() for key, tensor in model.state_dict().items()})
    model.config.vocab_size = 49408
    return model.float(), state


def skipping(target, encoder, layer):
    pipeline = triptych.combine(target, encoder)
    return pipeline.encode_tokens(pipeline.tokenize("a fox", Controls()), Runtime(), Overrides({"l": layer}))


def expected_rows(model, layer):
    ids = torch.tensor([[49406, 320, 3240] + [49407] * 74])
    return model.final_layer_norm(reference(model, ids, layer=layer))


@pytest.mark.parametrize("fault", ["absent", "absent, 12 stated", "absent, 11 stated", "two absent", "NaN"])
def test_a_clip_l_whose_last_block_is_unusable(clip_l, tmp_path, fault):
    model, state = clip_l
    layer = -3 if fault == "two absent" else -2
    if fault == "NaN":
        state = state | {"text_model.encoder.layers.11.mlp.fc2.bias": torch.full((768,), torch.nan).half()}
    else:
        dropped = tuple(f"text_model.encoder.layers.{n}." for n in range(13 + layer, 12))
        state = {key: tensor for key, tensor in state.items() if not key.startswith(dropped)}
    if "stated" in fault:
        config = model.config.to_dict() | {"num_hidden_layers": int(fault.split()[1])}
        (tmp_path / "config.json").write_text(json.dumps(config))
    encoder = triptych.load(path := saved(tmp_path / "l.safetensors", state))
    out = skipping("sd15", encoder, layer)
    assert_close(out.cond, expected_rows(model, layer))
    assert not out.pooled.any() and bool(out.notices) == ("11" in fault)
    message = (
        "Last Layer node at -2.*12 blocks|first in block 11"
        if fault == "NaN"
        else f"of CLIP-L's 12 blocks.*clip skip of {layer}"
    )
    for target, skip in (("sd15", None), ("sd15", layer + 1), ("sd3", layer)):  # SD3 takes the pooled vector
        with pytest.raises(TriptychError, match=message) as caught:
            skipping(target, encoder, skip)
        assert fault != "NaN" or ("Last Layer" in str(caught.value)) == (target == "sd15")
    path.unlink()


def test_clip_skip_by_config_follows_transformers_and_a_target_follows_stock(clip_l, tmp_path):
    model, state = clip_l
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"num_hidden_layers": 11}))
    encoder = triptych.load(path := saved(tmp_path / "model.safetensors", state))
    assert_close(encoder.hidden_states([[49406, 320, 3240]]), expected_rows(model, -2)[:, :3])
    out = triptych.combine("sd15", encoder).encode("a fox")
    assert_close(out.cond, expected_rows(model, -1))
    assert len(out.notices) == 1 and "11 blocks (used: 12)" in out.notices[0]
    path.unlink()


@pytest.mark.parametrize(
    ("name", "key"), [("clip", "num_hidden_layers"), ("t5", "num_layers"), ("llama", "num_hidden_layers")]
)
def test_fewer_stated_blocks(tiny, tmp_path, name, key):
    folder = with_config(tiny.folder(name), tmp_path / name, **{key: 2})
    model = type(tiny.model(name)).from_pretrained(folder)
    assert error(reference(model, IDS), reference(tiny.model(name), IDS)) > 0.1
    assert check(folder, model) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [({"rope_theta": 5e6}, "rope theta of 5,000,000 (used: 1,000,000)"), ({"rms_norm_eps": 0.01}, "epsilon of 0.01")],
)
def test_z_image_follows_stock_whatever_the_config_says(shallow, tmp_path, change, words):
    lend(shallow.path("qwen3"), tmp_path / "model.safetensors")
    (words_file := tmp_path / "spiece.model").write_bytes(t5_vocabulary().serialised()[1])
    usual = triptych.load(shallow.path("qwen3"), tokenizer=words_file)
    config = json.loads(shallow.path("qwen3").with_name("config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    stated = triptych.load(tmp_path, tokenizer=words_file)
    assert error(stated.hidden_states(IDS), usual.hidden_states(IDS)) > 1e-3
    tokens = {"qwen3_4b": [[(token, 1.0) for token in IDS[0].tolist()]]}
    out, expected = (
        triptych.combine("z_image", one).encode_tokens(tokens, Runtime(), Overrides()) for one in (stated, usual)
    )
    assert_close(out.cond, expected.cond)
    assert expected.notices == [] and len(out.notices) == 1 and words in out.notices[0]


def test_a_config_that_is_not_used_gets_a_notice(tiny, tmp_path):
    (notice,) = check(with_config(tiny.folder("t5"), tmp_path / "a", d_model=512), tiny.model("t5"))
    assert "config.json" in notice and "not used" in notice and "512" in notice

    triptych.load(tiny.folder("t5")).save(tmp_path / "b" / "model.safetensors")
    assert check(tmp_path / "b", tiny.model("t5")) == []
    (notice,) = check(with_config(tmp_path / "b", tmp_path / "c", num_layers=2), tiny.model("t5"))
    assert "config.json" in notice and "2 blocks (used: 3)" in notice


@pytest.mark.parametrize("change", [{"partial_rotary_factor": 0.5}, {"is_causal": False}, {"num_key_value_heads": 1}])
def test_settings_that_we_cannot_run_are_named(tiny, tmp_path, change):
    with pytest.raises(TriptychError, match=next(iter(change))):
        triptych.load(with_config(tiny.folder("llama"), tmp_path / "a", **change))


def as_gguf(path, state):
    """As stable-diffusion.cpp converts: every name is kept, and every matrix is quantised. Gives what that leaves."""
    tensors, left = {}, dict(state)
    for key, tensor in state.items():
        tensors[key] = tensor.float().contiguous().numpy()
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            tensors[key] = gguf.quantize(tensors[key], ggufs.Type.Q8_0), ggufs.Type.Q8_0
            left[key] = torch.from_numpy(gguf.dequantize(*tensors[key]))
    ggufs.write(path, "", tensors)
    return left


@pytest.mark.parametrize(
    ("prefix", "name", "transposed", "doubt"),
    [
        ("conditioner.embedders.1.transformer.", "text_projection", True, False),
        ("cond_stage_model.1.transformer.", "text_model.text_projection", True, True),
        ("cond_stage_model.1.transformer.", "text_model.text_projection", False, True),
        ("text_encoders.clip_g.transformer.", "text_model.text_projection", False, False),
    ],
)
def test_a_quantised_projection_from_stable_diffusion_cpp(tiny, tmp_path, prefix, name, transposed, doubt):
    from triptych.encoders.batch import OutputSpec, TokenSequence

    state = tiny.state("clip")
    projection = state.pop("text_projection.weight")
    left = as_gguf(tmp_path / "xl.gguf", prefixed(prefix, state | {name: projection.T if transposed else projection}))
    left = {key.removeprefix(prefix): tensor for key, tensor in left.items()}
    left["text_projection.weight"] = left.pop(name).T if transposed else left.pop(name)
    ids = [49406, 320, 3240, 49407]
    expected = torch.func.functional_call(tiny.model("clip"), left, torch.tensor([ids])).text_embeds[0]
    if doubt:
        with pytest.raises(triptych.TriptychError, match=r"clip_\w:1 if .* single-file checkpoint, or clip_\w:2 if"):
            triptych.load(tmp_path / "xl.gguf")
    encoder = triptych.load(tmp_path / "xl.gguf", f"clip_l:{1 if transposed else 2}" if doubt else None)
    job, spec = TokenSequence(tuple(ids), pool=3), OutputSpec(None, pooled="projected")
    (out,), _ = encoder.run([job], spec, *encoder.resolve(Runtime()), Runtime())
    assert_close(out["pooled"], expected)
    assert encoder.checkpoint.notices == []


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int8])
def test_a_vocabulary_with_a_number_for_each_byte(tiny, tmp_path, dtype):
    import sentencepiece

    model = t5_vocabulary().serialised()[1]
    state = {key: tensor.numpy() for key, tensor in tiny.state("umt5").items() if "embed_tokens" not in key}
    state["shared.weight"] = np.ones((32000, 256), np.float16)
    state["spiece_model"] = np.frombuffer(model, np.uint8).astype(dtype)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode("a red fox", add_eos=True)
    assert triptych.load(ggufs.write(tmp_path / "umt5.gguf", "umt5", state)).tokenize("a red fox") == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_a_lightning_checkpoint(tiny, tmp_path, monkeypatch, zipped):
    name, ran = "pytorch_lightning.callbacks.model_checkpoint", []
    callback = type("ModelCheckpoint", (), {"__module__": name, "__setstate__": lambda self, state: ran.append(state)})
    for module in ("pytorch_lightning", "pytorch_lightning.callbacks", name):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
    instance = callback()
    instance.monitor = "val/loss"
    content = {
        "state_dict": prefixed(SD15, tiny.state("clip")),
        "callbacks": {callback: {"best_model_score": np.float64(0.1)}, "instance": instance},
        "hyper_parameters": argparse.Namespace(betas=np.arange(3.0), folder=pathlib.Path("logs")),
    }
    torch.save(content, tmp_path / "v1-5.ckpt", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    check(tmp_path / "v1-5.ckpt", tiny.model("clip"))
    assert ran == [] and set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("name", ["a.safetensors", "a.gguf", "a.msgpack", "a.pt"])
@pytest.mark.parametrize("model", ["t5", "llama"])
def test_a_download_that_still_ends_in_zeros(tiny, tmp_path, model, name):
    path = tmp_path / name
    torch.save(tiny.state(model), path) if name == "a.pt" else triptych.load(tiny.folder(model)).save(path)
    data = path.read_bytes()
    for zeros in (len(data) // 2, 65_536, 1500):
        path.write_bytes(data[:-zeros] + bytes(zeros))
        with pytest.raises(TriptychError, match=f"{name} has its full size but ends in zeros"):
            triptych.load(path)


def test_a_shard_that_is_all_zeros_beside_a_sound_one(tiny, tmp_path):
    """As a mirror once served a model's first shards (VeritasPP, issue 2)."""
    first, *_, last, index = triptych.load(tiny.folder("t5")).save(tmp_path / "a.safetensors", shard_size=2 << 20)
    first.write_bytes(bytes(first.stat().st_size))
    for source in (last, index):
        with pytest.raises(TriptychError, match=f"{first.name} is filled with zeros"):
            triptych.load(source)


def test_zeros_that_belong_there(tiny, tmp_path):
    state = tiny.state("t5")
    state["shared.weight"][-28:] = 0  # T5's spare rows, which lie last in the file
    check(saved(tmp_path / "t5.safetensors", state), tiny.model("t5"))
    unused = {"text_projection.weight": torch.zeros(64, 64)}  # as ComfyUI saves a CLIP-L that had none
    check(saved(tmp_path / "l.safetensors", tiny.state("clip") | unused), tiny.model("clip"))
    assert list(load_file(tmp_path / "l.safetensors"))[-1] == "text_projection.weight"


@pytest.mark.parametrize(
    ("architecture", "key", "message"),
    [
        ("clip", "v.blk.0.attn_k.weight", "main GGUF.*vision tower .an mmproj file"),
        ("gemma3", "token_embd.weight", "Triptych Load CLIP.*gemma3"),
        ("llama", "something.weight", "names such as .something.weight"),
    ],
)
def test_a_refusal_does_not_contradict_itself(tmp_path, architecture, key, message):
    with pytest.raises(TriptychError, match=message) as caught:
        triptych.load(ggufs.write(tmp_path / "a.gguf", architecture, {key: np.ones((2, 2), np.float32)}))
    assert "It reads" not in str(caught.value) and "again" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"7z\xbc\xaf\x27\x1c", "Unpack"), (b"\x89PNG\r\n", "picture"), (b"\x08\x07\x12\x07pytorch", "not a safetensors")],
)
def test_no_new_download_is_advised_where_it_cannot_help(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content + b"\x01" * 500)
    with pytest.raises(TriptychError, match=message) as caught:
        triptych.load(tmp_path / "a.bin")
    assert "again" not in str(caught.value)


def test_two_clips_of_one_kind_can_be_chosen_by_number(tiny, tmp_path):
    first = tiny.state("clip")
    second = {key: -tensor for key, tensor in first.items()}
    save_file(prefixed("a.", first) | prefixed("b.", second), path := tmp_path / "merge.safetensors")
    with pytest.raises(triptych.TriptychError, match='set part to clip_l:1 for "a.", or clip_l:2 for "b."'):
        triptych.load(path, "clip_l")
    ids = torch.tensor([[49406, 320, 49407]])
    for part, state in (("clip_l:1", first), ("clip_l:2", second)):
        expected = torch.func.functional_call(tiny.model("clip"), state, ids).last_hidden_state
        assert_close(triptych.load(path, part).hidden_states(ids), expected)
    with pytest.raises(triptych.TriptychError, match="has no clip_l:3"):
        triptych.load(path, "clip_l:3")
