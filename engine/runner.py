"""Run any function on a weight set: with its files open, on the best device that works, and checked for NaN."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, TypeVar

import torch

from ..errors import NotFiniteError
from ..model_management import Numerics, exact_arithmetic
from ..weights.weight_set import WeightSet
from .linear import Patches, Weights
from .placement import place, planned_memory, release
from .runtime import Runtime
from .stack_room import with_stack_room
from .stats import count_pass, note_arithmetic
from .transfer import Feed, Resident
from .values import Total, all_finite, own_copy, tensors_in

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Runner:
    """Weights that it leaves on a device stay there until `release`, or for as long as it lives."""

    source: WeightSet
    name: str  # of the model, for messages
    _residents: set[Resident] = field(default_factory=set)

    def release(self) -> int:
        """Take the weights off every device, and return the bytes freed. The next pass fetches them again."""
        return release(self._residents)

    def check_finite(self, stages: dict[str, Total], result: Any, altered: bool) -> None:
        bad = next((stage for stage, total in stages.items() if not isfinite(total)), None)
        if bad is None and not all(all_finite(tensor) for tensor in tensors_in(result)):
            bad = "its output"
        if bad is not None:
            other_cause = " LoRAs, sliders or embeddings may also be too strong." if altered else ""
            raise NotFiniteError(
                f"{self.name} from {self.source.label} gave NaN or infinity, first in {bad}. "
                f"The file is probably damaged: download it again.{other_cause}",
                bad,
            )

    def run(
        self,
        function: Callable[[Weights], Result],
        device: torch.device,
        numerics: Numerics,
        runtime: Runtime,
        rows: int,
        patches: Patches | None = None,
        altered: bool = False,
        check: bool = True,
    ) -> tuple[Result, torch.device]:
        """Return the function's result, on the CPU, and the device that made it. The function may be called again.

        `rows` is how many tokens go through the layers at once. `altered` says that a slider or the like is applied.
        """

        def one_pass(feed: Feed) -> Result:
            with torch.no_grad(), exact_arithmetic(feed.device), self.source.files() as files:
                weights = Weights(self.source, files, numerics, patches, feed)
                result = own_copy(with_stack_room(lambda: function(weights)))
            note_arithmetic(weights.arithmetic)
            if check:
                self.check_finite(weights.watched, result, altered or patches is not None)
            return result

        working = planned_memory(self.source, rows, patches) + runtime.memory.reserved()
        result, used = place(self.source, device, working, runtime.memory, self._residents, one_pass, numerics.compute)
        count_pass(used, "resident" if any(one.size for one in self._residents if one.active) else "streamed")
        return result, used
