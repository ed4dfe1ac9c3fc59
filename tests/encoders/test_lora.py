"""Encoder.lora, against transformers' model with the same update merged into it."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from support.checks import assert_close, padded_batch, run_cli
from support.shallow import randn
from support.tiny import reference
from triptych import TriptychError
from triptych.sliders import files

MODULES = {
    "clip": ["text_model.encoder.layers.0.self_attn.q_proj", "text_model.encoder.layers.1.mlp.fc1"],
    "t5": ["encoder.block.0.layer.0.SelfAttention.v", "encoder.block.1.layer.1.DenseReluDense.wo"],
    "qwen3": ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"],
}
KOHYA = ("lora_up.weight", "lora_down.weight")
PEFT = ("lora_B.weight", "lora_A.weight")
OTHERS = {"lora_unet_mid_block_proj_in.lora_up.weight": randn(8, 4), "lora_unet_mid_block_proj_in.dora_scale": randn(8)}


def matrices(model, module, seed=0):
    rows, columns = model.get_submodule(module).weight.shape
    return randn(rows, 4, seed=seed) / 4, randn(4, columns, seed=seed + 1) / 8


def merged(model, modules, scale):
    model = copy.deepcopy(model)
    for module in modules:
        up, down = matrices(model, module)
        model.get_submodule(module).weight += scale * up @ down
    return model


def write(path, model, modules, prefix, endings, metadata=None):
    tensors = dict(OTHERS)
    for module in modules:
        stem = prefix + (module.replace(".", "_") if prefix.startswith("lora_") else module)
        tensors |= {f"{stem}.{ending}": matrix for ending, matrix in zip(endings, matrices(model, module), strict=True)}
        if endings == KOHYA:
            tensors[f"{stem}.alpha"] = torch.tensor(2)
    save_file(tensors, path, metadata)
    return path


@pytest.mark.parametrize(
    ("name", "prefix", "endings", "config", "scale"),
    [
        ("clip", "lora_te_", KOHYA, None, 0.5),
        ("t5", "lora_te3_", KOHYA, None, 0.5),
        ("qwen3", "lora_te_", KOHYA, None, 0.5),
        ("clip", "text_encoders.clip_l.transformer.", KOHYA, None, 0.5),
        ("clip", "text_encoder.", ("lora_linear_layer.up.weight", "lora_linear_layer.down.weight"), None, 1),
        ("t5", "text_encoder_2.", PEFT, {"text_encoder_2.lora_alpha": 8, "transformer.lora_alpha": 1}, 2),
        ("qwen3", "base_model.model.", PEFT, {"lora_alpha": 12}, 3),
        ("clip", "base_model.model.", PEFT, {"lora_alpha": 3, "use_rslora": True}, 1.5),
        ("t5", "base_model.model.", PEFT, {"lora_alpha": 1, "alpha_pattern": {"v": 6, "DenseReluDense.wo": 6}}, 1.5),
    ],
)
def test_styles(tiny, tmp_path, name, prefix, endings, config, scale):
    model, (ids, _) = tiny.model(name), padded_batch()
    metadata = {"lora_adapter_metadata": json.dumps(config)} if config else None
    source = write(tmp_path / "adapter_model.safetensors", model, MODULES[name], prefix, endings, metadata)
    if prefix == "base_model.model.":
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        source = tmp_path
    actual = triptych.load(tiny.folder(name)).lora(source, 0.7).hidden_states(ids)
    assert_close(actual, reference(merged(model, MODULES[name], scale * 0.7), ids))


def test_loras_add_up_and_never_share_a_cache_entry(tiny, tmp_path):
    model, plain = tiny.model("clip"), triptych.load(tiny.folder("clip"))
    file = write(tmp_path / "a.safetensors", model, MODULES["clip"], "lora_te_", KOHYA)
    cases = [(plain, 0), (plain.lora(file), 0.5), (plain.lora(file, 2), 1), (plain.lora(file).lora(file, -3), -1)]
    write(file, model, MODULES["clip"], "text_encoder.", PEFT)  # saved again, under the same name
    for encoder, scale in (*cases, (plain.lora(file, 0.25), 0.25), (plain.lora(file, 0), 0)):
        expected = reference(merged(model, MODULES["clip"], scale), torch.tensor([plain.tokenize("a fox")]))
        assert_close(triptych.combine("raw", encoder).encode("a fox").cond, expected)


def test_whatever_takes_an_encoder_honours_its_lora_and_slider(tiny, tmp_path):
    model, plain = tiny.model("clip"), triptych.load(tiny.folder("clip"))
    file = write(tmp_path / "a.safetensors", model, MODULES["clip"], "lora_te_", KOHYA)
    merged(model, MODULES["clip"], 0.5).save_pretrained(shutil.copytree(tiny.folder("clip"), tmp_path / "merged"))
    patched, expected = plain.lora(file), triptych.load(tmp_path / "merged")

    def slider(encoder):
        path = triptych.make_slider(encoder, "red", "dog", tmp_path / "a.gguf", overwrite=True)
        return torch.stack(list(files.read(path).values()))

    assert_close(slider(patched), slider(expected))
    assert not torch.allclose(slider(patched), slider(plain), atol=1e-3)
    steered = plain.steer(shutil.copy(tmp_path / "a.gguf", tmp_path / "b.gguf"), 3)
    assert not torch.allclose(slider(steered), slider(plain), atol=1e-3)
    assert triptych.compare(expected, patched, ["a fox"]).error < 1e-5
    assert min(triptych.compare(plain, other, ["a fox"]).error for other in (patched, steered)) > 1e-3
    with pytest.raises(TriptychError, match="Save the encoder without it"):
        steered.save(tmp_path / "b.safetensors")


def test_each_encoder_takes_its_own_layers(shallow, tmp_path, capsys):
    file = shallow.folder("loras") / shallow.lora()
    encoders = [triptych.load(shallow.path(key)) for key in ("l", "g")]
    assert [encoder.lora(file).edits[0].changed_layers for encoder in encoders] == [2, 2]
    arguments = ["encode", "a", "--target", "sdxl", "--encoder", shallow.path("l"), "--encoder", shallow.path("g")]
    for value, strengths in ((f"{file}@0.5", (0.5, 0.5)), (f"clip_g={file}", (0, 1))):
        assert run_cli(capsys, *arguments, "--lora", value, "-o", tmp_path / "a.safetensors")[0] == 0
        patched = (encoder.lora(file, strength) for encoder, strength in zip(encoders, strengths, strict=True))
        assert_close(load_file(tmp_path / "a.safetensors")["cond"], triptych.combine("sdxl", *patched).encode("a").cond)
    save_file(OTHERS, tmp_path / "unet.safetensors")
    assert "no layers for CLIP-L or CLIP-G" in run_cli(capsys, *arguments, "--lora", tmp_path / "unet.safetensors")[2]


def test_refusals(tiny, tmp_path):
    encoder = triptych.load(tiny.folder("clip"))
    good = write(tmp_path / "good.safetensors", tiny.model("clip"), MODULES["clip"], "lora_te_", KOHYA)
    stem, tensors = "lora_te_text_model_encoder_layers_0_self_attn_q_proj", load_file(good)
    deeper = {key.replace("_0_", "_9_"): tensor.clone() for key, tensor in tensors.items() if stem in key}
    for message, changed in {
        "ia3_l.*no part of a kind": {f"{stem}.ia3_l": randn(64, 1)},
        "lora_B.bias.*no part of a kind": {**tensors, f"{stem}.lora_B.bias": randn(64)},
        "damaged.*lacks its hada_w1_b": {f"{stem}.hada_w1_a": randn(64, 4)},
        "damaged.*NaN": {**tensors, f"{stem}.lora_up.weight": randn(64, 4) * torch.nan},
        "does not fit": {**tensors, f"{stem}.dora_scale": randn(63, 1)},
        "layers_9.*does not fit": tensors | deeper,
        "no layers for": OTHERS,
        "damaged.*ranks": {**tensors, f"{stem}.lora_up.weight": randn(64, 3)},
        "adapter_config.json": {f"base_model.model.{MODULES['clip'][0]}.{end}": randn(64, 64) for end in PEFT},
    }.items():
        save_file(changed, tmp_path / "a.safetensors")
        with pytest.raises(TriptychError, match=message):
            encoder.lora(tmp_path / "a.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-9])
    for message, call in {
        "damaged": lambda: encoder.lora(tmp_path / "cut.safetensors"),
        "could not be read": lambda: encoder.lora(tmp_path / "absent.safetensors"),
        "strength": lambda: encoder.lora(good, "much"),
    }.items():
        with pytest.raises(TriptychError, match=message):
            call()
