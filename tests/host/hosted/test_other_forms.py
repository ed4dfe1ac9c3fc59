"""A model in another form than its published file gives that file's numbers, as stock computes them."""

import base64
import json
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_hosted_files import GEMMA2, GEMMA4, MISTRAL, QWEN3VL, QWEN3VL_32B, QWEN25, TEXT, in_float32, loaded, resized

import hosted_kinds
import thin_models as m
from hosted_kinds import use
from support import converted, ggufs, hf_names, hosted, llama_cpp
from support.hf_names import renamed
from support.parity import assert_same
from triptych import TriptychError

NESTED = {"model.visual.": "model.visual.", "visual.": "model.visual.", "model.": "model.language_model."}
TEXT_ONLY = {"model.visual.": None, "visual.": None}
KLEIN_VL = resized(
    resized(m.QWEN3VL_8B_FLAT, "llama.Qwen3VL_8BConfig", hidden_size=32), "llama.Qwen3_8BConfig", hidden_size=32
)
needs_converter = pytest.mark.skipif(
    llama_cpp.converter_source() is None, reason="llama.cpp's converter is not in TRIPTYCH_LLAMA_CPP_SOURCE"
)


def both_ways(kind, folder, state, name="a.safetensors"):
    save_file({key: tensor.clone() for key, tensor in state.items()}, folder / name)
    return opened_both_ways(kind, name)


def opened_both_ways(kind, name):
    """The file through Triptych Load CLIP, streamed, and through stock's loader with the switch on."""
    clip, notices = loaded(kind, name)
    assert notices == []
    return clip, hosted.switched(kind, [f"converted/{name}"])


@pytest.mark.parametrize(
    ("name", "prefixes", "input"),
    [
        ("minimax", NESTED, "image"),
        ("klein_vl_8b", NESTED, "text"),
        ("qwen_image", NESTED, "image"),
        ("qwen_image", {"model.": "language_model.model."}, "text"),
        ("ideogram4", {"model.language_model.": "model.", "model.visual.": "visual."}, "image"),
        ("lumina2", {"model.": ""}, "text"),  # as diffusers saves it
    ],
)
def test_other_names(new_comfy, shallow, name, prefixes, input):
    models = {"minimax": QWEN3VL_32B, "klein_vl_8b": KLEIN_VL, "qwen_image": QWEN25, "ideogram4": QWEN3VL}
    with in_float32(shallow, name, models.get(name, GEMMA2)) as (kind, expected, state, folder):
        if name == "minimax":  # the whole model, of which the published file has 50 blocks
            last = {key: tensor for key, tensor in state.items() if ".layers.49." in key}
            state |= {key.replace(".49.", f".{n}."): tensor for key, tensor in last.items() for n in range(50, 64)}
        for clip in both_ways(kind, folder, renamed(state, prefixes)):
            assert_same(use(kind, clip, input), use(kind, expected, input))


@pytest.mark.parametrize("name", ["minimax", "boogu"])
def test_a_strip_for_text_only(new_comfy, shallow, name):
    with in_float32(shallow, name, QWEN3VL_32B if name == "minimax" else QWEN3VL) as (kind, expected, state, folder):
        for clip in both_ways(kind, folder, renamed(state, TEXT_ONLY)):
            assert_same(use(kind, clip), use(kind, expected))
            with pytest.raises(TriptychError, match="Disconnect that input.*is for text only"):
                use(kind, clip, "image")
        if name == "boogu":  # under Qwen3's names, only a config.json shows what it is
            (folder / "config.json").write_text(
                json.dumps({"model_type": "qwen3_vl", "text_config": {"hidden_size": 32}})
            )
            flat = renamed(state, TEXT_ONLY | {"model.language_model.": "model."})
            assert_same(use(kind, both_ways(kind, folder, flat, "b.safetensors")[1]), use(kind, expected))


