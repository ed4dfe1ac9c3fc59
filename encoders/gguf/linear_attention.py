"""Qwen3.5's linear attention under stock's names, with the changes that llama.cpp's converter made undone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...weights.quant.derived import Derived
from ...weights.quant.regrouped import Regrouped
from ...weights.weight import Weight


@dataclass(frozen=True)
class LinearAttention:
    """The model groups its value heads by key head. The converter deals them out, one of each group in turn."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @classmethod
    def stated_in(cls, metadata: Mapping[str, Any], architecture: str) -> "LinearAttention | None":
        names = ("group_count", "state_size", "time_step_rank", "inner_size")
        sizes = [metadata.get(f"{architecture}.ssm.{name}") for name in names]
        if not all(type(size) is int and 0 < size < 1 << 16 for size in sizes):
            return None
        key_heads, key_size, value_heads, values = map(int, sizes)  # type: ignore[arg-type]
        fits = value_heads % key_heads == 0 and values % value_heads == 0
        return cls(key_heads, key_size, value_heads, values // value_heads) if fits else None

    def _rows(self, first: int, size: int, before: int = 0) -> Sequence[int]:
        """The stored rows in the model's order: from `first`, `before` that stay, and then value heads of this size."""
        each, start = self.value_heads // self.key_heads, first + before
        if each == 1:
            return range(first, start + self.value_heads * size)
        heads = [turn * self.key_heads + group for group in range(self.key_heads) for turn in range(each)]
        return (*range(first, start), *(start + head * size + row for head in heads for row in range(size)))

    def weights(self, name: str, weight: Weight) -> dict[str, Weight] | None:
        """What a block's tensor holds, by its name under `linear_attn.`. None if it is no such tensor, or misshapen."""
        keys, heads = 2 * self.key_heads * self.key_size, self.value_heads
        values, rows = heads * self.value_size, weight.shape[0]
        by_head, mixed = self._rows(0, 1), self._rows(0, self.value_size, keys)
        matrices = {
            "attn_qkv.weight": {"qkv": mixed},
            "attn_gate.weight": {"z": self._rows(0, self.value_size)},
            "attn_qkv_gate.weight": {"qkv": mixed, "z": self._rows(keys + values, self.value_size)},
            "ssm_beta.weight": {"b": by_head},
            "ssm_alpha.weight": {"a": by_head},
            "ssm_beta_alpha.weight": {"b": by_head, "a": self._rows(heads, 1)},
        }
        if name in matrices and rows == sum(map(len, matrices[name].values())):
            return {f"in_proj_{part}.weight": weight.rearranged(order=order) for part, order in matrices[name].items()}
        if name == "ssm_conv1d.weight" and rows == len(mixed):
            shape = (rows, 1, weight.row_length)
            return {"conv1d.weight": Weight(Derived.of([weight.format], shape, lambda kernel: kernel[list(mixed)]))}
        if name == "ssm_a" and rows == heads:
            return {"A_log": Weight(Derived.of([weight.format], (heads,), lambda a: (-a[list(by_head)]).log()))}
        if name == "ssm_dt.bias" and rows == heads:
            return {"dt_bias": weight.rearranged(order=by_head)}
        if name == "ssm_out.weight" and weight.row_length == values:
            regrouped = Regrouped(weight.stored, weight.format, self.key_heads, heads // self.key_heads)
            return {"out_proj.weight": weight if heads == self.key_heads else Weight(regrouped)}
        return {"norm.weight": weight} if name == "ssm_norm.weight" else None
