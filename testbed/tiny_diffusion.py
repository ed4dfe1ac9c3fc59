"""Tiny diffusion models of ComfyUI's own classes, with random weights, for the thin encoders. Runs inside ComfyUI."""

from dataclasses import dataclass

import torch

from thin_models import WIDTH


@dataclass(frozen=True)
class Tiny:
    config: str  # a class of comfy.supported_models
    sizes: dict
    encoder: str  # one of hosted_kinds.KINDS
    latents: tuple  # their shapes, without the batch


_AXES = [8, 12, 12]
_Z_IMAGE = {
    **{"dim": 256, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 8, "n_kv_heads": 8, "ffn_dim_multiplier": 1.0},
    **{"in_channels": 16, "cap_feat_dim": 2560, "axes_dims": _AXES, "qk_norm": True},
    **{"z_image_modulation": True, "pad_tokens_multiple": 32, "time_scale": 1000.0},
}
# Krea 2 reads its 12 x 2560 features as many narrow layers, which keeps their fusion small.
_KREA2 = {
    "features": 64,
    "heads": 2,
    "kvheads": 1,
    "layers": 2,
    "txtlayers": 240,
    "txtdim": 128,
    "txtheads": 2,
    "txtkvheads": 2,
}
_QWEN_IMAGE = {
    **{"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2},
    **{"joint_attention_dim": WIDTH, "axes_dims_rope": _AXES},
}
_FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "patch_size": 2},
    **{"hidden_size": 64, "mlp_ratio": 2.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": _AXES},
    **{"theta": 10_000, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []},
}
_FLUX2 = {
    **_FLUX,
    **{"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "context_in_dim": 7680, "patch_size": 1},
    **{"axes_dim": [8] * 4, "txt_ids_dims": [3], "global_modulation": True, "mlp_silu_act": True},
    **{"default_ref_method": "index", "ref_index_scale": 10.0},
}
_H3 = {
    **{"hidden_size": 64, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 1},
    **{"ffn_hidden_size": 64, "text_dim": WIDTH, "time_embed_hidden_size": 32, "time_embed_dim": 32},
}
_LTX2 = {
    **{"num_layers": 2, "cross_attention_dim": 128, "attention_head_dim": 64, "num_attention_heads": 2},
    **{"audio_cross_attention_dim": 64, "audio_attention_head_dim": 32, "audio_num_attention_heads": 2},
    **{"connector_num_layers": 1, "connector_attention_head_dim": 64, "connector_num_attention_heads": 2},
    **{"audio_connector_attention_head_dim": 32, "cross_attention_adaln": True},
    **{"caption_proj_before_connector": True, "caption_projection_first_linear": False},
}
_WAN = {"dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": WIDTH}
_ANIMA = {
    **{"max_img_h": 240, "max_img_w": 240, "max_frames": 8, "in_channels": 16, "out_channels": 16},
    **{"patch_spatial": 2, "patch_temporal": 1, "model_channels": 64, "num_blocks": 2, "num_heads": 2},
    **{"crossattn_emb_channels": 64, "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 16},
}
_PICTURE, _FRAME, _VIDEO = ((16, 6, 10),), ((16, 1, 6, 10),), ((16, 2, 6, 10),)
MODELS = {
    "z_image": Tiny("ZImage", _Z_IMAGE, "z_image", _PICTURE),
    "z_image_omni": Tiny("ZImage", {**_Z_IMAGE, "siglip_feat_dim": 8}, "z_image", _PICTURE),
    "krea2": Tiny("Krea2", {**_KREA2, "multiplier": 1}, "krea2", _FRAME),
    "qwen_image": Tiny("QwenImage", _QWEN_IMAGE, "qwen_image", _FRAME),
    "klein": Tiny("Flux2", _FLUX2, "klein", ((128, 3, 5),)),
    "flux2": Tiny("Flux2", {**_FLUX2, "context_in_dim": 15360}, "flux2_pruned", ((128, 3, 5),)),
    "h3": Tiny("MiniMaxH3", _H3, "minimax", ((24, 2, 4, 6), (32, 2, 5))),
    "ltx2": Tiny("LTXAV", _LTX2, "ltx2", ((128, 2, 3, 4), (8, 5, 16))),
    "flux": Tiny("Flux", _FLUX, "flux", _PICTURE),
    "wan": Tiny("WAN21_T2V", _WAN, "wan", _VIDEO),
    "wan22": Tiny("WAN22_T2V", {**_WAN, "in_dim": 48, "out_dim": 48}, "wan", ((48, 2, 6, 10),)),
    "wan_i2v": Tiny("WAN21_I2V", {**_WAN, "model_type": "i2v", "in_dim": 36}, "wan", _VIDEO),
    "wan_camera": Tiny("WAN21_Camera", {**_WAN, "model_type": "camera", "in_dim": 32}, "wan", _VIDEO),
    "wan_vace": Tiny("WAN21_Vace", {**_WAN, "vace_layers": 1, "vace_in_dim": 96}, "wan", _VIDEO),
    "anima": Tiny("Anima", _ANIMA, "anima", _FRAME),
}


def randomise(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(values * tensor[0].numel() ** -0.5)
        else:
            tensor.copy_(0.1 * values + (0 if name.endswith("bias") else 1))
    return module


def build(config, sizes, **attributes):
    """Return a MODEL in float32 whose weights are not set. `attributes` are set on its config."""
    import comfy.model_patcher
    import comfy.supported_models

    settings = getattr(comfy.supported_models, config)(sizes)
    settings.set_inference_dtype(torch.float32, None)
    vars(settings).update(attributes)
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(settings.get_model({}, device=cpu), cpu, cpu)


def random_model(tiny):
    import thin_files

    adapter = {"source_dim": 1024, "target_dim": 64, "model_dim": 64, "num_layers": 1, "num_heads": 2}
    sizes = {"comfy.ldm.anima.model:LLMAdapter": adapter} if tiny.config == "Anima" else {}
    with thin_files.narrowed(thin_files.Model("adapter", None, sizes), None):
        model = build(tiny.config, tiny.sizes)
    randomise(model.model.diffusion_model)
    return model


def empty_latent(shapes, batch=1):
    latents = [torch.zeros(batch, *shape) for shape in shapes]
    if len(latents) == 1:
        return {"samples": latents[0]}
    import comfy.nested_tensor

    return {"samples": comfy.nested_tensor.NestedTensor(latents)}
