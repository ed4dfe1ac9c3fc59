"""Run any function on a weight set: with its files open, on the best device that works, and checked for NaN."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, TypeVar

import torch

from ..errors import NotFiniteError
from ..model_management import CPU, Numerics, exact_arithmetic, is_out_of_memory, is_out_of_ram
from ..weights.weight_set import WeightSet
from .joint import queued
from .joint.in_step import JointPass
from .joint.queued import QueuedPass
from .linear import Patches, Weights
from .placement import place, planned_memory, release
from .runtime import Runtime
from .stack_room import with_stack_room
from .tally import note_pass
from .transfer import Feed, Resident
from .values import Total, all_finite, own_copy, tensors_in

Result = TypeVar("Result")
_PLANNED_FOR_OTHERS = 512 << 20  # a device is asked to make this much more room for queued passes, at most
_MOST_FOR_OTHERS = 2 << 30  # and they may use this much, if it is free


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

    def _memory_with(self, others: Sequence[QueuedPass], rows: int, patches: Patches | None) -> int:
        """What a pass of these rows needs when the others go along. It has keys and values too, like the first."""
        states = sum(one.state_bytes for one in (*others, *others[:1]))
        return planned_memory(self.source, rows + sum(one.rows for one in others), patches) + states

    def run(
        self,
        function: Callable[[Weights], Result],
        device: torch.device,
        numerics: Numerics,
        runtime: Runtime,
        rows: int,
        patches: Patches | None = None,
        altered: bool = False,
        setting: Hashable = None,
    ) -> tuple[Result, torch.device]:
        """The function's result, on the CPU, and the device that made it. The function may be called again.

        `rows` is how many go through the layers at once. `altered` says that it adds something of the user's own.
        Queued passes that are on offer with this `setting` go along.
        """

        def one_pass(feed: Feed, joint: JointPass | None) -> Result:
            with torch.no_grad(), exact_arithmetic(feed.device), self.source.files() as files:
                weights = Weights(self.source, files, numerics, patches, feed)
                result = own_copy(
                    with_stack_room(lambda: function(weights) if joint is None else joint.run(weights, function))
                )
            self.check_finite(weights.watched, result, altered or patches is not None)
            if joint is not None:
                joint.keep_results()
            return result

        def attempt(feed: Feed) -> Result:
            others = offered[:] if feed.device == device else []
            offered.clear()  # they get one try
            free = runtime.memory.free(device) if others else 0
            room = min(free // 2 if device == CPU else free, working + _MOST_FOR_OTHERS)
            while others and self._memory_with(others, rows, patches) > room:
                others.pop()
            if offer is not None and others:
                try:
                    return one_pass(feed, JointPass(self.source, offer, others, runtime.check_cancelled))
                except RuntimeError as error:
                    if not is_out_of_memory(error) and not is_out_of_ram(error):
                        raise
            return one_pass(feed, None)

        offer, offered = queued.take(self, setting)
        working = planned_memory(self.source, rows, patches)
        planned = min(self._memory_with(offered, rows, patches), working + _PLANNED_FOR_OTHERS) if offered else working
        result, used = place(self.source, device, planned, runtime.memory, self._residents, attempt, numerics.compute)
        note_pass(used, "held by Triptych" if any(one.size for one in self._residents) else "streamed from the file")
        return result, used
