"""Reading weight files: ahead of a pass if they are cold, in little memory, and with a plain error if that fails."""

import mmap
import os
import sys
import threading
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import triptych
from support.checks import assert_close
from support.shallow import randn
from triptych.engine.linear import Weights
from triptych.engine.transfer import Feed, Resident
from triptych.model_management import Numerics
from triptych.weights import mapping
from triptych.weights.bundle import open_bundles
from triptych.weights.weight_set import WeightSet

OTHER = torch.device("cpu", 1)  # computes like the CPU, and is not `cpu` to the engine
MATRIX = 64 * 64 * 4  # bytes
IN_USE = [f"blocks.{n}.{part}" for n in range(12) for part in ("up", "down")]  # not their order by name or in the file
TENSORS = {name: randn(64, 64, seed=seed) / 8 for seed, name in enumerate([*IN_USE, "a_table"])}


@pytest.fixture
def source(tmp_path):
    save_file(TENSORS, tmp_path / "a.safetensors")
    whole = WeightSet.of(*open_bundles(tmp_path / "a.safetensors"))
    return WeightSet(whole.label, whole.stamps, whole.weights, frozenset({"a_table"}))


def one_pass(source, names, after=lambda index: None, mapped=True, feed=None):
    x = expected = randn(2, 3, 64)
    with source.files(mapped) as files:
        weights = Weights(source, files, Numerics(), feed=feed)
        for index, name in enumerate(names):
            x, expected = weights.matmul(x, name), expected @ TENSORS[name].T
            after(index)
    assert_close(x, expected)
    assert not any(thread.name.startswith("triptych-read-ahead") for thread in threading.enumerate())


@pytest.fixture
def fetched(monkeypatch):
    """The stretches that the thread is given."""
    stretches = []
    for name, value in {"_STRETCH": MATRIX, "_READ_AHEAD": 3 * MATRIX, "_SMALLEST_READ_AHEAD": MATRIX}.items():
        monkeypatch.setattr(mapping, name, value)
    submit = mapping.ThreadPoolExecutor.submit

    def noted(reader, fetch, offset, size):
        stretches.append(offset)
        return submit(reader, fetch, offset, size)

    monkeypatch.setattr(mapping.ThreadPoolExecutor, "submit", noted)
    return stretches


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked what it has in RAM")
def test_what_follows_a_cold_weight_is_fetched_once_and_not_much_more(source, fetched, monkeypatch):
    monkeypatch.setattr(mapping._Mapping, "in_cache", lambda *_: False)
    in_the_file = sorted(IN_USE, key=lambda name: source.weights[name].stored.extents)

    def after(index):
        end = sum(source.weights[in_the_file[index]].stored.extents[0])
        assert index > 20 or end + 2 * MATRIX <= max(fetched) < end + 3 * MATRIX

    one_pass(source, in_the_file, after)
    assert len(fetched) == len(set(fetched))
    with pytest.raises(ZeroDivisionError):
        one_pass(source, IN_USE, lambda index: 1 / (3 - index))
    assert not any(thread.name.startswith("triptych-read-ahead") for thread in threading.enumerate())


@pytest.mark.parametrize("mapped", [True, False])
def test_a_file_in_ram_starts_no_thread(source, fetched, mapped):
    one_pass(source, IN_USE, mapped=mapped)
    assert fetched == []


def test_weights_on_the_device_ask_nothing_of_the_disk(source, monkeypatch):
    resident = Resident(OTHER, 0, active=True)
    one_pass(source, IN_USE, feed=Feed(OTHER, resident))
    monkeypatch.setattr(mapping.Files, "read", None)
    one_pass(source, IN_USE, feed=Feed(OTHER, resident))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked what it has in RAM")
def test_the_system_says_what_it_has_in_ram(tmp_path):
    with open(tmp_path / "hollow", "w+b", buffering=0) as file:
        file.write(bytes(mmap.PAGESIZE))
        file.truncate(64 << 20)
        hollow = mapping._map(file)
        assert hollow.in_cache(10, 100) and not hollow.in_cache(10, 32 << 20)
        hollow.fetch(0, 33 << 20)
        assert hollow.in_cache(10, 32 << 20)


