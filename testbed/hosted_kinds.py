"""Every kind of text encoder that ComfyUI builds, on thin random files. Runs inside a booted ComfyUI.

kind = KINDS["qwen_image"]
with thin(kind) as names:
    clip = stock(kind, names)  # or ours(kind, names, weights="streamed")
    conditioning = use(kind, clip, "image", PROMPTS[1], seed=1)
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

import comfy_host
import thin_files
import thin_models as m
import thin_quant

PROMPTS = (
    'a red fox sleeps in (deep snow:1.2), next to a wooden sign that says "OPEN"',
    "two grey cats watch the rain from the window",
)
_IMAGE = ("text", "image")
_CHAT = ("text", "generate")
_SEEING = (*_CHAT, "generate image")
_VISION = (*_SEEING, "image")
_HEARING = (*_SEEING, "generate video", "generate audio")


@dataclass(frozen=True)
class Kind:
    name: str
    type: str
    files: tuple
    inputs: tuple = ("text",)  # what `use` can ask of it
    options: dict = field(default_factory=dict)  # what its own encode node passes to `tokenize`
    clip_skip: bool = True  # whether stock survives it
    old: bool = False  # ComfyUI 0.3.64 has it too

    @property
    def loader(self):
        if self.files[-1].folder == "checkpoints":
            return "LTXAVTextEncoderLoader"
        return ("CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader")[len(self.files) - 1]


def _old(name, type, *files, **more):
    return Kind(name, type, files, old=True, **more)


def _new(name, type, *files, **more):
    return Kind(name, type, files, **more)


def _for_hidream(model):
    """HiDream reads Llama's vocabulary even when it has no Llama."""
    return replace(model, lend=m.LLAMA.lend)


