"""A language model's vision tower, which llama.cpp keeps in a second GGUF: finding it, and giving it stock's names."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ...errors import TriptychError, quoted
from ...weights.bundle import Bundle, open_bundles
from ...weights.quant.derived import Derived
from ...weights.sources import whole_name
from ...weights.weight import Weight
from . import gemma4_tower
from .decoder_names import minus_one

_PATCHES = "v.patch_embd.weight"
_SECOND_FRAME = "v.patch_embd.weight.1"
_NUMBER = re.compile(r"(?<=^v\.blk\.)\d+|(?<=^v\.deepstack\.)\d+")
_PRECISION = re.compile(r"(ud[-_.])?(i?q\d(_[a-z0-9]+)*|b?f(p)?(16|32))(?![a-z0-9])")


@dataclass(frozen=True)
class _Tower:
    mark: str  # the start of a key that this kind of tower has
    exit: tuple[str, int]  # a tensor, and its dimension that has the language model's width
    modules: Mapping[str, str]  # {n} stands for the block
    lacks: tuple[str, ...] = ()  # starts of keys that only its look-alikes have


def _blocks(stem: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"v.blk.{{n}}.{theirs}": f"{stem}.{{n}}.{ours}" for theirs, ours in modules.items()}


_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_QWEN3_MODULES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    **_blocks("visual.blocks", _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
    **{f"v.deepstack.{{n}}.{key}": f"visual.deepstack_merger_list.{{n}}.{x}" for key, x in _DEEPSTACK.items()},
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
# By the language model's architecture.
TOWERS = {
    "qwen2vl": _Tower(
        "v.blk.0.ffn_gate.",
        ("mm.2.weight", 0),
        {
            "v.patch_embd": "visual.patch_embed.proj",
            **_blocks("visual.blocks", _QWEN_BLOCK | {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}),
            "v.post_ln": "visual.merger.ln_q",
            "mm.0": "visual.merger.mlp.0",
            "mm.2": "visual.merger.mlp.2",
        },
    ),
    "qwen3vl": _Tower("v.deepstack.", ("mm.2.weight", 0), _QWEN3_MODULES),
    "qwen35": _Tower(_SECOND_FRAME, ("mm.2.weight", 0), _QWEN3_MODULES, ("v.deepstack.", "v.blk.0.ffn_gate.")),
    "gemma4": _Tower("v.position_embd.", ("mm.input_projection.weight", 0), {}, ("mm.soft_emb_norm.",)),
    "gemma3": _Tower(
        "mm.soft_emb_norm.",
        ("mm.input_projection.weight", -1),
        {
            "v.patch_embd": "vision_model.embeddings.patch_embedding",
            "v.position_embd": "vision_model.embeddings.position_embedding",
            **_blocks("vision_model.encoder.layers", _SIGLIP_BLOCK),
            "v.post_ln": "vision_model.post_layernorm",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
            "mm.input_projection": "multi_modal_projector.mm_input_projection",
        },
    ),
}


def is_tower(bundle: Bundle) -> bool:
    return _PATCHES in bundle.tensors and "token_embd.weight" not in bundle.tensors


def fits(tower: Bundle, architecture: str, width: int) -> bool:
    if architecture not in TOWERS or not is_tower(tower):
        return False
    kind = TOWERS[architecture]
    key, dimension = kind.exit
    shape = tower.tensors[key].shape if key in tower.tensors else ()
    has_mark, has_others = (any(name.startswith(start) for name in tower.tensors) for start in (kind.mark, kind.lacks))
    return len(shape) == 2 and shape[dimension] == width and has_mark and not has_others


def _name_words(name: str) -> frozenset[str]:
    """Those that tell which model a file is of."""
    name = _PRECISION.sub(" ", whole_name(name).lower())
    return frozenset(re.findall(r"[a-z]+|[0-9]+", name)) - {"gguf", "mmproj", "model"}


def _stated_name(bundle: Bundle) -> frozenset[str]:
    """The converter writes the model's name into both files, where renaming them leaves it."""
    name = bundle.metadata.get("general.name")
    return _name_words(name) if isinstance(name, str) else frozenset()


def _is_its_own(tower: Bundle, model: Bundle) -> bool:
    """Whether both state the same model, or the tower's file name says nothing that the model's does not."""
    stated = _stated_name(tower)
    if stated and stated == _stated_name(model):
        return True
    known = _name_words(model.path.name) | _stated_name(model)
    return _name_words(tower.path.name) <= known and (stated <= known or not _stated_name(model))


