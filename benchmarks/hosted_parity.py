"""Triptych Load CLIP beside stock's loaders, for every kind of text encoder, on thin random files.

COMFY/.venv/bin/python benchmarks/hosted_parity.py COMFY FOLDER [KIND...] [--weights streamed]

FOLDER gets about 6 GB of files, and the results as parity-VERSION.json. Each token of each output must be within 1e-4
of stock's, and generated tokens must be the same. After a restart, each result must come from the cache.

Stock's loaders cannot build HunyuanDiT, or Jina CLIP without NewBie's Gemma: they hand neither its vocabulary.
"""

import argparse
import gc
import json
import sys
from dataclasses import asdict
from pathlib import Path

import _testbed  # noqa: F401
import comfy_host
import hosted_kinds
from hosted_kinds import KINDS
from kind_parity import Report, cause, check


def left_out(kinds):
    """The models that stock detects and the types that it knows, which none of these kinds has."""
    import comfy.sd
    import comfy.utils
    import folder_paths

    paths = {path for kind in kinds for path in hosted_kinds.paths(kind, folder_paths.models_dir) if path.exists()}
    detected = {comfy.sd.detect_te_model(comfy.utils.load_torch_file(str(path))) for path in paths}
    types = {kind.type.upper() for kind in kinds}
    models = [model.name for model in comfy.sd.TEModel if model not in detected]
    return models + [f"type {type.name.lower()}" for type in comfy.sd.CLIPType if type.name not in types]


def main(booted=False):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="all that this ComfyUI has, by default")
    parser.add_argument("--weights", choices=("streamed", "stock", "auto"), default="streamed")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - KINDS.keys():
        parser.error(f"no kind is called {', '.join(sorted(unknown))}. There are: {', '.join(KINDS)}")
    version = comfy_host.version(arguments.comfy)
    recent = tuple(map(int, version.split(".")[:2])) >= (0, 33)
    chosen = arguments.kinds or [name for name, kind in KINDS.items() if recent or kind.old]
    suffix = "" if arguments.weights == "streamed" else f"-{arguments.weights}"
    path = arguments.folder / f"parity-{version}{suffix}.json"
    results = json.loads(path.read_bytes()) if arguments.kinds and path.exists() else {}
    if not booted:
        hosted_kinds.start(arguments.comfy, arguments.folder)
    comfy_host.import_pack()
    gc.freeze()  # each collection would otherwise walk through all of torch and ComfyUI
    for name in chosen:
        try:
            report = check(KINDS[name], arguments.weights)
        except Exception:
            report = Report(weights="none", failures=[cause()])
        results[name] = {"passed": not report.failures, **asdict(report)}
        path.write_text(json.dumps(results, indent=1))
        summary = f"{name:34} {'FAILED' if report.failures else 'passed'}  {report.error:.0e}  {report.weights}"
        print(summary, *report.failures, sep="\n    ", flush=True)
    if not arguments.kinds:
        print("Not covered:", ", ".join(left_out([KINDS[name] for name in chosen])) or "nothing")
    failed = [name for name in chosen if not results[name]["passed"]]
    print(f"{len(chosen) - len(failed)} of {len(chosen)} kinds passed on ComfyUI {version}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
