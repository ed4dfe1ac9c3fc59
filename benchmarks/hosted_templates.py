"""The share of ComfyUI's official templates that the switch takes over, weighted by use.

COMFY/.venv/bin/python benchmarks/hosted_templates.py COMFY FOLDER, after hosted_parity.py has written to that folder.

A template counts if this ComfyUI has all its nodes and at least one is a text-encoder loader, bypassed ones included.
Its weight is the `usage` in the templates' index. It is covered if, for every such loader, the switch's own code
replaces the node, and the kind of encoder passed in hosted_parity.py. Templates name their files but do not hold them,
so FILES says which model each name is, and the switch is asked with that model's thin file. An unknown name, or a type
that hosted_parity.py did not run with that model, counts as not covered.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from importlib import metadata, resources
from pathlib import Path

import _testbed  # noqa: F401
import comfy_host
import hosted_kinds
import thin_models as m

_FRONTEND_NODES = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
_SUBGRAPH_INPUT = -10  # the id that links from a subgraph's inputs start at
WIDGETS = {
    "CLIPLoader": ("clip_name", "type", "device"),
    "DualCLIPLoader": ("clip_name1", "clip_name2", "type", "device"),
    "TripleCLIPLoader": ("clip_name1", "clip_name2", "clip_name3"),
    "QuadrupleCLIPLoader": ("clip_name1", "clip_name2", "clip_name3", "clip_name4"),
    "LTXAVTextEncoderLoader": ("text_encoder", "ckpt_name", "device"),
}
# The first pattern that matches the start of a file's name gives the models that may stand for it.
FILES = {
    "clip_l": (m.CLIP_L, m.CLIP_L_UNPROJECTED),
    "clip_g": (m.CLIP_G,),
    "t5xxl": (m.T5_XXL,),
    "t5-base": (m.T5_BASE,),
    "t5gemma": (m.T5_GEMMA,),
    "umt5_xxl": (m.UMT5_XXL,),
    "byt5": (m.BYT5,),
    "jina_clip_v2": (m.JINA,),
    "llava_llama3": (m.LLAVA,),
    "llama_3.1": (m.LLAMA,),
    "mistral_3_small_flux2": (m.MISTRAL_PRUNED,),
    "ministral-3-3b|ernie-image-prompt-enhancer": (m.MINISTRAL,),
    "qwen_2.5_vl_7b": (m.QWEN25_7B,),
    "qwen_2.5_vl_fp16": (m.QWEN25_3B,),
    "qwen_0.6b_ace15": (m.ACE_06B,),
    "qwen_1.7b_ace15": (m.ACE_2B,),
    "qwen_4b_ace15": (m.ACE_4B,),
    "qwen_3_06b": (m.QWEN3_06B,),
    "qwen_3_4b": (m.QWEN3_4B,),
    "qwen_3_8b": (m.QWEN3_8B,),
    "ovis_2.5": (m.QWEN3_2B,),
    "qwen3vl_4b": (m.QWEN3VL_4B,),
    "qwen3vl_8b": (m.QWEN3VL_8B,),
    "qwen3vl_32b": (m.QWEN3VL_32B,),
    "qwen3.5_2b": (m.QWEN35_2B,),
    "qwen3.5_4b": (m.QWEN35_4B,),
    "minimax_music3.*pruned": (m.MUSIC_PRUNED,),
    "gpt_oss_20b": (m.GPT_OSS,),
    "gemma_2_2b": (m.GEMMA2,),
    "gemma_3_4b": (m.GEMMA3_4B,),
    "gemma_3_12B": (m.GEMMA3_12B,),
    "gemma4_e2b": (m.GEMMA4_E2B,),
    "gemma4_e4b": (m.GEMMA4_E4B,),
    "gemma4-12b-with-proj": (m.LTX_GEMMA4,),
    "ltx-2.3": (m.LTX_CHECKPOINT,),
    "ltx-2-19b": (m.LTX_CONNECTORS,),
}


def _link(graph, number):
    """(the node that it starts at, that node's slot). Subgraphs write links as objects, the root as lists."""
    for link in graph["links"]:
        if isinstance(link, dict) and link["id"] == number:
            return link["origin_id"], link["origin_slot"]
        if isinstance(link, list) and link[0] == number:
            return link[1], link[2]
    raise LookupError(f"no link {number}")


def _promoted_names(instance, subgraph):
    """The name that goes with each of a subgraph instance's widget values."""
    if proxies := instance.get("properties", {}).get("proxyWidgets"):
        return [name if owner == "-1" else None for owner, name in proxies]
    widget_links = {one.get("link") for node in subgraph["nodes"] for one in node.get("inputs", []) if "widget" in one}
    return [one["name"] for one in subgraph["inputs"] if widget_links & set(one["linkIds"])]


def _input(path, name, value):
    """What the page sends for an input. `path` is (graph, node) from the root down, and `value` the node's own."""
    *outer, (graph, node) = path
    number = next((one.get("link") for one in node.get("inputs", []) if one["name"] == name), None)
    if number is None:
        return value
    origin, slot = _link(graph, number)
    if origin == _SUBGRAPH_INPUT:
        instance, name = outer[-1][1], graph["inputs"][slot]["name"]
        values = dict(zip(_promoted_names(instance, graph), instance.get("widgets_values") or [], strict=False))
        return _input(outer, name, values.get(name) or value)
    source = next(one for one in graph["nodes"] if one["id"] == origin)
    return source["widgets_values"][0] if source["type"] == "PrimitiveNode" else [str(origin), slot]


def flattened(workflow):
    """The path to each node, with subgraphs opened."""
    subgraphs = {one["id"]: one for one in workflow.get("definitions", {}).get("subgraphs", [])}

    def walk(graph, outer):
        for node in graph["nodes"]:
            path = [*outer, (graph, node)]
            yield from walk(subgraphs[node["type"]], path) if node["type"] in subgraphs else [path]

    return list(walk(workflow, []))


def api_node(path):
    node = path[-1][1]
    values = zip(WIDGETS[node["type"]], node["widgets_values"], strict=False)
    return {"class_type": node["type"], "inputs": {name: _input(path, name, value) for name, value in values}}


def _file_inputs(node):
    return [name for name in node["inputs"] if name not in ("type", "device")]


def kinds_of(node):
    """The kinds that the loader needs: its class, and that class on its format of file where that was run too."""
    names = [node["inputs"][name] for name in _file_inputs(node)]
    known = [next((models for start, models in FILES.items() if re.match(start, str(name))), ()) for name in names]
    found = []
    for kind in hosted_kinds.KINDS.values():
        if kind.loader != node["class_type"] or kind.type != node["inputs"].get("type", kind.type):
            continue
        files = {model.name for model in kind.files}
        same_format = all(word in str(names[0]) for word in kind.files[0].quant.split("_"))
        if same_format and all(files & {model.name for model in models} for models in known):
            found.append(kind)
    return found


def problem(node, passed):
    """Why the loader is not covered, or None."""
    import nodes

    from triptych.host.hosted import loader_nodes

    kinds = kinds_of(node)
    if not kinds:
        return f"no kind for {list(node['inputs'].values())}"
    for kind in kinds:
        if kind.name not in passed:
            return f"{kind.name} did not pass"
    if loader_nodes.sort_of(node["class_type"], nodes.NODE_CLASS_MAPPINGS[node["class_type"]]) is None:
        return f"the switch leaves {node['class_type']} to stock"
    return None


def templates():
    """(its entry in the index, its loaders as API nodes) for each template that counts."""
    import nodes

    folder = resources.files("comfyui_workflow_templates_json") / "templates"
    index = json.loads((folder / "index.json").read_bytes())
    for entry in {one["name"]: one for group in index for one in group["templates"]}.values():
        paths = flattened(json.loads((folder / f"{entry['name']}.json").read_bytes()))
        types = [path[-1][1]["type"] for path in paths]
        loaders = [api_node(path) for path, type in zip(paths, types, strict=True) if type in WIDGETS]
        if loaders and not set(types) - nodes.NODE_CLASS_MAPPINGS.keys() - _FRONTEND_NODES:
            yield entry, loaders


def load_all_nodes():
    import nodes
    import server

    async def load():
        server.PromptServer(asyncio.get_running_loop())  # some node files register with it; it is never started
        await nodes.init_extra_nodes(init_custom_nodes=False)

    asyncio.run(load())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    results = json.loads((arguments.folder / f"parity-{comfy_host.version(arguments.comfy)}.json").read_bytes())
    passed = {name for name, result in results.items() if result["passed"]}
    hosted_kinds.start(arguments.comfy, arguments.folder)
    load_all_nodes()
    comfy_host.import_pack()

    uses, counts, problems = Counter(), Counter(), {}
    for entry, loaders in templates():
        for node in loaders:
            if repr(node) not in problems:
                problems[repr(node)] = problem(node, passed)
        outcome = next(filter(None, (problems[repr(node)] for node in loaders)), None)
        if outcome is None:
            streamed = all(results[kind.name]["weights"] == "streamed" for node in loaders for kind in kinds_of(node))
            outcome = "covered, streamed" if streamed else "covered, in part on stock's weights"
        uses[outcome] += entry["usage"]
        counts[outcome] += 1
    print(f"comfyui-workflow-templates-json {metadata.version('comfyui-workflow-templates-json')}")
    for outcome, count in uses.most_common():
        print(f"{count / uses.total():7.2%} of use, {counts[outcome]:3} templates: {outcome}")
    covered = sum(count for outcome, count in uses.items() if outcome.startswith("covered"))
    print(f"{covered / uses.total():7.2%} of the use of {counts.total()} templates is covered")


if __name__ == "__main__":
    main()
