"""The errors of common formats on real models, which Compare shows for scale (encoders/compare/yardsticks.py).

python benchmarks/yardsticks.py
"""

import tempfile
from pathlib import Path

import triptych

MODELS = ("google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
FORMATS = {"fp16": "safetensors", "bf16": "safetensors", "fp8_scaled": "safetensors"}
FORMATS |= dict.fromkeys(("q8_0", "q5_0", "q4_0"), "gguf")

for model in MODELS:
    reference = triptych.load(model, device="cpu")
    for dtype, container in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            (path,) = reference.save(Path(folder, f"encoder.{container}"), dtype)
            print(f"{model} {dtype}: {triptych.compare(reference, triptych.load(path, device='cpu')).error:.3g}")
