"""Triptych Load CLIP on GGUF and quantised files, against stock on a safetensors file of the same values."""

import base64
import io
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_quantised_files import with_lora_on_every_quantised_layer

import thin_models as m
import thin_vocabularies
from hosted_kinds import KINDS, PROMPTS, stock, thin, use
from support import converted
from support.checks import error
from support.parity import assert_same
from support.quantised import FORMATS, quantise
from triptych import TriptychError
from triptych.notices import gathering

TEXT = "<start_of_turn>two  grey cats\nwatch the 狐 [INST] <|turn>in the rain"


@cache
def gemma_spiece():
    """With Gemma's settings, and one of its turn markers."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS * 3),
        model_writer=(model := io.BytesIO()),
        user_defined_symbols=["<start_of_turn>"],
        **{"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "normalization_rule_name": "identity"},
        **{"add_dummy_prefix": False, "remove_extra_whitespaces": False, "num_threads": 1, "minloglevel": 2},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
    )
    return model.getvalue()


def gemma4_json():
    """By transformers' own class for Gemma's vocabularies."""
    import sentencepiece
    from transformers import GemmaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    pieces = sentencepiece.SentencePieceProcessor(model_proto=gemma_spiece())
    tokens = [*map(pieces.id_to_piece, range(len(pieces))), "<mask>", "<|turn>", "<turn|>"]
    vocab = {token: n for n, token in enumerate(tokens)}
    tokenizer = GemmaTokenizer(vocab=vocab, merges=generate_merges(vocab))
    tokenizer.add_tokens(["<|turn>", "<turn|>"], special_tokens=True)
    return tokenizer.backend_tokenizer.to_str().encode()


def tekken():
    data = json.loads(thin_vocabularies.tekken())
    words = [b" c", b"at", b" cat", "狐".encode()[:2], "狐".encode()]
    data["vocab"] += [{"rank": 256 + n, "token_bytes": base64.b64encode(x).decode()} for n, x in enumerate(words)]
    data["config"]["default_vocab_size"] += len(words)
    return json.dumps(data).encode()


def resized(model, config, **changes):
    return replace(model, sizes={**model.sizes, config: {**model.sizes[config], **changes}})


GEMMA = {"vocabulary": {"spiece_model": gemma_spiece}}
GEMMA3 = resized(replace(m.GEMMA3_12B, **GEMMA), "llama.Gemma3_12B_Config", hidden_size=32)
GEMMA3 = resized(GEMMA3, "llama.GEMMA3_VISION_CONFIG", intermediate_size=96, image_size=224)
MISTRAL = replace(m.MINISTRAL, vocabulary={"tekken_model": tekken})
MISTRAL = resized(MISTRAL, "llama.Ministral3_3BConfig", vocab_size=1300, num_hidden_layers=3)
GEMMA2 = resized(replace(m.GEMMA2, **GEMMA), "llama.Gemma2_2B_Config", vocab_size=400)
GEMMA4 = replace(m.GEMMA4_E2B, vocabulary={"tokenizer_json": gemma4_json})
GEMMA4 = resized(GEMMA4, "gemma4.Gemma4_E2B_Config", vocab_size=400)
QWEN3VL = resized(m.QWEN3VL_8B, "llama.Qwen3VL_8BConfig", hidden_size=32)
QWEN3VL_32B = resized(m.QWEN3VL_32B, "llama.Qwen3VL_32BConfig", hidden_size=32)
QWEN25 = resized(replace(m.QWEN25_7B, unused={}), "llama.Qwen25_7BVLI_Config", num_hidden_layers=2)
QWEN25 = resized(QWEN25, "qwen_vl.Qwen2VLVisionTransformer", num_layers=1)


@contextmanager
def in_float32(shallow, name, model):
    """(the kind, stock's CLIP, its state, an empty folder). With float32 weights stock rounds nothing."""
    kind = replace(KINDS[name], files=(replace(model, name=f"{model.name}_float32", dtype="F32"),))
    folder = shallow.folder("text_encoders") / "converted"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with thin(kind) as names:
        path = folder.with_name(names[0])
        try:
            yield kind, stock(kind, names), load_file(path), folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # Windows keeps a file that the test's stock CLIP still maps
            path.unlink()


def loaded(kind, *files, weights="streamed"):
    from triptych.host.hosted.load import call_for, load

    with gathering() as notices, torch.inference_mode():
        clip, _ = load(call_for([f"converted/{name}" for name in files], kind.type, "auto", "auto", weights))
    return clip, notices


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("lumina2", "gemma2"), ("ernie", "mistral3"), ("ernie", "llama"), ("gemma4_e2b", "gemma4")],
)
def test_a_gguf_with_its_vocabulary(new_comfy, shallow, name, architecture):
    model = {"lumina2": GEMMA2, "ernie": MISTRAL, "gemma4_e2b": GEMMA4}[name]
    with in_float32(shallow, name, model) as (kind, expected, state, folder):
        converted.write_model(folder / "a.gguf", architecture, state)
        clip, _ = loaded(kind, "a.gguf")
        assert clip.tokenize(TEXT) == expected.tokenize(TEXT)
        assert_same(use(kind, clip, text=TEXT), use(kind, expected, text=TEXT))


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen_image", "qwen2vl"), ("ideogram4", "qwen3vl"), ("minimax", "qwen3vl")]
)
def test_a_gguf_with_and_without_its_mmproj(new_comfy, shallow, name, architecture):
    model = {"qwen_image": QWEN25, "ideogram4": QWEN3VL, "minimax": QWEN3VL_32B}[name]
    with in_float32(shallow, name, model) as (kind, expected, state, folder):
        converted.write_model(folder / "Qwen-Q8_0.gguf", architecture, state)
        clip, _ = loaded(kind, "Qwen-Q8_0.gguf")
        assert_same(use(kind, clip), use(kind, expected))
        with pytest.raises(TriptychError, match="Put its mmproj file beside it.*for text only"):
            use(kind, clip, "image")
        converted.write_mmproj(folder / "mmproj-F16.gguf", state)
        assert_same(use(kind, loaded(kind, "Qwen-Q8_0.gguf")[0], "image"), use(kind, expected, "image"))


