"""DistillT5 on ComfyUI's own T5 class."""

from typing import Any

import torch
from comfy.text_encoders.t5 import T5

from ....encoders.architecture import Architecture


class DistilledT5(T5):
    """A T5 of the file's sizes, whose output is projected to the width of T5-XXL."""

    def __init__(self, sizes: Architecture, config: dict[str, Any], dtype: Any, device: Any, operations: Any) -> None:
        is_gated = "gated" in sizes.flags
        own = {
            "num_layers": sizes.depth,
            "d_model": sizes.width,
            "d_ff": sizes.ffn,
            "d_kv": sizes.head_size,
            "num_heads": sizes.heads,
            "is_gated_act": is_gated,
            "dense_act_fn": "gelu_pytorch_tanh" if is_gated else "relu",
        }
        super().__init__({**config, **own}, dtype, device, operations)
        self.final_projection = torch.nn.Sequential(
            operations.Linear(sizes.width, sizes.output, bias=False, dtype=dtype, device=device),
            torch.nn.ReLU(),
            torch.nn.Identity(),  # in the place of its makers' dropout, so that the keys stay the same
            operations.Linear(sizes.output, sizes.output, bias=False, dtype=dtype, device=device),
        )

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
        """Project the last block's output and, if a clip skip asks for one, an inner block's."""
        states = super().forward(*args, **kwargs)
        return tuple(None if state is None else self.final_projection(state) for state in states)
