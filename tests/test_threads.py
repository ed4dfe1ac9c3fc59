"""One encoder and one pipeline, shared by threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triptych
from support.checks import assert_close, assert_same_result
from support.tiny import reference
from triptych.encoders import encoder as encoder_module
from triptych.engine.cache import CACHE

PROMPTS = [f"a (red:1.{number % 5}) fox {number % 7}" + f" [w{'x' * number}]" * (number % 2) for number in range(32)]


@pytest.fixture
def pool():
    """Threads that Python switches between as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as executor:
        yield executor
    sys.setswitchinterval(interval)


@pytest.fixture
def tf32():
    """The faster and less exact arithmetic that training scripts turn on."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_each_thread_gets_its_own_result_and_notices(tiny, pool):
    def fresh():
        return triptych.combine("raw", triptych.load(tiny.folder("clip")))

    expected, shared = list(fresh().encode_many(PROMPTS, "comfy")), fresh()
    assert len({tuple(result.notices) for result in expected}) > 10
    for _ in ("computed", "from the disk"):
        for result, alone in zip(pool.map(shared.encode, PROMPTS), expected, strict=True):
            assert_same_result(result, alone)
            assert result.notices == alone.notices
        CACHE.forget()


def test_threads_load_change_run_and_release_one_file(tiny, pool):
    folder, ids = tiny.folder("t5"), torch.tensor([[5, 9, 200, 1]])

    def work(layer):
        encoder = triptych.load(folder).at_layer(layer)
        encoder.release()
        return encoder.hidden_states(ids)

    layers = [-1, -2, -3] * 4
    expected = [reference(tiny.model("t5"), ids, layer=layer) for layer in layers]
    for found, wanted in zip(pool.map(work, layers), expected, strict=True):
        assert_close(found, wanted)


def test_a_pass_that_ends_does_not_turn_tf32_on_for_another(tiny, pool, tf32, monkeypatch):
    encoder, forward, seen = triptych.load(tiny.folder("t5")), encoder_module.forward, []
    first_is_inside, second_is_inside, first_has_ended = (threading.Event() for _ in range(3))

    def overlapping(*arguments):
        if not first_is_inside.is_set():
            first_is_inside.set()
            second_is_inside.wait(0.5)  # in vain, if passes take turns
        else:
            second_is_inside.set()
            assert first_has_ended.wait(60)
        seen.append(torch.backends.cuda.matmul.allow_tf32)
        return forward(*arguments)

    monkeypatch.setattr(encoder_module, "forward", overlapping)
    first = pool.submit(encoder.hidden_states, [[5, 1]])
    assert first_is_inside.wait(60)
    second = pool.submit(encoder.hidden_states, [[6, 1]])
    first.result()
    first_has_ended.set()
    second.result()
    assert seen == [False, False] and torch.backends.cuda.matmul.allow_tf32
