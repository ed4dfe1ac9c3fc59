"""Weights in ComfyUI's formats, made by comfy-kitchen's own quantisers and decoded whole by it."""

import json
from itertools import cycle

import torch

# name: (comfy-kitchen's layout, its options, the layer's note)
_ROTATED = {"convrot": True, "convrot_groupsize": 64}
FORMATS = {
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "nvfp4 awq": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
    "int8": ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
    "int8 rows": ("TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}),
    "int8 convrot": (
        "TensorWiseINT8Layout",
        {"per_channel": True, **_ROTATED},
        {"format": "int8_tensorwise", **_ROTATED},
    ),
    "w4a4": (
        "TensorCoreConvRotW4A4Layout",
        {"convrot_groupsize": 64},
        {"format": "convrot_w4a4", "params": {"convrot_groupsize": 64}},
    ),
    "w4a8": ("AsymW4A8Int8Layout", {"convrot_groupsize": 64}, {"format": "asym_w4a8_int8", "convrot_groupsize": 64}),
    "w4a8 uniform": (
        "AsymW4A8Int8Layout",
        {"convrot_groupsize": 64, "codebook": False, "group_size": 32, "scale_dtype": torch.float32},
        {"format": "asym_w4a8_int8", "convrot_groupsize": 64, "group_size": 32},
    ),
    "w4a8 offsets": (
        "AsymW4A8Int8Layout",
        {"convrot_groupsize": 64, "codebook": False, "symmetric": False},
        {"format": "asym_w4a8_int8", "convrot_groupsize": 64},
    ),
    "w6a8": (
        "AsymW4A8Int8Layout",
        {"convrot_groupsize": 64, "bits": 6},
        {"format": "w6a8_int8", "convrot_groupsize": 64},
    ),
    "fp8": ("TensorCoreFP8Layout", {"scale": "recalculate"}, {"format": "float8_e4m3fn"}),
}


def note(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def quantise(stem, weight, format):
    """The layer's tensors, and the weight that they stand for."""
    from comfy_kitchen.tensor import QuantizedTensor

    layout, options, settings = FORMATS[format]
    smoothing = torch.linspace(0.5, 2, weight.shape[1]) if format == "nvfp4 awq" else 1
    quantised = QuantizedTensor.from_float(weight.float() / smoothing, layout, **options)
    tensors = {key: tensor.contiguous() for key, tensor in quantised.state_dict(f"{stem}.weight").items()}
    tensors[f"{stem}.comfy_quant"] = note(**settings)
    if format == "nvfp4 awq":
        tensors[f"{stem}.pre_quant_scale"] = smoothing
    return tensors, quantised.dequantize() * smoothing


def quantise_blocks(state, *formats):
    """A T5 with its blocks' matrices in these formats by turns, and the plain state that it stands for."""
    tensors, decoded = dict(state), dict(state)
    keys = [key for key in state if ".block." in key and state[key].ndim == 2 and "bias" not in key]
    for key, format in zip(keys, cycle(formats)):
        layer, decoded[key] = quantise(key.removesuffix(".weight"), state[key], format)
        tensors |= layer
    return tensors, decoded
