"""Which text encoders each diffusion model needs, and with which `type` ComfyUI's loaders build them."""

from dataclasses import dataclass

from .known_models import TITLES, USUAL_FILES


@dataclass(frozen=True)
class Pairing:
    model: str  # as users call it; empty for an encoder that only writes text
    type: str
    encoders: tuple[str, ...]
    tokenizer: str  # the class of the CLIP that stock builds for them, which tells its way of encoding
    width: int | None = None  # of the conditioning's rows, where the model fails on any other
    classes: tuple[str, ...] = ()  # the diffusion model's, in comfy.supported_models
    files: tuple[str, ...] = ()  # in the place of the encoders' usual ones
    target: str | None = None  # Triptych Combine's
    needed: int | None = None  # only the first so many encoders must be there; 0 means any one
    version: str = ""  # follows the model's name, where its header does not show which of two pairings it needs
    in_one_file: bool = False  # whether the usual file of the first encoder holds the others too
    is_usual: bool = True  # if not, it works, and is never advised

    def takes(self, encoders: list[str]) -> bool:
        needed = set(self.encoders[: self.needed])
        return len(set(encoders)) == len(encoders) > 0 and needed <= set(encoders) <= set(self.encoders)

    def usual_file(self, encoder: str) -> str | None:
        stem = dict(zip(self.encoders, self.files, strict=False)).get(encoder)
        return f"{stem}.safetensors" if stem else USUAL_FILES.get(encoder)


def _row(
    model: str, kind: str, encoders: str, tokenizer: str, width: int | None, classes: str, **more: object
) -> Pairing:
    titles = tuple(TITLES[name] for name in encoders.split())
    return Pairing(model, kind, titles, tokenizer, width, tuple(classes.split()), **more)  # type: ignore[arg-type]


def _writer(kind: str, encoder: str, tokenizer: str, width: int | None = None) -> Pairing:
    """A language model with a type that stock ignores, as the official templates load it for Generate Text."""
    return _row("", kind, encoder, tokenizer, width, "", is_usual=False)