def test_a_gguf_with_stocks_names_and_a_folded_kernel(new_comfy, shallow):
    with in_float32(shallow, "ideogram4", QWEN3VL) as (kind, expected, state, folder):
        tensors = {key: (one.flatten(0, 1) if one.ndim == 5 else one).numpy() for key, one in state.items()}
        ggufs.write(folder / "a.gguf", "pig", tensors)
        assert_same(use(kind, loaded(kind, "a.gguf")[0], "image"), use(kind, expected, "image"))

        key = "model.visual.pos_embed.weight"  # as ComfyUI-GGUF's converter folds a tensor

        def note(writer):
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(state[key].shape))

        ggufs.write(folder / "b.gguf", "pig", tensors | {key: tensors[key].reshape(-1, 256)}, note)
        assert_same(use(kind, loaded(kind, "b.gguf")[0], "image"), use(kind, expected, "image"))


def _mistrals_tokenizer_json(tekken):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    data, letters = json.loads(tekken), bytes_to_unicode()
    named = {token["rank"]: token["token_str"] for token in data["special_tokens"]}
    tokens = [named.get(n, f"<SPECIAL_{n}>") for n in range(1000)]
    tokens += ["".join(letters[byte] for byte in base64.b64decode(w["token_bytes"])) for w in data["vocab"]]
    return json.dumps({"model": {"vocab": {token: n for n, token in enumerate(tokens)}}}).encode()


@pytest.mark.parametrize(
    ("name", "tensor", "file"),
    [
        ("ernie", "tekken_model", "tekken.json"),
        ("ernie", "tekken_model", "tokenizer/tokenizer.json"),
        ("gemma4_e2b", "tokenizer_json", "tokenizer.json"),
        ("lumina2", "spiece_model", "a.tokenizer.model"),
    ],
)
def test_a_vocabulary_beside_the_file(new_comfy, shallow, name, tensor, file):
    model = {"ernie": MISTRAL, "gemma4_e2b": GEMMA4, "lumina2": GEMMA2}[name]
    with in_float32(shallow, name, model) as (kind, expected, state, folder):
        data = state.pop(tensor).numpy().tobytes()
        state = hf_names.gemma4(state) if name == "gemma4_e2b" else state
        (folder / "tokenizer.json").write_bytes(m.vocabularies.gpt_oss())  # another model's
        with pytest.raises(TriptychError, match=r"Download \S+ from the model's page.*no vocabulary in or beside it"):
            both_ways(kind, folder, state)
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(_mistrals_tokenizer_json(data) if "/" in file else data)
        for clip in opened_both_ways(kind, "a.safetensors"):
            assert clip.tokenize(TEXT) == expected.tokenize(TEXT)
            assert_same(use(kind, clip, text=TEXT), use(kind, expected, text=TEXT))


def test_gpt_oss_in_its_makers_form(new_comfy, shallow):
    names = ("input_layernorm.weight", "self_attn.sinks", "self_attn.k_proj.bias", "mlp.experts.gate_up_proj_blocks")
    save_file(
        {f"model.layers.0.{name}": torch.ones(512) for name in names},
        path := shallow.folder("text_encoders") / "oss.safetensors",
    )
    with pytest.raises(TriptychError, match="gpt_oss_20b_nvfp4.*GPT-OSS in its maker's form"):
        hosted.load("lens", path.name)
    path.unlink()