def _fitting_beside(model: Bundle, architecture: str, width: int) -> tuple[list[Bundle], list[str]]:
    fitting, notices = [], []
    for name in sorted(os.listdir(model.path.parent)):
        if "mmproj" in name.lower() and name.lower().endswith(".gguf"):
            try:
                (tower,) = open_bundles(model.path.with_name(name))
                tower.refuse_unfinished()
            except TriptychError as error:
                notices.append(f"A vision tower beside {model.label} cannot be used. {error}")
                continue
            if fits(tower, architecture, width):
                fitting.append(tower)
    return fitting, notices


def tower_beside(model: Bundle, architecture: str, width: int) -> tuple[Bundle | None, str, list[str]]:
    """The model's own mmproj file, or else what to do for one; and notices. The closest name wins, then the size."""
    fitting, notices = _fitting_beside(model, architecture, width)
    words = _name_words(model.path.name)
    if own := [tower for tower in fitting if _is_its_own(tower, model)]:
        return max(own, key=lambda one: (len(_name_words(one.path.name) & words), one.stamps[0].status[0])), "", notices
    if not fitting:
        return None, "Put its mmproj file beside it.", notices
    advice = (
        f"Put the model's own mmproj file beside it, or choose {fitting[0].label} as clip_name2 of Triptych Load CLIP: "
        "that one would fit, but is named for another model."
    )
    return None, advice, notices


def _joined(weights: Sequence[Weight], dimension: int, stacked: bool) -> Weight:
    join = torch.stack if stacked else torch.cat
    shape = join([torch.empty(weight.shape, device="meta") for weight in weights], dimension).shape
    return Weight(Derived.of([weight.format for weight in weights], shape, lambda *parts: join(parts, dimension)))


def _as_modules_hold_them(tower: Bundle, fused: bool) -> dict[str, Weight]:
    """Still under llama.cpp's names."""
    weights = _checked(tower)
    if _SECOND_FRAME in weights:  # ggml has no 3-D convolution, so each frame's kernel is a tensor of its own
        weights[_PATCHES] = _joined([weights[_PATCHES], weights.pop(_SECOND_FRAME)], 2, stacked=True)
    for key in [key for key in weights if ".attn_q." in key and fused]:
        parts = [weights.pop(key.replace(".attn_q.", f".attn_{x}.")) for x in "qkv"]
        weights[key.replace(".attn_q.", ".attn_qkv.")] = _joined(parts, 0, stacked=False)
    up, norm = weights["v.blk.0.ffn_up.weight"], weights["v.blk.0.ln1.weight"]
    if up.shape[-1] != norm.shape[-1]:  # early converters gave the two layers each other's names
        swapped = {"up": "down", "down": "up"}
        return {re.sub(r"(?<=ffn_)(up|down)", lambda x: swapped[x[0]], key): one for key, one in weights.items()}
    return weights


def _number(key: str) -> int:
    found = _NUMBER.search(key)
    return int(found[0]) if found else 0


def _has_no_place(tower: Bundle, key: object) -> TriptychError:
    return TriptychError(
        f"{tower.label} has a part for which ComfyUI's vision tower has no place ({quoted(key)}). "
        "Use another mmproj file."
    )


def _checked(tower: Bundle) -> dict[str, Weight]:
    weights = {key: tower.weight(key) for key in tower.tensors}
    for key, weight in weights.items():
        weight.check(tower.label, key)
    return weights


def tower_weights(tower: Bundle, architecture: str) -> dict[str, Weight]:
    if architecture == "gemma4":
        try:
            return gemma4_tower.stock_weights(_checked(tower))
        except (KeyError, RuntimeError) as error:
            raise _has_no_place(tower, error.args[0]) from error
    modules = TOWERS[architecture].modules
    try:
        held = _as_modules_hold_them(tower, fused="v.blk.{n}.attn_qkv" in modules)
    except (KeyError, IndexError, RuntimeError) as error:
        raise TriptychError(f"{tower.label} is not a complete vision tower. Use another mmproj file.") from error
    # A DeepStack merger is numbered by the block that it follows, and in stock by its place among the mergers.
    taps = sorted({_number(key) for key in held if key.startswith("v.deepstack.")})
    weights = {}
    for key, weight in held.items():
        module, _, leaf = _NUMBER.sub("{n}", key).rpartition(".")
        if module not in modules:
            raise _has_no_place(tower, key)
        n = _number(key)
        stem = modules[module].format(n=taps.index(n) if module.startswith("v.deepstack.") else n)
        name = f"{stem}_weight" if module == "mm.input_projection" else f"{stem}.{leaf}"
        weights[name] = minus_one(weight) if module == "mm.soft_emb_norm" else weight
    return weights
