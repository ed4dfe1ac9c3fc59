"""The one place where a weight is fetched, decoded, patched and cast, and the linear layer built on it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.decoding import Scratch, decode, decoded
from ..checkpoints.mapping import Files
from ..checkpoints.tensors import FLOATS
from ..model_management import CPU, FP8, Numerics, cast
from .transfer import Feed

DEVICE_TILE = 1 << 24  # elements


class Patches(Protocol):
    """LoRAs, merges and hooks on one encoder."""

    @property
    def digest(self) -> str | None:
        """A hash of their content, or None where they have no cheap identity."""

    def __contains__(self, name: str) -> bool: ...

    def apply(self, name: str, weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        """Patch a float32 weight, which may be written to, and round the result as `storage` would."""


def _cpu_tile(rows: int) -> int:
    """With few rows a tile should stay in the processor's cache; with many, repacking them per tile costs more."""
    return 1 << 21 if rows <= 96 else 1 << 22 if rows <= 192 else 1 << 23


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        files: Files,
        numerics: Numerics,
        patches: Patches | None = None,
        feed: Feed | None = None,
    ) -> None:
        self._weights, self._files, self._numerics, self._patches = checkpoint.weights, files, numerics, patches
        self._feed = feed or Feed(CPU)
        self.device = self._feed.device
        self._scratch = Scratch(self.device)
        self._host_scratch = self._scratch if self.device == CPU else Scratch(CPU)

    def _plain_dtype(self, name: str) -> torch.dtype | None:
        weight = self._weights[name]
        return None if weight.scale else FLOATS.get(weight.stored.dtype)

    def held_dtype(self, name: str) -> torch.dtype | None:
        """The dtype whose rounding the weight has, if any. A quantised weight is not rounded again."""
        return self._plain_dtype(name) and self._numerics.storage

    def in_fp8(self, name: str) -> bool:
        return self._plain_dtype(name) in FP8 or self.held_dtype(name) in FP8

    def _rounded(self, name: str, values: torch.Tensor) -> torch.Tensor:
        dtype = self._plain_dtype(name)
        return values if dtype is None else cast(values, dtype, self._numerics)

    def _patched(self, name: str) -> bool:
        return self._patches is not None and name in self._patches

    def _tiles(self, name: str, elements: int) -> Iterator[torch.Tensor]:
        tiles = self._weights[name].tiles(self._files, elements if self.device == CPU else DEVICE_TILE)
        return self._feed.tiles(name, tiles)

    def _whole(self, name: str, tiles: Iterator[torch.Tensor], scratch: Scratch) -> torch.Tensor:
        weight = self._weights[name]
        whole = torch.empty(weight.shape, dtype=torch.float32, device=scratch.device)
        rows, done = whole.view(-1, weight.shape[-1]), 0
        for raw in tiles:
            tile = rows[done : done + len(raw)]
            if (factor := decode(weight.stored.dtype, raw, tile, scratch)) != 1.0:
                tile.mul_(factor)
            self._rounded(name, tile)
            done += len(raw)
        if (scales := weight.scales(self._files)) is not None:
            rows.mul_(scales.to(whole.device))
        if self._patches is None or name not in self._patches:
            return whole
        return self._patches.apply(name, whole, self.held_dtype(name) or torch.float32)

    def tensor(self, name: str) -> torch.Tensor:
        """A whole weight, as a new float32 tensor on the device."""
        return self._whole(name, self._tiles(name, _cpu_tile(1)), self._scratch)

    def rows(self, name: str, ids: Sequence[int]) -> torch.Tensor:
        """Rows of an embedding table, which is never cast whole or sent to the device."""
        weight = self._weights[name]
        if self._patched(name):
            table = self._whole(name, weight.tiles(self._files, _cpu_tile(1)), self._host_scratch)
            return table[list(ids)].to(self.device)
        wanted, inverse = torch.tensor(ids).unique(return_inverse=True)
        scales = weight.scales(self._files)
        raw = weight.gather(self._files, wanted.tolist())
        values = decoded(weight, raw, None if scales is None else scales[wanted], self._host_scratch)
        return self._rounded(name, values)[inverse].to(self.device)

    def _operands(self, name: str, rows: int) -> Iterator[tuple[torch.Tensor, float]]:
        """The matrix in tiles of the compute dtype, each with the factor that its product still lacks."""
        compute, weight, dtype = self._numerics.compute, self._weights[name], self._plain_dtype(name)
        if self._patched(name):
            yield self.tensor(name).to(compute), 1.0
            return
        rounds = dtype is not None and self._numerics.rounds(dtype)
        for raw in self._tiles(name, _cpu_tile(rows)):
            if raw.dtype == compute and not rounds:
                yield raw, 1.0
                continue
            tile = self._scratch.get("tile", compute, len(raw), weight.shape[1])
            factor = decode(weight.stored.dtype, raw, tile, self._scratch)
            if rounds and self._numerics.storage is not None:
                narrow = self._scratch.get("narrow", self._numerics.storage, *tile.shape)
                tile.copy_(narrow.copy_(tile if factor == 1.0 else tile.mul_(factor)))
                factor = 1.0
            yield tile, factor

    def linear(self, x: torch.Tensor, stem: str) -> torch.Tensor:
        """x @ weight.T + bias. Of the public ways, weight @ x.T on whole vector registers of rows is the fastest."""
        name, rows = f"{stem}.weight", len(x)
        weight, padded = self._weights[name], rows + -rows % 8
        columns = self._scratch.get("columns", self._numerics.compute, x.shape[1], padded)
        columns[:, :rows] = x.T
        columns[:, rows:] = 0
        out, done, factor = columns.new_empty(weight.shape[0], padded), 0, 1.0
        for tile, factor in self._operands(name, padded):  # noqa: B007 (the factor is the same for every tile)
            torch.mm(tile, columns, out=out[done : done + len(tile)])
            done += len(tile)
        out = out.float()
        if not self._patched(name) and (scales := weight.scales(self._files)) is not None:
            out *= self._feed.send(scales * factor)
        elif factor != 1.0:
            out *= factor
        if f"{stem}.bias" in self._weights:
            out += self.tensor(f"{stem}.bias")[:, None]
        return out[:, :rows].T
