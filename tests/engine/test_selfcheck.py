"""A device that is wrong in any way that the self-check covers never gives its numbers to the user or the cache."""

import getpass
import itertools
import time

import pytest
import torch

import random_files
import triptych
from comfy_host import ROOT
from support.checks import assert_close, assert_same_result, error, run_cli
from support.simulated import FAKE, Budget, Simulated
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.engine import doctor, placement, probes, rates, selfcheck, transfer
from triptych.engine.runtime import Runtime
from triptych.model_management import CPU

SPIECE = ROOT / "tokenizers/data/spiece.model"


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(selfcheck, "_verdicts", {})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    model = random_files.architecture("T5-XXL", depth=2, width=64, ffn=256, inner=128, heads=2)
    return {
        "fp16": random_files.write(folder / "fp16.safetensors", model),
        "q8_0": random_files.write(folder / "q8.gguf", model, "Q8_0"),
    }


def encode(path, device=FAKE, precision="auto", **more):
    pipeline = triptych.combine("raw", triptych.load(path, tokenizer=SPIECE, precision=precision))
    tokens = pipeline.tokenize("a red fox", Controls())
    return pipeline.encode_tokens(tokens, Runtime(device, memory=Budget(0), **more), Overrides())


def one_percent_off(function, *args, **kwargs):
    return function(*args, **kwargs).mul_(1.01)


def refusing(kind, text):
    def refuse(*args, **kwargs):
        raise kind(text)

    return refuse


def nothing_at_an_offset(function, *args, **kwargs):
    """What macOS 14 does to the result of a product."""
    written = function(*args, **kwargs)
    return written.zero_() if written.storage_offset() and written.is_floating_point() else written


def unsigned_bytes(function, target, source, **kwargs):
    return function(target, source.view(torch.uint8) if source.dtype == torch.int8 else source)


def without_the_mask(function, q, k, v, *args, **kwargs):
    return function(q, k, v, scale=kwargs.get("scale"))


def only_when_fused(fault):
    def attention(function, *args, **kwargs):
        return (
            fault(function, *args, **kwargs) if torch.backends.cuda.flash_sdp_enabled() else function(*args, **kwargs)
        )

    return attention


WRONG = {
    "product": ({"mm": one_percent_off}, "matrix product"),
    "later tiles": ({"mm": nothing_at_an_offset, "copy_": nothing_at_an_offset}, "matrix product"),
    "decoder": ({"copy_": unsigned_bytes}, "decoding Q8_0"),
    "attention": ({"scaled_dot_product_attention": without_the_mask}, "attention differed"),
}
FAILING = {
    "no kernels": ({"mm": refusing(RuntimeError, "CUDA error: no kernel image is available")}, "no kernel image"),
    "no dtype": ({"copy_": refusing(TypeError, "does not support that dtype")}, "does not support that dtype"),
    "NaN": ({"scaled_dot_product_attention": lambda function, q, *_, **__: q * torch.nan}, "gave NaN"),
}


@pytest.mark.parametrize("kind", [*WRONG, *FAILING])
def test_a_faulty_device_gives_way_to_the_cpu_and_nothing_is_cached(files, cache_folder, kind):
    faults, named = (WRONG | FAILING)[kind]
    expected = encode(files["q8_0"], CPU, cached=False)
    for _ in range(2):
        with Simulated(**faults):
            out = encode(files["q8_0"])
        assert_same_result(out, expected)
        (notice,) = out.notices
        assert named in notice and "runs on the CPU" in notice and str(FAKE) not in out.usage[0]
    assert not any(cache_folder.iterdir())


@pytest.mark.parametrize("kind", ["product", "decoder", "attention"])
def test_those_faults_would_have_changed_the_numbers(files, monkeypatch, kind):
    monkeypatch.setattr(selfcheck, "may_run", lambda *_: True)
    with Simulated(**WRONG[kind][0]):
        out = encode(files["q8_0"], cached=False)
    assert error(out.cond, encode(files["q8_0"], CPU).cond) > 1e-3


def test_a_sound_device_is_checked_once_and_each_decoder_when_first_needed(files, cache_folder, monkeypatch):
    calls = []
    for name in ("matmul", "attention", "decoder"):
        real = getattr(probes, name)
        monkeypatch.setattr(probes, name, lambda *args, name=name, real=real: (calls.append(name), real(*args))[1])
    state = torch.get_rng_state()
    with Simulated():
        out = encode(files["fp16"])
        assert out.notices == [] and str(FAKE) in out.usage[0] and any(cache_folder.iterdir())
        assert calls[:3] == ["matmul", "attention", "decoder"] and "Q8_0" not in str(selfcheck.verdicts(FAKE))
        calls.clear()
        encode(files["fp16"], cached=False)
        assert calls == []
        assert encode(files["q8_0"]).notices == []
    assert set(calls) == {"decoder"} and selfcheck.verdicts(FAKE)["decoding Q8_0 to float32"] is None
    assert torch.equal(torch.get_rng_state(), state)  # the user's seed gives the same picture


def test_the_check_is_quick(files):
    source, began = triptych.load(files["q8_0"]).checkpoint.weight_set, time.process_time()
    assert selfcheck.may_run(source, FAKE, torch.float32, pinned=True)
    assert time.process_time() - began < 0.5


def test_a_faulty_decoder_or_precision_costs_only_those_who_need_it(files):
    def wrong_in_bf16(function, matrix, *args, **kwargs):
        return function(matrix, *args, **kwargs).mul_(2 if matrix.dtype == torch.bfloat16 else 1)

    with Simulated(copy_=unsigned_bytes, mm=wrong_in_bf16):
        assert "decoding Q8_0" in encode(files["q8_0"]).notices[0]
        assert "bfloat16 matrix product" in encode(files["fp16"], precision="bf16").notices[0]
        assert encode(files["fp16"]).notices == []