@needs_converter
def test_qwen35_from_llama_cpps_converter(new_comfy, shallow):
    config = "qwen35.QWEN35_MODELS.qwen35_2b"
    model = resized(m.QWEN35_2B, config, hidden_size=32, linear_num_key_heads=2, linear_num_value_heads=6)
    with in_float32(shallow, "qwen35_2b", model) as (kind, expected, state, folder):
        stated = hf_names.qwen35_config(model.sizes[config], 24)
        drafter = renamed(
            {key: one.clone() for key, one in state.items() if ".layers.3." in key},
            {"model.language_model.layers.3.": "mtp.layers.0."},
        )
        llama_cpp.convert(state | drafter | {"mtp.fc.weight": torch.ones(32, 64)}, stated, folder / "Qwen3.5-F32.gguf")
        llama_cpp.convert(state, stated, folder / "mmproj-F32.gguf", "--mmproj", "--outtype", "f32")
        clip, notices = loaded(kind, "Qwen3.5-F32.gguf")
        assert notices == []
        for input in ("text", "image"):
            assert_same(use(kind, clip, input), use(kind, expected, input))
        assert use(kind, clip, "generate image") == use(kind, expected, "generate image")

        # Earlier converters keep the projections apart. Here they are quantised too, by the gguf library.
        reader, tensors = gguf.GGUFReader(folder / "Qwen3.5-F32.gguf"), {}
        for tensor in reader.tensors:
            stem, _, name = tensor.name.removesuffix(".weight").rpartition(".")
            parts = {"attn_qkv_gate": ("attn_qkv", "attn_gate", 160), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 6)}
            if name in parts:
                first, second, rows = parts[name]
                tensors |= {f"{stem}.{first}.weight": tensor.data[:rows], f"{stem}.{second}.weight": tensor.data[rows:]}
            else:
                tensors[tensor.name] = tensor.data
        quantised = {
            key: gguf.quantize(np.array(one), ggufs.Type.Q8_0) for key, one in tensors.items() if "ssm_out" in key
        }
        rounded = {key: gguf.dequantize(one, ggufs.Type.Q8_0) for key, one in quantised.items()}

        def describe(writer):
            for key in (key for key in reader.fields if ".ssm." in key):
                writer.add_uint32(key, reader.fields[key].contents())

        ggufs.write(folder / "apart.gguf", "qwen35", tensors, describe)
        assert_same(use(kind, loaded(kind, "apart.gguf")[0]), use(kind, expected))
        ggufs.write(
            folder / "q.gguf",
            "qwen35",
            tensors | {key: (one, ggufs.Type.Q8_0) for key, one in quantised.items()},
            describe,
        )
        ggufs.write(folder / "rounded.gguf", "qwen35", tensors | rounded, describe)
        assert_same(use(kind, loaded(kind, "q.gguf")[0]), use(kind, loaded(kind, "rounded.gguf")[0]))


@needs_converter
@pytest.mark.parametrize("name", ["gemma4_e2b", "gemma4_12b"])
def test_gemma4s_mmproj_from_llama_cpps_converter(new_comfy, shallow, name):
    with in_float32(shallow, name, hosted_kinds.KINDS[name].files[0]) as (kind, expected, state, folder):
        stated = hf_names.gemma4_config(m.WIDTH, is_unified=name == "gemma4_12b")
        towers = {key: one for key, one in hf_names.gemma4(state).items() if "language_model" not in key}
        llama_cpp.convert(towers, stated, folder / "mmproj-F32.gguf", "--mmproj", "--outtype", "f32")
        converted.write_model(
            folder / "gemma.gguf", "gemma4", {key: state[key] for key in state if key != "tokenizer_json"}
        )
        from triptych.encoders.gguf import vocabularies

        own = {"tokenizer_json": state["tokenizer_json"].numpy().tobytes()}
        with mock.patch.object(vocabularies, "vocabularies", return_value=own):  # a stand-in is no GGUF's
            clip, notices = loaded(kind, "gemma.gguf")
        assert notices == []
        for input in ("generate image", "generate audio"):
            assert_same(use(kind, clip, input, length=0), use(kind, expected, input, length=0))


def test_qwen3vl_32b_is_known_by_the_tensor_that_stock_knows_it_by(new_comfy):
    import comfy.sd

    from triptych.host.hosted.files.stock_names import renaming, stocks_name

    keys = ["model.layers.0.input_layernorm.weight", "model.layers.0.self_attn.q_norm.weight"]
    keys += ["model.layers.49.self_attn.q_proj.weight", "visual.deepstack_merger_list.0.norm.weight"]
    starts = renaming(keys, "minimax", "a.safetensors")
    state = {stocks_name(key, starts): torch.zeros(1) for key in keys}
    assert comfy.sd.detect_te_model(state) == comfy.sd.TEModel.QWEN3VL_32B
