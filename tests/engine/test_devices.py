"""The GPU path: its policy on simulated budgets, and its placement on meta tensors. test_gpu.py needs a real one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import random_files
import triptych
from support.checks import assert_close, assert_same_result
from support.ggufs import write_vector
from support.meta_memory import MetaMemory
from support.shallow import randn
from support.simulated import FAKE, GIB, Budget, Simulated
from support.sparse import save_hollow
from support.tiny import MODELS
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.encoders.batch import OutputSpec, TokenSequence
from triptych.encoders.forward import forward
from triptych.engine import linear, placement, transfer
from triptych.engine.runtime import Runtime
from triptych.model_management import CPU, Numerics, pick_device, without_autocast

META = torch.device("meta")


@pytest.fixture
def sent(monkeypatch):
    """The dtype of every matrix tile that crosses the bus."""
    dtypes, send = [], transfer.Feed.send
    monkeypatch.setattr(transfer.Feed, "send", lambda self, raw: (dtypes.append(raw.dtype), send(self, raw))[1])
    return dtypes


@pytest.fixture
def t5(shallow):
    return triptych.combine("sd3", triptych.load(shallow.path("t5")))


def encode(pipeline, prompt, memory, device=FAKE, **more):
    return pipeline.encode_tokens(
        pipeline.tokenize(prompt, Controls()), Runtime(device, memory=memory, **more), Overrides()
    )


def test_an_encoder_that_fits_stays_until_it_is_dropped(t5, sent):
    memory = Budget(8 * GIB)
    first = encode(t5, "a", memory)
    assert set(sent) == {torch.float16} and memory.asked == []
    sent.clear()
    encode(t5, "b", memory)
    (resident,) = memory.kept
    assert sent == [] and resident.held == resident.size
    dropped = encode(t5, "a", memory, cached=False, tick=lambda done, total: done == 1 and resident.drop())
    assert_same_result(dropped, first)
    assert sent and resident.held == 0


def test_room_is_asked_for_only_when_streaming_does_not_fit(t5):
    enough, tight = Budget(GIB), Budget(1 << 20)
    encode(t5, "a", enough)
    encode(t5, "a", tight)  # a cache hit
    assert enough.kept == enough.asked == tight.asked == []
    encode(t5, "b", tight)
    assert len(tight.asked) == 1 and tight.asked[0] < GIB and tight.kept == []


def test_our_weights_give_way_first(t5):
    memory = Budget(8 * GIB)
    encode(t5, "a", memory)
    memory.size = 0
    encode(t5, "b", memory)
    assert memory.kept[0].held == 0


@pytest.mark.parametrize("model", ["T5-XXL", "LLaVA-Llama-3", "Qwen2.5-VL-7B"])
def test_streaming_a_full_size_model_fits_its_plan_of_under_1_5_gib(tmp_path, model):
    encoder = triptych.load(save_hollow(tmp_path / "a.safetensors", random_files.architecture(model, depth=2)))
    source, jobs = encoder.checkpoint.weight_set, [TokenSequence(tuple(range(512)))]
    with encoder.checkpoint.bundle.files() as files, MetaMemory() as memory:
        weights = linear.Weights(source, files, Numerics(), feed=transfer.Feed(META))
        forward(encoder.architecture, weights, jobs, OutputSpec(2), encoder.steering, lambda *_: None)
    matrix = placement.largest_matrix(source)
    plain, patched = (placement.planned_memory(source, 512, patches) for patches in (None, source.weights))
    assert 512 * max(matrix) * 4 < memory.peak <= plain
    assert plain + matrix[0] * matrix[1] * 4 <= patched < 1.5 * GIB  # a patched matrix is held whole, in float32


def test_room_for_patching_is_planned_only_for_weights_that_have_patches(shallow):
    source = triptych.load(shallow.path("t5")).checkpoint.weight_set
    query = next(name for name in source.weights if name.endswith("SelfAttention.q.weight"))  # half the largest
    plain = placement.planned_memory(source, 77, None)
    assert placement.planned_memory(source, 77, {query, *source.tables}) - plain == 3 * 4 * 128 * 4096


@pytest.mark.parametrize("failures", [1, 2])
def test_out_of_memory_falls_back(t5, monkeypatch, failures):
    expected, left, send = encode(t5, "a", Budget(0), cached=False), [failures], transfer.Feed.send

    def failing(self, raw):
        if self.device == FAKE and left[0]:
            left[0] -= 1
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return send(self, raw)

    monkeypatch.setattr(transfer.Feed, "send", failing)
    out = encode(t5, "a", memory := Budget(8 * GIB))
    assert_same_result(out, expected)
    assert ["streamed" in out.notices[0], "CPU" in out.notices[-1]] == [True, failures == 2]
    assert len(out.notices) == failures and not memory.kept[0].active


class Queues:
    """torch.cuda's streams and events, which record what waits for what."""

    def __init__(self):
        self.log = []

    def current_stream(self, device):
        return self.Stream(device, "compute")

    def Stream(self, device, name="copy"):
        log = self.log

        class Stream:
            def __init__(self, name):
                self.name = name

            def record_event(self):
                log.append(event := f"event {sum(entry.startswith('event') for entry in log)} on {self.name}")
                return Stream(event)

            def synchronize(self):
                log.append(f"wait for {self.name}")

            def wait_stream(self, other):
                log.append(f"{self.name} after {other.name}")

        return Stream(name)

    @contextmanager
    def stream(self, stream):
        self.log.append(f"on {stream.name}")
        yield


