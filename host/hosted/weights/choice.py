"""Who holds the weights for the next pass: ComfyUI, in the twin, or nobody, which is streaming."""

from typing import Any

import torch

from ....engine import selfcheck
from ....engine.placement import largest_matrix, resident_size, working_set
from ....errors import TriptychError
from ....model_management import CPU
from ....notices import notify
from ...memory import HostMemory
from ..call import Call
from ..floor import cause_of, is_final
from ..request import Request
from .quantised_products import Probes
from .skeleton import Skeleton
from .twin import Twin, why_no_twin


class Choice:
    def __init__(self, request: Request, skeleton: Skeleton, device: torch.device) -> None:
        self._request, self._skeleton, self._device = request, skeleton, device
        self.obstacle = why_no_twin(request, skeleton)
        self.twins: dict[tuple[torch.device, bool], Twin] = {}  # by the device, and whether it may be dynamic
        self.probes = Probes(skeleton, needed=self.obstacle is None)
        if skeleton.unstreamable and self.obstacle:
            raise TriptychError(
                f"{request.label} can neither be streamed ({skeleton.unstreamable}) nor be held by ComfyUI "
                f"({self.obstacle}). Use ComfyUI's own loader, or another version of the file."
            )

    def twin(self, patcher: Any) -> Twin:
        """The twin for this patcher, which is built at its first use. Stock's dynamic patcher takes no hooks."""
        if self.obstacle:
            raise TriptychError(self.obstacle)
        device, dynamic = patcher.load_device, patcher.forced_hooks is None and patcher.current_hooks is None
        usual = self.twins.get((device, True))
        if usual is not None and (dynamic or not usual.is_dynamic):
            return usual
        if (device, dynamic) not in self.twins:
            try:
                twin = Twin(self._request, self._skeleton, None if device == self._device else device, dynamic)
            except Exception as error:
                if not is_final(error) and not self._skeleton.unstreamable:
                    self.obstacle = cause_of(error)
                raise
            self.twins[device, dynamic] = twin
        return self.twins[device, dynamic]

    def wants_quantised_products(self, generating: bool) -> bool:
        is_on = self.probes.are_on or (generating and not self.probes.are_complete)
        return is_on and self.obstacle is None

    def only_stock_can(self, generating: bool, seen_quantised_products: bool) -> bool:
        """Whether streaming would fail, or give other numbers than stock. The node then says why."""
        reason = self._skeleton.unstreamable
        if any(key in self._skeleton.streaming.edits for key in self._skeleton.made):
            reason = "a LoRA or merge changes a weight that ComfyUI makes as it loads"
        if seen_quantised_products or self.wants_quantised_products(generating):
            reason = "ComfyUI multiplies in the file's own few bits here, which only it can do"
        if reason and self._request.weights != "stock":
            notify(f"{self._request.label} is not streamed, but held by ComfyUI: {reason}.")
        return reason is not None

    def holds_for_generation(self, device: torch.device) -> bool:
        """Whether ComfyUI should. Streamed to a GPU, every weight would cross the bus for every token."""
        on_gpu = device != CPU and selfcheck.is_sound(device)
        return on_gpu and self._request.weights == "auto" and self.obstacle is None

    def _evicts_nothing(self, device: torch.device, rows: int) -> bool:
        if (twin := self.twins.get((device, True))) is not None and twin.is_loaded:
            return True
        source = self._skeleton.streaming.source
        tables = sum(source.weights[key].stored.size for key in source.tables if key in source.weights)
        working = working_set(largest_matrix(source), rows, patched=False)
        return HostMemory().may_keep(resident_size(source) + tables, working, device)

    def prefers_stock(self, call: Call, generating: bool, is_rewired: bool) -> bool:
        """Whether ComfyUI should hold the weights, where either way would work."""
        if self._request.weights == "stock":
            obstacle = "another node has changed its layers, as a bypass LoRA does" if is_rewired else self.obstacle
            if obstacle:
                notify(f"{self._request.label} is streamed, not held by ComfyUI: {obstacle}.")
            return not obstacle
        if not self.holds_for_generation(call.device) or is_rewired:
            return False
        # Stock rounds a patched weight by where it lies, and an encode must not depend on how much VRAM was free.
        return generating or (not self._skeleton.streaming.edits and self._evicts_nothing(call.device, call.rows))
