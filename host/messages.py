"""What each node has to say now. The page's script asks for it, and draws it as text.

ComfyUI reuses a node's result whenever its inputs, and those of every node before it, are the same: in a later run,
under another id, in another workflow. So a message is filed under those inputs, and is found whenever its result is.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ..engine.hashing import digest

EVENT = "triptych.messages"
MAX_MESSAGES = 1024
MAX_RUNS = 16
_PACKAGE = __name__.removesuffix("host.messages")

Graph = Mapping[str, Mapping[str, Any]]  # as submitted, with subgraphs flattened


@dataclass(frozen=True)
class Call:
    """One call of a CLIP's."""

    model: str
    seconds: float
    way: str | None  # where its last pass ran, and who held the weights; None for a cache hit


@dataclass
class _Message:
    run: str
    calls: list[Call] = field(default_factory=list)
    report: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    tokens: list[dict[str, Any]] = field(default_factory=list)
    charts: list[dict[str, Any]] = field(default_factory=list)


_lock = threading.Lock()  # nodes write from the executor's thread, and the page reads from the server's
_messages: OrderedDict[str, _Message] = OrderedDict()  # by signature, the longest unused first
_graphs: OrderedDict[str, Graph] = OrderedDict()  # of the latest runs
_fingerprints: dict[str, dict[str, object]] = {}  # by run and node: what the switch adds to ComfyUI's IS_CHANGED


def prompt_server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _progress() -> Any:
    return sys.modules["comfy_execution.progress"].get_progress_state()


def running_context() -> Any:
    """ComfyUI's ids of the run and the node that are being executed. None if there is none, or it does not tell."""
    with suppress(KeyError, AttributeError):
        context = sys.modules["comfy_execution.utils"].get_executing_context()
        if context is not None and _progress().dynprompt.has_node(context.node_id):
            return context
    return None


def running_node() -> Mapping[str, Any]:
    """The class_type and inputs of the node that is being executed, or nothing."""
    context = running_context()
    return {} if context is None else _progress().dynprompt.get_node(context.node_id)


def running_graph() -> Graph:
    """The graph of the run that is being executed. Call it only where `running_context` gives one."""
    return _progress().dynprompt.get_original_prompt()


def note_fingerprint(run: str, node_id: str, fingerprint: object) -> None:
    """Tell a node's messages apart by this too, as ComfyUI's cache does its results."""
    with _lock:
        _fingerprints.setdefault(run, {})[node_id] = fingerprint
        if len(_fingerprints) > MAX_RUNS:
            del _fingerprints[next(iter(_fingerprints))]


def _signature(graph: Graph, node_id: str, known: dict[str, str]) -> str:
    """A hash that is equal for two nodes whose results ComfyUI takes for the same. It marks their message as used."""
    if node_id not in known:
        known[node_id] = ""  # ends a loop among nodes that never run
        node = graph.get(node_id, {})
        content = [node.get("class_type"), node.get("is_changed"), node.get("fingerprint")]
        for name, value in sorted(node.get("inputs", {}).items()):
            is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in graph
            content.append((name, _signature(graph, value[0], known), value[1]) if is_link else (name, value))
        known[node_id] = digest(ascii(content))
        if known[node_id] in _messages:
            _messages.move_to_end(known[node_id])
    return known[node_id]


def _note_the_current_run() -> None:
    """Keep the executor's copy of the graph, which alone holds the values of IS_CHANGED."""
    state = _progress()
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
        visible = _progress().dynprompt.get_real_node_id(context.node_id)  # nodes can expand into others
        key = _signature(_graphs.get(context.prompt_id, {}), visible, {})
        if key not in _messages or _messages[key].run != context.prompt_id:
            _messages[key] = _Message(context.prompt_id)
        yield _messages[key]
        while len(_messages) > MAX_MESSAGES:
            _messages.popitem(last=False)
    server.send_sync(EVENT, {"prompt_id": context.prompt_id}, server.client_id)