def test_a_file_cut_during_a_pass_gives_one_plain_error(source):
    with pytest.raises(triptych.TriptychError, match="changed on disk"):
        one_pass(source, IN_USE, lambda index: os.truncate(source.stamps[0].path, 4000), mapped=False)


def mapped_bytes(path):
    """How much of the file is in this process's own set of pages."""
    with open("/proc/self/smaps") as file:
        return sum(int(part.split("Rss:")[1].split()[0]) << 10 for part in file.read().split(str(path))[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")
def test_a_files_pages_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_MOST_MAPPED", 8 << 20)
    save_file({f"{n}.weight": torch.ones(1024, 1024) for n in range(24)}, path := tmp_path / "a.safetensors")
    source, sizes = WeightSet.of(*open_bundles(path)), []
    with source.files() as files:
        weights = Weights(source, files, Numerics())
        for name in source.weights:
            assert weights.matmul(torch.ones(1, 1024), name).sum() == 1 << 20
            sizes.append(mapped_bytes(path))
    assert 0 < max(sizes) <= 40 << 20  # of 96


@pytest.mark.parametrize("mapped", [True, False])
def test_a_read_that_fails_is_an_error(source, monkeypatch, mapped):
    def unplug(index):
        monkeypatch.setattr(mapping, "_MOST_MAPPED", 0)
        for method in ("in_cache", "advise"):
            monkeypatch.setattr(mapping._Mapping, method, lambda *_: False)
        monkeypatch.setattr(mapping.Files, "_buffer", lambda *_: SimpleNamespace(data=b"x"))
        monkeypatch.setattr(mapping.Files, "_opened", lambda files, path: (unplugged, files._open[path][1]))

    unplugged = SimpleNamespace(seek=lambda offset: os.lseek(-1, 0, 0))
    with pytest.raises(triptych.TriptychError, match="could not be read.*drive is connected"):
        one_pass(source, IN_USE, unplug, mapped)


def test_buffers_are_reused_only_once_their_tensors_have_gone(source, monkeypatch):
    monkeypatch.setattr(mapping, "_SMALLEST_REUSED", 1)
    path = source.stamps[0].path
    with source.files(mapped=False) as files:
        view = files.read(path, 0, 5000)[100:]
        other = files.read(path, 5000, 5000)
        assert bytes(view.tolist()) == path.read_bytes()[100:5000]
        address = other.data_ptr()
        del other
        assert files.read(path, 0, 4000).data_ptr() == address


@pytest.fixture
def reads(monkeypatch):
    """The offset and size of each read."""
    seen, read = [], mapping.Files._read
    monkeypatch.setattr(mapping.Files, "_read", lambda *given: (seen.append(given[2:]), read(*given))[1])
    return seen


@pytest.mark.parametrize("name", ["l", "t5", "t5_scaled", "t5_q5", "qwen3"])
def test_no_byte_is_read_twice_in_a_pass(shallow, reads, name):
    encoder = triptych.load(shallow.path(name), device="cpu")
    reads.clear()
    encoder.hidden_states([[5, 6, 5, 7], [8, 5, 6, 9]])
    reads.sort()
    assert reads and all(sum(one) <= following[0] for one, following in pairwise(reads))


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("kept", [24, 10, 0])
def test_generation_reads_again_only_what_it_has_no_room_for(source, reads, mapped, kept):
    with source.files(mapped) as files:
        weights = Weights(source, files, Numerics())
        weights.keep_for_reuse(kept * MATRIX)
        for rows in (20, 1, 1):
            x = randn(rows, 64, seed=rows)
            for name in IN_USE:
                assert_close(weights.matmul(x, name), x @ TENSORS[name].T)
    assert len(reads) == 24 + 2 * (24 - kept)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")
def test_generation_stops_when_someone_waits_to_overwrite_its_file(source, monkeypatch):
    with source.files() as files:
        weights = Weights(source, files, Numerics())
        weights.keep_for_reuse(MATRIX)
        weights.matmul(randn(1, 64), IN_USE[0])
        monkeypatch.setattr(mapping, "_still_protected", lambda file: False)
        with pytest.raises(triptych.TriptychError, match="changed on disk"):
            weights.matmul(randn(1, 64), IN_USE[0])
