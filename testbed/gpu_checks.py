"""What must hold on a real GPU. Plain functions, so that a machine with no pytest can run them; so does test_gpu.py."""

from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch

import random_files
import triptych
from triptych.encoders.batch import OutputSpec, TokenSequence
from triptych.engine import linear, placement, probes, selfcheck
from triptych.engine.runtime import Runtime
from triptych.model_management import CPU, Numerics
from triptych.notices import gathering

GIB = 1 << 30
_SMALL = {"depth": 2, "ffn": 512, "vocab": 1024}
_SIZES = {
    "CLIP-L": _SMALL,
    "T5-XXL": {**_SMALL, "width": 512, "inner": 256, "heads": 4},
    "Qwen3-4B": {**_SMALL, "inner": 512, "kv_inner": 256},
}
_T5_FORMATS = ("F32", "BF16", "F8_E4M3", "F8_E5M2", "scaled", "nvfp4", "Q8_0", "Q5_K")


class Unavailable(Exception):
    """A check cannot run here, and why."""


class Fixed(placement.Memory):
    """Keeps every encoder on the device, or none."""

    def __init__(self, keeps):
        self.keeps = keeps

    def free(self, device):
        return 1 << 50

    def may_reside(self, size, working, device):
        return self.keeps


def written(folder, model, kind):
    if kind.startswith("Q") and not find_spec("gguf"):
        raise Unavailable("the gguf package is not installed")
    return random_files.write(
        folder / kind / ("model.gguf" if kind.startswith("Q") else "model.safetensors"), model, kind
    )


def one_pass(encoder, device, memory, lengths=(77, 21), compute=torch.float32):
    """(hidden states, the device that made them, notices). The last third of each sequence is masked."""
    jobs = [TokenSequence(tuple(range(3, 3 + n)), tuple(row < n * 2 // 3 for row in range(n))) for n in lengths]
    spec = OutputSpec(encoder.architecture.depth)
    with gathering(logged=False) as notices:
        outputs, used = encoder.run(
            jobs, spec, device, Numerics(compute=compute), Runtime(memory=memory or Fixed(False))
        )
    return torch.cat([output["hidden"] for output in outputs]), used, notices


def assert_rows_agree(found, expected, limit=1e-4):
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    assert error <= limit, f"a token is {error:.1e} off"


def self_check_passes(device, folder):
    faults = [
        selfcheck.matmul_fault(device, torch.float32, pinned=True),
        selfcheck.attention_fault(device),
    ]
    faults += [selfcheck.decoder_fault(device, weight, None, torch.float32) for weight in probes.sample_weights()]
    assert not any(faults), [fault for fault in faults if fault]


def matches_the_cpu(model, kind, device, folder, lengths=(77, 21), compute=torch.float32):
    """Streamed, then while the weights are being kept, then on the kept ones; each matrix in several tiles."""
    encoder = triptych.load(written(folder, random_files.architecture(model, **_SIZES[model]), kind))
    expected, _, _ = one_pass(encoder, CPU, None, lengths)
    with mock.patch.object(linear, "DEVICE_TILE", 1 << 15):
        for keeps in (False, True, True):
            found, used, notices = one_pass(encoder, device, Fixed(keeps), lengths, compute)
            assert used == device and not notices, notices
            assert_rows_agree(found, expected, 1e-4 if compute == torch.float32 else 0.05)
    assert encoder.release() > 0


def _full_width(device, folder):
    if device.type != "cuda":
        raise Unavailable("it reads the memory counters of CUDA or ROCm")
    torch.cuda.empty_cache()
    return triptych.load(written(folder, random_files.architecture("T5-XXL", depth=3), "F16"))


def streaming_needs_under_1_5_gib(device, folder):
    encoder = _full_width(device, folder)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    found, used, _ = one_pass(encoder, device, Fixed(False), lengths=(256,))
    assert used == device and 0 < torch.cuda.max_memory_allocated(device) - before < 1.5 * GIB
    assert_rows_agree(found, one_pass(encoder, CPU, None, lengths=(256,))[0])


def release_frees_the_memory(device, folder):
    encoder = _full_width(device, folder)
    one_pass(encoder, device, Fixed(True))
    held = torch.cuda.memory_reserved(device)
    assert encoder.release() > GIB and torch.cuda.memory_reserved(device) < held - GIB


def running_out_of_memory_falls_back(device, folder):
    encoder = _full_width(device, folder)
    expected, _, _ = one_pass(encoder, CPU, None)
    total, taken = torch.cuda.get_device_properties(device).total_memory, torch.cuda.memory_reserved(device)
    try:
        for allowed, wanted, words in ((0.75 * GIB, device, "is streamed"), (0.02 * GIB, CPU, "runs on the CPU")):
            torch.cuda.set_per_process_memory_fraction((taken + allowed) / total, device)
            found, used, notices = one_pass(encoder, device, Fixed(True))
            assert used == wanted and words in notices[-1], notices
            assert_rows_agree(found, expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    assert one_pass(encoder, device, Fixed(False))[1] == device


# Each takes the device and an empty folder.
CHECKS = {
    "the self-check passes": self_check_passes,
    **{f"{model} matches the CPU": partial(matches_the_cpu, model, "F16") for model in _SIZES},
    **{f"T5 in {kind} matches the CPU": partial(matches_the_cpu, "T5-XXL", kind) for kind in _T5_FORMATS},
    "a long prompt matches the CPU": partial(matches_the_cpu, "T5-XXL", "F16", lengths=(515,)),
    "bf16 is close to the CPU": partial(matches_the_cpu, "T5-XXL", "BF16", compute=torch.bfloat16),
    "streaming needs under 1.5 GiB": streaming_needs_under_1_5_gib,
    "release frees the memory": release_frees_the_memory,
    "running out of memory falls back": running_out_of_memory_falls_back,
}
