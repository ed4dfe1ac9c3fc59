"""ComfyUI's `cond_stage_model`: meta parameters under the host's names, from which it derives its LoRA keys.

The parameters hold nothing, so code that we did not foresee raises instead of using unpatched weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from comfy.sdxl_clip import SDXLClipModel, SDXLRefinerClipModel

from ...conditioning.bound import BoundEncoder, Pairs
from ...conditioning.pipeline import Overrides, Pipeline, TokenDict
from ...conditioning.weighting import EncoderOutput, encode_prompts
from ...engine.linear import Weights
from ...engine.runtime import Runtime
from ...engine.stats import note_result
from ...errors import TriptychError
from ...notices import gathering, notify
from ..clip.lazy import LazyTensor, TensorSource
from ..clip.patches import patches_for
from ..clip.protocols import PatchLists
from ..runtime import host_runtime
from ..ui.messages import show_on_node

ENCODE = "encode_token_weights"


def unsupported(what: str) -> TriptychError:
    return TriptychError(f"Triptych's CLIP cannot do {what}. Use ComfyUI's own loader for this workflow.")


@dataclass
class Binding:
    """The state of the clone that was bound last. It holds no patcher, or ComfyUI would see a leak."""

    patches: PatchLists = field(default_factory=dict)
    hooks: PatchLists = field(default_factory=dict)
    device: torch.device | None = None  # set when a node moved the CLIP
    notices: tuple[str, ...] = ()  # about its LoRAs

    def runtime(self, *encoders: BoundEncoder) -> Runtime:
        found = {m.slot.key: patches_for(f"{m.slot.module}.transformer.", self.patches, self.hooks) for m in encoders}
        return host_runtime(self.device, {key: patches for key, patches in found.items() if patches})


class _Level(torch.nn.Module):
    def __getitem__(self, index: int) -> torch.nn.Module:
        return self.get_submodule(str(index))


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


class Child(_Options):
    """One encoder. Packs call it directly, or replace its encode_token_weights."""

    def __init__(self, bound: BoundEncoder, binding: Binding, options: dict[str, Any]) -> None:
        super().__init__()
        self.bound, self.binding, self.options = bound, binding, options
        encoder, slot = bound.encoder, bound.slot
        self.num_layers = encoder.architecture.depth
        ids = {"start": slot.start, "end": slot.end, "pad": slot.pad}
        self.special_tokens = {name: token for name, token in ids.items() if token is not None}
        storage = encoder.resolve(host_runtime(), slot.storage)[1].storage
        for name, weight in encoder.checkpoint.weights.items():
            plain = weight.format.plain_dtype
            empty = torch.empty(weight.shape, dtype=(storage or plain) if plain else torch.float32, device="meta")
            *path, leaf = f"transformer.{name}".split(".")
            level: Any = self
            for step in path:
                if step not in level._modules:
                    level.add_module(step, _Level())
                level = level._modules[step]
            level.register_parameter(leaf, torch.nn.Parameter(empty, requires_grad=False))

    def encode_token_weights(self, chunks: Sequence[Pairs]) -> tuple[Any, ...]:
        bound, target = self.bound, management.intermediate_device()
        spec = bound.spec(self.layer_of(bound), self.options.get("projected_pooled"), rows=True)
        (output,), _ = encode_prompts(bound, [chunks], spec, "comfy", self.binding.runtime(bound))
        hidden, pooled, mask = (
            None if t is None else t.to(target) for t in (output.hidden, output.pooled, output.mask)
        )
        return (hidden, pooled, {"attention_mask": mask}) if bound.slot.mask_output else (hidden, pooled)

    def lazy_weights(self, binding: Binding) -> dict[str, torch.Tensor]:
        """Return the weights under ComfyUI's keys, with the binding's patches."""
        bound = self.bound
        runtime, checkpoint = binding.runtime(bound), bound.encoder.checkpoint
        if bound.encoder.steering:
            raise unsupported("merging or saving with a slider, which is not part of the weights")
        numerics = bound.encoder.resolve(runtime, bound.slot.storage)[1]

        def read(name: str) -> torch.Tensor:
            with checkpoint.bundle.files() as files:
                patches = runtime.patches.get(bound.slot.key)
                return Weights(checkpoint.weight_set, files, numerics, patches).tensor(name)

        return {
            f"{bound.slot.module}.{name}": LazyTensor.of(
                meta.shape, meta.dtype, TensorSource(partial(read, name.removeprefix("transformer.")))
            )
            for name, meta in self.named_parameters()
        }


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

    def encode_token_weights(self, tokens: TokenDict) -> tuple[Any, ...]:
        replaced = {c.bound.slot.key: partial(_replaced, c) for c in self.encoders() if ENCODE in vars(c)}
        layers = {key: self.layer_of(bound) for key, bound in self.pipeline.encoders.items()}
        overrides = Overrides(layers, self.options.get("projected_pooled"), replaced)
        out = self.pipeline.encode_tokens(tokens, self.binding.runtime(*self.pipeline.encoders.values()), overrides)
        with gathering() as about_loras:
            notify(*self.binding.notices)
        note_result(out.usage, [*out.notices, *about_loras])
        show_on_node([*out.notices, *about_loras])
        target = management.intermediate_device()
        pooled = None if out.pooled is None else out.pooled.to(target)
        return out.cond.to(target), pooled, {name: tensor.to(target) for name, tensor in out.extras.items()}


# ComfyUI_ADV_CLIP_emb tells SDXL by these classes, and otherwise silently encodes CLIP-L alone.
class TriptychSDXL(TriptychEncoders, SDXLClipModel):
    pass


class TriptychSDXLRefiner(TriptychEncoders, SDXLRefinerClipModel):
    pass


def skeleton_for(pipeline: Pipeline) -> TriptychEncoders:
    classes = {"sdxl": TriptychSDXL, "sdxl_refiner": TriptychSDXLRefiner}
    return classes.get(pipeline.recipe.name, TriptychEncoders)(pipeline)
