"""The encoder of T5 v1.0 and v1.1, mT5 and UMT5 (Raffel et al. 2020): RMS norms and a relative position bias."""

import math
from functools import cached_property

import torch

from ..configs.architectures import T5_BIAS
from .layers import Model, attention


class T5(Model):
    final_norm = "encoder.final_layer_norm"

    def embed(self) -> torch.Tensor:
        x = super().embed()
        # As in ComfyUI: a cast to fp8 turns the largest embedding values into NaN.
        return x.nan_to_num_() if self.weights.in_fp8(self.architecture.embeddings) else x

    @cached_property
    def buckets(self) -> torch.Tensor:
        """The bucket of each distance from query to key, from 1 - longest to longest - 1."""
        longest = max(len(job.tokens) for job in self.batch.jobs)
        relative = torch.arange(1 - longest, longest)
        half = self.architecture.buckets // 2
        exact, distance = half // 2, relative.abs()
        growth = torch.log(distance.clamp(min=1).float() / exact) / math.log(self.architecture.max_distance / exact)
        far = (exact + (growth * (half - exact)).long()).clamp(max=half - 1)
        return ((relative > 0) * half + torch.where(distance < exact, distance, far)).to(self.weights.device)

    def attend(self, n: int, x: torch.Tensor) -> torch.Tensor:
        stem = f"encoder.block.{n}.layer.0"
        table = self.weights.tensor(T5_BIAS.format(n=n if "bias_per_block" in self.architecture.flags else 0))
        by_distance = table[self.buckets].T.contiguous()  # [heads, distances]
        zero = len(self.buckets) // 2

        def bias(start: int, stop: int, keys: int) -> torch.Tensor:
            # Each query's row is a window on by_distance, one step to the left of the row before.
            return by_distance.unfold(1, keys, 1)[:, zero - stop + 1 : zero - start + 1].flip(1)

        normed = self.norm(x, f"{stem}.layer_norm")
        q, k, v = (self.heads(self.linear(normed, f"{stem}.SelfAttention.{name}")) for name in "qkv")
        mixed = [
            attention(q[:, span], k[:, span], v[:, span], mask, bias=bias, scale=1.0)
            for span, mask in zip(self.batch.spans, self.batch.masks, strict=True)
        ]
        return self.linear(torch.cat(mixed), f"{stem}.SelfAttention.o")

    def block(self, n: int, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attend(n, x)
        stem = f"encoder.block.{n}.layer.1"
        normed = self.norm(x, f"{stem}.layer_norm")
        gated = "gated" in self.architecture.flags
        inner = self.activation(self.linear(normed, f"{stem}.DenseReluDense.{'wi_0' if gated else 'wi'}"))
        if gated:
            inner *= self.linear(normed, f"{stem}.DenseReluDense.wi_1")
        return x + self.linear(inner, f"{stem}.DenseReluDense.wo")
