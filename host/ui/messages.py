"""What each node has to say now. The page's script asks for it, and draws it as text.

ComfyUI reuses a node's result whenever its inputs, and those of every node before it, are the same: in a later run,
under another id, in another workflow. So a message is filed under those inputs, and is found whenever its result is.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ...engine.stats import CallStats
from ...notices import notify
from ..compat import current_run, prompt_server, running_context
from ..graph import Graph, Job, jobs

EVENT = "triptych.messages"
MAX_MESSAGES = 1024
MAX_RUNS = 16
_PACKAGE = __name__.removesuffix("host.ui.messages")


@dataclass
class _Message:
    run: str
    calls: list[tuple[str, CallStats]] = field(default_factory=list)  # each with its model's name
    report: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    for_this_run: list[str] = field(default_factory=list)  # notices that go when the result is reused
    tokens: list[dict[str, Any]] = field(default_factory=list)
    charts: list[dict[str, Any]] = field(default_factory=list)


_lock = threading.Lock()  # nodes write from the executor's thread, and the page reads from the server's
_messages: OrderedDict[str, _Message] = OrderedDict()  # by signature, the longest unused first
_graphs: OrderedDict[str, Graph] = OrderedDict()  # of the latest runs
_fingerprints: dict[str, dict[str, object]] = {}  # by run and node: what the switch adds to ComfyUI's IS_CHANGED


def note_fingerprint(run: str, node_id: str, fingerprint: object) -> None:
    """Tell a node's messages apart by this too, as ComfyUI's cache does its results."""
    with _lock:
        _fingerprints.setdefault(run, {})[node_id] = fingerprint
        if len(_fingerprints) > MAX_RUNS:
            del _fingerprints[next(iter(_fingerprints))]


def _messages_in(graph: Graph) -> dict[str, _Message]:
    """Return the messages of a graph's nodes by node id, and mark them as recently used."""
    job, found = Job("", graph, ()), {}
    for node_id in graph:
        if (signature := job.signature(node_id)) in _messages:
            _messages.move_to_end(signature)
            found[node_id] = _messages[signature]
    return found


def _note_the_current_run() -> None:
    """Keep the executor's copy of the graph, which alone holds the values of IS_CHANGED."""
    state = current_run()
    graph, fingerprints = state.dynprompt.get_original_prompt(), _fingerprints.get(state.prompt_id, {})
    marked = {name: {**graph[name], "fingerprint": fingerprints[name]} for name in fingerprints if name in graph}
    _graphs[state.prompt_id] = {**graph, **marked}
    while len(_graphs) > MAX_RUNS:
        _graphs.popitem(last=False)


@contextmanager
def _running_nodes_message() -> Iterator[_Message]:
    """Yield the running node's message, which is new at its first use in a run. With no server it goes nowhere."""
    context, server = running_context(), prompt_server()
    if context is None or server is None:
        yield _Message("")
        return
    with _lock:
        _note_the_current_run()
        visible = current_run().dynprompt.get_real_node_id(context.node_id)  # nodes can expand into others
        key = Job("", _graphs[context.prompt_id], ()).signature(visible)
        if key not in _messages or _messages[key].run != context.prompt_id:
            _messages[key] = _Message(context.prompt_id)
        _messages.move_to_end(key)
        yield _messages[key]
        while len(_messages) > MAX_MESSAGES:
            _messages.popitem(last=False)
    server.send_sync(EVENT, {"prompt_id": context.prompt_id}, server.client_id)


def show_on_node(notices: Iterable[str]) -> None:
    """Add notices to the running node, stock's included. Call it with none too, which clears an earlier run's."""
    with _running_nodes_message() as message:
        message.notices = list(dict.fromkeys([*message.notices, *notices]))


def show_for_this_run(notice: str) -> None:
    """Give a notice that stays on the running node only until the next run."""
    notify(notice)
    with _running_nodes_message() as message:
        message.for_this_run.append(notice)


def show_report(lines: Iterable[str]) -> None:
    """Add lines to the running node that say what it did."""
    with _running_nodes_message() as message:
        message.report = list(dict.fromkeys([*message.report, *lines]))


def show_call(model: str, stats: CallStats) -> None:
    """Count a call into the running node's line on what it took."""
    with _running_nodes_message() as message:
        message.calls.append((model, stats))


def show_tokens(encoders: Iterable[dict[str, Any]]) -> None:
    """Add the encoders of a token view to the running node."""
    with _running_nodes_message() as message:
        message.tokens = [*message.tokens, *encoders]


def show_chart(title: str, bars: list[dict[str, Any]]) -> None:
    """Add a bar chart to the running node. Each bar has a value and a label."""
    with _running_nodes_message() as message:
        message.charts = [*message.charts, {"title": title, "bars": bars}]


def _errors(entry: Mapping[str, Any]) -> dict[str, str]:
    """Find in a run's history whatever stopped one of our nodes, and our errors in any node."""
    events = (entry.get("status") or {}).get("messages", ())
    return {
        event["node_id"]: event["exception_message"].strip()
        for kind, event in events
        if kind == "execution_error"
        and (event["node_type"].startswith("Triptych") or event["exception_type"].startswith(_PACKAGE))
    }


def _line(calls: list[tuple[str, CallStats]], has_run: bool) -> str:
    model, misses = " + ".join(dict.fromkeys(name for name, _ in calls)), [stats for _, stats in calls if stats.passes]
    if not has_run:
        return f"{model}: nothing has changed since the last run"
    if not misses:
        return f"{model}: cache hit"
    hits = f"; {len(calls) - len(misses)} of {len(calls)} from the cache" if len(misses) < len(calls) else ""
    return f"{model}: {replace(misses[-1], seconds=sum(stats.seconds for _, stats in calls))}{hits}"


def _content(message: _Message, run: str, node: Mapping[str, Any]) -> dict[str, Any]:
    content = {name: value for name, value in vars(message).items() if name not in ("run", "calls", "for_this_run")}
    has_run = message.run == run
    content["notices"] = [notice for notice in message.notices if has_run or notice not in message.for_this_run]
    if message.calls and not (has_run and node.get("class_type") == "TriptychEncode"):  # that has a line for each
        content["report"] = [_line(message.calls, has_run), *(message.report if has_run else ())]
    return content


def graph_of(run: str) -> Graph:
    """Return the graph of one of the latest runs. A node that the switch ran has a `fingerprint`."""
    with _lock:
        _note_the_current_run()
        return _graphs.get(run, {})


def messages_of(run: str) -> dict[str, Any]:
    """Return a run's messages by node id. It is not `known` if it left the queue unrun, or ran before a restart."""
    is_queued, graph = any(job.id == run for job in jobs()), graph_of(run)
    entry = prompt_server().prompt_queue.get_history(prompt_id=run).get(run, {})
    nodes: dict[str, Any] = {}
    with _lock:
        for node_id, message in _messages_in(graph).items():
            if any((content := _content(message, run, graph[node_id])).values()):
                nodes[node_id] = content
    nodes |= {node_id: {"error": text} for node_id, text in _errors(entry).items()}
    is_waiting = is_queued and current_run().prompt_id != run
    return {"finished": not is_queued, "waiting": is_waiting, "known": bool(graph or entry), "nodes": nodes}
