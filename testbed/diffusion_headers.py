"""Diffusion models' files with only the tensors that ComfyUI's detection reads, and no values. Runs inside ComfyUI."""

import json
import re
from math import prod

import torch


def _flux(width, *more):
    shapes = {"double_blocks.0.img_attn.norm.key_norm.scale": (128,), "img_in.weight": (3072, 64)}
    return shapes | {"txt_in.weight": (3072, width)} | dict.fromkeys(more, (3072, 768))


def _lumina(dimension, width):
    return {"cap_embedder.1.weight": (dimension, width), "noise_refiner.0.attention.k_norm.weight": (128,)}


def _qwen_image(width, outputs, inputs):
    return {"txt_norm.weight": (width,), "proj_out.weight": (outputs, 3072), "img_in.weight": (3072, inputs)}


def _hunyuan_video(width, channels, patch, *more):
    shapes = {"txt_in.individual_token_refiner.blocks.0.norm1.weight": (2048,), "final_layer.linear.weight": (32, 2048)}
    shapes |= {"img_in.proj.weight": (2048, channels, *patch), "txt_in.input_embedder.weight": (2048, width)}
    return shapes | dict.fromkeys(more, (1152,))


def unet(**config):
    """A function that gives all of a U-Net's shapes, by ComfyUI's own class."""

    def shapes():
        import comfy.ops
        from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

        common = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "legacy": False}
        model = UNetModel(
            **common, **config, use_spatial_transformer=True, device="meta", operations=comfy.ops.manual_cast
        )
        return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}

    return shapes


_FLUX2 = "double_stream_modulation_img.lin.weight"
_LTX = {
    "adaln_single.emb.timestep_embedder.linear_1.bias": (4096,),
    "transformer_blocks.0.attn2.to_k.weight": (4096, 4096),
}
_H3 = {
    **{f"{part}_patch_proj.weight": (5376, 96) for part in ("video", "audio")},
    **{f"final_layer.{part}_out.weight": (96, 5376) for part in ("video", "audio")},
    **{"blocks.0.attn.q_norm.weight": (128,), "blocks.0.attn.qkv_proj.weight": (768, 5376), "rope.inv_freq": (16,)},
    **{"blocks.0.mlp.fc1.weight": (64, 5376), "condition_proj.weight": (5376, 5120), "adaln_t_table": (1025, 8)},
}
_WAN = {
    **{"head.modulation": (1, 2, 5120), "head.head.weight": (64, 5120)},
    **{"blocks.0.ffn.0.weight": (64, 5120), "patch_embedding.weight": (5120, 16, 1, 2, 2)},
}
_KREA = {
    **{"txtfusion.projector.weight": (1, 12), "txtfusion.layerwise_blocks.0.prenorm.scale": (2560,)},
    **{"first.weight": (6144, 64), "blocks.0.attn.wq.weight": (128, 6144), "blocks.0.attn.wk.weight": (128, 6144)},
}
_ANIMA = {
    **{"blocks.0.mlp.layer1.weight": (64, 2048), "x_embedder.proj.1.weight": (2048, 68)},
    "llm_adapter.blocks.0.cross_attn.q_proj.weight": (1024, 1024),
}
_SDXL = unet(
    **{"channel_mult": [1, 2, 4], "num_res_blocks": [2, 2, 2], "num_head_channels": 64, "context_dim": 2048},
    **{"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]},
    **{"transformer_depth_middle": 10, "use_linear_in_transformer": True},
    **{"num_classes": "sequential", "adm_in_channels": 2816},
)
# By a pattern for the names that the official templates give them: ComfyUI's class, and the shapes.
MODELS = {
    "minimax_h3": ("MiniMaxH3", _H3),
    "ltx-2": ("LTXAV", _LTX | {"audio_adaln_single.linear.weight": (64, 2048)}),
    "ltx-video": ("LTXV", _LTX),
    "z_image": ("ZImage", _lumina(3840, 2560)),
    "NewBie": ("Lumina2", _lumina(2304, 2560)),
    "[wW]an|humo|chrono|causal_forcing": ("WAN21_T2V", _WAN),
    "krea2": ("Krea2", _KREA),
    "qwen_image|FireRed": ("QwenImage", _qwen_image(3584, 64, 64)),
    "mage_flow": ("MageFlow", _qwen_image(2560, 128, 128)),
    "flux2_dev": ("Flux2", _flux(15360, _FLUX2)),
    "flux-2-klein.*4b": ("Flux2", _flux(7680, _FLUX2)),
    "flux-2-klein.*9b": ("Flux2", _flux(12288, _FLUX2)),
    r"flux\.?1": ("Flux", _flux(4096, "vector_in.in_layer.weight", "guidance_in.in_layer.weight")),
    "[cC]hroma": ("Chroma", _flux(4096, "distilled_guidance_layer.norms.0.scale")),
    "ovis": ("FluxSchnell", _flux(2048)),
    "longcat": ("LongCatImage", _flux(3584)),
    "anima": ("Anima", _ANIMA),
    "ideogram4": ("Ideogram4", {"embed_image_indicator.weight": (2, 64), "input_proj.weight": (64, 128)}),
    "omnigen2": ("Omnigen2", {"time_caption_embed.timestep_embedder.linear_1.bias": (1024,)}),
    "hunyuan_video": ("HunyuanVideo", _hunyuan_video(4096, 16, (1, 2, 2), "vector_in.in_layer.bias")),
    "hunyuanvideo1.5|capybara": ("HunyuanVideo15", _hunyuan_video(3584, 65, (1, 1, 1), "vision_in.proj.0.weight")),
    "sd_xl_(base|turbo)": ("SDXL", _SDXL),
}


def model_for(name):
    """(ComfyUI's class, the shapes), or None."""
    found = next((model for pattern, model in MODELS.items() if re.match(pattern, name)), None)
    return found and (found[0], found[1]() if callable(found[1]) else found[1])


def write(path, prefix="", others=None):
    """A sparse file of the model that its name stands for, if there is one, with any other tensors' shapes."""
    import comfy.model_detection

    if (model := model_for(path.name)) is None:
        return
    zeros = {key: torch.zeros(()).expand(shape) for key, shape in model[1].items()}
    assert type(comfy.model_detection.model_config_from_unet(zeros, "")).__name__ == model[0], path.name
    header, size = {}, 0
    for key, shape in ({prefix + key: shape for key, shape in model[1].items()} | (others or {})).items():
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * prod(shape)]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
