"""What common formats cost on two real models, on the built-in prompts. benchmarks/yardsticks.py measures them."""

from ..architecture import Architecture
from .report import Yardstick

T5 = Yardstick(
    "Flan-T5-Base", {"fp16": 0.00077, "bf16": 0.0077, "Q8_0": 0.0099, "scaled fp8": 0.043, "Q5_0": 0.08, "Q4_0": 0.16}
)
LANGUAGE_MODEL = Yardstick("SmolLM2-135M", {"Q8_0": 0.024, "scaled fp8": 0.07, "Q5_0": 0.17, "Q4_0": 0.3})


def yardstick_for(architecture: Architecture) -> Yardstick:
    return LANGUAGE_MODEL if architecture.part == "llm" else T5