_LYRICS = {"lyrics": "[verse]\nthe rain is on the window"}
_ACE15 = {**_LYRICS, "bpm": 120, "duration": 1, "timesignature": 4, "language": "en", "seed": 3, "min_tokens": 2}
_MUSIC = {**_LYRICS, "seed": 3, "max_audio_frames": 3}
_TABLE = (
    _old("sd15", "stable_diffusion", m.CLIP_L_UNPROJECTED),
    _old("sd2", "stable_diffusion", m.CLIP_H),
    _old("sdxl_refiner", "stable_diffusion", m.CLIP_G),
    _old("stable_cascade", "stable_cascade", m.CLIP_G),
    _old("sdxl", "sdxl", m.CLIP_L, m.CLIP_G),
    _old("sd3", "sd3", m.CLIP_L, m.CLIP_G, m.T5_XXL),
    _old("sd3_l", "sd3", m.CLIP_L),
    _old("sd3_g", "sd3", m.CLIP_G),
    _old("sd3_t5", "sd3", m.T5_XXL),
    _old("sd3_l_g", "sd3", m.CLIP_L, m.CLIP_G),
    _old("sd3_l_t5", "sd3", m.CLIP_L, m.T5_XXL),
    _old("sd3_g_t5", "sd3", m.T5_XXL, m.CLIP_G),
    _old("flux", "flux", m.CLIP_L_UNPROJECTED, m.T5_XXL),
    _old("hidream", "hidream", m.CLIP_L, m.CLIP_G, m.T5_XXL, m.LLAMA),
    _old("hidream_l", "hidream", _for_hidream(m.CLIP_L)),
    _old("hidream_g", "hidream", _for_hidream(m.CLIP_G)),
    _old("hidream_t5", "hidream", _for_hidream(m.T5_XXL)),
    _old("hidream_llama", "hidream", m.LLAMA),
    _old("hidream_t5_llama", "hidream", m.T5_XXL, m.LLAMA),
    _old("hidream_l_g", "hidream", _for_hidream(m.CLIP_L), m.CLIP_G),
    _old("mochi", "mochi", m.T5_XXL),
    _old("ltxv", "ltxv", m.T5_XXL),
    _old("pixart", "pixart", m.T5_XXL),
    _old("chroma", "chroma", m.T5_XXL),
    _new("cogvideox", "cogvideox", m.T5_XXL),
    _old("wan", "wan", m.UMT5_XXL),
    _old("cosmos", "cosmos", m.T5_XXL_OLD),
    _old("auraflow", "stable_diffusion", m.T5_XL),
    _old("stable_audio", "stable_audio", m.T5_BASE),
    _new("stable_audio_3", "stable_audio", m.T5_GEMMA),
    _old("ace", "ace", m.UMT5_BASE, options=_LYRICS),
    _new("ace15", "ace", m.ACE_06B, m.ACE_2B, options=_ACE15),
    _new("ace15_4b", "ace", m.ACE_06B, m.ACE_4B, options=_ACE15),
    _old("hunyuan_video", "hunyuan_video", m.CLIP_L_UNPROJECTED, m.LLAVA, inputs=("text", "image embeds")),
    _old("omnigen2", "omnigen2", m.QWEN25_3B),
    _old("qwen_image", "qwen_image", m.QWEN25_7B, inputs=_IMAGE),
    _new("longcat_image", "longcat_image", m.QWEN25_7B, inputs=_IMAGE),
    _old("hunyuan_image_alone", "hunyuan_image", m.QWEN25_7B),
    _old("hunyuan_image", "hunyuan_image", m.QWEN25_7B, m.BYT5),
    _new("hunyuan_video_15", "hunyuan_video_15", m.QWEN25_7B, m.BYT5),
    _new("kandinsky5", "kandinsky5", m.QWEN25_7B, m.CLIP_L_UNPROJECTED),
    _new("kandinsky5_image", "kandinsky5_image", m.QWEN25_7B, m.CLIP_L_UNPROJECTED),
    _new("anima", "stable_diffusion", m.QWEN3_06B, inputs=_CHAT),
    _new("ovis", "ovis", m.QWEN3_2B),
    _new("z_image", "lumina2", m.QWEN3_4B, inputs=_CHAT),
    _new("z_image_as_ltxv", "ltxv", m.QWEN3_4B),  # stock ignores most types, and one template relies on that
    _new("klein", "flux2", m.QWEN3_4B),
    _new("klein_8b", "flux2", m.QWEN3_8B),
    _new("klein_vl", "flux2", m.QWEN3VL_4B),
    _new("klein_vl_8b", "flux2", m.QWEN3VL_8B_FLAT, inputs=_CHAT),
    _new("ideogram4_text", "ideogram4", m.QWEN3_8B),
    _new("ideogram4", "ideogram4", m.QWEN3VL_8B, inputs=_VISION),
    _new("boogu", "boogu", m.QWEN3VL_8B, inputs=_VISION),
    _new("joyimage", "joyimage", m.QWEN3VL_8B, inputs=_IMAGE),
    _new("krea2", "krea2", m.QWEN3VL_4B, inputs=_VISION),
    _new("mage", "mage", m.QWEN3VL_4B, inputs=_IMAGE),
    _new("qwen3vl_4b", "ideogram4", m.QWEN3VL_4B, inputs=_VISION),
    _new("qwen3vl_8b", "stable_diffusion", m.QWEN3VL_8B, inputs=_VISION),
    _new("minimax", "minimax", m.QWEN3VL_32B, inputs=(*_IMAGE, "video")),
    _new("minimax_music", "minimax", m.MUSIC, options=_MUSIC),
    _new("minimax_music_pruned", "minimax", m.MUSIC_PRUNED, options=_MUSIC),
    _new("qwen35_08b", "stable_diffusion", m.QWEN35_08B, inputs=_VISION),
    _new("qwen35_2b", "stable_diffusion", m.QWEN35_2B, inputs=_VISION),
    _new("qwen35_4b", "stable_diffusion", m.QWEN35_4B, inputs=_VISION),
    _new("qwen35_9b", "stable_diffusion", m.QWEN35_9B, inputs=_IMAGE),
    _new("qwen35_27b", "stable_diffusion", m.QWEN35_27B, inputs=_IMAGE),
    _new("flux2", "flux2", m.MISTRAL),
    _new("flux2_pruned", "flux2", m.MISTRAL_PRUNED),
    _new("ernie", "flux2", m.MINISTRAL, inputs=_CHAT),
    _new("lens", "lens", m.GPT_OSS),
    _old("lumina2", "lumina2", m.GEMMA2, inputs=_CHAT),
    _new("pixeldit", "pixeldit", m.GEMMA2),
    _old("gemma3_4b", "lumina2", m.GEMMA3_4B, inputs=_CHAT),
    _new("gemma3_4b_vision", "lumina2", m.GEMMA3_4B_VISION, inputs=_SEEING[1:]),  # stock cannot encode with it
    _new("gemma3_12b", "ltxv", m.GEMMA3_12B, inputs=_SEEING),
    _new("newbie", "newbie", m.GEMMA3_4B, m.JINA, clip_skip=False),
    _new("gemma4_e2b", "ltxv", m.GEMMA4_E2B, inputs=_HEARING),
    _new("gemma4_e4b", "stable_diffusion", m.GEMMA4_E4B, inputs=_HEARING),
    _new("gemma4_12b", "stable_diffusion", m.GEMMA4_12B, inputs=_HEARING),
    _new("gemma4_31b", "stable_diffusion", m.GEMMA4_31B, inputs=(*_SEEING, "generate video")),
    _new("ltx2", "ltxv", m.GEMMA3_12B, m.LTX_CHECKPOINT, inputs=_SEEING),
    _new("ltx2_dual_loader", "ltxv", m.GEMMA3_12B, m.LTX_PROJECTION),
    _new("ltx2_single_projection", "ltxv", m.GEMMA3_12B, m.LTX_SINGLE_PROJECTION),
    _new("ltx2_connectors", "ltxv", m.GEMMA3_12B, m.LTX_CONNECTORS),
    _new("ltx2_gemma4", "ltxv", m.GEMMA4_12B, m.LTX_CHECKPOINT, inputs=_SEEING),
    _new("ltx2_gemma4_one_file", "ltxv", m.LTX_GEMMA4, inputs=_SEEING),
)
KINDS = {kind.name: kind for kind in _TABLE}


