"""Wrote this folder, with commit 640b061 as `triptych`. The files stand for users' own, so never write them anew.

    PYTHONPATH=PARENT_OF_THAT_CHECKOUT python record.py COMFYUI

Run it with ComfyUI's Python. It writes what the script of 988d31e writes, and also sliders and the settings' names.
"""

import importlib.util
import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent
FIRST = HERE.parent
PROMPT = json.loads((FIRST / "files.json").read_text("utf-8"))["prompt"]
SLIDERS = {
    "t5.gguf": "t5.safetensors",
    "llama.gguf": "llama.gguf",
    "clip.gguf": "clip.safetensors",
}  # and their encoders


def earlier_script():
    spec = importlib.util.spec_from_file_location("record", FIRST / "988d31e/record.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    script.HERE = HERE
    return script


def write_sliders(triptych):
    numbers, sliders = load_file(HERE / "numbers.safetensors"), {}
    for file, source in SLIDERS.items():
        name, encoder = f"{HERE.name}/sliders/{file}", triptych.load(FIRST / "encoders" / source)
        triptych.make_slider(encoder, "at night", "at noon", FIRST / name)
        sliders[name] = f"encoders/{source}"
        for keep_norm in (True, False):
            steered = triptych.combine("raw", encoder.steer(FIRST / name, 1.5, keep_norm))
            numbers[f"{name} keep_norm={keep_norm}"] = steered.encode(PROMPT).cond
    save_file({name: tensor.clone() for name, tensor in numbers.items()}, HERE / "numbers.safetensors")
    return sliders


def settings():
    from triptych.host import options

    toggles = (options.SWITCH, options.GGUF_SWITCH, options.ENCODE_AHEAD)
    return {toggle.setting: {"variable": toggle.variable, "default": toggle.default} for toggle in toggles}


def add_to(name, **sections):
    content = json.loads((HERE / name).read_text("utf-8")) | sections
    (HERE / name).write_text(json.dumps(content, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    script = earlier_script()
    script.main(*sys.argv[1:])
    add_to("files.json", sliders=write_sliders(script.triptych))
    add_to("interface.json", settings=settings())
