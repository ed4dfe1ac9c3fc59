"""ComfyUI's `cond_stage_model` for our own encoders. It passes for stock's class, and has lazy parameters under
stock's names, from which ComfyUI derives its LoRA keys."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import comfy.model_management as management
import torch
import torch.nn.functional as F

from ...conditioning.bound import BoundEncoder, Pairs
from ...conditioning.pipeline import Overrides, Pipeline, TokenDict
from ...conditioning.weighting import EncoderOutput, encode_prompts
from ...engine.stats import note_result
from ...notices import gathering, notify
from ..clip.patches import HostPatches
from ..ui.messages import show_on_node
from .stock_classes import passing_for_stock
from .weights import Binding, parameters_of, unsupported

ENCODE = "encode_token_weights"


class _Level(torch.nn.Module):
    get_input_embeddings: Callable[[], torch.nn.Module]

    def __getitem__(self, index: int) -> torch.nn.Module:
        return self.get_submodule(str(index))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise unsupported("running one of its layers alone")


class _Table(torch.nn.Module):
    """The token embeddings, in which packs look up tokens."""

    weight: torch.Tensor

    def forward(self, ids: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
        return F.embedding(ids.cpu(), self.weight).to(ids.device, out_dtype)


class _Options(torch.nn.Module):
    options: dict[str, Any]

    def set_clip_options(self, options: dict[str, Any]) -> None:
        if not isinstance(options.get("layer"), (int, type(None))):
            raise unsupported("a list of layers")
        # In stock, any later call takes an encoder that is too shallow for the layer back to its usual one.
        self.options.update(options, revised="layer" not in options)

    def layer_of(self, bound: BoundEncoder) -> int | None:
        layer = self.options.get("layer")
        too_deep = layer is not None and abs(layer) > bound.encoder.architecture.depth
        return None if too_deep and self.options["revised"] else layer

    def reset_clip_options(self) -> None:
        self.options.clear()

    def load_sd(self, *args: Any) -> None:
        raise unsupported("loading other weights into it")

    def generate(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("text generation")


class Child(_Options):
    """One encoder. Packs call it directly, or replace its encode_token_weights."""

    def __init__(self, bound: BoundEncoder, binding: Binding, options: dict[str, Any]) -> None:
        super().__init__()
        self.bound, self.binding, self.options = bound, binding, options
        encoder, slot = bound.encoder, bound.slot
        self.num_layers = encoder.architecture.depth
        ids = {"start": slot.start, "end": slot.end, "pad": slot.pad}
        self.special_tokens = {name: token for name, token in ids.items() if token is not None}
        table, self.transformer = _Table(), _Level()
        self.transformer.get_input_embeddings = lambda: table
        for name, parameter in parameters_of(bound, binding).items():
            *path, leaf = name.split(".")
            level: Any = self.transformer
            for count, step in enumerate(path, 1):
                if step not in level._modules:
                    is_table = count == len(path) and name == encoder.architecture.embeddings
                    level.add_module(step, table if is_table else _Level())
                level = level._modules[step]
            level._parameters[leaf] = parameter

    def encode_token_weights(self, chunks: Sequence[Pairs]) -> tuple[Any, ...]:
        bound, target = self.bound, management.intermediate_device()
        spec = bound.spec(self.layer_of(bound), self.options.get("projected_pooled"), rows=True)
        (output,), _ = encode_prompts(bound, [chunks], spec, "comfy", self.binding.runtime(bound))
        hidden, pooled, mask = (
            None if t is None else t.to(target) for t in (output.hidden, output.pooled, output.mask)
        )
        return (hidden, pooled, {"attention_mask": mask}) if bound.slot.mask_output else (hidden, pooled)


def _replaced(child: Child, chunks: Sequence[Pairs]) -> EncoderOutput:
    hidden, pooled, *rest = getattr(child, ENCODE)(chunks)
    mask = rest[0].get("attention_mask") if rest else None
    hidden, pooled, mask = (None if tensor is None else tensor.cpu() for tensor in (hidden, pooled, mask))
    return EncoderOutput(hidden, pooled, mask)


class TriptychEncoders(_Options):
    def __init__(self, pipeline: Pipeline) -> None:
        torch.nn.Module.__init__(self)  # never a stock class's, which would allocate its weights
        self.pipeline, self.binding, self.options = pipeline, Binding(), {}
        self.loaded_for = management.text_encoder_device()
        for slot in pipeline.recipe.slots:
            bound = pipeline.encoders.get(slot.key)
            setattr(self, slot.module, bound and Child(bound, self.binding, self.options))
        if len(pipeline.recipe.slots) == 1:
            self.clip_name, self.clip = slot.key, slot.module
        self.dtypes = {parameter.dtype for parameter in self.parameters()}

    def encoders(self) -> list[Child]:
        return [child for child in self.children() if isinstance(child, Child)]

    @cached_property
    def _state(self) -> dict[str, Any]:
        return torch.nn.Module.state_dict(self)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Walk the parameters only once. A merge asks for all of them again for each weight that it adds."""
        return torch.nn.Module.state_dict(self, *args, **kwargs) if args or kwargs else dict(self._state)

    def encode_token_weights(self, tokens: TokenDict) -> tuple[Any, ...]:
        replaced = {c.bound.slot.key: partial(_replaced, c) for c in self.encoders() if ENCODE in vars(c)}
        layers = {key: self.layer_of(bound) for key, bound in self.pipeline.encoders.items()}
        overrides = Overrides(layers, self.options.get("projected_pooled"), replaced)
        runtime = self.binding.runtime(*self.pipeline.encoders.values())
        out = self.pipeline.encode_tokens(tokens, runtime, overrides)
        with gathering() as about_loras:
            notify(*self.binding.notices)
            for key, patches in runtime.patches.items():
                if isinstance(patches, HostPatches) and patches.digest is None:
                    notify(f"{self.pipeline.encoders[key].encoder.name} is not cached: {patches.why_no_digest}.")
        note_result(out.usage, [*out.notices, *about_loras])
        show_on_node([*out.notices, *about_loras])
        target = management.intermediate_device()
        pooled = None if out.pooled is None else out.pooled.to(target)
        return out.cond.to(target), pooled, {name: tensor.to(target) for name, tensor in out.extras.items()}


def skeleton_for(pipeline: Pipeline) -> TriptychEncoders:
    return passing_for_stock(TriptychEncoders, pipeline.recipe.name)(pipeline)
