"""Every file that ComfyUI's text-encoder loaders read, as thin as its detection allows.

Decoders keep their depth, since recipes tap blocks by number. They keep their width where stock knows them by it.
CLIP and T5 lose their depth, and keep the one deep tensor that stock knows them by.
"""

import json
from dataclasses import replace
from pathlib import Path

import torch

import thin_vocabularies as vocabularies
from thin_files import Model, find
from thin_vocabularies import BPE_WORDS, SPIECE_WORDS

WIDTH = 256
_HEADS = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_THIN = {**_HEADS, "head_dim": 32}
_NARROW = {**_THIN, "hidden_size": WIDTH}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "depth": 3}
_HEAD = {"model.lm_head.": "lm_head."}
_TRANSFORMERS_LAYOUT = {**_HEAD, "model.": "model.language_model.", "visual.": "model.visual."}
_GEMMA = {"vocabulary": {"spiece_model": vocabularies.gemma}, "words": SPIECE_WORDS}


def _stock(path, config=None, **attributes):
    """Builds the class that most of stock's encoders wrap."""

    def build(operations):
        return type("Built", (find(path),), attributes)(dict(config or {}), torch.float16, "meta", operations)

    return build


def _from_json(name, path, file, changes, **more):
    def build(operations):
        root = Path(find("comfy.sd1_clip:__file__")).parent
        config = json.loads(next(root.rglob(file)).read_bytes()) | changes
        return find(path)(config, torch.float16, "meta", operations)

    return Model(name, build, {file: changes}, "F16", **more)


def _clip(name, file, known_by=None, **more):
    unused = {f"text_model.encoder.layers.{known_by}.mlp.fc1.weight": (64, 64)} if known_by else {}
    changes = {"num_hidden_layers": 3, "intermediate_size": 64}
    return _from_json(name, "comfy.clip_model:CLIPTextModel", file, changes, unused=unused, **more)


def _t5(name, file, known_by=None, sizes=None, **more):
    unused = {f"encoder.block.23.layer.1.DenseReluDense.{key}.weight": shape for key, shape in (known_by or {}).items()}
    changes = {"num_layers": 2, "d_ff": 64, "num_heads": 2, "d_model": WIDTH, **(sizes or {})}
    return _from_json(name, "t5.T5", file, changes, unused=unused, **more)


def _decoder(name, path, config, changes, others=None, **more):
    return Model(name, _stock(f"llama.{path}"), {f"llama.{config}": changes, **(others or {})}, **more)


CLIP_L = _clip("clip_l", "sd1_clip_config.json")
CLIP_L_UNPROJECTED = replace(CLIP_L, name="clip_l_unprojected", rename={"text_projection.": None})  # as Flux's
CLIP_H = _clip("clip_h", "sd2_clip_config.json", 22)
CLIP_G = _clip("clip_g", "clip_config_bigg.json", 30)

_XXL = {"wi_1": (10240, 4096)}
_UMT5 = {"vocabulary": {"spiece_model": vocabularies.umt5}}


def t5_xxl(depth):
    """At its real width."""
    sizes = {"num_layers": depth, "d_model": 4096, "d_ff": 10240, "num_heads": 64}
    return _t5(f"t5xxl_{depth}", "t5_config_xxl.json", _XXL if depth < 24 else None, sizes)


def umt5_xxl(name, **sizes):
    return _t5(name, "umt5_config_xxl.json", _XXL, {"vocab_size": SPIECE_WORDS, **sizes}, **_UMT5)


