"""What each node said in each run. The page asks for it, and shows it as a badge with a pop-up.

ComfyUI reuses a node's result whenever its inputs, and those of every node before it, are the same: in a later run,
under another id, in another workflow. So a message is also filed under those inputs, and found with its result.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...engine.lru import LRU
from ...notices import notify
from ..compat import current_run, prompt_server, running_context
from ..graph import Graph, Job, jobs
from . import report

MAX_MESSAGES = 1024
MAX_RUNS = 128
_PACKAGE = __name__.removesuffix("host.ui.messages")


@dataclass
class Message:
    run_number: int
    badge: str = ""
    calls: list[report.Call] = field(default_factory=list)
    report: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    for_this_run: list[str] = field(default_factory=list)  # notices that go when the result is reused
    view: dict[str, Any] = field(default_factory=dict)  # Inspect's `tokens`, or Compare's `chart`
    causes: list[str] = field(default_factory=list)  # other nodes whose inputs it is about


@dataclass
class Run:
    number: int  # in the order in which the runs started
    graph: Graph  # the executor's copy, which alone holds the values of IS_CHANGED
    fingerprints: dict[str, object] = field(default_factory=dict)  # by node: what the switch adds to IS_CHANGED
    messages: dict[str, Message] = field(default_factory=dict)  # of the nodes that it ran

    def as_job(self) -> Job:
        marked = {name: {**self.graph[name], "fingerprint": mark} for name, mark in self.fingerprints.items()}
        return Job("", {**self.graph, **marked}, ())

    # It keeps its signatures, so it is right only once ComfyUI has asked every node's IS_CHANGED.
    job = cached_property(as_job)


_lock = threading.RLock()  # nodes write from the executor's thread, and the page reads from the server's
_numbers = itertools.count()
_runs: dict[str, Run] = {}  # by id, the oldest first
_by_signature = LRU(lambda: MAX_MESSAGES)  # the messages for these inputs, the newest first


def note_run() -> Run:
    """Return the record of the executor's latest run, which is made at the first call."""
    state = current_run()
    with _lock:
        if state.prompt_id not in _runs:
            _runs[state.prompt_id] = Run(next(_numbers), state.dynprompt.get_original_prompt())
            if len(_runs) > MAX_RUNS:
                del _runs[next(iter(_runs))]
        return _runs[state.prompt_id]


def find_run(run_id: str) -> Run | None:
    """Return a run that has started, if it is one of the latest."""
    note_run()
    return _runs.get(run_id)


def note_fingerprint(node_id: str, fingerprint: object) -> None:
    """Tell a node's messages apart by this too, as ComfyUI's cache does its results."""
    with _lock:
        if node_id in (run := note_run()).graph:
            run.fingerprints[node_id] = fingerprint


@contextmanager
def on_node() -> Iterator[Message]:
    """Yield the running node's message, for the block to add to. With no server it goes nowhere."""
    context, server = running_context(), prompt_server()
    if context is None or server is None:
        yield Message(0)
        return
    with _lock:
        run = note_run()
        node_id = current_run().dynprompt.get_real_node_id(context.node_id)  # nodes can expand into others
        if node_id not in run.messages:
            run.messages[node_id] = Message(run.number)
            signature = run.job.signature(node_id)
            earlier = _by_signature.get(signature) or ()
            _by_signature.put(signature, (run.messages[node_id], *earlier[:MAX_RUNS]), 1)
        yield run.messages[node_id]
    server.send_sync("triptych.messages", {"prompt_id": context.prompt_id}, server.client_id)


def show_on_node(notices: Iterable[str]) -> None:
    """Add notices to the running node, stock's included. Call it with none too, which clears an earlier run's."""
    with on_node() as message:
        message.notices += notices


def show_for_this_run(notice: str) -> None:
    """Give a notice that stays on the running node only until the next run."""
    notify(notice)
    with on_node() as message:
        message.for_this_run.append(notice)


def show_report(lines: Iterable[str], badge: str = "") -> None:
    """Add lines to the running node that say what it did. The badge is a word or two, for a node with no calls."""
    with on_node() as message:
        message.report += lines
        message.badge = badge or message.badge


def show_call(call: report.Call) -> None:
    """Add a call of a CLIP to the running node and to the totals. A prefetched call has no node, and is not counted."""
    if running_context() is not None and call.stats.has_result:
        report.TOTALS.count(call.stats)
        with on_node() as message:
            message.calls.append(call)


def _errors(entry: Mapping[str, Any]) -> dict[str, str]:
    """Find in a run's history whatever stopped one of our nodes, and our errors in any node."""
    events = (entry.get("status") or {}).get("messages", ())
    return {
        event["node_id"]: event["exception_message"].strip()
        for kind, event in events
        if kind == "execution_error"
        and (event["node_type"].startswith("Triptych") or event["exception_type"].startswith(_PACKAGE))
    }


def _content(message: Message, has_run: bool) -> dict[str, Any]:
    badge, lines = message.badge, message.report
    if message.calls and has_run:
        badge, lines = report.badge(message.calls), [*report.lines(message.calls), *lines]
    elif message.calls:
        badge, lines = report.UNCHANGED, report.unchanged_lines(message.calls)
    notices = [notice for notice in message.notices if has_run or notice not in message.for_this_run]
    content = {"badge": badge, "report": list(dict.fromkeys(lines)), "notices": list(dict.fromkeys(notices))}
    return {**content, **message.view, "causes": list(message.causes)}


def _contents(run: Run, is_finished: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each node's message in this run, or else the one that came with the result that ComfyUI reuses."""
    job = run.job if is_finished or run.messages else run.as_job()
    for node_id in run.graph:
        until_then = (one for one in _by_signature.get(job.signature(node_id)) or () if one.run_number <= run.number)
        if message := run.messages.get(node_id) or next(until_then, None):
            yield node_id, _content(message, has_run=node_id in run.messages)


def messages_of(run_id: str) -> dict[str, Any]:
    """Return a run's messages by node id. It is not `known` if it left the queue unrun, or ran before a restart."""
    is_queued, run = any(job.id == run_id for job in jobs()), find_run(run_id)
    entry = prompt_server().prompt_queue.get_history(prompt_id=run_id).get(run_id, {})
    with _lock:
        contents = {} if run is None else dict(_contents(run, not is_queued))
    nodes = {node_id: content for node_id, content in contents.items() if any(content.values())}
    for node_id, text in _errors(entry).items():
        nodes[node_id] = {"error": text, "run": run_id, "causes": nodes.get(node_id, {}).get("causes", [])}
    is_waiting = is_queued and run is None
    return {"finished": not is_queued, "waiting": is_waiting, "known": bool(run or entry), "nodes": nodes}
