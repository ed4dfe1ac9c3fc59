"""The kinds of LoRA, each as the change that it makes to one weight. They give the numbers of ComfyUI's loader."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import torch

Shape = tuple[int, ...]
Floats = Mapping[str, torch.Tensor]


def _product_shape(left: Any, right: Any, core: Any = None) -> Shape:
    """Return the shape of `_product`, or raise ValueError if the factors do not go together."""
    rows, rank = left.shape[0], prod(left.shape[1:])
    if core is not None and (core.shape[0], prod(core.shape[1:])) == (rows, right.shape[0]):
        return rank, prod(right.shape[1:])
    if core is not None or not rank or rank != right.shape[0]:
        raise ValueError("the ranks of its factors differ")
    return rows, prod(right.shape[1:])


def _product(left: torch.Tensor, right: torch.Tensor, core: torch.Tensor | None = None) -> torch.Tensor:
    """Multiply two factors. With the core of a Tucker decomposition, the left one is stored transposed."""
    if core is None:
        return left.flatten(1) @ right.flatten(1)
    return left.T @ core.flatten(1) @ right.flatten(1)


@dataclass(frozen=True)
class Update:
    """One layer of a LoRA. `fits` and `rank` need only the tensors' shapes."""

    tensors: Mapping[str, Any]  # by role
    scale: float = 1.0  # alpha over the rank

    marks: ClassVar[tuple[str, ...]]  # any of these roles shows the kind
    zero_if_one_is: ClassVar[tuple[str, ...]]  # an untrained layer has zeros in one of these roles
    scale_without_alpha: ClassVar[float] = 1.0

    @property
    def rank(self) -> int | None:
        """What alpha is divided by, or None if alpha is not used."""
        return None

    def fits(self, shape: Shape) -> bool:
        """Return whether it is for a weight of this shape. It raises KeyError or ValueError if it is damaged."""
        raise NotImplementedError

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        """Return what is added to the weight, before the scale and the strength."""
        raise NotImplementedError

    def factor(self, strength: float) -> float:
        return strength * self.scale

    @property
    def is_empty(self) -> bool:
        if self.is_decomposed:
            return False
        return any(not self.tensors[role].float().any() for role in self.zero_if_one_is if role in self.tensors)

    @property
    def is_decomposed(self) -> bool:
        """Whether it is a DoRA, which also sets the lengths of the weight's rows or columns."""
        return "dora_scale" in self.tensors or "magnitude" in self.tensors

    def apply(self, weight: torch.Tensor, strength: float) -> torch.Tensor:
        """Return the changed float32 weight, which may be written to."""
        t = {role: tensor.to(weight.device, torch.float32) for role, tensor in self.tensors.items()}
        change = self.change(t, weight, strength)
        if not self.is_decomposed:
            return weight.add_(change * self.factor(strength))
        moved, eps = weight + change * self.scale, torch.finfo(torch.float32).eps
        if "magnitude" in t:  # PEFT's
            moved *= t["magnitude"].view(-1, 1) / moved.norm(dim=1, keepdim=True)
        elif len(t["dora_scale"]) == len(weight):  # ComfyUI takes the rows' lengths from before the change
            moved *= t["dora_scale"] / (weight.norm(dim=1, keepdim=True) + eps)
        else:
            moved *= t["dora_scale"] / (moved.norm(dim=0, keepdim=True) + eps)
        return moved if strength == 1 else weight.add_(moved.sub_(weight).mul_(strength))

    def of_rows(self, rows: torch.Tensor) -> "Update | None":
        """Return the update of these rows alone, or None if it needs the whole weight."""
        return None


class LowRank(Update):
    """The ordinary LoRA, and LoCon."""

    marks = ("up", "down")
    zero_if_one_is = ("up", "down", "mid")

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0]

    def fits(self, shape: Shape) -> bool:
        t = self.tensors
        if "mid" in t:
            _product_shape(t["mid"], t["down"])
        return _product_shape(t["up"], t["down"]) == shape

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        return _product(t["up"], _product(t["mid"], t["down"]) if "mid" in t else t["down"])

    def of_rows(self, rows: torch.Tensor) -> Update | None:
        return None if self.is_decomposed else LowRank({**self.tensors, "up": self.tensors["up"][rows]}, self.scale)


class TableLowRank(Update):
    """PEFT's LoRA on an embedding table, whose factors are transposed."""

    marks = zero_if_one_is = ("lora_embedding_A", "lora_embedding_B")

    @property
    def rank(self) -> int:
        return self.tensors["lora_embedding_A"].shape[0]

    def fits(self, shape: Shape) -> bool:
        return _product_shape(self.tensors["lora_embedding_B"], self.tensors["lora_embedding_A"]) == shape[::-1]

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        return _product(t["lora_embedding_B"], t["lora_embedding_A"]).T


class Hadamard(Update):
    """LoHa: two low-rank matrices, multiplied element by element."""

    marks = zero_if_one_is = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")

    @property
    def rank(self) -> int:
        return self.tensors["hada_w1_b"].shape[0]

    @staticmethod
    def _factors(t: Mapping[str, Any], n: int) -> tuple[Any, Any, Any]:
        return t[f"hada_w{n}_a"], t[f"hada_w{n}_b"], t.get(f"hada_t{n}")

    def fits(self, shape: Shape) -> bool:
        return {_product_shape(*self._factors(self.tensors, n)) for n in (1, 2)} == {shape}

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        return _product(*self._factors(t, 1)) * _product(*self._factors(t, 2))