T5_XXL = _t5("t5xxl", "t5_config_xxl.json", _XXL, {"d_model": 4096})  # SD3 joins it to rows of this width
UMT5_XXL = umt5_xxl("umt5_xxl")
WHOLE_CLIP_L = _from_json("whole_clip_l", "comfy.clip_model:CLIPTextModel", "sd1_clip_config.json", {})
WHOLE_CLIP_G = _from_json("whole_clip_g", "comfy.clip_model:CLIPTextModel", "clip_config_bigg.json", {})
T5_XXL_OLD = _t5("t5xxl_old", "t5_old_config_xxl.json", {"wi": (64, WIDTH)})
T5_XL = _t5("pile_t5xl", "t5_pile_config_xl.json", {"wi_1": (5120, 2048)})
T5_BASE = _t5("t5_base", "t5_config_base.json")
UMT5_BASE = _t5("umt5_base", "umt5_config_base.json", None, {"vocab_size": SPIECE_WORDS}, **_UMT5)
BYT5 = _t5("byt5_small_glyph", "byt5_config_small_glyph.json", None, {"num_heads": 6})
T5_GEMMA = Model("t5gemma", _stock("sa3.T5GemmaModel"), **_GEMMA)  # its config takes no arguments
JINA = Model(
    "jina_clip_2",
    _stock("jina_clip_2.XLMRobertaModel"),
    {"jina_clip_2.XLMRobertaConfig": {**_TOWER, "vocab_size": SPIECE_WORDS}},
    vocabulary={"spiece_model": vocabularies.jina},
)

_LLAMA = {"lend": vocabularies.lend_llama, "words": BPE_WORDS}
LLAVA = _decoder("llava_llama3", "Llama2", "Llama2Config", _NARROW, **_LLAMA)
LLAMA = replace(LLAVA, name="llama_3.1_8b", build=_stock("llama.Llama2", {"vocab_size": 128256}))

_TEKKEN = {"vocabulary": {"tekken_model": vocabularies.tekken}}
_MISTRAL = {**_THIN, "vocab_size": 1256}
MISTRAL = _decoder("mistral_3_small", "Mistral3Small24B", "Mistral3Small24BConfig", _MISTRAL, **_TEKKEN)
MISTRAL_PRUNED = replace(
    MISTRAL,
    name="mistral_3_small_flux2",
    build=_stock("llama.Mistral3Small24B", {"num_hidden_layers": 30, "final_norm": False}),
)
MINISTRAL = _decoder("ministral_3_3b", "Ministral3_3B", "Ministral3_3BConfig", _MISTRAL, **_TEKKEN)

# Stock knows Qwen2.5 by the size of its keys.
_QWEN25 = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4}
QWEN25_3B = _decoder("qwen_2.5_vl_3b", "Qwen25_3B", "Qwen25_3BConfig", _QWEN25)
QWEN25_7B = _decoder(
    "qwen_2.5_vl_7b",
    "Qwen25_7BVLI",
    "Qwen25_7BVLI_Config",
    _QWEN25,
    {"qwen_vl.Qwen2VLVisionTransformer": {"intermediate_size": 64, "num_layers": 2}},
    unused={"lm_head.weight": (152064, WIDTH)},
)
QWEN3_06B = _decoder("qwen_3_06b", "Qwen3_06B", "Qwen3_06BConfig", _THIN)
QWEN3_2B = _decoder("ovis_2.5", "Ovis25_2B", "Ovis25_2BConfig", _THIN)
QWEN3_4B = _decoder("qwen_3_4b", "Qwen3_4B", "Qwen3_4BConfig", _THIN)
QWEN3_8B = _decoder("qwen_3_8b", "Qwen3_8B", "Qwen3_8BConfig", _THIN, rename=_HEAD)
ACE_06B = _decoder("qwen_0.6b_ace15", "Qwen3_06B_ACE15", "Qwen3_06B_ACE15_Config", _THIN)
ACE_2B = _decoder("qwen_1.7b_ace15", "Qwen3_2B_ACE15_lm", "Qwen3_2B_ACE15_lm_Config", _THIN)
ACE_4B = _decoder("qwen_4b_ace15", "Qwen3_4B_ACE15_lm", "Qwen3_4B_ACE15_lm_Config", _THIN)


def _qwen3vl(size, changes, rename):
    sizes = {
        f"llama.Qwen3VL_{size.upper()}Config": {**changes, "rope_dims": [6, 5, 5]},
        f"qwen3vl.QWEN3VL_VISION.qwen3vl_{size}": {**_QWEN_TOWER, "deepstack_visual_indexes": [0, 1, 2]},
    }
    return Model(f"qwen3vl_{size}", _stock("qwen3vl.Qwen3VL", model_type=f"qwen3vl_{size}"), sizes, rename=rename)


