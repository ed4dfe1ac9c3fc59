"""The share of the official templates, by use, in which a second queued job needs no pass over its encoder.

COMFY/.venv/bin/python benchmarks/queued_templates.py COMFY FOLDER, after template_graphs.py has written to that folder.

Each template's text side runs twice in ComfyUI's executor, the second time with another prompt, and the second job's
passes are counted. The encoders are thin random files of the template's kind, texts are two tokens long, and any delay
is allowed, since thin files take no time to read. Nodes that need other models give values of the right type.
"""

import argparse
import copy
import logging
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import _testbed  # noqa: F401
import comfy_host
import comfy_queue
import hosted_kinds
import hosted_templates
import template_graphs
from queued_prompts import counted_passes

_PROMPTS = ("text", "prompt", "value", "tags", "caption", "text_g", "text_l", "t5xxl", "clip_l", "string_b")
_SHORT = {"max_length": 2, "duration": 1, "max_duration": 0.2}


class Vae:
    def encode(self, pixels):
        return torch.zeros(1, 4, 2, 8, 8)

    def spacial_compression_encode(self):
        return 8


def _stand_in(kind):
    values = {"VAE": Vae(), "IMAGE": hosted_kinds.image(0), "STRING": "a fox", "INT": 256, "FLOAT": 1.0}
    outputs = tuple(values.get(type) for type in kind.RETURN_TYPES)
    declared = {"INPUT_TYPES": classmethod(lambda cls: {"required": {}}), "RETURN_TYPES": tuple(kind.RETURN_TYPES)}
    return type("StandIn", (), {**declared, "FUNCTION": "run", "run": lambda self, **_: outputs})


def text_side(graph):
    """The encode nodes that the template runs, with all that they need and a Keep node behind each."""
    import nodes

    from triptych.host.ahead.cheap_nodes import is_cheap, is_encoder
    from triptych.host.ahead.evaluating import Evaluation
    from triptych.host.graphs import Job

    kinds = {name: nodes.NODE_CLASS_MAPPINGS[one["class_type"]] for name, one in graph.items()}
    job = Job("", graph, [name for name, kind in kinds.items() if getattr(kind, "OUTPUT_NODE", False)])
    (evaluation := Evaluation()).turn_to(job)
    encoders, side = list(evaluation.encoders()), {}
    waiting = encoders[:]
    while waiting:
        name = waiting.pop()
        side[name] = one = {"class_type": graph[name]["class_type"], "inputs": dict(graph[name]["inputs"])}
        if is_cheap(one["class_type"]) or is_encoder(one["class_type"]):
            waiting += [source for source, _ in job.links(name).values() if source not in side]
        elif one["class_type"] not in hosted_templates.WIDGETS:
            one["inputs"] = {}
        one["inputs"] |= {input: value for input, value in _SHORT.items() if input in one["inputs"]}
        one["inputs"] |= {"LoadImage": {"image": "picture.png"}, "LoraLoader": {"lora_name": "none.safetensors"}}.get(
            one["class_type"], {}
        )
    return comfy_queue.kept(side, *encoders)


def with_another_prompt(graph):
    graph = copy.deepcopy(graph)
    for one in graph.values():
        for name, value in one["inputs"].items():
            if name not in _PROMPTS or not isinstance(value, str) or one["class_type"] == "Keep":
                continue
            if one["class_type"] == "CLIPTextEncode" or value[:1] not in ("{", "["):  # other nodes parse their JSON
                one["inputs"][name] = "At dusk, " + value
    return graph


def _obstacles(stack):
    """Gives a list of the nodes that keep values from being worked out, from now on."""
    from triptych.host.ahead.evaluating import Unknown

    seen = []
    stack.enter_context(mock.patch.object(Unknown, "__init__", lambda self, text: seen.append(text)))
    return seen


def _waits(stack):
    """Gives a list of the shared rows for which a queued pass has waited for its own job, from now on."""
    from triptych.engine.joint import follower

    leave, seen = follower.leave_rather_than_repeat, []

    def noting(rows):
        seen.append(rows)
        leave(rows)  # it raises if the pass leaves
        seen.pop()

    stack.enter_context(mock.patch.object(follower, "leave_rather_than_repeat", noting))
    return seen


