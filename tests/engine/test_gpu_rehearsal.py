"""The GPU's checks on a second CPU device, so that they still run on the day that there is a GPU."""

import pytest
import torch

import gpu_checks


@pytest.mark.parametrize("name", [name for name in gpu_checks.CHECKS if name.endswith("matches the CPU")])
def test_a_gpu_check_runs_on_the_cpu(name, tmp_path):
    gpu_checks.CHECKS[name](torch.device("cpu", 1), tmp_path)