def test_faulty_fused_attention_gives_way_to_the_cpu(files):
    with Simulated(scaled_dot_product_attention=only_when_fused(without_the_mask)):
        out = encode(files["fp16"], cached=False)
    assert_same_result(out, encode(files["fp16"], CPU))
    assert "attention differed" in out.notices[0] and str(FAKE) not in out.usage[0]


def test_a_ring_that_is_read_too_early_gives_way_to_the_cpu(files, monkeypatch):
    class Late(transfer.Feed):
        """The second round of buffers is used before its copies arrive."""

        sent = 0

        def send(self, raw):
            self.sent += 1
            return super().send(raw if self.sent <= transfer.LANES else torch.zeros_like(raw))

    for module in (transfer, placement):
        monkeypatch.setattr(module, "feed_for", Late)
    out = encode(files["fp16"], cached=False)
    assert_same_result(out, encode(files["fp16"], CPU))
    assert "matrix product differed" in out.notices[0] and str(FAKE) not in out.usage[0]


def test_running_out_of_memory_is_no_verdict(files, cache_folder):
    with Simulated(mm=refusing(torch.cuda.OutOfMemoryError, "CUDA out of memory")):
        assert "ran out of memory" in encode(files["fp16"]).notices[0]
    assert selfcheck.verdicts(FAKE) == {} and not any(cache_folder.iterdir())
    with Simulated(mm=one_percent_off):
        assert "failed Triptych's self-check" in encode(files["fp16"]).notices[0]


def test_a_device_is_sound_only_once_it_has_passed():
    with Simulated(mm=refusing(torch.cuda.OutOfMemoryError, "CUDA out of memory")):
        assert not selfcheck.is_sound(FAKE)
    assert selfcheck.is_sound(FAKE)
    selfcheck._verdicts.clear()
    with Simulated(scaled_dot_product_attention=without_the_mask):
        assert not selfcheck.is_sound(FAKE)


def test_a_step_that_the_device_lacks_runs_on_the_cpu(files, cache_folder):
    with Simulated(rsqrt=refusing(NotImplementedError, "aten::rsqrt is not implemented for this device")):
        out = encode(files["fp16"])
    assert "aten::rsqrt" in out.notices[0] and not any(cache_folder.iterdir())
    assert_same_result(out, encode(files["fp16"], CPU))


def test_a_callers_autocast_and_default_dtype_fail_no_device(files):
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert selfcheck.may_run(triptych.load(files["q8_0"]).checkpoint.weight_set, FAKE, torch.float32, True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not any(selfcheck.verdicts(FAKE).values())


def test_zeros_and_damage_in_a_file_say_nothing_of_the_device():
    weight = next(weight for weight in probes.sample_weights() if weight.format.name == "F16")
    values = weight.stored.loaded.view(torch.float16)
    values.zero_()
    assert selfcheck.decoder_fault(FAKE, weight, None, torch.float32) is None and selfcheck.verdicts(FAKE) == {}
    values[:3] = torch.tensor([1, torch.nan, torch.inf])
    assert selfcheck.decoder_fault(FAKE, weight, None, torch.float32) is None and len(selfcheck.verdicts(FAKE)) == 1


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(rates, "_SECONDS", 1e-9)
    monkeypatch.setattr(rates, "_TILE", 1 << 20)


def test_the_rates_are_work_over_time(monkeypatch):
    ticks = itertools.count(step=0.5)
    monkeypatch.setattr(rates.time, "perf_counter", lambda: next(ticks))
    assert_close(torch.tensor([rates.matrix_rate(CPU)]), torch.tensor([2 * 1024**3 / 0.5e9]))
    assert_close(torch.tensor([rates.transfer_rate(transfer.Feed(FAKE))]), torch.tensor([6 * 32 * 2**20 / 0.5e9]))


def test_the_doctor_names_what_failed(brief):
    with Simulated(copy_=unsigned_bytes):
        lines = doctor.report(host_device=FAKE).splitlines()
    failed, (passed,) = ([line for line in lines if word in line] for word in ("FAILED", "passed:"))
    assert any("decoding Q8_0" in line for line in failed) and not any("product" in line for line in failed)
    assert all(name in passed for name in ("float32 matrix product", "attention", "decoding BF16"))
    assert sum("GB/s" in line or "GFLOP/s" in line for line in lines) == 3


def test_the_doctor_finishes_on_a_device_that_does_nothing(brief):
    broken = refusing(RuntimeError, "no kernel image")
    with Simulated(mm=broken, matmul=broken, __matmul__=broken):
        text = doctor.report(host_device=FAKE)
    assert 'matrix rate: failed with "no kernel image"' in text and "cache: " in text


def test_the_doctor_shows_no_prompt_file_or_user(files, brief, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "Marta")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "mkowalska"))
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(tmp_path / "mkowalska/caches/marta-2"))
    encode(files["fp16"])
    status, out, _ = run_cli(capsys, "doctor")
    assert status == 0 and f"torch {torch.__version__}" in out
    assert "cache: ~/caches/USER-2, 1 entries" in out.replace("\\", "/")
    assert not any(private in out.lower() for private in ("marta", "kowalska", "fox", "fp16.safetensors"))
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", "/mnt/c/Users/Jan Nowak/cache")
    assert "Nowak" not in doctor.report()
