"""Stock's `custom_operations` for a skeleton: its own layers, built with no memory for their weights."""

from typing import Any

import comfy.ops
import torch

from ...clip.lazy import LazyTensor


def plain_loading(module: Any, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    """Load as torch does. With dynamic VRAM, a layer that keeps stock's method has no parameter to load into."""
    given = state.get(f"{prefix}weight")
    if isinstance(given, LazyTensor) and hasattr(given.source, "fitted"):
        state[f"{prefix}weight"] = given.source.fitted(module.weight.shape)
    torch.nn.Module._load_from_state_dict(module, state, prefix, *args, **kwargs)


class MetaOperations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        _load_from_state_dict = plain_loading

        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, *args: Any, **kwargs: Any
        ) -> None:
            super().__init__(in_features, out_features, bias, "meta", *args, **kwargs)

    class Embedding(comfy.ops.manual_cast.Embedding):
        _load_from_state_dict = plain_loading

        def __init__(self, *args: Any, device: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, device="meta", **kwargs)


class _HeldOnlyByStock(torch.nn.Module):
    """In the place of a layer that we cannot stream. It takes the file's tensors as parameters, and never runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        own = {key: tensor for key, tensor in state.items() if key.startswith(prefix) and type(tensor) is LazyTensor}
        self._parameters.update({key.removeprefix(prefix): tensor for key, tensor in own.items()})


class AnyOperations:
    """MetaOperations, and a stand-in for any layer that they lack, such as MoEExperts."""

    def __init__(self) -> None:
        self.unstreamed: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if hasattr(MetaOperations, name) or not name[0].isupper():
            return getattr(MetaOperations, name)
        self.unstreamed.append(name)
        return _HeldOnlyByStock
