"""ComfyUI's own queue and executor, in this process and with no socket. Runs inside a booted ComfyUI."""

import asyncio
import copy
import inspect
import itertools
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

_numbers = itertools.count()


@dataclass
class Done:
    """What one job gave."""

    values: dict = field(default_factory=dict)  # of its Keep nodes, by their names; a list for each
    seconds: float = 0.0
    error: str | None = None
    messages: dict = field(default_factory=dict)  # Triptych's, by node


class Keep:
    """An output node that hands its input to the caller of `run`."""

    FUNCTION, OUTPUT_NODE, RETURN_TYPES = "keep", True, ()
    INPUT_TYPES = classmethod(lambda cls: {"required": {"value": ("*",), "name": ("STRING",)}})
    IS_CHANGED = classmethod(lambda cls, **_: float("nan"))
    into = None

    def keep(self, value, name):
        Keep.into.values.setdefault(name, []).append(value)
        return ()


def node(kind, /, **inputs):
    return {"class_type": kind, "inputs": inputs}


def kept(graph, *names):
    """The graph, with a Keep node behind each of these."""
    return graph | {f"keep {name}": node("Keep", value=[name, 0], name=name) for name in names}


class Queue:
    def __init__(self, server):
        import execution

        self.server = server
        options = {"cache_type": execution.CacheType.CLASSIC, "cache_args": {"ram": 0, "ram_inactive": 0}}
        takes = inspect.signature(execution.PromptExecutor).parameters
        self.executor = execution.PromptExecutor(server, **{name: options[name] for name in options if name in takes})

    def _execute(self, item, number):
        from triptych.host.ui import messages

        done, began = Done(), time.perf_counter()
        Keep.into = done
        self.executor.execute(item[2], item[1], item[3], item[4])
        done.seconds = time.perf_counter() - began
        for kind, event in self.executor.status_messages:
            if kind in ("execution_error", "execution_interrupted"):
                done.error = event.get("exception_message", "interrupted")
        self.server.prompt_queue.task_done(number, self.executor.history_result, None)
        done.messages = messages.messages_of(item[1])["nodes"]
        return done

    def run(self, *graphs, after_each=lambda: None):
        """Queue them all, and then run them. The graphs are not validated."""
        queue, results = self.server.prompt_queue, []
        for graph in graphs:
            number, outputs = next(_numbers), [name for name, one in graph.items() if one["class_type"] == "Keep"]
            queue.put((number, f"job {number}", copy.deepcopy(graph), {}, outputs, {}))
        while queue.get_tasks_remaining():
            results.append(self._execute(*queue.get()))
            after_each()
        return results

    def one_by_one(self, *graphs):
        return [self.run(graph)[0] for graph in graphs]


@contextmanager
def queue():
    import nodes
    import server

    import triptych

    loop = asyncio.new_event_loop()
    with (
        mock.patch.object(server.PromptServer, "instance", None, create=True),
        mock.patch.object(server.FrontendManager, "init_frontend", return_value="."),
        mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, triptych.NODE_CLASS_MAPPINGS, Keep=Keep),
    ):
        made = server.PromptServer(loop)
        made.send_sync = mock.Mock()
        yield Queue(made)
    loop.close()
