"""What an encode returns."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from ..atomic import write_bytes
from ..configs.recipes import TARGETS
from ..engine.values import all_finite
from ..errors import PromptError, TriptychError, check_choice, quoted

_DIFFUSERS = ("sd3", "flux", "sdxl", "sdxl_refiner")
_RECORD = "conditioning"  # the key of a saved file's metadata that holds the target and the notices
_UNKNOWN = "unknown"  # the target of a file that records none


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Values in that dtype, if it can hold them. Ids and masks stay as they are."""
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if not all_finite(result):
        raise PromptError(f"The result has values up to {tensor.abs().max():.3g}, too large for {dtype}. Use bf16.")
    return result


def stacked(tensors: Sequence[torch.Tensor], rows: int = 0) -> torch.Tensor:
    """One batch, filled with zeros to the largest size of each axis, and to at least `rows`."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    batch = tensors[0].new_zeros(len(tensors), max(shape[0], rows), *shape[1:])
    for index, tensor in enumerate(tensors):
        batch[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch


def _read(path: Path) -> tuple[dict[str, torch.Tensor], str, list[str]]:
    """Return a saved result's tensors, target and notices."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            if "cond" not in names:
                raise TriptychError(f"{path} is no saved result: it has no tensor named cond. Name another file.")
            tensors = {name: file.get_tensor(name).clone() for name in names}  # so that the file may be replaced
        record = json.loads(metadata.get(_RECORD, "{}"))
        notices = record.get("notices") or json.loads(metadata.get("notices", "[]"))  # the second is a set's row's
        return tensors, record.get("target", _UNKNOWN), list(notices)
    except OSError as error:
        if not os.path.exists(path):  # on Windows, safetensors raises FileNotFoundError for a folder too
            raise TriptychError(f"{path} is not there. Check the name.") from error
        raise TriptychError(f"{path} could not be read ({error}). Name a result's file.") from error
    except (safetensors.SafetensorError, ValueError, AttributeError, TypeError) as error:
        raise TriptychError(f"{path} is damaged, or is no saved result. Encode the prompt again.") from error


@dataclass(frozen=True, repr=False)
class Conditioning:
    """An encoded prompt, as `Pipeline.encode` returns it. Its tensors are on the CPU, and are the caller's to change.

    Attributes:
        target: The diffusion model that it is for.
        cond: Float32 [1, rows, width].
        pooled: Float32 [1, width], or None if the target has no pooled vector.
        extras: Other tensors that the target takes, such as "attention_mask".
        notices: Remarks on what may not have been read as it was meant.
        usage: A line for each encoder, with its tokens, device and time.

    >>> result = sd3.encode("a red fox")
    >>> result.cond.shape, result.pooled.shape, result.notices
    (torch.Size([1, 154, 4096]), torch.Size([1, 2048]), [])
    """

    target: str
    cond: torch.Tensor
    pooled: torch.Tensor | None
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    usage: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        details = [f"{name} {list(tensor.shape)}" for name, tensor in self.tensors.items()]
        if self.notices:
            details.append("1 notice" if len(self.notices) == 1 else f"{len(self.notices)} notices")
        return f"<Conditioning for {self.target}: {', '.join(details)}>"

    @property
    def report(self) -> str:
        """The usage and the notices, as one text."""
        return "\n".join([*self.usage, *(f"Notice: {notice}" for notice in self.notices)])

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """`cond`, `pooled` where the target has one, and the extras."""
        tensors = {"cond": self.cond, "pooled": self.pooled, **self.extras}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def save(self, path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> None:
        """Write the tensors, the target and the notices as a safetensors file, replacing any file of that name.

        >>> sd3.encode("a red fox").save("fox.safetensors")
        """
        tensors = {name: narrowed(tensor, dtype).contiguous() for name, tensor in self.tensors.items()}
        record = json.dumps({"target": self.target, "notices": self.notices})
        write_bytes(Path(path), safetensors.torch.save(tensors, {_RECORD: record}))

    @classmethod
    def load(cls, path: str | os.PathLike[str], target: str | None = None) -> "Conditioning":
        """Read a file that `save` or `triptych encode` wrote. Its values come back as float32.

        Give `target` for a file that does not record it: a row of a caption set, or a file from before version 1.2.

        >>> sd3.encode("a red fox").save("fox.safetensors")
        >>> triptych.Conditioning.load("fox.safetensors")
        <Conditioning for sd3: cond [1, 154, 4096], pooled [1, 2048]>
        """
        if not isinstance(path, (str, os.PathLike)):
            raise TriptychError(f"A saved result is a file, not {quoted(repr(path))}.")
        if target is not None:
            check_choice("target", target, TARGETS)
        tensors, recorded, notices = _read(Path(path))
        if target is not None and recorded not in (target, _UNKNOWN):
            raise TriptychError(f"{path} was encoded for {recorded}, not {target}.")
        extras = {name: narrowed(tensor, torch.float32) for name, tensor in tensors.items()}
        cond, pooled = extras.pop("cond"), extras.pop("pooled", None)
        return cls(target or recorded, cond, pooled, extras, notices)

    def to_diffusers(self, negative: "Conditioning | None" = None) -> dict[str, torch.Tensor]:
        """Return keyword arguments for diffusers' SD3, Flux and SDXL pipelines, in float32 on the CPU.

        `negative` is the encoded negative prompt, which must have as many rows. `Pipeline.for_diffusers` serves more
        pipelines, and takes care of lengths, device and dtype.

        >>> list(sd3.encode("a red fox").to_diffusers())
        ['prompt_embeds', 'pooled_prompt_embeds']
        """
        if self.target == _UNKNOWN:
            raise TriptychError("This result's file does not record its target. Give Conditioning.load a target.")
        if self.target not in _DIFFUSERS or self.pooled is None:
            raise TriptychError(f"to_diffusers serves {', '.join(_DIFFUSERS)}, not {self.target}. Use for_diffusers.")
        arguments = {"prompt_embeds": self.cond, "pooled_prompt_embeds": self.pooled}
        if negative is None:
            return arguments
        if not isinstance(negative, Conditioning):
            raise TriptychError(
                f"The negative must be a result of encode, not {quoted(repr(negative))}. Encode it first."
            )
        if negative.target != self.target:
            raise TriptychError(f"The negative prompt was encoded for {negative.target}, not {self.target}.")
        if negative.cond.shape != self.cond.shape:
            raise TriptychError(
                f"diffusers needs both prompts at one length, but they have {self.cond.shape[1]} and "
                f"{negative.cond.shape[1]} rows. Use for_diffusers, or give both the same pad_to or max_length."
            )
        return arguments | {f"negative_{name}": tensor for name, tensor in negative.to_diffusers().items()}
