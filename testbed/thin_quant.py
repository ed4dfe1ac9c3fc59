"""Quantised copies of thin files, in the formats that the official templates use. Runs inside ComfyUI."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

_DECODER_MATRIX = re.compile(r"(model\.(language_model\.)?layers|encoder\.block)\.\d+\..*\.weight")


def _note(stem, **note):
    return {f"{stem}comfy_quant": torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)}


def _by_kitchen(stem, weight, layout, **options):
    from comfy.quant_ops import QuantizedTensor

    return QuantizedTensor.from_float(weight, layout, **options).state_dict(f"{stem}weight")


def _fp8_scaled(stem, weight):
    scale = weight.float().abs().max() / 400
    return {f"{stem}weight": (weight / scale).to(torch.float8_e4m3fn), f"{stem}scale_weight": scale}


def _nvfp4(stem, weight):
    return _by_kitchen(stem, weight, "TensorCoreNVFP4Layout") | _note(stem, format="nvfp4")


def _nvfp4_awq(stem, weight):
    scale = torch.linspace(0.5, 1.5, weight.shape[1]).to(weight.dtype)
    return _nvfp4(stem, weight / scale) | {f"{stem}pre_quant_scale": scale}


def _fp4_mixed(stem, weight):
    if "mlp" in stem:
        return _nvfp4(stem, weight)
    return _by_kitchen(stem, weight, "TensorCoreFP8E4M3Layout", scale="recalculate") | _note(
        stem, format="float8_e4m3fn"
    )


def _int8_convrot(stem, weight):
    rotated = {"convrot": True, "convrot_groupsize": 256} if weight.shape[1] % 256 == 0 else {}
    tensors = _by_kitchen(stem, weight, "TensorWiseINT8Layout", per_channel=True, **rotated)
    return tensors | _note(stem, format="int8_tensorwise", **rotated)


FORMATS = {"fp8_scaled": _fp8_scaled, "nvfp4_awq": _nvfp4_awq, "fp4_mixed": _fp4_mixed, "int8_convrot": _int8_convrot}


def write(source, format):
    """Gives the path of the copy, which is beside `source`. It has no holes, so use a narrow model."""
    path = source.with_stem(f"{source.stem}_{format}")
    if path.exists() and path.stat().st_mtime > source.stat().st_mtime:
        return path
    tensors = load_file(source)
    for key, weight in list(tensors.items()):
        if _DECODER_MATRIX.fullmatch(key) and weight.ndim == 2 and weight.shape[1] % 32 == 0 and weight.any():
            tensors |= FORMATS[format](key.removesuffix("weight"), weight)
    if format == "fp8_scaled":
        tensors["scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, unfinished := path.with_suffix(".part"))
    return unfinished.replace(path)
