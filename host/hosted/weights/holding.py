"""Who holds the weights for the next pass: ComfyUI, or nobody, which is streaming."""

import torch

from ....engine import selfcheck
from ....engine.placement import largest_matrix, resident_size, working_set
from ....errors import TriptychError
from ....model_management import CPU
from ....notices import notify
from ...memory import HostMemory
from ..request import Request
from .skeleton import Skeleton
from .stock_weights import StockWeights, why_not_stock


class Holding:
    def __init__(self, request: Request, skeleton: Skeleton) -> None:
        self._request, self._skeleton = request, skeleton
        self._why_not_stock = why_not_stock(request, skeleton)
        self._stock: StockWeights | None = None
        if skeleton.unstreamable and self._why_not_stock:
            raise self._neither(self._why_not_stock)

    def _neither(self, obstacle: str) -> TriptychError:
        return TriptychError(
            f"{self._request.label} can neither be streamed ({self._skeleton.unstreamable}) nor be held by ComfyUI "
            f"({obstacle}). Use ComfyUI's own loader, or another version of the file."
        )

    def would_hold_for_generation(self, device: torch.device) -> bool:
        return self._request.weights == "auto" and device != CPU and self._why_not_stock is None

    def _stock_is_better(self, device: torch.device, rows: int, generating: bool) -> bool:
        """On a GPU, when it evicts nothing. Generation there would cross the bus with every weight for every token."""
        if device == CPU or not selfcheck.is_sound(device):
            return False
        if generating or (self._stock is not None and self._stock.is_on(device)):
            return True
        source = self._skeleton.streaming.source
        tables = sum(source.weights[key].stored.size for key in source.tables if key in source.weights)
        working = working_set(largest_matrix(source), rows, patched=False)
        return HostMemory().may_keep(resident_size(source) + tables, working, device)

    def choose(self, device: torch.device, rows: int, generating: bool, altered: bool) -> StockWeights | None:
        """None streams. `altered` says that the skeleton has changes which a second model would not have."""
        request, needed = self._request, self._skeleton.unstreamable
        preferred = request.weights == "auto" and self._stock_is_better(device, rows, generating)
        if not (needed or preferred or request.weights == "stock"):
            return None
        obstacle = self._why_not_stock
        if altered:
            obstacle = "another node has changed its layers, as a bypass LoRA does"
        elif device != request.device:
            obstacle = "another node has moved it"
        if obstacle is None and self._stock is None:
            built = StockWeights(request, self._skeleton)
            obstacle = self._why_not_stock = built.misread
            self._stock = None if built.misread else built
        if obstacle is None:
            if needed and request.weights != "stock":
                notify(f"{request.label} is not streamed, but held by ComfyUI: {needed}.")
            return self._stock
        if needed:
            raise self._neither(obstacle)
        if request.weights == "stock":
            notify(f"{request.label} is streamed, not held by ComfyUI: {obstacle}.")
        return None
