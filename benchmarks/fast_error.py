"""The error of each arithmetic that `fast` may take, on two real models, beside that of the file's own rounding.

.venv/bin/python benchmarks/fast_error.py

Each kernel is used whether or not it is quick on this processor. The int8 files are comfy-kitchen's, with rotation.
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from comfy_kitchen.tensor import QuantizedTensor
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import triptych
from measuring import table
from triptych.engine import kernel_choice, kernels

MODELS = ("google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")


def as_int8(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    state = {key: one for key, one in load_file(source / "model.safetensors").items() if not key.startswith("decoder")}
    for key, weight in list(state.items()):
        if weight.ndim == 2 and (".block." in key or ".layers." in key) and "bias" not in key:
            rotated = {"convrot": True, "convrot_groupsize": 64 if weight.shape[1] % 256 else 256}
            quantised = QuantizedTensor.from_float(weight.float(), "TensorWiseINT8Layout", per_channel=True, **rotated)
            note = json.dumps({"format": "int8_tensorwise", **rotated}).encode()
            state |= quantised.state_dict(key)
            state[key.replace(".weight", ".comfy_quant")] = torch.tensor(list(note), dtype=torch.uint8)
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, folder / "model.safetensors")
    return folder


def error(reference, source, kernel):
    """That of `triptych compare`, on its own prompts."""
    with mock.patch.object(
        kernel_choice, "_quickest", lambda some, rows: kernel if kernel in some else kernels.Float32
    ):
        return f"{triptych.compare(reference, triptych.load(source, device='cpu', precision='fast')).error:.2%}"


if __name__ == "__main__":
    rows = []
    for model in MODELS:
        source = Path(snapshot_download(model, allow_patterns=["*.json", "*.model", "model.safetensors"]))
        with tempfile.TemporaryDirectory() as folder:
            whole, int8 = (triptych.load(path, device="cpu") for path in (source, as_int8(source, Path(folder))))
            by_int8 = [error(int8, folder, kernel) for kernel in (kernels.Int8, kernels.Int8WithoutVnni)]
            rows.append(
                [model, error(whole, source, kernels.BFloat16), error(whole, folder, kernels.Float32), *by_int8]
            )
    table(["Model", "bf16", "The int8 file's own rounding", "int8 by int8 on it", "The same without VNNI"], rows)