def image_rows(clip):
    """What Gemma's tower makes of a picture, as the first block gets it."""
    picture = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    tokens = clip.tokenize("a fox", image=picture, skip_template=False, min_length=1)
    with torch.inference_mode():
        return clip.encode_from_tokens_scheduled(tokens)


def test_gemma_3_as_gguf_and_as_googles_folder(new_comfy, shallow):
    with in_float32(shallow, "gemma3_12b", GEMMA3) as (kind, expected, state, folder):
        wanted = image_rows(expected)
        converted.write_model(folder / "gemma-3-12b-it-Q4_K_M.gguf", "gemma3", state)
        other = {key: -tensor if "vision" in key else tensor for key, tensor in state.items()}
        converted.write_mmproj(folder / "mmproj-gemma-3-12b-it-tuned-f32.gguf", other)
        with pytest.raises(TriptychError, match="tuned-f32.gguf as clip_name2.*is named for another model"):
            image_rows(loaded(kind, "gemma-3-12b-it-Q4_K_M.gguf")[0])
        converted.write_mmproj(own := folder / "mmproj-gemma-3-12b-it-f16.gguf", state, early_names=True)
        clip, notices = loaded(kind, "gemma-3-12b-it-Q4_K_M.gguf")
        assert notices == []
        assert_same(image_rows(clip), wanted)

        own.rename(folder / "tower.gguf")
        assert_same(image_rows(loaded(kind, "gemma-3-12b-it-Q4_K_M.gguf", "tower.gguf")[0]), wanted)
        with pytest.raises(TriptychError, match="main GGUF.*tower.gguf is a vision tower"):
            loaded(kind, "tower.gguf")

        (folder / "tokenizer.model").write_bytes(state.pop("spiece_model").numpy().tobytes())
        roots = {"model": "language_model.", "vision_model": "vision_tower."}
        save_file(
            {roots.get(key.split(".")[0], "") + key: one for key, one in state.items()}, folder / "hf.safetensors"
        )
        assert_same(image_rows(loaded(kind, "hf.safetensors")[0]), wanted)


def test_a_gguf_that_cannot_be_run_rightly(new_comfy, shallow):
    with in_float32(shallow, "lumina2", GEMMA2) as (kind, _, state, folder):
        converted.write_model(folder / "a.gguf", "gemma2", {key: state[key] for key in state if key != "spiece_model"})
        converted.write_model(folder / "b.gguf", "gemma2", state | {"model.layers.0.gate.weight": torch.ones(2)})
        converted.write_model(folder / "c.gguf", "phi3", state)
        for name, message in (("a", "no vocabulary"), ("b", "no place.*layers.0.gate"), ("c", "phi3.*safetensors")):
            with pytest.raises(TriptychError, match=f"{name}.gguf .*{message}"):
                loaded(kind, f"{name}.gguf")


def test_every_quantised_format(new_comfy, shallow):
    """The feed-forward size is no multiple of 16, so nvfp4 and mxfp8 pad it."""
    model = resized(GEMMA2, "llama.Gemma2_2B_Config", intermediate_size=70, num_hidden_layers=3)
    unread = ("w4a8 offsets", "w6a8")  # stock drops those offsets, and has six bits only in later versions
    formats = iter([format for format in FORMATS if format not in unread] * 2)
    with in_float32(shallow, "lumina2", model) as (kind, _, state, folder):
        state = {key: one.bfloat16() if one.is_floating_point() else one for key, one in state.items()}
        for key in [key for key in state if key.endswith("_proj.weight")]:
            format = next(formats) if "attn" in key else "mxfp8" if ".0." in key else "nvfp4 awq"
            state |= quantise(key.removesuffix(".weight"), state[key], format)[0]
        state |= quantise("model.embed_tokens", state["model.embed_tokens.weight"], "int8 convrot")[0]
        save_file(state, folder / "a.safetensors")
        expected = use(kind, stock(kind, ["converted/a.safetensors"]))
        for weights in ("streamed", "stock"):
            clip, _ = loaded(kind, "a.safetensors", weights=weights)
            assert_same(use(kind, clip), expected)

        patched, reference = loaded(kind, "a.safetensors")[0], stock(kind, ["converted/a.safetensors"])
        patched, reference = with_lora_on_every_quantised_layer(shallow, "hosted_formats", patched, reference)
        assert_same(result := use(kind, patched), use(kind, reference))
        assert error(result[0][0], expected[0][0]) > 0.01

        stem = "model.layers.1.self_attn.q_proj"
        for file, change, message in (
            ("b.safetensors", {f"{stem}.svd_down": torch.ones(2)}, "svd_down"),
            ("c.safetensors", {f"{stem}.comfy_quant": None}, "note"),
        ):
            save_file({key: one for key, one in (state | change).items() if one is not None}, folder / file)
            with pytest.raises(TriptychError, match=message):
                loaded(kind, file)
