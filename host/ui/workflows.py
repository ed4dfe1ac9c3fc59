"""Which messages an open workflow shows: for each node, those of the latest run in which it had its present inputs.

The page names the workflow, and gives a hash of each node's inputs (web/inputs.js), both when it queues a run and
whenever it asks. So the page keeps no list of runs, and every tab gets the same answer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..graph import jobs
from ..hosted import switch
from . import messages


@dataclass(frozen=True)
class Workflow:
    """A workflow on a user's page, at one moment."""

    user: str | None
    name: str
    inputs: Mapping[str, int]  # by node id


_queued: dict[str, Workflow] = {}  # by run, in the order in which the user asked for them


def note_queued(run_id: str, workflow: Workflow) -> None:
    _queued[run_id] = workflow
    if len(_queued) > 2 * messages.MAX_RUNS:
        waiting = {job.id for job in jobs()}
        for gone in [one for one in _queued if one not in waiting and messages.find_run(one) is None]:
            del _queued[gone]


def messages_of(run_id: str) -> dict[str, Any]:
    """Return a run's messages as far as they hold under the present settings."""
    content, run = messages.messages_of(run_id), messages.find_run(run_id)
    if run is not None:
        content["nodes"] = switch.as_it_is_now(run.graph, set(run.fingerprints), content["nodes"])
    return content


def _started_runs(now: Workflow) -> Iterator[tuple[str, Workflow, bool]]:
    """Yield this workflow's runs, the last queued first, each with whether one was both queued and run after it."""
    latest_start = -1
    for run_id, then in reversed(_queued.items()):
        if (then.user, then.name) == (now.user, now.name) and (run := messages.find_run(run_id)):
            yield run_id, then, run.number < latest_start
            latest_start = max(latest_start, run.number)


def messages_for(now: Workflow) -> dict[str, Any]:
    """Return the messages by node id. An error ends with the next run, since a file may have been put right."""
    found, unsettled = {}, set(now.inputs)
    for run_id, then, is_superseded in _started_runs(now):
        if not (matching := {node_id for node_id in unsettled if then.inputs.get(node_id) == now.inputs[node_id]}):
            continue
        unsettled -= matching
        for node_id, message in messages_of(run_id)["nodes"].items():
            causes_remain = all(then.inputs.get(one) == now.inputs.get(one) for one in message.get("causes", ()))
            if node_id in matching and causes_remain and not (is_superseded and "error" in message):
                found[node_id] = message
    return found
