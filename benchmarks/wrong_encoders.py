"""What the loaders say in the official templates: with their own files, and with an encoder of another width.

COMFY/.venv/bin/python benchmarks/wrong_encoders.py COMFY FOLDER, after template_graphs.py has written to that folder.

Only the loaders run, with the switch on, and no pass may start. An encoder is a thin random file under the template's
name. A diffusion model is a header with the tensors that ComfyUI's detection reads. In each template, every loader
whose CLIP is encoded with gets CLIP-L, Qwen3-0.6B and T5-XXL in turn, and each swap must be told the file to choose.
"""

import argparse
import copy
import logging
import os
import re
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import _testbed  # noqa: F401
import comfy_host
import diffusion_headers
import hosted_kinds
import hosted_templates
import template_graphs

_SWAPS = {"clip_l": "sd15", "qwen_3_06b": "anima", "t5xxl": "mochi"}  # with a kind that has this one file
_SAME_WIDTH = {"t5xxl": ("umt5", "t5xxl", "llava", "llama", "qwen3vl_8b"), "qwen_3_06b": ("qwen_3_06b", "qwen_0.6b")}
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}


def _thin_paths(kind):
    import folder_paths

    return hosted_kinds.paths(kind, folder_paths.models_dir)


def _furnish(graph, loaders, folder, stack):
    """Put the template's files into the folder."""
    for node in loaders:
        kind = hosted_templates.kinds_of(graph[node])[0]
        stack.enter_context(hosted_kinds.thin(kind))
        for input, name in graph[node]["inputs"].items():
            models = next((one for start, one in hosted_templates.FILES.items() if re.match(start, name)), ())
            for model, path in zip(kind.files, _thin_paths(kind), strict=True):
                link = folder / _FOLDERS.get(input, "text_encoders") / name
                if model.name in [one.name for one in models] and not link.exists():
                    link.symlink_to(path)
    names = [(kind, one["inputs"].get(input)) for one in graph.values() for input, kind in _FOLDERS.items()]
    for kind, name in names:
        if isinstance(name, str) and name.startswith("ltx-2") and (folder / kind / name).is_symlink():
            _with_diffusion_model(folder / kind / name)
        elif isinstance(name, str) and not (folder / kind / name).exists():
            diffusion_headers.write(folder / kind / name, "model.diffusion_model." * (kind == "checkpoints"))


def _with_diffusion_model(link):
    """LTX-2's checkpoint holds the text projection and the diffusion model."""
    from safetensors import safe_open

    with safe_open(link, "pt") as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    link.unlink()
    diffusion_headers.write(link, "model.diffusion_model.", shapes)


def said(graph, node):
    """(the loader's notices or error, whether it stopped the run)"""
    from triptych.errors import TriptychError
    from triptych.notices import log

    with mock.patch.object(log, "warning") as warning:
        try:
            comfy_host.run_in(graph, node)
        except TriptychError as error:
            return str(error), True
    return " ".join(call.args[1] for call in warning.call_args_list), False


def _is_encoded_with(graph, loader):
    from triptych.host.graph import Job

    job = Job("", graph, ())
    encoders = [node for node, one in graph.items() if "clip" in one["inputs"] and "Lora" not in one["class_type"]]
    sources = {node: {job.links(node)["clip"][0]} for node in encoders if "Generate" not in graph[node]["class_type"]}
    for found in sources.values():
        while further := {link[0] for one in found for link in job.links(one).values()} - found:
            found |= further
    return any(loader in found for found in sources.values())


def outcomes(graph, folder):
    """(for its own files, for the swaps)"""
    import folder_paths

    loaders = [node for node, one in graph.items() if one["class_type"] in hosted_templates.WIDGETS]
    if not all(hosted_templates.kinds_of(graph[node]) for node in loaders):
        return ("this ComfyUI cannot load its encoder",) * 2
    shutil.rmtree(folder, ignore_errors=True)
    for kind in ("text_encoders", *_FOLDERS.values()):
        (folder / kind).mkdir(parents=True)
    folder_paths.filename_list_cache.clear()
    with ExitStack() as stack:
        _furnish(graph, loaders, folder, stack)
        own = next(filter(None, (said(graph, node)[0] for node in loaders)), "nothing is said")
        results = []
        for node in (node for node in loaders if _is_encoded_with(graph, node)):
            input, right = next(item for item in graph[node]["inputs"].items() if item[0].startswith(("clip", "text")))
            for name, kind in _SWAPS.items():
                if not any(str(one).startswith(_SAME_WIDTH.get(name, name)) for one in graph[node]["inputs"].values()):
                    with hosted_kinds.thin(hosted_kinds.KINDS[kind]):
                        (link := folder / "text_encoders/swapped.safetensors").unlink(missing_ok=True)
                        link.symlink_to(_thin_paths(hosted_kinds.KINDS[kind])[0])
                        swapped = copy.deepcopy(graph)
                        swapped[node]["inputs"][input] = link.name
                        text, stopped = said(swapped, node)
                    results.append((right in text, stopped))
                    print(f"  {name}: {text}", flush=True)
    if not results:
        return own, "it only generates text"
    if not all(named for named, _ in results):
        return own, "the right file is not named"
    return own, f"the right file is named, {'and the run stops' if all(s for _, s in results) else 'in a notice'}"


def _shape(graph):
    """The same for templates with the same nodes and files."""
    files = (value for one in graph.values() for value in one["inputs"].values() if str(value).endswith(".safetensors"))
    kinds = {one["class_type"] for one in graph.values() if {"clip", "model", "positive"} & one["inputs"].keys()}
    return frozenset([*files, *kinds])


def main(options):
    os.environ.update(TRIPTYCH_CACHE_DIR="off", TRIPTYCH_REPLACE_LOADERS="1")
    hosted_kinds.start(options.comfy, options.folder)
    hosted_templates.load_all_nodes()
    assert comfy_host.import_pack().NODE_CLASS_MAPPINGS
    logging.disable()
    import folder_paths

    from triptych.engine import runner
    from triptych.host.hosted import switch

    switch.on_prompt({})
    runner.place = None  # no pass may start
    folder = options.folder / "templates_files"
    for kind in ("text_encoders", *_FOLDERS.values()):
        folder_paths.folder_names_and_paths[kind][0][:] = [str(folder / kind)]
    content, known = template_graphs.read(options.folder), {}
    uses, counts = [Counter(), Counter()], [Counter(), Counter()]
    for template in sorted(content["templates"], key=lambda template: -template["usage"]):
        graph = template["graph"]
        if any(one["class_type"] in hosted_templates.WIDGETS for one in graph.values()):
            if (shape := _shape(graph)) not in known:
                print(template["name"], flush=True)
                known[shape] = outcomes(graph, folder)
                print(f"  {known[shape]}")
            for index, outcome in enumerate(known[shape]):
                uses[index][outcome] += template["usage"]
                counts[index][outcome] += 1
    print(f"\n{template_graphs.PACKAGE} {content['version']}, {counts[0].total()} templates with a text-encoder loader")
    for title, use, count in zip(("With their own files", "With another encoder"), uses, counts, strict=True):
        print(title)
        for outcome, usage in use.most_common():
            print(f"{usage / use.total():7.2%} of use, {count[outcome]:3} templates: {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args())
