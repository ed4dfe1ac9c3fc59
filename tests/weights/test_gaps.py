"""Zeros that a stopped download left inside a file are an error. Zeros that belong there are not."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

import triptych
from triptych import TriptychError
from triptych.weights import mapping
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet


def read_all(path):
    """By the engine's reads, and by the looks that serve weights which ComfyUI holds."""
    source = WeightSet.of(open_bundles(path)[0])
    with source.files() as files:
        for weight in source.weights.values():
            weight.stored.bytes(files)
    WeightSet.of(open_bundles(path)[0]).look_for_gaps()


def with_gap(path, start, size):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    return path


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype"), [("a.safetensors", "bf16"), ("a.safetensors", "fp8_scaled"), ("a.gguf", "q8_0")]
)
def test_a_gap_is_an_error_and_the_whole_download_then_works(shallow, tmp_path, monkeypatch, name, dtype, mapped):
    if not mapped:  # as on Windows
        monkeypatch.setattr(mapping, "_protect", lambda file, cleanup: False)
    (whole,) = triptych.load(shallow.path("l")).save(tmp_path / f"whole{name}", dtype)
    expected = triptych.combine("sd15", triptych.load(whole)).encode("a fox").cond
    tensors = open_bundles(whole)[0].tensors
    matrices = [one.extents[0] for key, one in tensors.items() if len(one.shape) == 2 and "mlp" in key]
    for seed in range(3):
        offset, size = random.Random(seed).choice(matrices)
        path = with_gap(shutil.copy(whole, tmp_path / name), (offset + size // 2) // 4096 * 4096, 1 << 16)
        for _ in range(2):  # nothing was cached
            with pytest.raises(TriptychError, match=f"{name} has its full size, but 64 KiB inside it are empty"):
                triptych.combine("sd15", triptych.load(path)).encode("a fox")
        with pytest.raises(TriptychError, match="are empty"):
            triptych.load(path).checkpoint.weight_set.look_for_gaps()
    shutil.copy(whole, path)
    assert torch.equal(triptych.combine("sd15", triptych.load(path)).encode("a fox").cond, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_pruned_and_padded_matrices_pass(tmp_path, dtype):
    def matrix(*zeroed, share=0.0):
        values = torch.randn(512, 1024, generator=generator)
        for place in zeroed:
            values[place] = 0
        return values.masked_fill(torch.rand(values.shape, generator=generator) < share, 0).to(dtype)

    generator, rows, everything = torch.Generator().manual_seed(0), slice(100, 300), slice(None)
    state = {
        "heads": matrix(rows),
        "padded": matrix(slice(400, None), (everything, slice(900, None))),
        "rows and columns": matrix(rows, (everything, slice(0, 200)), (everything, slice(700, None))),
        **{f"sparse {share}": matrix(rows, share=share) for share in (0.5, 0.9, 0.99)},
        "unused": matrix(everything),
        "z": matrix(),
    }
    save_file(state, tmp_path / "pruned.safetensors")
    read_all(tmp_path / "pruned.safetensors")
    start = open_bundles(tmp_path / "pruned.safetensors")[0].tensors["z"].extents[0][0]
    with pytest.raises(TriptychError, match="are empty"):
        read_all(with_gap(tmp_path / "pruned.safetensors", start + 70_300, 1 << 16))


@pytest.mark.parametrize("repository", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_files_pass(repository, tmp_path):
    path = Path(hf_hub_download(repository, "model.safetensors"))
    read_all(path)
    with pytest.raises(TriptychError, match="1 MiB inside it are empty"):
        read_all(with_gap(Path(shutil.copy(path, tmp_path)), path.stat().st_size * 3 // 4 >> 20 << 20, 1 << 20))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "block"), [((64, 16384), (8, 8192)), ((512, 2048), (1, 1024)), ((512, 2048), (64, 64))]
)
def test_block_pruned_matrices_pass_and_a_gap_in_one_does_not(tmp_path, dtype, shape, block):
    generator, path = torch.Generator().manual_seed(0), tmp_path / "blocks.safetensors"
    for share in (0.1, 0.5, 0.8):
        pruned = torch.rand(shape[0] // block[0], shape[1] // block[1], generator=generator) < share
        mask = pruned.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        mask[:8] = False
        values = torch.randn(shape, generator=generator).masked_fill(mask, 0).to(dtype)
        save_file({"pruned": values, "z": torch.ones(8, 8, dtype=dtype)}, path)
        read_all(path)
    start = open_bundles(path)[0].tensors["pruned"].extents[0][0]
    with pytest.raises(TriptychError, match="are empty"):
        read_all(with_gap(path, start + 2 * shape[1] * dtype.itemsize + 1000, 1 << 16))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_last_matrix_may_end_in_rows_of_zeros(tiny, tmp_path, rows):
    unused = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    unused[-rows:] = 0
    save_file({**tiny.state("t5"), "z_unused.weight": unused}, path := tmp_path / "t5.safetensors")
    assert triptych.load(path).hidden_states([[3, 1]]).isfinite().all()
    with pytest.raises(TriptychError, match="ends in zeros"):
        triptych.load(with_gap(path, path.stat().st_size - 9000, 9000))
