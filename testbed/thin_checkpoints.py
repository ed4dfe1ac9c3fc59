"""Checkpoints with thin random encoders, under the names that ComfyUI gives them. Call inside `hosted_kinds.thin`."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import diffusion_headers
import hosted_kinds

# The least that ComfyUI takes for an SDXL (KOALA's), and for an SD1.5.
_SDXL = diffusion_headers.unet(
    **{"channel_mult": [1, 1, 1], "num_res_blocks": [1, 1, 1], "num_head_channels": 64, "context_dim": 2048},
    **{"transformer_depth": [0, 2, 5], "transformer_depth_output": [0, 0, 0, 0, 0, 0], "transformer_depth_middle": -1},
    **{"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 2816},
)
_SD15 = diffusion_headers.unet(
    **{"channel_mult": [1], "num_res_blocks": [1], "num_heads": 8, "context_dim": 768},
    **{"transformer_depth": [1], "transformer_depth_output": [0, 0], "transformer_depth_middle": -1},
)


def _sd3():
    import comfy.ops
    from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT

    context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 128}}
    sizes = {"depth": 2, "adm_in_channels": 2048, "num_patches": 64, "pos_embed_max_size": 8}
    model = MMDiT(None, 2, 16, context_embedder_config=context, operations=comfy.ops.disable_weight_init, **sizes)
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


# By the kind of encoder: ComfyUI's class, the diffusion model's shapes, and the module of each of the kind's files.
_MODELS = {
    "sd15": ("SD15", _SD15, ("clip_l",)),
    "sdxl": ("SDXL", _SDXL, ("clip_l", "clip_g")),
    "sd3": ("SD3", _sd3, ("clip_l", "clip_g", "t5xxl")),
}


def write(name):
    """Gives its name under checkpoints."""
    import comfy.supported_models
    import folder_paths

    kind, shapes, modules = _MODELS[name]
    files = zip(modules, hosted_kinds.paths(hosted_kinds.KINDS[name], folder_paths.models_dir), strict=True)
    encoders = {f"{module}.transformer.{key}": one for module, path in files for key, one in load_file(path).items()}
    config = getattr(comfy.supported_models, kind)
    state = config(dict(config.unet_config)).process_clip_state_dict_for_saving(encoders)
    state |= {
        f"model.diffusion_model.{key}": torch.zeros(shape, dtype=torch.float16) for key, shape in shapes().items()
    }
    path = Path(folder_paths.models_dir, "checkpoints", f"thin_{name}.safetensors")
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, path)
    return path.name
