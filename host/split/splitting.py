"""The encoders of any CLIP as handles of our own, with its LoRAs, sliders and clip skip."""

from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management as management
import torch

from ...encoders.encoder import Encoder, encoder_of
from ...engine.hashing import NoIdentity, digest
from ...errors import TriptychError
from ...notices import notify
from ...sliders.steering import Steering
from ..clip.loras import lora_notices
from ..clip.patches import HostPatches, copied, patches_for
from ..files import folders
from ..hosted.any_clip import check_is_clip
from ..hosted.clip import HostedCLIP
from ..hosted.parts import encoders_of, part_of, title_in
from ..hosted.steering import sliders_of
from ..native.clip import TriptychCLIP
from ..sockets import Unavailable
from .checkpoints import checkpoint_of


@dataclass(frozen=True, eq=False)
class _ClipsPatches:
    """An edit: the LoRAs and merges that ComfyUI's nodes had put on the CLIP."""

    patches: HostPatches

    description = "its CLIP's LoRAs or merges"

    @property
    def identity(self) -> str:
        if self.patches.digest is None:
            raise NoIdentity(self.patches.why_no_digest)
        return self.patches.digest

    def __contains__(self, name: str) -> bool:
        return name in self.patches

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return self.patches.apply(name, weight, torch.float32)

    def apply_to_rows(self, name: str, values: torch.Tensor, rows: torch.Tensor) -> None:
        return None

    def content_digest(self, before: str) -> str:
        return digest(before, self.identity)


def _check_can_be_carried(clip: Any, name: str) -> None:
    """Raise if a node has done something to this encoder that a handle has no place for."""
    patcher = clip.patcher
    changed = [key for key in (*patcher.object_patches, *patcher.weight_wrapper_patches) if key != "manual_cast_dtype"]
    if isinstance(clip, HostedCLIP):
        patcher.bind()
        changed += [str(change) for change in patcher.hosted.changes() if not change.is_setting]
    others = tuple(f"{other}." for other in encoders_of(clip.cond_stage_model) if other != name)
    if (
        patcher.injections
        or clip.cond_stage_model is not patcher.model
        or any(not key.startswith(others) for key in changed)
    ):
        raise TriptychError("another node has changed how it runs, as a bypass LoRA does. Split the CLIP before that")
    if patcher.forced_hooks is not None and clip.use_clip_schedule:
        raise TriptychError("its LoRAs change from step to step. Split the CLIP before Set CLIP Hooks")


def _encoder(clip: Any, name: str, title: str) -> Encoder:
    _check_can_be_carried(clip, name)
    patcher = clip.patcher
    if isinstance(clip, TriptychCLIP):
        encoder = getattr(clip.cond_stage_model, name).bound.encoder
    else:
        precision = patcher.hosted.request.precision if isinstance(clip, HostedCLIP) else "auto"
        encoder = encoder_of(checkpoint_of(clip, name, title), "auto", precision)
        steering = sliders_of(patcher).get(name, Steering())
        encoder = replace(encoder, host_vocabularies=folders.vocabularies(), steering=steering)
    if patcher.load_device != management.text_encoder_device():
        encoder = replace(encoder, device=str(patcher.load_device))
    # Stock's patches are views of their file, and its lists may grow.
    ordinary, hooks = (
        {key: [(one[0], copied(one[1]), *one[2:]) for one in lists[key]] for key in lists if key.startswith(name)}
        for lists in (patcher.patches, patcher.get_combined_hook_patches(patcher.forced_hooks))
    )
    if patches := patches_for(f"{name}.transformer.", ordinary, hooks):
        encoder = replace(encoder, edits=(*encoder.edits, _ClipsPatches(patches)))
    layer, depth = clip.layer_idx, encoder.architecture.depth
    return encoder.at_layer(layer % depth + 1) if isinstance(layer, int) and -depth <= layer < depth else encoder


def split(clip: Any) -> dict[str, Encoder | Unavailable]:
    """Return the encoders that the CLIP has, by part."""
    check_is_clip(clip)
    found: dict[str, Encoder | Unavailable] = {}
    for name in encoders_of(clip.cond_stage_model):
        part, title = part_of(name), title_in(clip, name)
        if part in found:
            notify(f"This CLIP has a second encoder for {part}, {title}, which is not given.")
            continue
        try:
            found[part] = _encoder(clip, name, title)
        except TriptychError as error:
            found[part] = Unavailable(
                f"Split CLIP cannot give {title}: {str(error).rstrip('.')}. Use the CLIP whole, or disconnect {part}."
            )
    notify(*lora_notices(clip.patcher))
    if clip.tokenizer_options:
        notify("The CLIP's tokenizer options are no part of its encoders. Set them again on the new CLIP.")
    return found
