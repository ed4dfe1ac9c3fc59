"""Quantised copies of thin files, in the formats that the official templates use. Runs inside ComfyUI."""

import json
import re
from functools import cache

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


def _noted(layout, format, **options):
    return lambda stem, weight: _by_kitchen(stem, weight, layout, **options) | _note(stem, format=format)


FORMATS = {
    "fp8_scaled": _fp8_scaled,
    "nvfp4_awq": _nvfp4_awq,
    "fp4_mixed": _fp4_mixed,
    "int8_convrot": _int8_convrot,
    "fp8": _noted("TensorCoreFP8E4M3Layout", "float8_e4m3fn", scale="recalculate"),
    "mxfp8": _noted("TensorCoreMXFP8Layout", "mxfp8"),
    "w4a4": _noted("TensorCoreConvRotW4A4Layout", "convrot_w4a4"),
    "w4a8": _noted("AsymW4A8Int8Layout", "asym_w4a8_int8"),
}
_BAND = 128  # rows whose block scales lie together
_DTYPES = {"uint8": "U8", "int8": "I8", "float8_e4m3fn": "F8_E4M3", "float32": "F32", "bfloat16": "BF16"}


@cache
def _band(format, is_mlp, columns, deviation):
    weight = torch.randn(_BAND, columns, generator=torch.Generator().manual_seed(columns)) * deviation
    stem = "mlp." if is_mlp else "other."
    return {key.removeprefix(stem): one for key, one in FORMATS[format](stem, weight.bfloat16()).items()}


def in_bands(format, key, shape, deviation):
    """For thin_files.write. Only one band of each width is quantised, so gigabytes take seconds."""
    if not _DECODER_MATRIX.fullmatch(key) or len(shape) != 2 or shape[0] % _BAND or shape[1] % 256 or not deviation:
        return None
    parts = {}
    for name, one in _band(format, "mlp" in key, shape[1], deviation).items():
        count = shape[0] // _BAND if one.shape[:1] == (_BAND,) and name != "comfy_quant" else 1
        whole = (len(one) * count, *one.shape[1:]) if one.ndim else ()
        data = one.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        dtype = _DTYPES.get(str(one.dtype).removeprefix("torch."), "U8")
        parts[key.removesuffix("weight") + name] = dtype, whole, data, count
    return parts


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