_SD = "stable_diffusion"
_QWEN35_WIDTHS = {"QWEN35_08B": 1024, "QWEN35_2B": 2048, "QWEN35_4B": 2560, "QWEN35_9B": 4096, "QWEN35_27B": 5120}
_GEMMA4_TOKENIZERS = {"E2B": "Tokenizer", "E4B": "Gemma4Tokenizer", "12B": "Gemma4UnifiedTokenizer", "31B": "Tokenizer"}
_UNUSUAL = {"is_usual": False}
# fmt: off
PAIRINGS = (
    _row("SD1.5", _SD, "CLIP_L", "SD1Tokenizer", 768, "SD15", target="sd15"),
    _row("SD2", _SD, "CLIP_H", "SD2Tokenizer", 1024, "SD20"),
    _row("SDXL", "sdxl", "CLIP_L CLIP_G", "SDXLTokenizer", 2048, "SDXL", target="sdxl"),
    _row("SDXL Refiner", _SD, "CLIP_G", "SDXLTokenizer", 1280, "SDXLRefiner", target="sdxl_refiner"),
    _row("Stable Cascade", "stable_cascade", "CLIP_G", "StableCascadeTokenizer", None, "Stable_Cascade_C"),
    _row("SD3", "sd3", "CLIP_L CLIP_G T5_XXL", "SD3Tokenizer", 4096, "SD3", target="sd3", needed=0),
    _row("AuraFlow", _SD, "T5_XL", "AuraT5Tokenizer", 2048, "AuraFlow"),
    _row("PixArt", "pixart", "T5_XXL", "PixArtTokenizer", 4096, "PixArtAlpha PixArtSigma", target="pixart"),
    _row("Chroma", "chroma", "T5_XXL", "PixArtTokenizer", 4096, "Chroma ChromaRadiance", target="chroma"),
    _row("Flux.1", "flux", "CLIP_L T5_XXL", "FluxTokenizer", 4096, "Flux", target="flux"),
    _row("Ovis-Image", "ovis", "QWEN3_2B", "OvisTokenizer", 2048, "Flux"),
    _row("LongCat-Image", "longcat_image", "QWEN25_7B", "LongCatImageTokenizer", 3584, "LongCatImage"),
    _row("Flux.2", "flux2", "MISTRAL3_24B", "Flux2Tokenizer", 15360, "Flux2"),
    _row("Flux.2 Klein 4B", "flux2", "QWEN3_4B", "KleinTokenizer", 7680, "Flux2", target="flux2_klein"),
    _row("Flux.2 Klein 4B", "flux2", "QWEN3VL_4B", "KleinTokenizer", 7680, "Flux2", **_UNUSUAL),
    _row("Flux.2 Klein 9B", "flux2", "QWEN3_8B", "KleinTokenizer8B", 12288, "Flux2", target="flux2_klein"),
    _row("Flux.2 Klein 9B", "flux2", "QWEN3VL_8B", "KleinTokenizer8B", 12288, "Flux2", **_UNUSUAL),
    _row("ERNIE-Image", "flux2", "MINISTRAL_3_3B", "ErnieTokenizer", 3072, "ErnieImage"),
    _row("HiDream", "hidream", "CLIP_L CLIP_G T5_XXL LLAMA3_8", "HiDreamTokenizer", None, "HiDream", target="hidream",
         files=("clip_l_hidream", "clip_g_hidream"), needed=0),
    _row("Lumina 2", "lumina2", "GEMMA_2_2B", "LuminaTokenizer", 2304, "Lumina2"),
    _row("Lumina 2", "lumina2", "GEMMA_3_4B", "NTokenizer", 2560, "Lumina2", **_UNUSUAL),
    _row("NewBie", "newbie", "GEMMA_3_4B JINA_CLIP_2", "NewBieTokenizer", 2560, "Lumina2"),
    _row("Z-Image", "lumina2", "QWEN3_4B", "ZImageTokenizer", 2560, "ZImage ZImagePixelSpace", target="z_image"),
    _row("PixelDiT", "pixeldit", "GEMMA_2_2B", "PixelDiTGemma2Tokenizer", 2304, "PixelDiTT2I PiD",
         files=("gemma_2_2b_it_elm_bf16",)),
    _row("Anima", _SD, "QWEN3_06B", "AnimaTokenizer", 1024, "Anima", target="anima"),
    _row("Cosmos", "cosmos", "T5_XXL_OLD", "CosmosT5Tokenizer", 1024, "CosmosT2V CosmosT2IPredict2"),
    _row("OmniGen2", "omnigen2", "QWEN25_3B", "Omnigen2Tokenizer", 2048, "Omnigen2"),
    _row("Boogu-Image", "boogu", "QWEN3VL_8B", "BooguTokenizer", 4096, "Boogu"),
    _row("Qwen-Image", "qwen_image", "QWEN25_7B", "QwenImageTokenizer", 3584, "QwenImage", target="qwen_image"),
    _row("Mage-Flow", "mage", "QWEN3VL_4B", "MageFlowTokenizer", 2560, "MageFlow", files=("qwen3vl_4b_bf16",)),
    _row("JoyAI-Image", "joyimage", "QWEN3VL_8B", "JoyImageTokenizer", 4096, "JoyImage",
         files=("qwen3vl_8b_joyimage_edit_int8_convrot",)),
    _row("Krea 2", "krea2", "QWEN3VL_4B", "Krea2Tokenizer", 30720, "Krea2", target="krea2"),
    _row("Ideogram 4", "ideogram4", "QWEN3VL_8B", "Ideogram4Qwen3VLTokenizer", 53248, "Ideogram4"),
    _row("Ideogram 4", "ideogram4", "QWEN3_8B", "Ideogram4Tokenizer", 53248, "Ideogram4", **_UNUSUAL),
    _row("Lens", "lens", "GPT_OSS_20B", "LensTokenizer", None, "Lens"),
    _row("HunyuanImage 2.1", "hunyuan_image", "QWEN25_7B BYT5_SMALL_GLYPH", "HunyuanImageTokenizer", 3584,
         "HunyuanImage21", needed=1),
    _row("Kandinsky 5 Image", "kandinsky5_image", "QWEN25_7B CLIP_L", "Kandinsky5TokenizerImage", 3584,
         "Kandinsky5Image"),
    # Video
    _row("Wan", "wan", "UMT5_XXL", "WanT5Tokenizer", 4096, "WAN21_T2V", target="wan"),
    _row("MiniMax H3", "minimax", "QWEN3VL_32B", "MiniMaxH3Tokenizer", 5120, "MiniMaxH3"),
    _row("LTX-Video", "ltxv", "T5_XXL", "LTXVT5Tokenizer", 4096, "LTXV", target="ltxv"),
    _row("LTX-2", "ltxv", "GEMMA_3_12B PROJECTION", "LTXAVGemmaTokenizer", None, "LTXAV", version=" up to 2.3"),
    _row("LTX-2", "ltxv", "GEMMA_4_12B PROJECTION", "LTXAVGemma4Tokenizer", None, "LTXAV", version=".5",
         in_one_file=True),
    _row("HunyuanVideo", "hunyuan_video", "CLIP_L LLAMA3_8", "HunyuanVideoTokenizer", 4096, "HunyuanVideo",
         files=("clip_l", "llava_llama3_fp8_scaled"), target="hunyuan_video"),
    _row("HunyuanVideo 1.5", "hunyuan_video_15", "QWEN25_7B BYT5_SMALL_GLYPH", "HunyuanVideo15Tokenizer", 3584,
         "HunyuanVideo15 HunyuanVideo15_SR_Distilled"),
    _row("Kandinsky 5", "kandinsky5", "QWEN25_7B CLIP_L", "Kandinsky5Tokenizer", 3584, "Kandinsky5"),
    _row("Mochi", "mochi", "T5_XXL", "MochiT5Tokenizer", 4096, "GenmoMochi", target="mochi"),
    _row("CogVideoX", "cogvideox", "T5_XXL", "CogVideoXTokenizer", 4096, "CogVideoX_T2V"),
    # Sound
    _row("Stable Audio", "stable_audio", "T5_BASE", "SAT5Tokenizer", None, "StableAudio"),
    _row("Stable Audio 3", "stable_audio", "T5_GEMMA", "SAT5GemmaTokenizer", None, "StableAudio3"),
    _row("ACE-Step", "ace", "UMT5_BASE", "AceT5Tokenizer", None, "ACEStep"),
    _row("ACE-Step 1.5", "ace", "QWEN3_06B QWEN3_4B", "ACE15Tokenizer", None, "ACEStep15",
         files=("qwen_0.6b_ace15", "qwen_4b_ace15")),
    _row("ACE-Step 1.5", "ace", "QWEN3_06B QWEN3_2B", "ACE15Tokenizer", None, "ACEStep15", **_UNUSUAL),
    _row("MiniMax Music", "minimax", "MUSIC", "MiniMaxMusic3Tokenizer", None, "MiniMaxMusic3"),
    # Text
    *(_writer(kind, name, "Qwen35ImageTokenizer_", width)
      for name, width in _QWEN35_WIDTHS.items() for kind in (_SD, "qwen_image")),
    *(_writer(kind, f"GEMMA_4_{size}", tokenizer) for size, tokenizer in _GEMMA4_TOKENIZERS.items()
      for kind in (_SD, "ltxv")),
    *(_writer(kind, "GEMMA_3_12B", "Gemma3_12BTokenizer") for kind in (_SD, "ltxv")),
    *(_writer(kind, "QWEN3VL_4B", "Qwen3VLTokenizer_", 2560) for kind in (_SD, "ideogram4")),
    _writer(_SD, "QWEN3VL_8B", "Qwen3VLTokenizer_", 4096),
    _writer("ltxv", "QWEN3_4B", "ZImageTokenizer", 2560),
)
# fmt: on