def show_on_node(notices: Iterable[str]) -> None:
    """Add notices to the running node, stock's included. Call it with none too, which clears an earlier run's."""
    with _running_nodes_message() as message:
        message.notices = list(dict.fromkeys([*message.notices, *notices]))


def show_report(lines: Iterable[str]) -> None:
    """Add lines to the running node that say what it did."""
    with _running_nodes_message() as message:
        message.report = list(dict.fromkeys([*message.report, *lines]))


def show_call(call: Call) -> None:
    """Count a call into the running node's line on what it took."""
    with _running_nodes_message() as message:
        message.calls.append(call)


def show_progress_text(context: Any, text: str) -> None:
    """Write beside the progress bar of the node that `running_context` gave."""
    with suppress(AttributeError):
        server = prompt_server()
        server.send_progress_text(text, context.node_id, server.client_id)


def show_tokens(encoders: Iterable[dict[str, Any]]) -> None:
    """Add the encoders of a token view to the running node."""
    with _running_nodes_message() as message:
        message.tokens = [*message.tokens, *encoders]


def show_chart(title: str, bars: list[dict[str, Any]]) -> None:
    """Add a bar chart to the running node. Each bar has a value and a label."""
    with _running_nodes_message() as message:
        message.charts = [*message.charts, {"title": title, "bars": bars}]


def _errors(entry: Mapping[str, Any]) -> dict[str, str]:
    """From a run's entry in the history: whatever stopped one of our nodes, and our errors in any node."""
    events = (entry.get("status") or {}).get("messages", ())
    return {
        event["node_id"]: event["exception_message"].strip()
        for kind, event in events
        if kind == "execution_error"
        and (event["node_type"].startswith("Triptych") or event["exception_type"].startswith(_PACKAGE))
    }


def _line(calls: list[Call], has_run: bool) -> str:
    model, misses = " + ".join(dict.fromkeys(call.model for call in calls)), [call for call in calls if call.way]
    if not has_run:
        return f"{model}: nothing has changed since the last run"
    if not misses:
        return f"{model}: cache hit"
    hits = f"; {len(calls) - len(misses)} of {len(calls)} from the cache" if len(misses) < len(calls) else ""
    return f"{model}: {sum(call.seconds for call in calls):.2f} s {misses[-1].way}{hits}"


def _content(message: _Message, run: str, node: Mapping[str, Any]) -> dict[str, Any]:
    content = {name: value for name, value in vars(message).items() if name not in ("run", "calls")}
    has_run = message.run == run
    if message.calls and not (has_run and node.get("class_type") == "TriptychEncode"):  # that has a line for each
        content["report"] = [_line(message.calls, has_run), *(message.report if has_run else ())]
    return content


def graph_of(run: str) -> Graph:
    """That of one of the latest runs. A node that the switch ran has a `fingerprint`."""
    with _lock:
        _note_the_current_run()
        return _graphs.get(run, {})


def messages_of(run: str) -> dict[str, Any]:
    """A run's messages, by node id. It is not `known` if it was taken out of the queue, or ran before a restart."""
    queue = prompt_server().prompt_queue
    running, waiting = ([item[1] for item in items] for items in queue.get_current_queue_volatile())
    is_waiting = run in waiting or (run in running and _progress().prompt_id != run)
    graph = graph_of(run)
    entry = queue.get_history(prompt_id=run).get(run, {})
    nodes: dict[str, Any] = {}
    with _lock:
        known: dict[str, str] = {}
        for node_id, node in graph.items():
            message = _messages.get(_signature(graph, node_id, known))
            if message is not None and any((content := _content(message, run, node)).values()):
                nodes[node_id] = content
    nodes |= {node_id: {"error": text} for node_id, text in _errors(entry).items()}
    is_finished = not is_waiting and run not in running
    return {"finished": is_finished, "waiting": is_waiting, "known": bool(graph or entry), "nodes": nodes}
