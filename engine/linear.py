"""The one place where a weight is fetched, decoded, patched and cast, and the layers built on that."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import Protocol

import torch

from ..errors import PromptError
from ..model_management import CPU, FP8, Numerics, cast, rounds
from ..weights.mapping import Files
from ..weights.quant.format import Scratch, Tile
from ..weights.quant.ggml import Ggml
from ..weights.weight import Weight
from ..weights.weight_set import WeightSet
from .kernel_choice import kernel_for
from .kernels import Kernel
from .transfer import Feed
from .values import Total, total_to_keep

DEVICE_TILE = 1 << 24  # elements
_UNPACKED_TILE, _TABLE_TILE = 1 << 23, 1 << 21  # elements


class Patches(Protocol):
    """LoRAs, merges and hooks on one encoder."""

    @property
    def digest(self) -> str | None:
        """A hash of their content, or None where they have no cheap identity."""

    def __contains__(self, name: str) -> bool: ...

    def apply(self, name: str, weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
        """Patch a float32 weight, which may be written to, and round the result as `storage` would."""

    def apply_to_rows(
        self, name: str, values: torch.Tensor, rows: torch.Tensor, storage: torch.dtype
    ) -> torch.Tensor | None:
        """Do the same for these rows of an embedding table, or return None if that needs the whole table."""


class Weights:
    """A weight set for the length of one pass. Everything that it returns is float32."""

    def __init__(
        self,
        source: WeightSet,
        files: Files,
        numerics: Numerics,
        patches: Patches | None = None,
        feed: Feed | None = None,
    ) -> None:
        self._weights, self._files, self._numerics, self._patches = source.weights, files, numerics, patches
        self._tables = source.tables
        self._feed = feed or Feed(CPU)
        self.device = self._feed.device
        self._feed.prepare(files)
        self._scratch = Scratch(self.device)
        self._host_scratch = self._scratch if self.device == CPU else Scratch(CPU)
        self.watched: dict[str, Total] = {}
        self.arithmetic: set[str] = set()  # the names of the kernels that have run
        self._kept: dict[str, Tile] = {}  # whole weights as they are stored, for generation on the CPU
        self._room = 0  # the bytes that may still be added to them

    def watch(self, stage: str, total: torch.Tensor) -> None:
        """Give the runner a number that is finite if this stage is."""
        self.watched[stage] = total_to_keep(total)

    def _plain_dtype(self, name: str) -> torch.dtype | None:
        return self._weights[name].format.plain_dtype

    def held_dtype(self, name: str) -> torch.dtype | None:
        """Return the dtype whose rounding the weight has, if any. A quantised weight is not rounded again."""
        return None if self._plain_dtype(name) is None else self._numerics.storage_of(name)

    def in_fp8(self, name: str) -> bool:
        return self._plain_dtype(name) in FP8 or self.held_dtype(name) in FP8

    def _rounded(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return cast(values, self._plain_dtype(name), self.held_dtype(name))

    def _patched(self, name: str) -> bool:
        return self._patches is not None and name in self._patches

    def _decodes_on_host(self, name: str, scratch: Scratch) -> bool:
        return scratch.device != CPU and not self._weights[name].format.decodes_on_device

    def _stored_tiles(self, name: str, weight: Weight, elements: int) -> Iterator[Tile]:
        """Yield the tiles as they are stored. While there is room to keep a weight, it is read only once."""
        if name not in self._kept and self._room and weight.stored_size <= self._room:
            self._kept[name] = next(weight.tiles(self._files, 16 * prod(weight.shape)))
            self._room -= weight.stored_size
        if name in self._kept:
            self._files.check_unwritten()
        return weight.tiles(self._files, elements, self._kept.get(name))

    def _unpacked_tiles(self, name: str, weight: Weight, format: Ggml, elements: int) -> Iterator[Tile]:
        """Yield a GGUF's tiles with their bits unpacked. That takes many small operations, so several go at once."""
        step = max(16, elements // weight.row_length // 16 * 16)
        for stored in self._stored_tiles(name, weight, max(1, _UNPACKED_TILE // elements) * step * weight.row_length):
            unpacked = format.unpack(stored, self._scratch)
            yield from (unpacked[start : start + step] for start in range(0, len(unpacked), step))

    def _tiles(self, name: str, weight: Weight, elements_on_cpu: int) -> Iterator[Tile]:
        """Yield the tiles of a weight, or of some of its rows, on the device."""
        format, part = weight.format, name if weight is self._weights[name] else f"{name} {weight.order}"
        if self.device == CPU and isinstance(format, Ggml):
            return self._unpacked_tiles(part, weight, format, elements_on_cpu)
        if self.device == CPU:
            return self._stored_tiles(part, weight, elements_on_cpu)
        is_packed = format.stored.size < prod(format.shape) and not isinstance(format, Ggml)
        stored = weight.tiles(self._files, DEVICE_TILE * (2 if is_packed else 1))  # fewer kernels, in the same memory
        if self._decodes_on_host(name, self._scratch):  # these are several times their size, so they never stay
            return (Tile(self._feed.send(weight.floats(tile, self._host_scratch))) for tile in stored)
        return self._feed.tiles(part, stored, weight.stored_size, name in self._tables)

    def keep_for_reuse(self, room: int) -> None:
        """Expect every weight to be used again and again: keep stored ones on the device, up to this many bytes."""
        self._files.keeps_pages = True
        if self.device == CPU:
            self._room = room
        else:
            self._feed.room = max(room, self._feed.room)

    def _decode(self, name: str, tile: Tile, out: torch.Tensor, scratch: Scratch) -> torch.Tensor:
        """Decode a tile into `out`, or only copy it if `_tiles` has already decoded it on the CPU."""
        if not self._decodes_on_host(name, scratch):
            return self._weights[name].decode(tile, out, scratch)
        return out.copy_(tile.values)

    def _whole(self, name: str, tiles: Iterator[Tile], scratch: Scratch) -> torch.Tensor:
        weight = self._weights[name]
        whole = torch.empty(weight.shape, dtype=torch.float32, device=scratch.device)
        rows, done = whole.view(weight.row_count, weight.row_length), 0
        for tile in tiles:
            self._rounded(name, self._decode(name, tile, rows[done : done + len(tile)], scratch))
            done += len(tile)
        if self._patches is None or name not in self._patches:
            return whole
        storage = self.held_dtype(name) or torch.float32
        return weight.patched(whole, self._files, partial(self._patches.apply, name, storage=storage))

    def tensor(self, name: str) -> torch.Tensor:
        """Return a whole weight of any rank, as a new tensor on the device."""
        return self._whole(name, self._tiles(name, self._weights[name], _TABLE_TILE), self._scratch)

    def rows(self, name: str, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Look up ids of any shape in an embedding table, which is never cast whole or sent to the device."""
        weight, ids = self._weights[name], torch.as_tensor(ids, dtype=torch.int64).cpu()
        if not ids.numel():
            return torch.empty(*ids.shape, weight.row_length, dtype=torch.float32, device=self.device)
        if ids.min() < 0 or ids.max() >= weight.row_count:
            raise PromptError(
                f"The prompt has tokens {ids.min()} to {ids.max()}, but {name} has only {weight.row_count} rows. "
                "Use the vocabulary that belongs to this model, or shorten the prompt."
            )
        wanted, inverse = ids.unique(return_inverse=True)
        values = weight.floats(weight.gather(self._files, wanted.tolist()), self._host_scratch)
        if self._patches is not None and name in self._patches:
            storage = self.held_dtype(name) or torch.float32
            patched = self._patches.apply_to_rows(name, self._rounded(name, values), wanted, storage)
            if patched is None:
                patched = self._whole(name, weight.tiles(self._files, _TABLE_TILE), self._host_scratch)[wanted]
            return self._feed.send_once(patched[inverse])
        if weight.format.rounds_lookups:
            cast(values, torch.float32, self._numerics.storage_of(name))
        return self._feed.send_once(self._rounded(name, values)[inverse])

    def _multiply(self, name: str, weight: Weight, tile: Tile, kernel: Kernel) -> None:
        """Multiply the next tile, straight from the file if the kernel takes it as it is stored."""
        plain, held = weight.format.plain_dtype, self.held_dtype(name)
        is_rounded = kernel.dtype == torch.float32 and rounds(plain, held)  # any other kernel rounds more
        if plain == kernel.dtype and not is_rounded:
            kernel.multiply(tile.values)
            return
        if kernel.dtype == torch.int8 and weight.format.is_stored_as_int8:
            kernel.multiply(tile.values.view(torch.int8)).mul_(tile.scales[0])
            return
        buffer = self._scratch.get("tile", kernel.decodes_to, len(tile), weight.row_length)
        if is_rounded and held is not None:
            narrow = self._scratch.get("narrow", held, *buffer.shape)
            kernel.multiply(buffer.copy_(narrow.copy_(self._decode(name, tile, buffer, self._scratch))))
        elif self._decodes_on_host(name, self._scratch):
            kernel.multiply(buffer.copy_(tile.values))
        else:
            weight.decode(tile, buffer, self._scratch, kernel.multiply)

    def _by_tiles(self, name: str, weight: Weight, x: torch.Tensor) -> Kernel:
        kind = kernel_for(weight.format, x.shape[0], self._numerics, self.device)
        tiles = self._tiles(name, weight, kind.tile_elements(*x.shape))
        first = next(tiles)
        weight, x = weight.for_matmul(x, first)
        kernel = kind(x, weight.row_count, self._scratch)
        for tile in chain([first], tiles):
            self._multiply(name, weight, tile, kernel)
        return kernel

    def matmul(self, x: torch.Tensor, name: str, some: range | None = None, patched: bool = True) -> torch.Tensor:
        """Compute x @ weight.T, or `some` of its columns."""
        rows = x.reshape(-1, x.shape[-1]).float()
        if patched and self._patched(name):
            matrix = self.tensor(name) if some is None else self.tensor(name)[some.start : some.stop]
            kernel = kernel_for(None, len(rows), self._numerics, self.device)(rows, len(matrix), self._scratch)
            kernel.multiply(matrix)
        else:
            weight = self._weights[name]
            kernel = self._by_tiles(name, weight if some is None else weight.some_rows(some), rows)
        self.arithmetic.add(kernel.name)
        return kernel.result.view(*x.shape[:-1], kernel.result.shape[1])

    def input_scale(self, name: str) -> torch.Tensor | None:
        """Return the factors by which the layer's input is multiplied before any LoRA sees it, if it has such."""
        stored = self._weights[name].format.input_scale
        return None if stored is None else self._feed.send_once(stored.floats(self._files))

    def linear(self, x: torch.Tensor, stem: str) -> torch.Tensor:
        """Apply the layer whose tensors are `stem.weight` and, if there is one, `stem.bias`."""
        out = self.matmul(x, f"{stem}.weight")
        if f"{stem}.bias" in self._weights:
            out += self.tensor(f"{stem}.bias")
        return out
