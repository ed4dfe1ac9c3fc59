"""Which of a LoRA's keys belong to which weight of an encoder, under the names of any trainer. No tensor is read."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .lora_kinds import KINDS, Shape, Update

# What says which of a model's encoders a key is for. A lone model's keys may have none; transformer is the denoiser.
_OWNER = re.compile(
    r"lora_(prior_)?te\d?_|(text_encoder(_\d)?|te\d?|base_model\.model)\.|text_encoders\.(\w+\.transformer\.)?"
    r"|(clip_[lgh]|t5xxl)\.transformer\.|(?!transformer\.)"
)
_ENDINGS = {
    "up": r"[._]lora(?:_linear_layer)?[._](?:up|B)(?:\.default)?(?:\.weight)?",
    "down": r"[._]lora(?:_linear_layer)?[._](?:down|A)(?:\.default)?(?:\.weight)?",
    "mid": r"\.lora_mid\.weight",
    "magnitude": r"\.lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "glora": r"\.[ab][12]\.weight",
    "named": r"\.(?:alpha|dora_scale|set_weight|reshape_weight|oft_blocks|rescale|lora_embedding_[AB]"
    r"|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))",
}
_ENDING = re.compile("(?:" + "|".join(f"(?P<{role}>{pattern})" for role, pattern in _ENDINGS.items()) + ")$")
# The classes that wrap a text model differ between programs and versions.
_WRAPPERS = re.compile(r"^(?:text_model_|language_model_|base_model_|model_|transformer_)+")
_ALIASES = {"encoder_embed_tokens": "shared"}
# Parts of the whole model that an encoder's file may lack, since encoding does without them.
_NEVER_RUN = ("lm_head", "text_projection", "logit_scale", "decoder_", "visual_", "vision_", "multi_modal_")


def _plain(module: str) -> str:
    plain = _WRAPPERS.sub("", module.replace(".", "_"))
    return _ALIASES.get(plain, plain)


@dataclass
class Layer:
    """The keys of a LoRA that change one weight or bias."""

    owner: str
    module: str
    leaf: str  # weight or bias
    keys: dict[str, str] = field(default_factory=dict)  # by role

    @property
    def plain_name(self) -> str:
        return f"{_plain(self.module)}.{self.leaf}"

    @property
    def is_never_run(self) -> bool:
        return self.plain_name.startswith(_NEVER_RUN)

    @property
    def kind(self) -> type[Update] | None:
        return next((kind for kind in KINDS if not self.keys.keys().isdisjoint(kind.marks)), None)

    def fits(self, tensors: Mapping[str, Any], shape: Shape) -> bool:
        """Return whether it is for a weight of this shape. It raises ValueError if it is damaged."""
        held = {role: tensors[key] for role, key in self.keys.items()}
        try:
            fits = self.kind is not None and self.kind(held).fits(shape)
        except KeyError as error:
            raise ValueError(f"it lacks its {error.args[0]} tensor") from error
        except IndexError as error:
            raise ValueError("one of its matrices is a single number") from error
        lengths = [tuple(held[role].shape) for role in ("dora_scale", "magnitude", "rescale") if role in held]
        return fits and all(one in ((shape[0],), (shape[0], 1), (1, shape[-1]), (shape[-1],)) for one in lengths)


def layers_in(keys: list[str]) -> tuple[list[Layer], list[str]]:
    """Return the layers that may be a text encoder's, and the keys with an ending that no kind has."""
    layers: dict[tuple[str, str, str], Layer] = {}
    unknown = []
    for key in keys:
        owner, ending = _OWNER.match(key), _ENDING.search(key)
        if owner and not ending:
            unknown.append(key)
        elif owner and ending and (role := ending.lastgroup):
            place = owner[0], key[owner.end() : ending.start()], "bias" if role == "diff_b" else "weight"
            role = ending[0].split(".")[1] if role in ("glora", "named") else role.removesuffix("_b")
            layers.setdefault(place, Layer(*place)).keys[role] = key
    return [layer for layer in layers.values() if layer.keys.keys() != {"alpha"}], unknown


def is_under_unknown_prefix(key: str) -> bool:
    """Return whether a key names a block of CLIP or T5, after a prefix that no known trainer writes."""
    block = re.search(r"text_model[._]encoder[._]layers[._]\d|encoder[._]block[._]\d+[._]layer", key)
    owner = _OWNER.match(key)
    return block is not None and bool(_plain(key[owner.end() if owner else 0 : block.start()]))


def is_for_text(key: str) -> bool:
    """Return whether a key seems to be a text encoder's, and not a diffusion model's or a vision tower's."""
    if is_under_unknown_prefix(key):
        return True
    if (owner := _OWNER.match(key)) is None or _plain(key[owner.end() :]).startswith(_NEVER_RUN):
        return False
    in_a_block = re.match(r"encoder_(layers|block)_\d|layers_\d+_(self_attn|mlp)_", _plain(key[owner.end() :]))
    return owner[0] not in ("", "base_model.model.") or in_a_block is not None


@dataclass
class Match:
    layers: dict[str, list[Layer]]  # by the name of the weight that they fit
    misfits: list[Layer]  # this encoder's, which fit none of its weights
    unknown: list[str]  # keys of this encoder's layers, of a kind that is not known


def match(tensors: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Match:
    """Find the layers for an encoder whose weights have these shapes. `tensors` need only have a `shape`.

    CLIP-L's and CLIP-G's layers have the same names, and programs number the encoders differently. So the keys under
    one prefix are this encoder's if at least half of them fit it.
    """
    names = {"{}.{}".format(_plain(name.rpartition(".")[0]), name.rpartition(".")[2]): name for name in shapes}
    layers, unknown = layers_in(list(tensors))
    fitting, misfits = defaultdict[str, list[Layer]](list), defaultdict[str, list[Layer]](list)
    for layer in layers:
        name = names.get(layer.plain_name)
        try:
            if name is not None and layer.fits(tensors, shapes[name]):
                fitting[layer.owner].append(layer)
            elif not layer.is_never_run and (layer.owner or is_for_text(layer.module)):
                misfits[layer.owner].append(layer)
        except ValueError as error:
            raise ValueError(f"in {layer.module}, {error}") from error
    owners = [owner for owner in fitting if len(fitting[owner]) >= len(misfits[owner])]
    found = Match(defaultdict(list), [layer for owner in owners for layer in misfits[owner]], [])
    for layer in (layer for owner in owners for layer in fitting[owner]):
        found.layers[names[layer.plain_name]].append(layer)
    stems = tuple(plain.rpartition(".")[0] + "_" for plain in names)
    for key in unknown:
        owner = _OWNER.match(key)
        if owner and (owner[0] in owners or not owners) and _plain(key[owner.end() :]).startswith(stems):
            found.unknown.append(key)
    return found