class Kronecker(Update):
    """LoKr: the Kronecker product of two small matrices, each of which is whole or of low rank."""

    marks = zero_if_one_is = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")

    @property
    def rank(self) -> int | None:
        return next((self.tensors[f"lokr_w{n}_b"].shape[0] for n in (2, 1) if f"lokr_w{n}" not in self.tensors), None)

    @staticmethod
    def _factors(t: Mapping[str, Any], n: int) -> tuple[Any, Any, Any]:
        return t[f"lokr_w{n}_a"], t[f"lokr_w{n}_b"], t.get(f"lokr_t{n}")

    def fits(self, shape: Shape) -> bool:
        t = self.tensors
        a, b = (t[f"lokr_w{n}"].shape if f"lokr_w{n}" in t else _product_shape(*self._factors(t, n)) for n in (1, 2))
        return (a[0] * b[0], prod(a[1:]) * prod(b[1:])) == shape

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        a, b = (t[f"lokr_w{n}"].flatten(1) if f"lokr_w{n}" in t else _product(*self._factors(t, n)) for n in (1, 2))
        return torch.kron(a.contiguous(), b.contiguous())


class Generalised(Update):
    """GLoRA: a low-rank matrix, plus the weight times another. Old files have each pair of factors swapped."""

    marks = ("a1", "a2", "b1", "b2")
    zero_if_one_is = ()

    def _pair(self, t: Mapping[str, Any], letter: str) -> tuple[Any, Any]:
        rows, columns = self.tensors["a1"].shape[:2]
        first, second = t[f"{letter}1"], t[f"{letter}2"]
        return (second, first) if rows <= columns else (first, second)

    @property
    def rank(self) -> int:
        return self._pair(self.tensors, "a")[1].shape[0]

    def fits(self, shape: Shape) -> bool:
        a, b = (_product_shape(*self._pair(self.tensors, letter)) for letter in "ab")
        return b == shape and a == (b[1], b[1])

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        left, right = self._pair(t, "a")
        return _product(_product(weight, left), right) + _product(*self._pair(t, "b"))


class Orthogonal(Update):
    """OFT rotates blocks of rows. BOFT does so several times, with rows ever further apart. Alpha limits the angle."""

    marks = ("oft_blocks",)
    zero_if_one_is = ()
    scale_without_alpha = 0.0

    @property
    def rank(self) -> int:
        return 1

    def fits(self, shape: Shape) -> bool:
        *stages, count, size, same = self.tensors["oft_blocks"].shape
        if size != same or len(stages) > 1 or (stages and (size % 2 or count % 2 ** (stages[0] - 1))):
            raise ValueError("its blocks have an impossible shape")
        return count * size == shape[0]

    def factor(self, strength: float) -> float:
        return strength  # as in ComfyUI, where the strength thus counts twice

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        skew = t["oft_blocks"] - t["oft_blocks"].mT
        if 0 < self.scale < (length := float(skew.norm()) + 1e-8):
            skew = skew * self.scale / length
        eye = torch.eye(size := skew.shape[-1], dtype=torch.float32, device=weight.device)
        turns = ((eye + skew) @ torch.linalg.inv(eye - skew) - eye) * strength  # Cayley's rotations, less the identity
        if turns.ndim == 3:
            return (turns.mT @ weight.reshape(len(turns), size, -1)).view_as(weight)
        turned = weight.reshape(len(weight), -1).clone()
        for stage, turn in enumerate(turns):
            rows = torch.arange(len(weight), device=weight.device).view(-1, 2, size // 2 << stage).mT.reshape(-1, size)
            turned[rows] += turn @ turned[rows]
        return turned.view_as(weight) * t.get("rescale", 1.0) - weight


class Difference(Update):
    """The whole difference from the base model, as extracted LoRAs have it for norms and biases."""

    marks = zero_if_one_is = ("diff",)

    def fits(self, shape: Shape) -> bool:
        return tuple(self.tensors["diff"].shape) == shape

    def change(self, t: Floats, weight: torch.Tensor, strength: float) -> torch.Tensor:
        return t["diff"]

    def of_rows(self, rows: torch.Tensor) -> Update:
        return Difference({"diff": self.tensors["diff"][rows]})


class Replacement(Update):
    """A new weight. As in ComfyUI, the strength does not weaken it."""

    marks = ("set_weight",)
    zero_if_one_is = ()

    def fits(self, shape: Shape) -> bool:
        return tuple(self.tensors["set_weight"].shape) == shape

    def apply(self, weight: torch.Tensor, strength: float) -> torch.Tensor:
        return weight.copy_(self.tensors["set_weight"])


# Where a layer has the tensors of several, the first of these counts, as in ComfyUI.
KINDS = (Replacement, Difference, Orthogonal, Generalised, Kronecker, Hadamard, LowRank, TableLowRank)