def test_a_lane_is_reused_only_after_the_work_on_it():
    queues = Queues()
    feed = transfer.StreamedFeed(FAKE, api=queues)
    tiles = [feed.send(torch.full((4, 4), float(n))) for n in range(transfer.LANES)]
    assert [tile[0, 0] for tile in tiles] == list(range(transfer.LANES))
    assert not any(entry.startswith("wait") for entry in queues.log)  # so copies overlap with compute
    queues.log.append("again")
    assert feed.send(torch.ones(2, 2, dtype=torch.float16)).data_ptr() == tiles[0].data_ptr()
    assert queues.log[-4:] == ["event 2 on compute", "wait for event 0 on compute", "on copy", "compute after copy"]


@pytest.mark.parametrize("name", ["t5", "t5_scaled", "t5_q5"])
def test_a_file_that_is_not_mapped_is_read_straight_into_pinned_memory(shallow, monkeypatch, name):
    source, pinned = triptych.load(shallow.path(name)).checkpoint.weight_set, []
    key, x = "encoder.block.0.layer.1.DenseReluDense.wi_0.weight", torch.ones(3, 4096)
    with source.files() as files:
        expected = linear.Weights(source, files, Numerics()).matmul(x, key)

    def pin(feed, size):
        pinned.append(torch.empty(size, dtype=torch.uint8))
        return pinned[-1]

    monkeypatch.setattr(linear, "DEVICE_TILE", 16 * 4096)
    monkeypatch.setattr("triptych.weights.mapping._SMALLEST_REUSED", 4096)
    monkeypatch.setattr(transfer.StreamedFeed, "_pinned", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda raw: raw.data_ptr() in [one.data_ptr() for one in pinned])
    feed = transfer.StreamedFeed(FAKE, api=Queues())
    with source.files(mapped=False) as files:
        assert_close(linear.Weights(source, files, Numerics(), feed=feed).matmul(x, key), expected)
    lanes = [next(feed._lanes) for _ in range(transfer.LANES)]
    assert len({lane.source.data_ptr() for lane in lanes}) == transfer.LANES  # none was reused while it was in flight
    assert max(len(lane.pinned) for lane in lanes) <= 256  # only the scales were copied