def _also_as(model, config, changes):
    return replace(model, sizes={**model.sizes, config: changes})


# Klein reads these two with Qwen3's classes, which only works when the decoder's keys start with `model.layers`.
_FLAT_LAYOUT = {**_HEAD, "visual.": "model.visual."}
QWEN3VL_4B = _also_as(_qwen3vl("4b", _THIN, _FLAT_LAYOUT), "llama.Qwen3_4BConfig", _THIN)
QWEN3VL_8B = _qwen3vl("8b", _NARROW, _TRANSFORMERS_LAYOUT)
QWEN3VL_8B_FLAT = _also_as(
    replace(QWEN3VL_8B, name="qwen3vl_8b_flat", rename=_FLAT_LAYOUT), "llama.Qwen3_8BConfig", _NARROW
)
QWEN3VL_32B = _qwen3vl("32b", _NARROW, {})


def _qwen35(size, **changes):
    linear = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    rope = {"head_dim": 32, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    sizes = {f"qwen35.QWEN35_MODELS.qwen35_{size}": {**_HEADS, **linear, **rope, "vision": _QWEN_TOWER, **changes}}
    build = _stock("qwen35.Qwen35", model_type=f"qwen35_{size}")
    more = {"rename": _TRANSFORMERS_LAYOUT, "lend": vocabularies.lend_qwen35, "words": BPE_WORDS}
    return Model(f"qwen3.5_{size}", build, sizes, **more)


# The real 9B and 27B have a head of their own, which would take stock to 5 GB. The 2B has it in their place.
QWEN35_08B, QWEN35_4B = _qwen35("08b"), _qwen35("4b")
QWEN35_2B = _qwen35("2b", hidden_size=WIDTH, lm_head=True)
QWEN35_9B, QWEN35_27B = _qwen35("9b", lm_head=False), _qwen35("27b", lm_head=False)

_SIGLIP = {"llama.GEMMA3_VISION_CONFIG": {**_TOWER, "image_size": 448}}
GEMMA2 = _decoder("gemma_2_2b", "Gemma2_2B", "Gemma2_2B_Config", _NARROW, **_GEMMA)
GEMMA3_4B = _decoder("gemma_3_4b", "Gemma3_4B", "Gemma3_4B_Config", _NARROW, **_GEMMA)
GEMMA3_4B_VISION = _decoder("gemma_3_4b_it", "Gemma3_4B_Vision", "Gemma3_4B_Vision_Config", _NARROW, _SIGLIP, **_GEMMA)
GEMMA3_12B = _decoder("gemma_3_12b", "Gemma3_12B", "Gemma3_12B_Config", _NARROW, _SIGLIP, **_GEMMA)


def _gemma4(size, config, **changes):
    tower = {**_TOWER, "head_dim": 32, "position_embedding_size": 256}
    sizes = {
        f"gemma4.{config}": {**_NARROW, "global_head_dim": 64, **changes},
        "gemma4.GEMMA4_VISION_CONFIG": tower,
        "gemma4.GEMMA4_VISION_31B_CONFIG": tower,
        "gemma4.GEMMA4_AUDIO_CONFIG": {**_TOWER, "output_proj_dims": 64},
        "gemma4.GEMMA4_UNIFIED_VISION_CONFIG": {"mm_embed_dim": 64, "output_proj_dims": 64},
    }
    vocabulary = {"tokenizer_json": vocabularies.gemma4}
    return Model(
        f"gemma4_{size.lower()}", _stock(f"gemma4.Gemma4_{size}"), sizes, vocabulary=vocabulary, words=BPE_WORDS
    )


GEMMA4_E2B = _gemma4("E2B", "Gemma4_E2B_Config", hidden_size_per_layer_input=8)
GEMMA4_E4B = _gemma4("E4B", "Gemma4Config", hidden_size_per_layer_input=8)
GEMMA4_12B = _gemma4("12B", "Gemma4_12B_Config")
GEMMA4_31B = _gemma4("31B", "Gemma4_31B_Config")

GPT_OSS = Model(
    "gpt_oss_20b",
    lambda operations: find("gpt_oss.GptOssModel")(find("gpt_oss.GptOss20BConfig")(), "meta", None, operations),
    {"gpt_oss.GptOss20BConfig": {**_NARROW, "num_local_experts": 4, "num_experts_per_tok": 2}},
    vocabulary={"tokenizer_json": vocabularies.gpt_oss},
    words=BPE_WORDS,
)


def _music(name, merged, left_out):
    def build(operations):
        layout = dict.fromkeys(("merged_qkv", "merged_mlp", "decoder_merged_qkv", "decoder_merged_mlp"), merged)
        return find("minimax_music.MiniMaxMusic3TEModel")("meta", None, {"custom_operations": operations}, layout)

    sizes = {**_HEADS, "hidden_size": WIDTH, "num_hidden_layers": 4, "decoder_num_heads": 2}
    sizes |= {"decoder_intermediate_size": 64, "decoder_num_layers": 2}
    return Model(
        name,
        build,
        {"minimax_music.MODEL_CONFIG": sizes},
        rename={f"model.{part}.": None for part in left_out},
        vocabulary={"tokenizer_json": vocabularies.minimax_music},
        words=BPE_WORDS,
    )


MUSIC = _music("minimax_music3", False, ("lm_head_pruned", "embed_tokens_prefill", "embed_tokens_audio"))
MUSIC_PRUNED = _music("minimax_music3_pruned", True, ("lm_head", "embed_tokens"))


def _projection(operations, inputs, outputs):
    """LTX-2's projection of every block's output: {name: rows}. Only the kind with two has biases."""
    layers = {name: operations.Linear(inputs, rows, len(outputs) > 1, "meta") for name, rows in outputs.items()}
    return torch.nn.ModuleDict(layers)


def ltx_checkpoint(name, inputs=WIDTH * 49, video=128, audio=64):
    """As LTX-2.3's. A checkpoint holds far more than the encoder reads."""
    outputs = {"video_aggregate_embed": video, "audio_aggregate_embed": audio}
    unused = {"model.diffusion_model.patchify_proj.weight": (4096, 128), "vae.decoder.conv_in.conv.bias": (1024,)}
    more = {"rename": {"": "text_embedding_projection."}, "unused": unused, "folder": "checkpoints"}
    return Model(name, lambda operations: _projection(operations, inputs, outputs), **more)


def _ltx_with_connectors(operations):
    connector = find("comfy.ldm.lightricks.embeddings_connector:Embeddings1DConnector")
    parts = {
        f"{name}_embeddings_connector": connector(device="meta", operations=operations) for name in ("video", "audio")
    }
    projection = _projection(operations, WIDTH * 49, {"aggregate_embed": 3840})
    return torch.nn.ModuleDict({"text_embedding_projection": projection, **parts})


def _gemma4_with_projection(operations):
    model = GEMMA4_12B.build(operations)
    model.text_embedding_projection = LTX_CHECKPOINT.build(operations)
    return model


LTX_CHECKPOINT = ltx_checkpoint("ltx-2.3")
LTX_PROJECTION = replace(LTX_CHECKPOINT, name="ltx-2.3_text_projection", unused={}, folder="text_encoders")
LTX_SINGLE_PROJECTION = replace(
    LTX_CHECKPOINT,
    name="ltx-2_projection_only",
    build=lambda operations: _projection(operations, WIDTH * 49, {"aggregate_embed": 128}),
)
# The first LTX-2, whose connectors run in the text encoder. Stock knows them by their width.
LTX_CONNECTORS = replace(
    LTX_CHECKPOINT,
    name="ltx-2",
    build=_ltx_with_connectors,
    sizes={
        "comfy.ldm.lightricks.embeddings_connector:Embeddings1DConnector": {"num_layers": 1},
        "comfy.ldm.lightricks.model:FeedForward": {"mult": 1 / 30},
    },
    rename={"video_": "model.diffusion_model.video_", "audio_": "model.diffusion_model.audio_"},
)
LTX_GEMMA4 = replace(GEMMA4_12B, name="gemma4_12b_with_projection", build=_gemma4_with_projection)
