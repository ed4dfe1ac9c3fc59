"""Where each family of diffusion models keeps the prompt's rows among its attention keys."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from ...errors import TriptychError

Inputs = Mapping[str, Any]  # what the sampler passes to the model besides the latent and the text
_TURN, _USER_LINE = 151644, [872, 198]  # Qwen's "<|im_start|>" and "user\n"


@dataclass(frozen=True)
class Layout:
    """The attention calls of one pass that read the text."""

    calls: int
    keys: int  # in each of them
    first: int = 0  # the key that is the text's first row
    is_joint: bool = True  # whether the text attends too, in one sequence with the image. If not, it is cross-attention


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _patches(latent: torch.Tensor, size: int) -> int:
    """Return the number of tokens that a latent becomes."""
    _, _, *frames, height, width = latent.shape
    return math.prod(frames) * math.ceil(height / size) * math.ceil(width / size)


def _image_keys(x: torch.Tensor, inputs: Inputs, size: int) -> int:
    return sum(_patches(latent, size) for latent in (x, *inputs.get("ref_latents", ())))


def _flux(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    return Layout(len(net.double_blocks) + len(net.single_blocks), rows + _image_keys(x, inputs, net.patch_size))


def _qwen_image(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    return Layout(len(net.transformer_blocks), rows + _image_keys(x, inputs, net.patch_size))


def _krea2(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    uses_references = inputs.get("ref_latents_method", net.default_ref_method) is not None
    return Layout(len(net.blocks), rows + _image_keys(x, inputs if uses_references else {}, net.patch))


def _z_image(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    """Each part is padded by itself. A reference picture puts a caption before the text, and may add SigLIP's rows."""
    references, multiple = inputs.get("ref_latents", ()), net.pad_tokens_multiple or 1
    parts = [rows, *(_patches(latent, net.patch_size) for latent in (x, *references))]
    captions = [caption.shape[1] for caption in inputs.get("ref_contexts", ())] if references else []
    captions += [multiple] * (len(references) - len(captions))  # a missing one is padding alone
    if references and net.siglip_embedder is not None:
        features = [one.shape[1] * one.shape[2] for one in inputs.get("siglip_feats", ())[: len(references)]]
        parts += features + [multiple] * (len(references) + 1 - len(features))
    first = sum(_rounded_up(count, multiple) for count in captions[: len(references)])
    return Layout(len(net.layers), sum(_rounded_up(count, multiple) for count in captions + parts), first)


def _h3(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    packing = inputs["minimax_payload"]["layout"]
    first_of = {(kind, stop - start): start for start, stop, kind in packing.segments}
    return Layout(len(net.blocks), packing.seq_len, first_of["text", rows])


def _ltx2(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    """The video and the sound, if there is one, each attend to the text."""
    return Layout(len(net.transformer_blocks) * len(inputs.get("latent_shapes", [x.shape])), rows, is_joint=False)


def _wan(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    calls = len(net.blocks)
    if net.model_type == "i2v" and "clip_fea" not in inputs:  # the attention for the picture then reads the text too
        calls *= 2
    if "vace_context" in inputs:
        calls += len(net.vace_blocks) * inputs["vace_context"].shape[1]
    return Layout(calls, rows, is_joint=False)


def _anima(net: Any, x: torch.Tensor, rows: int, inputs: Inputs) -> Layout:
    return Layout(len(net.blocks), rows, is_joint=False)


def _system_turn(ids: Sequence[Any]) -> int:
    """Return the number of tokens before the user's text."""
    turns = [index for index, token in enumerate(ids) if token == _TURN][:2]
    if not turns:
        return 0
    start = turns[-1]
    return start + 3 if ids[start + 1 : start + 3] == _USER_LINE else start


def _left_padding(ids: Sequence[Any]) -> int:
    return len(list(takewhile(lambda token: token == 0, ids)))


@dataclass(frozen=True)
class Family:
    name: str
    classes: tuple[str, ...]  # in comfy.model_base. Their subclasses are other models
    layout: Callable[[Any, torch.Tensor, int, Inputs], Layout]
    has_t5: bool = False  # T5's tokens take ComfyUI's own weights, so only the negative ones are ours
    cropped: Callable[[Sequence[Any]], int] = lambda ids: 0  # how many of the first tokens give no row
    rows_from: str | None = None  # the conditioning's entry that has an id for each row, if the model makes the rows
    min_rows: int = 0  # the model pads the text to this
    registers: int = 0  # if it pads with learned rows and not with zeros, it adds them in groups of this many
    pads_left: bool = False

    def takes(self, weight: float) -> bool:
        """Return whether this weight acts in the attention."""
        return weight < 0 if self.has_t5 else weight != 1

    def padded(self, rows: int) -> int:
        return _rounded_up(max(rows, self.min_rows), self.registers or 1)


FAMILIES = (
    Family("Z-Image", ("Lumina2",), _z_image),
    Family("Krea 2", ("Krea2",), _krea2, cropped=_system_turn),
    Family("Qwen-Image", ("QwenImage",), _qwen_image, cropped=_system_turn),
    Family("Flux 2", ("Flux2",), _flux, min_rows=512, pads_left=True),
    Family("MiniMax H3", ("MiniMaxH3",), _h3),
    Family("LTX-2", ("LTXAV",), _ltx2, cropped=_left_padding, min_rows=1024, registers=128),
    Family("Flux 1", ("Flux",), _flux, has_t5=True),
    Family("Wan", ("WAN21", "WAN22", "WAN21_Vace", "WAN21_Camera"), _wan, has_t5=True),
    Family("Anima", ("Anima",), _anima, has_t5=True, rows_from="t5xxl_ids", min_rows=512),
)


def family_of(model: torch.nn.Module) -> Family:
    kind = type(model).__name__
    for family in FAMILIES:
        if kind in family.classes:
            return family
    raise TriptychError(
        f"Bypass the node. Triptych Prompt Weights does not know this kind of model ({kind}), and works on "
        f"{', '.join(family.name for family in FAMILIES)}."
    )


def unexpected(family: Family, finding: str) -> TriptychError:
    """Return the error for a model that is not what its row says."""
    return TriptychError(
        "Bypass the other nodes that patch the model, update Triptych, or remove the weights. The prompt weights "
        f"cannot be applied to {family.name}, which another node or a new version of ComfyUI has changed: {finding}."
    )
