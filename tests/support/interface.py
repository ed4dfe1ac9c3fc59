"""The public interface as plain values, to be held against what a release recorded."""

import inspect
import json
from functools import reduce
from pathlib import Path

import pytest

import triptych

RELEASED = Path(__file__).parent.parent / "data" / "released"
CALLS = (
    "load",
    "combine",
    "make_slider",
    "Encoder.tokenize",
    "Encoder.hidden_states",
    "Encoder.steer",
    "Encoder.save",
    "Pipeline.encode",
    "Pipeline.encode_many",
    "Conditioning.save",
    "Conditioning.to_diffusers",
)
LATER_CALLS = (
    "compare",
    "Comparison.plot",
    "EncodedSet",
    "EncodedSet.collate",
    "Encoder.lora",
    "Encoder.release",
    "Pipeline.for_diffusers",
    "Pipeline.release",
)
RELEASES = {"35d81a4": RELEASED, "988d31e": RELEASED / "988d31e", "640b061": RELEASED / "640b061"}
# Lists of files, of devices, and of the installed ComfyUI's types.
_FROM_THE_MACHINE = ("name", "clip_name", "clip_name2", "clip_name3", "clip_name4", "device", "type")


def released(name, release="35d81a4"):
    return json.loads((RELEASES[release] / name).read_text("utf-8"))


def recorded(file, section):
    """(release, name, what it recorded under that name), for every release."""
    entries = [(release, *entry) for release in RELEASES for entry in released(file, release).get(section, {}).items()]
    return [pytest.param(*entry, id=f"{entry[0]}-{entry[1]}") for entry in entries]


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    return "a function" if callable(parameter.default) else repr(parameter.default)


def parameters(call):
    """[name, kind, default] for each. A default is in words, and None if there is none."""
    signature = inspect.signature(reduce(getattr, call.split("."), triptych))
    return [[one.name, one.kind.name, _default(one)] for one in signature.parameters.values() if one.name != "self"]


def _command(command):
    arguments = [[one.name, one.required] for one in command.params if one.param_type_name == "argument"]
    flags = {
        flag: {"takes_value": not one.is_flag, "repeats": one.multiple, "required": one.required}
        | {"default": one.default}
        for one in command.params
        if one.param_type_name == "option"
        for flag in (*one.opts, *one.secondary_opts)
    }
    return {"arguments": arguments, "flags": flags}


def commands(group=None):
    """Each command's arguments and flags, under a name such as "cache info"."""
    import typer.main

    from triptych.cli import app

    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            found |= {f"{name} {inner}": value for inner, value in commands(command).items()}
        else:
            found[name] = _command(command)
    return found


def _input(name, required, kind, options):
    described = {"name": name, "required": required}
    if isinstance(kind, str):
        limits = {key: options[key] for key in ("default", "min", "max") if key in options}
        return described | {"type": kind, **limits}
    if name in _FROM_THE_MACHINE:
        return described | {"type": "COMBO"}
    return described | {"type": "COMBO", "choices": list(kind), "default": options["default"]}


def node(name):
    """Only inside ComfyUI."""
    kind = triptych.NODE_CLASS_MAPPINGS[name]
    declared = kind.INPUT_TYPES()
    inputs = [
        _input(key, group == "required", *value)
        for group in ("required", "optional")
        for key, value in declared.get(group, {}).items()
    ]
    return {"inputs": inputs, "outputs": list(kind.RETURN_TYPES), "is_output": getattr(kind, "OUTPUT_NODE", False)}
