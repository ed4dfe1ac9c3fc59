"""What may arrive at an encoder socket besides an encoder: None for one that is absent, or one that cannot be given."""

from dataclasses import dataclass

from ..encoders.encoder import Encoder
from ..errors import TriptychError


@dataclass(frozen=True)
class Unavailable:
    """Stands on an output, so that its error comes only if a node uses that output."""

    error: str


Arriving = Encoder | Unavailable | None


def optional(arriving: Arriving) -> Encoder | None:
    if isinstance(arriving, Unavailable):
        raise TriptychError(arriving.error)
    return arriving


def required(arriving: Arriving, socket: str) -> Encoder:
    if (encoder := optional(arriving)) is None:
        raise TriptychError(
            f"{socket} gets no encoder. Connect a loader, or an output of Split CLIP for an encoder that its CLIP has."
        )
    return encoder
