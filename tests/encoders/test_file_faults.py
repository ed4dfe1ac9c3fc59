"""A file works, or gets one plain sentence."""

import json
import os
import shutil
import threading
import time
import tracemalloc
import zipfile
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import triptych
from support.checks import assert_close, error
from support.tiny import randomise
from triptych import TriptychError
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.engine.runtime import Runtime
from triptych.weights import mapping

WO = "encoder.block.1.layer.1.DenseReluDense.wo.weight"
CONTAINERS = ["a.safetensors", "a.gguf", "a.msgpack", "zip.pt", "legacy.pt"]


def refused(message, source, **arguments):
    with pytest.raises(TriptychError, match=message) as caught:
        triptych.load(source, **arguments)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 600


def saved(tmp_path, state, name="a.safetensors", metadata=None):
    save_file(state, tmp_path / name, metadata)
    return tmp_path / name


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A very small T5 in every container, so that damage mostly hits headers."""
    folder = tmp_path_factory.mktemp("sound")
    config = hf.T5Config(vocab_size=8, d_model=32, d_ff=4, d_kv=2, num_heads=2, num_layers=2)
    state = {key: tensor.clone() for key, tensor in randomise(hf.T5EncoderModel(config)).state_dict().items()}
    encoder = triptych.load(saved(folder, state))
    encoder.save(folder / "a.gguf")
    encoder.save(folder / "a.msgpack")
    torch.save(state, folder / "zip.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    return folder


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (bytes(5000), "zeros"),
        (b"Entry not found", "not a safetensors"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "limit of 67,108,864 bytes"),
        (b"\x81\xa1a" * 500, "limit of 32 levels"),
        (b"GGUF\3\0\0\0" + (1 << 50).to_bytes(8, "little") + bytes(8), "limit of 100,000 tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_not_a_model(tmp_path, content, message):
    (tmp_path / "t5.safetensors").write_bytes(content)
    refused(f"t5.safetensors .*{message}", tmp_path / "t5.safetensors")


@pytest.mark.parametrize("name", CONTAINERS)
def test_cut_off(sound, tmp_path, name):
    data = (sound / name).read_bytes()
    (tmp_path / name).write_bytes(data[:-40])
    expected = f"should have {len(data):,} bytes, but " if name in CONTAINERS[:2] else ""
    refused(f"{name} is cut off.*{expected}has {len(data) - 40:,} bytes", tmp_path / name)


@pytest.mark.parametrize(
    ("keys", "what"),
    [
        (["decoder.conv_in.weight", "encoder.down_blocks.0.resnets.0.conv1.weight"], "VAE"),
        (["encoder.down_blocks.0.downsamplers.0.conv.weight", "decoder.conv_in.weight"], "VAE"),
        (["lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight"], "LoRA"),
        (["text_encoder.text_model.encoder.layers.0.mlp.fc1.lora_A.weight"], "LoRA"),
        (["joint_blocks.0.x_block.attn.qkv.weight"], "diffusion model"),
        (["model.diffusion_model.x.weight", "first_stage_model.decoder.conv_in.weight"], "diffusion model"),
        (["vision_model.encoder.layers.0.layer_norm1.weight"], "vision half"),
        (["encoder.layers.0.layer_norm1.weight", "embeddings.patch_embedding.weight"], "vision half"),
        (["emb_params"], "embedding"),
        (["bert.pooler.weight"], "no text encoder.*bert.pooler"),
    ],
)
def test_another_kind_of_model(tmp_path, keys, what):
    refused(what, saved(tmp_path, {key: torch.zeros(2, 2) for key in keys}))


def test_wrong_slots_and_targets(shallow, tiny, passes):
    refused("CLIP-L.*not clip_g.*sd15, sdxl, sd3, flux", shallow.path("l"), part="clip_g")
    clip_l, clip_g, t5 = (triptych.load(shallow.path(name)) for name in ("l", "g", "t5"))
    for target, encoders, message in (
        ("sd3", [triptych.load(shallow.path("umt5"))], "UMT5-XXL, but sd3 takes.*wan"),
        ("sd3", [triptych.load(tiny.folder("t5"))], "width 256.*raw"),
        ("flux", [clip_l, clip_g], "CLIP-G, but flux takes.*sdxl, sd3, hidream"),
        ("flux", [t5], "needs CLIP-L.*chroma"),
        ("sd3", [clip_l, clip_l], "given two"),
        ("raw", [clip_l, t5], "one encoder"),
        ("sd4", [], "Choose one of: sd15"),
        ("sd3", ["t5.safetensors"], "comes from triptych.load"),
    ):
        with pytest.raises(TriptychError, match=message):
            triptych.combine(target, *encoders)
    assert passes == []


def test_an_enlarged_vocabulary_is_not_t5_xxl(shallow, tmp_path):
    import random_files

    model = random_files.architecture("T5-XXL", depth=1, ffn=8, inner=64, heads=1, vocab=32200)
    with pytest.raises(TriptychError, match="32200 tokens.*T5-XXL.*raw"):
        triptych.combine("sd3", triptych.load(random_files.write(tmp_path / "a.safetensors", model, "F8_E4M3")))


def test_missing_shards_are_named(tiny, tmp_path):
    tiny.model("t5").save_pretrained(tmp_path, max_shard_size="2MB")
    first, second, *_ = sorted(tmp_path.glob("*-of-*"))
    second.unlink()
    for source in (first, tmp_path):
        refused(second.name, source)


@pytest.mark.parametrize("name", ["../x.safetensors", "/etc/x.safetensors", "..\\x.safetensors", "C:x.safetensors"])
def test_an_index_that_points_outside(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    refused("points outside", tmp_path)


def test_missing_and_misshapen_tensors(tiny, tmp_path):
    state = tiny.state("t5")
    refused(f"lacks.*{WO}", saved(tmp_path, {key: state[key] for key in state if key != WO}))
    refused(r"lacks.*block\.1\..* and \d+ more", saved(tmp_path, {k: state[k] for k in state if ".block.1." not in k}))
    first = WO.replace("block.1", "block.0")
    refused(rf"{first} is \[256, 5\] instead of \[256, 512\]", saved(tmp_path, state | {first: torch.zeros(256, 5)}))
    shutil.copy(tiny.folder("t5") / "config.json", tmp_path)
    refused(r"lacks.*block\.2", saved(tmp_path, {key: state[key] for key in state if ".block.2." not in key}))


def test_a_projection_is_needed_only_where_it_is_used(shallow):
    with_it, without = (triptych.load(shallow.path(name)) for name in ("l", "l_unprojected"))
    out = triptych.combine("sd3", without).encode("a fox")
    assert out.notices == []
    assert_close(out.pooled, triptych.combine("sd3", with_it).encode("a fox").pooled)
    with pytest.raises(TriptychError, match="text_projection"):
        triptych.combine("hidream", without)


@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, torch.inf), (torch.float8_e4m3fn, torch.nan)])
def test_nan_names_the_block_and_is_not_cached(tiny, tmp_path, cache_folder, dtype, value):
    state, key = tiny.state("clip"), "text_model.encoder.layers.1.mlp.fc2.weight"
    state[key][3, 3] = value
    pipeline = triptych.combine("raw", triptych.load(saved(tmp_path, state | {key: state[key].to(dtype)})))
    for _ in range(2):
        with pytest.raises(TriptychError, match="CLIP.*a.safetensors gave NaN or infinity, first in block 1"):
            pipeline.encode("a fox")
    assert not list(cache_folder.iterdir())


def test_unknown_quantisations_are_named(tiny, tmp_path):
    state, stem = tiny.state("t5"), WO.removesuffix(".weight")
    fp8 = {WO: state[WO].to(torch.float8_e4m3fn)}
    refused("I8", saved(tmp_path, state | {WO: state[WO].to(torch.int8)}))
    for name in ("weight_scale", "weight_scale_inv"):  # no size of block cuts 256 rows into three
        refused(r"scales of shape \[3, 4\]", saved(tmp_path, state | fp8 | {f"{stem}.{name}": torch.ones(3, 4)}))
    refused("F32 with F32 scales", saved(tmp_path, state | {f"{stem}.weight_scale_inv": torch.ones(2, 4)}))


def test_decoders_that_only_look_like_llama(tiny, tmp_path):
    state = tiny.state("llama")
    refused("config.json", saved(tmp_path, state))
    config = json.loads((tiny.folder("llama") / "config.json").read_text())
    for change, message in (
        ({"model_type": "gemma"}, "gemma"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"num_attention_heads": 5}, "5 attention heads"),
        ({"hidden_size": 128}, "config.json"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        refused(message, tmp_path)
    extra = {"model.layers.0.post_feedforward_layernorm.weight": torch.ones(64)}
    refused("post_feedforward_layernorm", saved(tmp_path, state | extra))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_code_is_not_run(tiny, tmp_path, zipped):
    content = {**tiny.state("t5"), "extra": Trap(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    refused("more than weights", tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("version", "safe"), [("2.4.0", False), ("2.5.1+cu124", False), ("2.10.0a0+git1", True)])
def test_pickles_need_a_torch_that_opens_them_safely(tiny, tmp_path, monkeypatch, version, safe):
    torch.save(tiny.state("clip"), tmp_path / "a.pt")
    torch.save({"clip_l": torch.ones(64)}, tmp_path / "style.pt")
    pipeline = triptych.combine("raw", triptych.load(tiny.folder("clip")), embeddings=tmp_path)
    monkeypatch.setattr(torch, "__version__", version)
    for action in (lambda: triptych.load(tmp_path / "a.pt"), lambda: pipeline.encode("embedding:style")):
        with nullcontext() if safe else pytest.raises(TriptychError, match="torch 2.6 or later.*Update torch"):
            assert action()


def test_other_things_given_as_a_source(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("model.safetensors", "x")
    refused("Unpack the file", tmp_path / "a.zip")
    refused("holds no weight file", tmp_path)
    refused("is not there", tmp_path / "gone.safetensors")
    refused("must be a file", None)
    refused("no device", tmp_path, device="cuda:99")
    refused("Unknown precision", tmp_path, precision="fp16")


@pytest.mark.parametrize("change", ["same size and mtime", "shortened", "removed"])
def test_a_changed_file_never_gives_old_output(tiny, tmp_path, change):
    state = tiny.state("clip")
    path = saved(tmp_path, state)
    pipeline, before = triptych.combine("raw", triptych.load(path)), path.stat()
    old = pipeline.encode("a fox").cond
    if change == "same size and mtime":
        path.write_bytes(saved(tmp_path, {key: -tensor for key, tensor in state.items()}, "b.safetensors").read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert error(triptych.combine("raw", triptych.load(path)).encode("a fox").cond, old) > 0.1
    else:
        os.truncate(path, 5000) if change == "shortened" else path.unlink()
    with pytest.raises(TriptychError, match="changed on disk|is not there"):
        pipeline.encode("a fox")


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses to shorten a mapped file")
@pytest.mark.parametrize("mapped", [True, False])
def test_a_file_shortened_during_an_encode(tiny, tmp_path, monkeypatch, mapped):
    if not mapped:
        monkeypatch.setattr(mapping, "_protect", lambda file, cleanup: False)
    path = saved(tmp_path, tiny.state("clip"))
    pipeline, writer = (
        triptych.combine("raw", triptych.load(path)),
        threading.Thread(target=os.truncate, args=(path, 0)),
    )

    def tick(done, total):
        if done == 1:
            writer.start()
            writer.join(0.3)

    with pytest.raises(TriptychError, match="changed on disk"):
        pipeline.encode_tokens(pipeline.tokenize("a fox", Controls()), Runtime(tick=tick), Overrides())
    writer.join(5)
    assert path.stat().st_size == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_files_are_mapped_only_while_an_encode_runs(tiny, tmp_path):
    torch.save(tiny.state("clip"), tmp_path / "a.pt")
    for path in (saved(tmp_path, tiny.state("clip")), tmp_path / "a.pt"):
        pipeline = triptych.combine("raw", triptych.load(path))
        pipeline.encode("a fox")
        with open("/proc/self/maps") as maps:
            assert str(path) not in maps.read()


EXTREMES = st.sampled_from(
    [b"\xff" * 8, b"\xff\xff\xff\x7f", bytes(8), b"9999", b"-1", b"[[[[", b"\xdf\xff\xff\xff\xff"]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 30), st.binary(min_size=1, max_size=2) | EXTREMES), min_size=1, max_size=3
)


def outcome(path):
    """A result or a TriptychError, quickly and in bounded memory."""
    began = time.process_time()
    tracemalloc.start()
    try:
        assert triptych.load(path).hidden_states([[1, 2, 3]]).isfinite().all()
    except TriptychError:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert time.process_time() - began < 5 and peak < 200 << 20


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=150)
@given(edits=EDITS, cut=st.none() | st.none() | st.integers(0, 1 << 30))
def test_damaged_bytes(sound, name, edits, cut):
    data = bytearray((sound / name).read_bytes())
    for spot, replacement in edits:
        at = spot * 2654435761 % (3000 if spot % 3 else len(data))  # mostly in the header
        data[at : at + len(replacement)] = replacement
    (path := sound / f"damaged {name}").write_bytes(data if cut is None else data[: cut % len(data)])
    outcome(path)


NUMBERS = st.integers(-2, 70) | st.sampled_from([1 << 31, 1 << 62, 1.5, None, "1"])


@settings(max_examples=150)
@given(st.data())
def test_damaged_safetensors_entries(sound, data):
    content = (sound / "a.safetensors").read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    entry = header[data.draw(st.sampled_from(sorted(header)))]
    field = data.draw(st.sampled_from(["shape", "data_offsets", "dtype"]))
    same_size = st.sampled_from([entry["shape"][::-1], [1, *entry["shape"]], "I32", "F4", "Q8_0", "F32"])
    entry[field] = data.draw(st.lists(NUMBERS, max_size=3) | NUMBERS | same_size)
    text = json.dumps(header).encode()
    (path := sound / "entry.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content[8 + length :])
    outcome(path)
