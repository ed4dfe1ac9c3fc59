"""A report on this machine, to paste into a bug report. It holds no prompt, model file's name or user's name."""

import getpass
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from ..errors import quoted, readable_size
from ..model_management import CPU, accelerators, empty_device_cache
from ..weights.mapping import Files
from . import disk_cache, probes, rates, selfcheck, transfer
from .placement import Memory

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = (
    "numpy safetensors gguf msgpack sentencepiece tokenizers transformers huggingface_hub platformdirs comfy-kitchen"
)


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _own_version() -> str:
    """Read the version from pyproject.toml, since a clone in custom_nodes is not an installed package."""
    with suppress(OSError):
        if stated := re.search(r'^version = "(.+)"', (_ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE):
            return stated[1]
    return _installed("comfyui-triptych")


def _versions() -> Iterator[str]:
    yield f"Triptych {_own_version()}"
    yield f"Python {platform.python_version()} on {platform.platform(terse=True)} ({platform.machine()})"
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    yield f"torch {torch.__version__}" + "".join(f", for {name} {built}" for name, built in builds.items() if built)
    yield ", ".join(f"{package} {_installed(package)}" for package in _PACKAGES.split())


def _line(title: str, find: Callable[[], str]) -> str:
    """Return a line of the report, with the error in it if finding out fails. Such machines need it most."""
    try:
        return f"{title}: {find()}"
    except Exception as error:
        return f"{title}: failed with {quoted(error, 300)}"


def _description(device: torch.device, memory: Memory) -> str:
    if device.type not in ("cuda", "xpu"):
        return "Apple's GPU" if device.type == "mps" else "no details"
    properties = getattr(torch, device.type).get_device_properties(device)
    return (
        f"{properties.name}, {readable_size(properties.total_memory)}, {readable_size(memory.free(device))} available"
    )


def _self_check(device: torch.device, memory: Memory) -> str:
    """Run every check, and list the verdicts with those of the checks that encodes have already run."""
    for compute in (torch.float32, torch.bfloat16):
        selfcheck.matmul_fault(device, compute, memory.may_pin())
    selfcheck.attention_fault(device)
    for weight in probes.sample_weights():
        selfcheck.decoder_fault(device, weight, Files(()), torch.float32)
    verdicts = selfcheck.verdicts(device)
    failed = [f"\n    FAILED: {name} {fault}" for name, fault in verdicts.items() if fault]
    passed = ", ".join(name for name, fault in verdicts.items() if not fault)
    return f"{len(verdicts) - len(failed)} of {len(verdicts)} passed{''.join(failed)}\n    passed: {passed or 'none'}"


def _transfer(device: torch.device, memory: Memory) -> str:
    feed = transfer.feed_for(device, None) if memory.may_pin() else transfer.Feed(device)
    return f"{rates.transfer_rate(feed):.1f} GB/s"


def _matrix(device: torch.device) -> str:
    return _line("  matrix rate", lambda: f"{rates.matrix_rate(device):,.0f} GFLOP/s in float32")


def _device(device: torch.device, memory: Memory) -> Iterator[str]:
    yield _line(str(device), lambda: _description(device, memory))
    yield _line("  self-check", lambda: _self_check(device, memory))
    yield _line("  transfer rate", lambda: _transfer(device, memory))
    yield _matrix(device)
    empty_device_cache(device)


def _cache() -> str:
    folder = disk_cache.folder()
    if folder is None:
        return "off"
    sizes = [size for _, size, _ in disk_cache.disk_files(folder)]
    return f"{folder}, {len(sizes)} entries, {readable_size(sum(sizes))} of {readable_size(disk_cache.disk_cap())}"


def _without_user_names(text: str) -> str:
    """Remove user names from paths. Elsewhere, removing a user called "cuda" would spoil the report."""
    home = os.path.expanduser("~")
    if Path(home).name:
        text = re.sub(re.escape(home) + r"(?![^\\/,\s\"])", "~", text, flags=re.IGNORECASE)
    text = re.sub(r"([\\/](?:Users|home)[\\/]+)[^\\/,\"\n]+", r"\1USER", text, flags=re.IGNORECASE)
    with suppress(KeyError, OSError, ImportError):  # a process may have no user name
        name = re.escape(getpass.getuser())
        text = re.sub(rf"([\\/][^\\/,\n]*?)(?<![^\W_]){name}(?![^\W_])", r"\1USER", text, flags=re.IGNORECASE)
    return text


def report(host_lines: Sequence[str] = (), host_device: torch.device = CPU, memory: Memory | None = None) -> str:
    """Return the report. A host adds its own lines, and its device, which may be of a kind that only it knows."""
    lines = [*_versions(), *host_lines, ""]
    lines += [f"cpu: {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}", _matrix(CPU)]
    devices = dict.fromkeys(device for device in (*map(torch.device, accelerators()), host_device) if device != CPU)
    for device in devices:
        lines += _device(device, memory or Memory())
    if not devices and torch.cuda.device_count():
        lines.append("There is a GPU, but torch cannot use it. Update the graphics driver.")
    elif not devices:
        lines.append("torch finds no GPU, so there is nothing to self-check.")
    return _without_user_names("\n".join([*lines, "", _line("cache", _cache)]))