@pytest.mark.parametrize("budget", [0, 8 * GIB])
@pytest.mark.parametrize("name", ["t5_scaled", "t5_q5", "l_fp32"])
def test_the_ring_of_buffers_gives_the_same_numbers(shallow, monkeypatch, name, budget):
    pipeline = triptych.combine("sd3", triptych.load(shallow.path(name), device="cpu"))
    expected = pipeline.encode("a (fox:1.2)")
    monkeypatch.setattr(linear, "DEVICE_TILE", 1 << 17)
    monkeypatch.setattr(placement, "feed_for", lambda device, kept: transfer.StreamedFeed(device, kept, Queues()))
    for _ in range(2):
        assert_same_result(encode(pipeline, "a (fox:1.2)", Budget(budget), forced_device=FAKE, cached=False), expected)


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["clip", "umt5", "qwen3", "falcon_40b", "t5_scaled", "t5_q5"])
def test_nothing_is_left_on_the_cpu_or_read_back(tiny, shallow, tmp_path, name, compute):
    """A meta tensor raises when it meets a CPU tensor, and when its value is asked for, which would stall a GPU."""
    encoder = triptych.load(tiny.folder(name) if name in MODELS else shallow.path(name))
    model = encoder.architecture
    encoder = encoder.steer(write_vector(tmp_path / "a.gguf", {1: randn(model.width)}))
    jobs = [TokenSequence((1, 2, randn(model.width))), TokenSequence((3, 4, 0), (True, True, False))]
    if model.part == "llm":
        jobs += [
            TokenSequence((5, 6), (True, False), past=torch.zeros(model.depth, 2, model.kv_heads, 4, model.head_size))
        ]
    with encoder.checkpoint.bundle.files() as files:
        source = linear.Weights(
            encoder.checkpoint.weight_set, files, Numerics(compute=compute), feed=transfer.Feed(META)
        )
        tap = OutputSpec(2, pooled="projected" if name == "clip" else None)
        outputs = forward(model, source, jobs, tap, encoder.steering, lambda *_: None)
    assert {(tensor.device, tensor.dtype) for out in outputs for tensor in out.values()} == {(META, torch.float32)}


def test_release_gives_the_memory_back_and_the_handle_still_works(t5, sent):
    memory = Budget(8 * GIB)
    first = encode(t5, "a", memory, cached=False)
    (resident,) = memory.kept
    assert t5.release() == resident.size > 0 and resident.held == 0 and t5.release() == 0
    sent.clear()
    assert_same_result(encode(t5, "a", memory, cached=False), first)
    assert sent


def test_auto_passes_over_a_gpu_whose_driver_is_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for backend in (torch.cuda, torch.xpu, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    assert pick_device("auto") == CPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pick_device("auto") == torch.device("cuda:0")


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_device_that_cannot_tell_its_free_memory_keeps_nothing(monkeypatch, kind):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(getattr(torch, kind), "mem_get_info", refuse, raising=False)
    assert not placement.Memory().may_reside(1, 1, torch.device(kind, 0))


def test_a_gpu_too_full_to_make_room_on_gives_way_to_the_cpu(t5):
    class Full(Budget):
        def make_room(self, size, device):
            raise RuntimeError("CUDA error: out of memory")

    out = encode(t5, "a", Full(0))
    assert "runs on the CPU" in out.notices[0]
    assert_same_result(out, encode(t5, "a", Budget(0), CPU))


def test_running_out_of_memory_leaves_no_error_for_the_next_kernel(t5):
    """CUDA reports a failed allocation twice: at once, and at the next launch."""
    encode(t5, "a", Budget(0), cached=False)  # the self-check
    pending = []

    def failing(function, *args, **kwargs):
        pending.append(RuntimeError("CUDA error: out of memory"))
        raise pending[0]

    def launch(function, *args, **kwargs):
        if pending:
            raise pending.pop()
        return function(*args, **kwargs)

    with Simulated(mm=failing, add_=launch):
        assert "runs on the CPU" in encode(t5, "a", Budget(0)).notices[0]
        assert torch.ones(1, device=FAKE).add_(1).item() == 2


def test_directml_is_not_named_to_autocast():
    with without_autocast(SimpleNamespace(type="privateuseone")):
        assert not torch.is_autocast_enabled("privateuseone")
    with torch.autocast("cpu", torch.bfloat16), without_autocast(CPU):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_nothing_is_pinned_where_that_is_turned_off(t5, monkeypatch):
    memory, rings = Budget(0), []
    monkeypatch.setattr(placement, "feed_for", lambda *args: rings.append(args) or transfer.Feed(*args))
    encode(t5, "a", memory)
    memory.may_pin = lambda: False
    assert str(FAKE) in encode(t5, "b", memory).usage[0] and len(rings) == 1


def test_tf32_is_off_during_a_pass_and_back_after_it(t5):
    matmul, seen = torch.backends.cuda.matmul, set()
    matmul.allow_tf32 = True
    try:
        encode(t5, "a", Budget(0), tick=lambda done, total: seen.add(matmul.allow_tf32))
        assert seen == {False} and matmul.allow_tf32
    finally:
        matmul.allow_tf32 = False
