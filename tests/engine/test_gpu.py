"""On a real GPU. `python benchmarks/gpu.py` runs the same checks with no pytest, and then a benchmark."""

import pytest
import torch

import gpu_checks
import triptych
from support.checks import assert_close, padded_batch
from support.tiny import MODELS, reference
from triptych.model_management import accelerators

pytestmark = pytest.mark.skipif(not accelerators(), reason="no GPU")


@pytest.mark.parametrize("name", gpu_checks.CHECKS)
def test_gpu(name, tmp_path):
    try:
        gpu_checks.CHECKS[name](torch.device(accelerators()[0]), tmp_path)
    except gpu_checks.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", MODELS)
def test_gpu_matches_transformers(tiny, name, caplog):
    ids, mask = padded_batch()
    ours = triptych.load(tiny.folder(name), device=accelerators()[0]).hidden_states(ids, mask)
    assert_close(ours, reference(tiny.model(name), ids, mask))
    assert "CPU" not in caplog.text
