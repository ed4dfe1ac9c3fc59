"""Encodes queued prompts while their encoder is on the GPU, so that a queue brings it there less often.

The upcoming encode nodes run for real, and their outputs are dropped. What the encoder computed stays in the cache,
under the keys that their own jobs will make. So a wrong guess costs only time.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

import comfy.model_management as management
import nodes

from ...engine.cache import CACHE
from ...notices import gathering
from .. import compat
from ..clip.protocols import Clip
from ..graph import Job, is_trusted, jobs
from ..ui import messages, settings
from .inputs import Evaluation, Unknown

TIME_FACTOR = 2  # queued prompts may take this many times as long as the call that loaded the encoder
_MOST_JOBS = 64
_has_run: set[str] = set()  # the signatures of the running graph's encode nodes that ComfyUI has run


def _upcoming(queue: list[Job], evaluation: Evaluation) -> Iterator[tuple[Job, str]]:
    """Yield each encode node that is still to run: the rest of the running graph, then the waiting jobs."""
    seen = set(_has_run)
    for job in queue[:_MOST_JOBS]:
        evaluation.turn_to(job)
        for node_id in evaluation.encoders():
            if job.signature(node_id) not in seen:
                seen.add(job.signature(node_id))
                yield job, node_id


def _encode_until(deadline: float, queue: list[Job], evaluation: Evaluation) -> int:
    """Run upcoming nodes, and return how many left a new result for their job. One that has started is finished."""
    count = 0
    for job, node_id in _upcoming(queue, evaluation):
        management.throw_exception_if_processing_interrupted()
        if time.perf_counter() >= deadline or not CACHE.has_room_to_prefetch:
            break
        compat.clean_up_after_node()
        kept_before = CACHE.prefetched_bytes
        with CACHE.prefetching(job.id), gathering(logged=False), suppress(Unknown):
            evaluation.run(node_id)
        if CACHE.prefetched_bytes > kept_before:
            count += 1
    return count


def after_call(clip: Clip, loading_seconds: float) -> None:
    """Note that the running node has called this CLIP. `loading_seconds` is the call's time if it loaded weights."""
    deadline, context = time.perf_counter() + TIME_FACTOR * loading_seconds, compat.running_context()
    queue = [] if context is None else jobs()
    if not queue or queue[0].id != context.prompt_id or context.node_id not in queue[0].graph:
        return
    running = queue[0]
    CACHE.drop_prefetched(unless_for={job.id for job in queue})
    _has_run.intersection_update(map(running.signature, running.graph))
    _has_run.add(running.signature(context.node_id))
    link = running.links(context.node_id).get("clip")
    if not loading_seconds or link is None or not settings.ENCODE_AHEAD.is_on():
        return
    # Another pack's node may have changed the CLIP that it was given before it called it.
    if not is_trusted(nodes.NODE_CLASS_MAPPINGS[running.graph[context.node_id]["class_type"]]):
        return
    if count := _encode_until(deadline, queue, Evaluation(clip, (running.signature(link[0]), link[1]))):
        messages.show_report([f"Also encoded {count} upcoming {'prompt' if count == 1 else 'prompts'}"])
