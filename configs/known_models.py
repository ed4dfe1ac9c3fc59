"""Published models: their names, and the settings that a bare weight file does not show."""

from dataclasses import dataclass, field
from typing import Any, Protocol


class Measured(Protocol):
    """What this folder needs to know of an encoder's architecture."""

    @property
    def kind(self) -> str: ...
    @property
    def part(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def output_width(self) -> int: ...
    @property
    def vocab(self) -> int: ...


_QWEN_ROWS = range(151_643, 152_065)  # from its words alone to the largest table that Qwen publishes
_T5_TOKENS = 32_100
_LLAMA_3_ROWS, _LLAVA_ROWS = 128_256, 128_320
_SPARE_ROWS = 1024  # a vocabulary is rounded up by less than this


def is_resized_table(rows: int, usual: int) -> bool:
    """Return whether a language model's token table is the usual one, trimmed or added to, and not another model's."""
    if usual in _QWEN_ROWS:  # no model of Qwen's shapes has another vocabulary, unless it was pruned and renumbered
        return rows >= 0.9 * usual
    return abs(rows - usual) < _SPARE_ROWS and {rows, usual} != {_LLAMA_3_ROWS, _LLAVA_ROWS}


def is_trimmed_t5_table(rows: int, usual: int) -> bool:
    """Return whether a T5's table lacks at most its spare rows. Added tokens would need a vocabulary of their own."""
    return max(usual - 128, _T5_TOKENS) <= rows <= usual


@dataclass(frozen=True)
class KnownModel:
    name: str
    kind: str
    width: int
    ffn: int
    vocab: int
    config: dict[str, Any] = field(default_factory=dict)  # in the words of a config.json

    def admits(self, architecture: Measured) -> bool:
        """Same family, width and vocabulary: enough to stand in this model's slot."""
        if (architecture.kind, architecture.output_width) != (self.kind, self.width):
            return False
        if architecture.part == "llm":
            return is_resized_table(architecture.vocab, self.vocab)
        if architecture.part == "t5":
            return is_trimmed_t5_table(architecture.vocab, self.vocab)
        return architecture.vocab == self.vocab


def _decoder(heads: int, theta: float, eps: float, **more: Any) -> dict[str, Any]:
    return {"num_attention_heads": heads, "rope_theta": theta, "rms_norm_eps": eps, **more}


_LLAMA_31_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

KNOWN = {
    model.name: model
    for model in (
        KnownModel("CLIP-L", "clip", 768, 3072, 49408),
        KnownModel("CLIP-H", "clip", 1024, 4096, 49408),
        KnownModel("CLIP-G", "clip", 1280, 5120, 49408),
        KnownModel("T5-XXL", "t5", 4096, 10240, 32128),
        KnownModel("mT5-XL", "t5", 2048, 5120, 250112),
        KnownModel("UMT5-XXL", "umt5", 4096, 10240, 256384),
        KnownModel(
            "Llama-3.1-8B", "llama", 4096, 14336, _LLAMA_3_ROWS, _decoder(32, 5e5, 1e-5, rope_scaling=_LLAMA_31_ROPE)
        ),
        KnownModel("LLaVA-Llama-3", "llama", 4096, 14336, _LLAVA_ROWS, _decoder(32, 5e5, 1e-5)),
        KnownModel("SmolLM2-135M", "llama", 576, 1536, 49152, _decoder(9, 1e5, 1e-5)),
        KnownModel("Qwen2.5-3B", "qwen2", 2048, 11008, 151936, _decoder(16, 1e6, 1e-6)),
        KnownModel("Qwen2.5-VL-7B", "qwen2", 3584, 18944, 152064, _decoder(28, 1e6, 1e-6)),
        KnownModel("Qwen3-0.6B", "qwen3", 1024, 3072, 151936, _decoder(16, 1e6, 1e-6)),
        KnownModel("Qwen3-4B", "qwen3", 2560, 9728, 151936, _decoder(32, 1e6, 1e-6)),
        KnownModel("Qwen3-8B", "qwen3", 4096, 12288, 151936, _decoder(32, 1e6, 1e-6)),
        KnownModel("Qwen3-VL-4B", "qwen3_vl_text", 2560, 9728, 151936, _decoder(32, 5e6, 1e-6)),
        KnownModel("Qwen3-VL-8B", "qwen3_vl_text", 4096, 12288, 151936, _decoder(32, 5e6, 1e-6)),
        KnownModel("Falcon-7B", "falcon", 4544, 18176, 65024, _decoder(71, 1e4, 1e-5)),
        KnownModel("Falcon-40B", "falcon", 8192, 32768, 65024, _decoder(128, 1e4, 1e-5)),
    )
}

PROJECTION, MUSIC = "LTX-2's text projection", "MiniMax Music's encoder"
# By ComfyUI's name for the model. The usual file is the one that the official templates name.
_ENCODERS = {
    "CLIP_L": ("CLIP-L", "clip_l"),
    "CLIP_H": ("CLIP-H", "clip_h"),
    "CLIP_G": ("CLIP-G", "clip_g"),
    "JINA_CLIP_2": ("Jina CLIP v2", "jina_clip_v2_bf16"),
    "T5_XXL": ("T5-XXL", "t5xxl_fp16"),
    "T5_XXL_OLD": ("the first T5-XXL", "oldt5_xxl_fp8_e4m3fn_scaled"),
    "T5_XL": ("Pile-T5-XL", ""),
    "T5_BASE": ("T5-Base", "t5-base"),
    "UMT5_XXL": ("UMT5-XXL", "umt5_xxl_fp8_e4m3fn_scaled"),
    "UMT5_BASE": ("UMT5-Base", ""),
    "BYT5_SMALL_GLYPH": ("ByT5", "byt5_small_glyphxl_fp16"),
    "T5_GEMMA": ("T5Gemma", "t5gemma_b_b_ul2"),
    "LLAMA3_8": ("Llama 3 8B", "llama_3.1_8b_instruct_fp8_scaled"),
    "MISTRAL3_24B": ("Mistral Small 3", "mistral_3_small_flux2_bf16"),
    "MISTRAL3_24B_PRUNED_FLUX2": ("Mistral Small 3", "mistral_3_small_flux2_bf16"),
    "MINISTRAL_3_3B": ("Ministral 3B", "ministral-3-3b"),
    "GPT_OSS_20B": ("GPT-OSS 20B", "gpt_oss_20b_nvfp4"),
    "GEMMA_2_2B": ("Gemma 2 2B", "gemma_2_2b_fp16"),
    "GEMMA_3_4B": ("Gemma 3 4B", "gemma_3_4b_it_bf16"),
    "GEMMA_3_4B_VISION": ("Gemma 3 4B", "gemma_3_4b_it_bf16"),
    "GEMMA_3_12B": ("Gemma 3 12B", "gemma_3_12B_it_fp4_mixed"),
    "GEMMA_4_E2B": ("Gemma 4 E2B", "gemma4_e2b_it_int8_convrot"),
    "GEMMA_4_E4B": ("Gemma 4 E4B", "gemma4_e4b_it_fp8_scaled"),
    "GEMMA_4_12B": ("Gemma 4 12B", "gemma4-12b-with-proj-ltx-2.5-comfy-int8-convrot"),
    "GEMMA_4_31B": ("Gemma 4 31B", ""),
    "QWEN25_3B": ("Qwen2.5-VL-3B", "qwen_2.5_vl_fp16"),
    "QWEN25_7B": ("Qwen2.5-VL-7B", "qwen_2.5_vl_7b_fp8_scaled"),
    "QWEN3_06B": ("Qwen3-0.6B", "qwen_3_06b_base"),
    "QWEN3_2B": ("Qwen3-1.7B", "ovis_2.5"),
    "QWEN3_4B": ("Qwen3-4B", "qwen_3_4b"),
    "QWEN3_8B": ("Qwen3-8B", "qwen_3_8b_fp8mixed"),
    "QWEN3VL_4B": ("Qwen3-VL-4B", "qwen3vl_4b_fp8_scaled"),
    "QWEN3VL_8B": ("Qwen3-VL-8B", "qwen3vl_8b_fp8_scaled"),
    "QWEN3VL_32B": ("Qwen3-VL-32B", "qwen3vl_32b_minimax_h3_nvfp4_awq"),
    **{f"QWEN35_{size.replace('.', '')}": (f"Qwen3.5-{size}", "") for size in ("0.8B", "2B", "4B", "9B", "27B")},
    "MUSIC": (MUSIC, "minimax_music3_text_encoder_pruned_int8_convrot"),
    "PROJECTION": (PROJECTION, ""),
}
TITLES = {name: title for name, (title, _) in _ENCODERS.items()}
USUAL_FILES = {title: f"{stem}.safetensors" for title, stem in _ENCODERS.values() if stem}
# The other names that a model goes by: ComfyUI's for its tokens and modules, and those of KNOWN that it lumps together.
_ALIASES = {"l": "CLIP_L", "g": "CLIP_G", "h": "CLIP_H", "t5xxl": "T5_XXL", "umt5xxl": "UMT5_XXL"}
_ALIASES |= {"Llama-3.1-8B": "LLAMA3_8", "LLaVA-Llama-3": "LLAMA3_8"}


def title_of(name: str) -> str:
    """Return what users call the model that ComfyUI, or the table above, knows by this name."""
    return TITLES.get(_ALIASES.get(name, ""), name)


def recognise(architecture: Measured) -> KnownModel | None:
    return next((model for model in KNOWN.values() if model.admits(architecture)), None)


def model_name(architecture: Measured) -> str:
    known = recognise(architecture)
    sizes = f"width {architecture.width}, {architecture.vocab} tokens"
    if architecture.output_width != architecture.width:
        return "DistillT5" if known else f"{architecture.title} ({sizes}, projected to {architecture.output_width})"
    return known.name if known else f"{architecture.title} ({sizes})"
