"""Stock ComfyUI and Triptych in turn, on random weights. docs/benchmarks-library.md has the method and the figures.

.venv/bin/python benchmarks/run.py FOLDER [SUITE...] [--rounds 3] [--baseline CHECKOUT] [--gpu]
"""

import argparse
import json
import random
import shutil
import subprocess
from pathlib import Path

from safetensors.torch import load_file, save_file

import _testbed  # noqa: F401
import comfy_host
import random_files
from contestant import forks, into_page_cache
from triptych.encoders.models.config_json import to_config
from triptych.tokenizers.shipped import t5_vocabulary

_THIN = {"ffn": 2432, "inner": 1024, "kv_inner": 256}  # a quarter, for targets that need the outputs of late blocks
# name: (model, how it is stored, the sizes that are reduced)
FILES = {
    "l.safetensors": ("CLIP-L", "F16", {}),
    "g.safetensors": ("CLIP-G", "F16", {}),
    "t5.safetensors": ("T5-XXL", "F16", {}),
    "t5_fp8.safetensors": ("T5-XXL", "F8_E4M3", {}),
    "l3.safetensors": ("CLIP-L", "F16", {"depth": 3}),
    "g3.safetensors": ("CLIP-G", "F16", {"depth": 3}),
    "t5_1.safetensors": ("T5-XXL", "F16", {"depth": 1, "ffn": 2048}),
    "umt5_2.safetensors": ("UMT5-XXL", "scaled", {"depth": 2, "ffn": 1024}),
    "llava/model.safetensors": ("LLaVA-Llama-3", "F16", {"depth": 4, "ffn": 1024}),
    "llama/model.safetensors": ("Llama-3.1-8B", "F16", {"depth": 1}),
    "qwen2/model.safetensors": ("Qwen2.5-VL-7B", "BF16", {"depth": 1}),
    "qwen3/model.safetensors": ("Qwen3-4B", "BF16", {"depth": 3}),
    "qwen3_thin/model.safetensors": ("Qwen3-4B", "BF16", _THIN),
    "qwen3_06b/model.safetensors": ("Qwen3-0.6B", "BF16", {}),
    "qwen3_vl/model.safetensors": ("Qwen3-VL-4B", "BF16", _THIN),
}
L, G, T5, FP8, L3, G3, T5_1, UMT5, LLAVA, LLAMA, QWEN2, QWEN3, QWEN3_THIN, QWEN3_SMALL, QWEN3_VL = FILES
TARGETS = {
    "sd15": [L],
    "sdxl": [L, G],
    "sdxl_refiner": [G],
    "flux": [L3, T5_1],
    **dict.fromkeys(("chroma", "pixart", "mochi", "ltxv"), [T5_1]),
    "wan": [UMT5],
    "hunyuan_video": [L3, LLAVA],
    "hidream": [L3, G3, T5_1, LLAMA],
    "qwen_image": [QWEN2],
    "z_image": [QWEN3],
    "flux2_klein": [QWEN3_THIN],
    "anima": [QWEN3_SMALL],
    "krea2": [QWEN3_VL],
}
WORDS = ("red", "snow", "forest", "light", "river", "old", "house", "green", "field", "city", "woman", "blue", "sky")


def prompt(seed, tokens=45):
    """Words of one T5 token each, and the end token."""
    text = " ".join(random.Random(seed).choices(WORDS, k=tokens - 1))
    assert len(t5_vocabulary().wrapped(text)) == tokens
    return text


def suites():
    """Each turn is (label, who, target, files, steps). A `restart` keeps the cache of the turn before it."""
    new, both = {"new": prompt(1)}, ("stock", "ours")
    clip_l = {"clip_l": prompt(3), "clip_g": prompt(1), "t5xxl": prompt(1)}
    plain = {"first": prompt(0), **new}
    return {
        "sd3": [
            ("fp16", "stock", "sd3", [L, G, T5], new),
            ("fp16", "ours", "sd3", [L, G, T5], {**new, "clip_l": clip_l}),
            ("restart", "ours", "sd3", [L, G, T5], new),
            ("fp16", "baseline", "sd3", [L, G, T5], new),
        ],
        "targets": [(target, who, target, files, plain) for target, files in TARGETS.items() for who in both],
        "extras": [
            *(("fp8", who, "sd3", [L, G, FP8], plain) for who in both),
            ("fp16", "transformers", "sd3", [L, G, T5], plain),
            ("long", "ours", "sd3", [L, G, T5], {"new": prompt(5, 450)}),
        ],
    }