def quantised(name, format):
    first, *others = KINDS[name].files
    return replace(KINDS[name], name=f"{name}_{format}", files=(replace(first, quant=format), *others))


# The classes above again, on the formats that the official templates give them.
_QUANTISED = (
    quantised("wan", "fp8_scaled"),
    quantised("qwen_image", "fp8_scaled"),
    quantised("minimax", "nvfp4_awq"),
    quantised("ltx2", "fp4_mixed"),
    quantised("gemma4_e2b", "int8_convrot"),
    quantised("ltx2_gemma4_one_file", "int8_convrot"),
    quantised("minimax_music_pruned", "int8_convrot"),
)
KINDS |= {kind.name: kind for kind in _QUANTISED}
# Slow kinds that differ little from another one, so each of their inputs is tried only once.
VARIANTS = {
    *("ace15_4b", "flux2", "gemma3_12b", "gemma4_31b", "gemma4_e4b", "ideogram4_text", "klein_8b", "klein_vl"),
    *("ltx2_connectors", "ltx2_dual_loader", "ltx2_gemma4", "ltx2_gemma4_one_file_int8_convrot"),
    *("ltx2_single_projection", "qwen35_08b", "qwen35_4b", "qwen35_9b", "qwen35_27b", "qwen3vl_4b", "z_image_as_ltxv"),
}


def start(comfy, base):
    """Boots ComfyUI on the CPU, for a script."""
    base.mkdir(parents=True, exist_ok=True)
    comfy_host.boot(comfy, base.resolve(), "--cpu")


def paths(kind, models):
    return [Path(models, model.folder, f"thin_{model.name}.safetensors") for model in kind.files]


def remove(kind):
    import folder_paths

    for path in paths(kind, folder_paths.models_dir):
        path.unlink()


