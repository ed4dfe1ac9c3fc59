"""One recipe per target: what ComfyUI 0.33.0 computes for that model. docs/targets.md has them as a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .known_models import KNOWN, Measured


@dataclass(frozen=True)
class Crop:
    """Where the user's turn lies in a chat template's token ids."""

    marker: tuple[int, ...]  # the turn starts at the last id of this run...
    occurrence: int  # ...counted from 1; -1 is the last...
    then: tuple[int, ...]  # ...or after these ids, where they follow it
    stop: int | None = None  # the turn ends with this id


@dataclass(frozen=True)
class Slot:
    key: str  # in ComfyUI's token dict
    module: str  # ComfyUI's name for the encoder, on which LoRAs and tokenizer options rely
    part: str
    model: str | None  # a known model; None takes any
    # Tokens
    start: int | None = None
    end: int | None = None
    pad: int = 0
    chunk: int | None = None  # rows per chunk; a CLIP's own number of positions takes its place
    fill_chunks: bool = False
    first_chunk_only: bool = False
    min_length: int = 1
    weights: bool = True  # whether (word:1.2) is syntax
    embeddings: bool = True  # whether embedding:name is
    applies_weights: bool = True  # or only takes their syntax out of the text
    template: str | None = None
    own_turns: tuple[str, ...] = ()  # a prompt that starts with one of these gets no template
    limit: int | None = None  # the most rows; a longer prompt is cut, and an omitted encoder has this many zero rows
    chunks: int | None = None  # a CLIP's fixed number of chunks
    windows: bool = False  # whether those are made as sd-scripts makes them
    # Control tokens count in plain text, the mask hides only padding, and a cut takes a template's end first.
    transformers_rules: bool = False
    keeps_template_end: bool = False  # whether a cut spares it even so
    cleaning: str | None = None  # ftfy, or wan: also HTML entities and white space
    pad_text: str | None = None  # text that the tokenizer reads as the pad id
    # Forward pass
    layer: int | None = None  # None: the last block, with the final norm
    norm: bool = True  # whether any other layer gets the final norm
    joined_layers: tuple[int, ...] = ()  # in place of `layer`: the outputs after so many blocks, joined by channel
    masked: bool = False
    pooled: str | None = None  # plain, projected, or optional: plain, and zeros where the file cannot give it
    projection_is_optional: bool = False  # whether a file without one gives the plain vector
    rope_scaling: bool = False  # ComfyUI applies none, whatever the model's config says
    storage: str = "file"  # see model_management.negotiate
    # Output
    zero_padding: bool = False
    empty_has_end: bool = True  # whether the baseline for weights holds the end token
    crop: Crop | None = None
    crops_prefix: bool = False
    crop_rows: int | None = None  # a fixed number to crop, in place of `crop`
    zero_filled: bool = False  # whether zero rows are added, up to `limit`
    open_pads: int = 0  # how many rows of padding the returned mask shows
    mask_output: str | None = None  # always, or if_padded
    every_layer: str | None = None  # the extra that takes all blocks' outputs
    saves_vocabulary: bool = False  # whether ComfyUI writes it into a saved CLIP

    @property
    def width(self) -> int:
        return KNOWN[self.model].width if self.model else 0

    @property
    def states(self) -> int:
        """How many hidden states lie side by side in a row of the output."""
        return len(self.joined_layers) or 1

    def admits(self, architecture: Measured) -> bool:
        return self.model is None or KNOWN[self.model].admits(architecture)


@dataclass(frozen=True)
class Recipe:
    name: str
    slots: tuple[Slot, ...]  # their pooled vectors are joined in this order
    cond: tuple[tuple[str, ...], ...]  # keys in a group are joined by channel, and groups by row
    optional: bool = False  # whether the model runs with any encoder left out
    idle: tuple[Slot, ...] = ()  # never encoded, but stock's nodes expect their tokens
    advised_rows: int | None = None
    passed_on: str | None = None  # the key of an idle slot whose ids and weights are extras
    alternatives: tuple["Recipe", ...] = ()  # the same target on other encoders
    syntax: str = "comfy"  # unless the caller names one

    def fitting(self, architectures: Sequence[Measured]) -> "Recipe | None":
        """This recipe or an alternative, whichever has a slot for each of these encoders."""
        for recipe in (self, *self.alternatives):
            if all(any(slot.admits(architecture) for slot in recipe.slots) for architecture in architectures):
                return recipe
        return None

    def needs_rows(self, slot: Slot) -> bool:
        return slot.every_layer is not None or any(slot.key in group for group in self.cond)


# The instructions that these models were trained with, by their makers.
HUNYUAN_VIDEO_TEMPLATE = (
    "<|start_header_id|>system<|end_header_id|>\n\nDescribe the video by detailing the following aspects: "
    "1. The main content and theme of the video."
    "2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects."
    "3. Actions, events, behaviors temporal relationships, physical movement changes of the objects."
    "4. background environment, light, style and atmosphere."
    "5. camera angles, movements, and transitions used in the video:<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
)
QWEN_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QWEN_IMAGE_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n" + QWEN_TURN
)

_L = Slot("l", "clip_l", "clip_l", "CLIP-L", 49406, 49407, 49407, chunk=77, fill_chunks=True, storage="base")
_POOLED_L = replace(_L, pooled="plain")
_XL_L = replace(_L, layer=-2, norm=False)
_G = replace(_XL_L, key="g", module="clip_g", part="clip_g", model="CLIP-G", pad=0, pooled="projected")
_T5 = Slot("t5xxl", "t5xxl", "t5", "T5-XXL", end=1)
_JOINT_T5 = replace(_T5, storage="narrower")
_MASKED_T5 = replace(_T5, masked=True, mask_output="always")
_UMT5 = Slot("umt5xxl", "umt5xxl", "t5", "UMT5-XXL", end=1, embeddings=False, masked=True, zero_padding=True)
_LLAMA = Slot("llama", "llama", "llm", "Llama-3.1-8B", 128000, pad=128009, norm=False, masked=True, storage="narrower")
_HUNYUAN_LLAMA = replace(
    _LLAMA,
    model="LLaVA-Llama-3",
    pad=128258,
    template=HUNYUAN_VIDEO_TEMPLATE,
    layer=-3,
    crop=Crop((128006, 882, 128007), -1, (271,), stop=128009),
    crops_prefix=True,
    mask_output="if_padded",
)
_QWEN = Slot("qwen3_4b", "qwen3_4b", "llm", "Qwen3-4B", pad=151643, weights=False, norm=False, masked=True)
_QWEN_VL = replace(
    _QWEN,
    key="qwen25_7b",
    module="qwen25_7b",
    model="Qwen2.5-VL-7B",
    embeddings=False,
    template=QWEN_IMAGE_TEMPLATE,
    own_turns=("<|im_start|>", "<|start_header_id|>"),
    crop=Crop((151644,), 2, (872, 198)),
    crops_prefix=True,
    mask_output="if_padded",
)
_KLEIN = replace(
    _QWEN,
    template=QWEN_TURN + "<think>\n\n</think>\n\n",
    min_length=512,
    joined_layers=(9, 18, 27),
    mask_output="always",
)
_ANIMA = replace(_QWEN, weights=True, applies_weights=False, mask_output="always")
_KREA = replace(_QWEN_VL, embeddings=True, own_turns=("<|im_start|>",), joined_layers=tuple(range(2, 36, 3)))


def _on(slot: Slot, model: str, name: str) -> Slot:
    """The slot for another model, which ComfyUI calls `name`."""
    return replace(slot, model=model, key=name, module=name)


def _alone(name: str, slot: Slot, **more: Any) -> Recipe:
    return Recipe(name, (slot,), ((slot.key,),), **more)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        _alone("sd15", replace(_L, pooled="optional")),
        Recipe("sdxl", (_XL_L, _G), (("l", "g"),)),
        _alone("sdxl_refiner", _G, idle=(_L,)),
        Recipe(
            "sd3",
            (replace(_XL_L, pooled="plain"), _G, replace(_JOINT_T5, min_length=77)),
            (("l", "g"), ("t5xxl",)),
            optional=True,
            advised_rows=400,
        ),
        Recipe("flux", (_POOLED_L, replace(_JOINT_T5, min_length=256)), (("t5xxl",),)),
        _alone("chroma", replace(_T5, empty_has_end=False)),
        _alone("pixart", replace(_T5, empty_has_end=False)),
        _alone("mochi", replace(_MASKED_T5, min_length=256)),
        _alone("ltxv", replace(_MASKED_T5, min_length=128)),
        _alone("wan", replace(_UMT5, min_length=512, saves_vocabulary=True)),
        Recipe("hunyuan_video", (_POOLED_L, _HUNYUAN_LLAMA), (("llama",),)),
        Recipe(
            "hidream",
            (
                replace(_L, pooled="projected"),
                _G,
                replace(_JOINT_T5, min_length=128, chunk=128, first_chunk_only=True, masked=True),
                replace(_LLAMA, min_length=128, every_layer="conditioning_llama3"),
            ),
            (("t5xxl",),),
            optional=True,
        ),
        _alone("qwen_image", _QWEN_VL),
        _alone("z_image", replace(_QWEN, template=QWEN_TURN, layer=-2, mask_output="always")),
        _alone("flux2_klein", _KLEIN, alternatives=(_alone("flux2_klein", _on(_KLEIN, "Qwen3-8B", "qwen3_8b")),)),
        _alone("anima", _on(_ANIMA, "Qwen3-0.6B", "qwen3_06b"), idle=(_T5,), passed_on="t5xxl"),
        _alone("krea2", _on(_KREA, "Qwen3-VL-4B", "qwen3vl_4b")),
    )
}
TARGETS = (*RECIPES, "raw")
PARTS = ("clip_l", "clip_g", "t5", "llm")
PART_CHOICES = (*PARTS, *(f"{part}:{number}" for part in PARTS for number in (1, 2, 3)))  # among several of a part


def raw_recipe(architecture: Measured) -> Recipe:
    """One encoder's own hidden states, unpadded. Its start, end and pad ids come from its vocabulary."""
    like = {"clip_l": _L, "clip_g": _G, "t5": _T5, "llm": _LLAMA}[architecture.part]
    slot = Slot(like.key, like.module, like.part, None, rope_scaling=True, crops_prefix=True, mask_output="always")
    pooled = "plain" if architecture.part in ("clip_l", "clip_g") else None
    return _alone("raw", replace(slot, norm=False, pooled=pooled))


def targets_for(*architectures: Measured) -> list[str]:
    """The targets that have a slot for each of these encoders."""
    fitting = [recipe.name for recipe in RECIPES.values() if recipe.fitting(architectures)]
    return [*fitting, "raw"] if len(architectures) == 1 else fitting