def model_of(name):
    model, _, sizes = FILES[name]
    return random_files.architecture(model, **sizes)


def written(folder, name, comfy=None):
    """The path of one of FILES, which is written if need be."""
    path, model = folder / "models/text_encoders" / name, model_of(name)
    if path.exists():
        return path
    if model.kind == "llama":
        random_files.write_llama_vocabulary(path.parent, comfy)
    random_files.write(path, model, FILES[name][1])
    if model.kind == "qwen3_vl_text":
        save_file(random_files.as_qwen3_vl(load_file(path), model.width), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


class Contestants:
    """contestant.py's process, started again whenever it has ended."""

    def __init__(self, arguments, comfy):
        self.base, self.comfy, self.process = arguments.folder.resolve(), comfy, None
        self.common = {"gpu": arguments.gpu, "comfy": str(comfy), "base": str(self.base)}
        self.common |= {"cache": str(self.base / "cache"), "baseline": str(arguments.baseline)}

    def take_turn(self, label, who, target, files, steps):
        for name in files:
            into_page_cache(written(self.base, name, self.comfy))
        if label != "restart":
            shutil.rmtree(self.base / "cache", ignore_errors=True)
        turn = {**self.common, "who": who, "target": target, "files": files, "steps": steps}
        turn["configs"] = [to_config(model_of(name)) for name in files]
        log = self.base / "contestant.log"
        if self.process is None:
            command = [comfy_host.python_of(self.comfy), str(Path(__file__).with_name("contestant.py"))]
            with open(log, "w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                self.process = subprocess.Popen(command, text=True, **pipes)
        print(json.dumps(turn), file=self.process.stdin, flush=True)
        answer = next((line for line in self.process.stdout if line.startswith('{"load"')), None)
        if answer is None:
            raise SystemExit(f"{who} failed on {target}:\n{log.read_text()[-3000:]}")
        if not forks(turn):
            self.close()
        return json.loads(answer)

    def close(self):
        if self.process is not None:
            self.process.communicate()
            self.process = None


def check_agreement(results):
    """Times mean nothing unless both sides computed the same thing."""
    for name, (ours, *_) in results.items():
        stock = results.get(f"{name.split('/')[0]}/stock", [{}])[0]
        for step in (step for step in ours if step.endswith("sample") and step in stock):
            limit = 1e-4 * max(map(abs, stock[step]))
            if not all(abs(a - b) <= limit for a, b in zip(ours[step], stock[step], strict=True)):
                raise SystemExit(f"{name} differs from stock in its {step}")


def main():
    known = suites()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for about 25 GB of model files, and the results")
    parser.add_argument("suites", nargs="*", default=["sd3", "targets"], help=f"of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(), help="another checkout of Triptych")
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not comfy_host.installations():
        parser.error("no ComfyUI found: set COMFYUI_PATH")
    comfy = max(comfy_host.installations(), key=lambda found: list(map(int, comfy_host.version(found).split("."))))
    contestants = Contestants(arguments, comfy)
    for suite in arguments.suites:
        results = {}
        for _ in range(arguments.rounds):
            for label, who, *turn in known[suite]:
                if who == "baseline" and arguments.baseline is None:
                    continue
                result = contestants.take_turn(label, who, *turn)
                results.setdefault(f"{label}/{who}", []).append(result)
                numbers = {name: round(value, 2) for name, value in result.items() if not isinstance(value, list)}
                print(suite, label, who, numbers, flush=True)
            (arguments.folder / f"{suite}.json").write_text(json.dumps(results))
        check_agreement(results)
    contestants.close()
    print(f"For the tables and the chart: python {Path(__file__).with_name('report.py')} {arguments.folder}")


if __name__ == "__main__":
    main()