@contextmanager
def thin(kind):
    """Writes the kind's files into ComfyUI's model folders, and gives their names as Triptych Load CLIP takes them.

    Stock can only build them inside this context, so use the CLIPs inside it too.
    """
    import folder_paths

    names = []
    with ExitStack() as stack:
        for model, path in zip(kind.files, paths(kind, folder_paths.models_dir), strict=True):
            stack.enter_context(thin_files.narrowed(model, folder_paths.base_path))
            thin_files.write(model, path, *([partial(thin_quant.in_bands, model.quant)] if model.banded else []))
            name = thin_quant.write(path, model.quant).name if model.quant and not model.banded else path.name
            names.append(name if model.folder == "text_encoders" else f"{model.folder}:{name}")
        yield names


def stock_node(kind, names):
    """Stock's loader for the kind, as a node of an API workflow."""
    if kind.loader == "LTXAVTextEncoderLoader":
        inputs = {"text_encoder": names[0], "ckpt_name": names[1].removeprefix("checkpoints:"), "device": "default"}
    elif len(names) == 1:
        inputs = {"clip_name": names[0], "type": kind.type}
    else:
        inputs = {f"clip_name{number}": name for number, name in enumerate(names, 1)}
        inputs |= {"type": kind.type} if len(names) == 2 else {}
    return {"class_type": kind.loader, "inputs": inputs}


def add_loader(kind):
    import nodes

    if kind.loader not in nodes.NODE_CLASS_MAPPINGS:
        files = {"TripleCLIPLoader": "sd3", "QuadrupleCLIPLoader": "hidream", "LTXAVTextEncoderLoader": "lt_audio"}
        comfy_host.add_nodes(f"nodes_{files[kind.loader]}")


def stock(kind, names):
    add_loader(kind)
    return comfy_host.run(kind.loader, **stock_node(kind, names)["inputs"])[0]


def ours(kind, names, weights="streamed", device="auto", precision="auto"):
    files = dict(zip(("clip_name", "clip_name2", "clip_name3", "clip_name4"), names, strict=False))
    options = {"device": device, "precision": precision, "weights": weights}
    return comfy_host.run("TriptychLoadCLIP", type=kind.type, **files, **options)[0]


def image(seed, frames=1, height=None, width=96):
    """Noise, as ComfyUI's IMAGE. The seed sets the height too, so that stale positions or tags show."""
    shape = (frames, height or 64 + 32 * (seed % 2), width, 3)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _audio(seed):
    return {"waveform": image(seed, height=1, width=2000).reshape(1, 1, -1) - 0.5, "sample_rate": 16000}


def _llava_image(seed):
    template = "<|start_header_id|>system<|end_header_id|>\n\n<image>\n"
    template += "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    embeds = image(seed, height=8, width=m.WIDTH)[..., 0]
    return {"llama_template": template, "image_embeds": embeds, "image_interleave": 2}


def _references(seed):
    video = {"type": "video", "data": image(seed, frames=3)}
    return {"minimax_ref_items": [{"type": "image", "data": image(seed + 1)}, {"type": "audio"}, video]}


# What stock's nodes pass to `tokenize` for each input.
_MEDIA = {
    "text": lambda seed: {},
    "image": lambda seed: {"images": [image(seed)]},
    "image embeds": _llava_image,
    "video": _references,
}
_GENERATE = {
    "generate": lambda seed: {},
    "generate image": lambda seed: {"image": image(seed)},
    "generate video": lambda seed: {"video": image(seed, frames=25)},
    "generate audio": lambda seed: {"audio": _audio(seed)},
}


@torch.inference_mode()
def use(kind, clip, input="text", text=PROMPTS[1], seed=0, length=3):
    """A CONDITIONING, or for the `generate` inputs the ids of `length` new tokens. Odd seeds sample them.

    With a length of 0, what would be generated from is encoded instead.
    """
    if input in _MEDIA:
        return clip.encode_from_tokens_scheduled(clip.tokenize(text, **_MEDIA[input](seed), **kind.options))
    tokens = clip.tokenize(text, skip_template=False, min_length=1, thinking=False, **_GENERATE[input](seed))
    if length == 0:
        return clip.encode_from_tokens_scheduled(tokens)
    return clip.generate(tokens, do_sample=seed % 2 == 1, max_length=length, temperature=0.7, seed=seed)
