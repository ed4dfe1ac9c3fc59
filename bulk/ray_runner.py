"""The same job on Ray Data. Each worker opens its own encoders; results come back to be written in one place."""

import inspect
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import Any
from unittest import mock

from ..errors import TriptychError, first_few, quoted
from .plan import Outcome, Plan
from .rows import Row

ROWS_PER_TASK = 32
RAY_WINDOW = 32_768  # rows; each window starts its workers anew


class Worker:
    def __init__(self, plan: Plan, settings: dict[str, Any]) -> None:
        self.plan, self.settings = plan, settings

    def _outcomes(self, batch: dict[str, Any]) -> list[Outcome]:
        rows = [json.loads(row) for row in batch["row"]]
        differing = [name for name, value in self.settings.items() if self.plan.settings.get(name) != value]
        if not differing and any(self.plan.stamp(text) != stamp for text, stamp in rows):
            differing = ["embeddings"]
        if differing:
            raise TriptychError(f"Its files differ from this machine's ({first_few(differing)}).")
        return list(self.plan.encode([Row("", "", text) for text, _ in rows]))

    def __call__(self, batch: dict[str, Any]) -> Any:
        import pyarrow

        try:
            outcomes, fatal = self._outcomes(batch), None
        except TriptychError as error:  # Ray would wrap it in pages of traceback
            outcomes, fatal = [Outcome(Row("", ""))] * len(batch["index"]), str(error)
        notes = [json.dumps([outcome.notices, outcome.error, fatal]) for outcome in outcomes]
        data = pyarrow.array([outcome.data for outcome in outcomes], pyarrow.large_binary())
        return pyarrow.table({"index": batch["index"], "data": data, "notes": notes})


def _encode(plan: Plan, here: Plan, workers: int | None, rows: Sequence[Row]) -> Iterator[Outcome]:
    import ray

    resources = ray.cluster_resources()
    devices = {str(arguments.get("device", "auto")) for arguments in plan.encoders}
    on_gpu = resources.get("GPU", 0) >= 1 and devices != {"cpu"}
    if not on_gpu and any(device.startswith("cuda") for device in devices):
        raise TriptychError("The Ray cluster has no GPU. Leave out --device.")
    machines = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not machines:
        raise TriptychError("The Ray cluster has no machine with a CPU to work on.")
    workers = workers or int(resources["GPU"] if on_gpu else len(machines))
    if workers > resources["GPU" if on_gpu else "CPU"]:
        raise TriptychError(f"The Ray cluster has no room for {workers} workers. Ask for fewer.")
    cores = 1 if on_gpu else max(1, int(min(machines)) // ceil(workers / len(machines)))
    tasks = ceil(len(rows) / ROWS_PER_TASK)
    # As JSON, since Arrow refuses the broken characters that must come back as a row's error.
    items = [{"index": index, "row": json.dumps([row.text, here.stamp(row.text)])} for index, row in enumerate(rows)]
    # Without a limit, a worker that always dies is restarted for ever. Ray 2.64 ends the catch-all that takes it.
    limits = {"max_restarts": 8, "max_task_retries": 8}
    if tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 64):
        named = inspect.signature(ray.data.Dataset.map_batches).parameters
        limits = {name: value for name, value in limits.items() if name in named}
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    results = ray.data.from_items(items, override_num_blocks=tasks).map_batches(
        Worker,
        fn_constructor_args=(plan, here.settings),
        batch_size=ROWS_PER_TASK,  # Ray refuses a GPU without it
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(workers, tasks)),
        num_cpus=cores,
        num_gpus=1 if on_gpu else 0,
        **limits,
    )
    try:
        for result in results.iter_rows():
            notices, error, fatal = json.loads(result["notes"])
            if fatal:
                raise TriptychError(f"A Ray worker stopped the job: {fatal}")
            yield Outcome(rows[result["index"]], result["data"], notices, error)
    except ray.exceptions.RayError as error:
        raise TriptychError(
            f"Ray failed: {quoted(str(error).strip().splitlines()[-1], 200)}. Every machine needs Triptych and the "
            "model files at the same paths. Run the command again to go on."
        ) from error


@contextmanager
def on_ray(
    address: str, plan: Plan, here: Plan, workers: int | None
) -> Iterator[Callable[[Sequence[Row]], Iterator[Outcome]]]:
    """Yield a function like `plan.encode`. The address `local` starts Ray on this machine, for this job only.

    `here` is the plan on the CPU, since the machine that runs the command may lack the workers' device.
    """
    local: dict[str, Any] = {}
    if address == "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 1 << 30}
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise TriptychError('Ray is not installed. In Triptych\'s folder, run: pip install ".[ray]"') from error
    # With no dashboard, Ray's API server only gathers usage statistics. Even when those are off, it asks the clouds'
    # metadata servers where it runs, and Ray has no option against that.
    try:
        with mock.patch("ray._private.node.Node.start_api_server", create=True):
            ray.init(address, logging_level="error", log_to_driver=False, **local)
    except (OSError, ValueError, RuntimeError) as error:
        raise TriptychError(f"Ray could not be reached at {quoted(address)}: {quoted(error, 200)}.") from error
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield partial(_encode, plan, here, workers)
    finally:
        ray.shutdown()
