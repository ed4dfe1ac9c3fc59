"""Getting stored rows to the device, still in their stored dtype: streamed, or kept there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle
from typing import Any

import torch

from ..model_management import copy_to
from ..weights.mapping import Files
from ..weights.quant.format import Tile

LANES = 3
_ALIGNMENT = 256  # bytes


@dataclass(eq=False)
class Resident:
    """An encoder's tiles on one device. The host may call `drop` at any time."""

    device: torch.device
    size: int
    tiles: dict[str, list[Tile]] = field(default_factory=dict)
    active: bool = False
    registration: Any = None  # whatever the host needs kept alive for as long as this is

    @property
    def held(self) -> int:
        return sum(tile.nbytes for tiles in self.tiles.values() for tile in tiles)

    def drop(self) -> int:
        freed, self.active, self.tiles = self.held, False, {}
        return freed


class Feed:
    """Plain copies, which is all that the CPU and Apple's shared memory need."""

    def __init__(self, device: torch.device, resident: Resident | None = None) -> None:
        self.device, self._resident = device, resident
        self.room = 0  # the bytes of further tiles that may stay on the device until the pass ends
        self._kept: dict[str, list[Tile]] = {}

    def prepare(self, files: Files) -> None:
        """Have the files read into the memory that is quickest to send."""

    def send(self, raw: torch.Tensor) -> torch.Tensor:
        """Return the tensor on the device. It is valid for work that is queued before the next call."""
        return raw.to(self.device)

    def send_all(self, raws: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Send tensors that are used together."""
        return [self.send(raw) for raw in raws]

    def send_once(self, values: torch.Tensor) -> torch.Tensor:
        """Return a small tensor on the device, for as long as the caller likes."""
        return values.to(self.device)

    def close(self) -> None:
        """Wait until nothing uses the buffers."""
        self._kept.clear()

    def _sent(self, tile: Tile, keep: bool) -> Tile:
        sent = self.send_all([tile.values, *tile.scales])
        values, *scales = [tensor.clone() for tensor in sent] if keep else sent
        return Tile(values, tuple(scales))

    def tiles(self, name: str, source: Iterable[Tile], size: int = 0, is_table: bool = False) -> Iterator[Tile]:
        """Yield the tiles on the device. `size` is their bytes. An embedding table never stays resident."""
        resident = self._resident
        if resident is not None and resident.active and not is_table:
            tiles = resident.tiles.get(name) or [self._sent(tile, keep=True) for tile in source]
            if resident.active:
                resident.tiles[name] = tiles
            yield from tiles
            return
        if name not in self._kept and 0 < size <= self.room:
            self._kept[name] = [self._sent(tile, keep=True) for tile in source]
            self.room -= size
        yield from self._kept.get(name) or (self._sent(tile, keep=False) for tile in source)


@dataclass
class _Lane:
    pinned: torch.Tensor | None = None
    on_device: torch.Tensor | None = None
    source: torch.Tensor | None = None  # what was copied straight from a file's buffer, which must not be reused yet
    used: Any = None  # an event after the last work that reads on_device


class StreamedFeed(Feed):
    """A ring of pinned buffers. Kernels are queued and not waited for, so a tile is copied while others multiply."""

    def __init__(self, device: torch.device, resident: Resident | None = None, api: Any = None) -> None:
        super().__init__(device, resident)
        self._api = api or getattr(torch, device.type)
        self._copying, self._computing = self._api.Stream(device), self._api.current_stream(device)
        self._lanes = cycle([_Lane() for _ in range(LANES)])
        self._last: _Lane | None = None

    def _pinned(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
        except RuntimeError:  # the system will lock no more memory; copies then block, and are still right
            return torch.empty(size, dtype=torch.uint8)

    def prepare(self, files: Files) -> None:
        files.allocate = lambda size: self._pinned(size).numpy()

    def send(self, raw: torch.Tensor) -> torch.Tensor:
        return self.send_all([raw])[0]

    def send_all(self, raws: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Send them from pinned memory, since a copy from ordinary memory would wait for all queued work."""
        if self._last is not None:
            self._last.used = self._computing.record_event()
        lane = self._last = next(self._lanes)
        if lane.used is not None:
            lane.used.synchronize()
        *starts, size = accumulate((raw.nbytes + -raw.nbytes % _ALIGNMENT for raw in raws), initial=0)
        lane.source = raws[0] if raws[0].is_contiguous() and raws[0].is_pinned() else None
        skipped = 0 if lane.source is None else [*starts, size][1]  # the bytes that need no copy into the lane
        if lane.on_device is None or len(lane.on_device) < size:
            lane.on_device = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._copying.wait_stream(self._computing)  # the allocator may hand out memory that queued work reads
        if lane.pinned is None or len(lane.pinned) < size - skipped:
            lane.pinned = self._pinned(size - skipped)
        for raw, start in zip(raws, starts, strict=True):
            if start >= skipped:
                _placed(lane.pinned, start - skipped, raw).copy_(raw)
        with self._api.stream(self._copying):
            if lane.source is not None:
                _placed(lane.on_device, 0, lane.source).copy_(lane.source, non_blocking=True)
            if skipped < size:
                lane.on_device[skipped:size].copy_(lane.pinned[: size - skipped], non_blocking=True)
        self._computing.wait_stream(self._copying)
        return [_placed(lane.on_device, start, raw) for raw, start in zip(raws, starts, strict=True)]

    def send_once(self, values: torch.Tensor) -> torch.Tensor:
        return copy_to(self.device, values)

    def close(self) -> None:
        self._computing.synchronize()
        super().close()


def _placed(buffer: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    return buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)


def feed_for(device: torch.device, resident: Resident | None) -> Feed:
    return StreamedFeed(device, resident) if device.type in ("cuda", "xpu") else Feed(device, resident)