def outcome(graph):
    """None if the second job needs no pass, and else what stands in the way."""
    import nodes

    from triptych.engine.cache import CACHE
    from triptych.host.ahead.cheap_nodes import is_cheap, is_encoder

    with ExitStack() as stack:
        if any(
            "Checkpoint" in graph[one["inputs"]["clip"][0]]["class_type"]
            for one in graph.values()
            if "clip" in one["inputs"]
        ):
            return "an encoder of Load Checkpoint's, which has no thin file here"
        queue = stack.enter_context(comfy_queue.queue())
        for one in graph.values():
            name = one["class_type"]
            if name in hosted_templates.WIDGETS:
                if not (kinds := hosted_templates.kinds_of(one)):
                    return "no thin file of its encoder"
                files = stack.enter_context(hosted_kinds.thin(kinds[0]))
                one.update(hosted_kinds.stock_node(kinds[0], files))
            elif name != "Keep" and not is_cheap(name) and not is_encoder(name):
                nodes.NODE_CLASS_MAPPINGS[name] = _stand_in(nodes.NODE_CLASS_MAPPINGS[name])
        CACHE.forget()
        obstacles, waits = _obstacles(stack), _waits(stack)
        passes, counts = stack.enter_context(counted_passes()), []
        done = queue.run(graph, with_another_prompt(graph), after_each=lambda: counts.append(passes.call_count))
    if failure := done[0].error or done[1].error:
        return f"it does not run on thin files: {failure.strip()[:80]}"
    if counts[1] == counts[0] and "queued" in str(done[0].messages):
        return None
    if waits:
        return "it waits, to reuse the rows of a picture or a long start that it shares with the first job"
    in_the_way = [name for name in obstacles if "not generated" not in name]
    return f"its prompt needs {in_the_way[0]}" if in_the_way else "its encoder is not streamed, or has another LoRA"


def _shape(graph):
    """The same for templates whose text sides differ only in ids, prompts and sizes."""
    from triptych.host.graphs import Job

    def matters(one, value):
        return isinstance(value, list | bool) or one["class_type"] in hosted_templates.WIDGETS

    bare = {
        name: {**one, "inputs": {input: value for input, value in one["inputs"].items() if matters(one, value)}}
        for name, one in graph.items()
    }
    return frozenset(map(Job("", bare, ()).signature, bare))


def _furnish(folder):
    from PIL import Image
    from safetensors.torch import save_file

    for name in ("input", "models/loras"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    Image.fromarray((hosted_kinds.image(0)[0] * 255).byte().numpy()).save(folder / "input/picture.png")
    save_file({"unused": torch.zeros(1)}, folder / "models/loras/none.safetensors")


def main(options):
    os.environ.update(TRIPTYCH_CACHE_DIR="off", TRIPTYCH_REPLACE_LOADERS="1", TQDM_DISABLE="1")
    _furnish(options.folder)
    hosted_kinds.start(options.comfy, options.folder)
    hosted_templates.load_all_nodes()
    assert comfy_host.import_pack().NODE_CLASS_MAPPINGS
    logging.disable()
    from triptych.engine.joint import time_limit
    from triptych.host.hosted import switch

    switch.on_prompt({})
    time_limit.UNNOTICED = 600
    content, uses, counts, known = template_graphs.read(options.folder), Counter(), Counter(), {}
    for template in sorted(content["templates"], key=lambda template: -template["usage"]):
        if graph := text_side(template["graph"]):
            if (shape := _shape(graph)) not in known:
                known[shape] = outcome(graph) or "no pass"
                print(f"{template['name']}: {known[shape]}", flush=True)
            uses[known[shape]] += template["usage"]
            counts[known[shape]] += 1
    print(f"\n{template_graphs.PACKAGE} {content['version']}, {counts.total()} templates")
    for result, usage in uses.most_common():
        print(f"{usage / uses.total():7.2%} of use, {counts[result]:3} templates: {result}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args())
