"""Pay only for what changed. These count forward passes, not seconds."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import triptych
from support.checks import assert_close, assert_same_result, run_cli
from support.shallow import randn
from triptych.conditioning.pipeline import Overrides
from triptych.conditioning.prompts import Controls
from triptych.engine import cache, disk_cache
from triptych.engine.cache import CACHE
from triptych.engine.runtime import Runtime


@pytest.fixture
def raw(tiny):
    return triptych.combine("raw", triptych.load(tiny.folder("clip")))


def test_only_what_changed_runs(sd3, passes):
    sd3.encode("a (red:1.2) fox")
    assert passes == [("clip_l", [77, 77], 3), ("clip_g", [77, 77], 3), ("t5", [77, 77], 3)]
    passes.clear()
    sd3.encode("a (red:1.3) fox")
    sd3.encode("")  # the baseline
    CACHE.forget()  # a restart
    assert "cache hit" in sd3.encode("a red fox").usage[2]
    assert passes == []
    sd3.encode("a red fox", texts={"clip_l": "a (grey:0.5) wolf"})
    assert passes == [("clip_l", [77], 3)]


def test_only_the_edited_chunk_runs(sd3, passes):
    options = {"strengths": {"clip_g": 0, "t5": 0}}
    sd3.encode("fox " * 160, **options)
    sd3.encode("fox " * 159 + "wolf", **options)
    assert passes == [("clip_l", [77, 77], 3), ("clip_l", [77], 3)]  # the first two chunks are equal


def test_results_are_copies(raw):
    first = raw.encode("a fox")
    expected = first.cond.clone(), first.pooled.clone()
    for _ in range(2):
        out = raw.encode("a fox")
        assert torch.equal(out.cond, expected[0]) and torch.equal(out.pooled, expected[1])
        out.cond.zero_(), out.pooled.zero_(), raw.encode("a (fox:3)")


def test_entries_hold_no_prompt(raw, cache_folder):
    raw.encode("secretfox")
    (entry,) = cache_folder.glob("*.entry")
    assert b"secret" not in entry.read_bytes() and b"__metadata__" not in entry.read_bytes()


def test_least_recently_used_goes_first(sd3, passes, monkeypatch, cache_folder):
    def runs(prompt):
        passes.clear()
        sd3.encode(prompt, strengths={"clip_l": 0, "clip_g": 0})  # 1.2 MiB
        return len(passes)

    monkeypatch.setattr(disk_cache, "_SHRINK_WAIT", None)
    for ram, disk in (("3", "0"), ("0", "3")):
        CACHE.forget()
        monkeypatch.setenv("TRIPTYCH_CACHE_RAM_MB", ram)
        monkeypatch.setenv("TRIPTYCH_CACHE_DISK_MB", disk)
        assert [runs(prompt) for prompt in "abacab"] == [1, 1, 0, 1, 0, 1]
        assert sum(file.stat().st_size for file in cache_folder.iterdir()) <= int(disk) << 20


def put_entries(numbers, store=CACHE):
    for number in numbers:
        store.put({f"{number:064x}": torch.zeros(16_000)})  # just under 64 KiB


def test_misses_seldom_list_the_folder_and_it_keeps_its_cap(cache_folder, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(disk_cache, "_SHRINK_WAIT", None)
    monkeypatch.setenv("TRIPTYCH_CACHE_DISK_MB", "8")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: (listings.append(path), scandir(path))[1])
        put_entries(range(50))
        put_entries(range(50, 120), cache.Cache())  # as after a restart
        assert len(listings) == 1
        put_entries(range(120, 240))
        assert 1 < len(listings) < 12
    kept = [number for number in range(240) if cache.Cache().get(f"{number:064x}") is not None]
    assert kept == list(range(240 - len(kept), 240)) and 7 << 20 < len(kept) * 64_200 <= 8 << 20
    monkeypatch.setenv("TRIPTYCH_CACHE_DISK_MB", "1")
    put_entries([240])
    assert sum(file.stat().st_size for file in cache_folder.iterdir()) <= 1 << 20


def test_a_miss_does_not_wait_for_a_slow_listing(cache_folder, monkeypatch):
    """The folder is as the first release left it: over the cap, and with no tally."""
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_SHRINK_WAIT", None)
        put_entries(range(30))
    (cache_folder / "size.tally").unlink()
    monkeypatch.setenv("TRIPTYCH_CACHE_DISK_MB", "1")
    may_list, scandir, store = threading.Event(), os.scandir, cache.Cache()
    monkeypatch.setattr(os, "scandir", lambda path: (may_list.wait(20), scandir(path))[1])
    put_entries(range(30, 33), store)
    assert len(os.listdir(cache_folder)) == 33
    may_list.set()
    store._disk._shrinking[cache_folder].join()
    assert sum(file.stat().st_size for file in cache_folder.iterdir()) <= 1 << 20


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
def test_a_damaged_entry_is_computed_again(raw, cache_folder, passes, damage):
    expected = raw.encode("a fox")
    (entry,) = cache_folder.glob("*.entry")
    raw.encode("a dog")
    data, (other,) = entry.read_bytes(), set(cache_folder.glob("*.entry")) - {entry}
    entry.write_bytes({"flipped": data[:-1] + b"\1", "cut": data[:99], "swapped": other.read_bytes()}[damage])
    for _ in range(2):
        CACHE.forget()
        assert_same_result(raw.encode("a fox"), expected)
    assert len(passes) == 3


@pytest.mark.parametrize("fault", ["not a folder", errno.ENOSPC, errno.EROFS])
def test_an_unwritable_folder_gives_one_notice(raw, tmp_path, monkeypatch, fault):
    expected = [raw.encode(prompt) for prompt in "ab"]
    CACHE.forget()
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(tmp_path / "cache"))

    def half_written(path, data):
        with open(path, "wb") as file:
            file.write(data[:10])
        raise OSError(fault, os.strerror(fault))

    (tmp_path / "cache").touch() if fault == "not a folder" else monkeypatch.setattr(Path, "write_bytes", half_written)
    results = [raw.encode(prompt) for prompt in "ab"]
    assert [len(result.notices) for result in results] == [1, 0] and "cannot be written" in results[0].notices[0]
    for result, wanted in zip(results, expected, strict=True):
        assert_same_result(result, wanted)
    assert not list(tmp_path.glob("cache/*"))


KILLED = """
import os, pathlib, sys, triptych
def half(path, data):
    with open(path, "wb") as file:
        file.write(data[: len(data) // 2])
    os._exit(9)
raw = triptych.combine("raw", triptych.load(sys.argv[1]))
raw.encode("a dog")
pathlib.Path.write_bytes = half
raw.encode("a fox")
"""


def test_another_process_writes_an_entry_and_is_killed_during_the_next(
    tiny, raw, cache_folder, passes, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(disk_cache, "_SHRINK_WAIT", None)
    assert subprocess.run([sys.executable, "-c", KILLED, tiny.folder("clip")]).returncode == 9
    arguments = ("encode", "a dog", "--encoder", tiny.folder("clip"), "-o", tmp_path / "a.safetensors")
    assert "cache hit" in run_cli(capsys, *arguments)[1] and passes == []
    assert_close(load_file(tmp_path / "a.safetensors")["cond"], next(raw.encode_many(["a dog"])).cond)
    (leftover,) = cache_folder.glob("*.triptych-part")
    os.utime(leftover, (1, 1))
    (cache_folder / "size.tally").unlink(missing_ok=True)  # brings the next listing forward
    assert_same_result(raw.encode("a fox"), next(raw.encode_many(["a fox"])))
    assert len(passes) == 3 and not leftover.exists()


TOGETHER = """
import sys, torch, triptych
raw = triptych.combine("raw", triptych.load(sys.argv[1]))
prompts = [f"{n} " + "fox " * 70 for n in range(60)]
expected = list(raw.encode_many(prompts))
for prompt, wanted in zip(prompts, expected):
    out = raw.encode(prompt)
    assert not out.notices and torch.allclose(out.cond, wanted.cond, atol=1e-4)
"""


def test_two_processes_share_a_folder_that_keeps_evicting(tiny, monkeypatch):
    for name, value in {"TRIPTYCH_CACHE_RAM_MB": "0", "TRIPTYCH_CACHE_DISK_MB": "1", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    processes = [subprocess.Popen([sys.executable, "-c", TOGETHER, tiny.folder("clip")]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]


def test_cache_commands(raw, cache_folder, capsys, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHRINK_WAIT", None)
    raw.encode("a fox")
    (cache_folder / "mine.txt").touch()
    assert f"{cache_folder}: 1 entries" in run_cli(capsys, "cache", "info")[1]
    assert run_cli(capsys, "cache", "clear")[0] == 0
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", "off")
    raw.encode("a dog")
    assert [file.name for file in cache_folder.iterdir()] == ["mine.txt"] and not os.path.exists("off")
    assert "is off" in run_cli(capsys, "cache", "info")[1]


@dataclass
class Scaling:
    """A stand-in for the host's LoRAs; tests/host has the real ones."""

    factor: float
    digest: str | None

    def __contains__(self, name):
        return name.endswith("layers.0.mlp.fc1.weight")

    def apply(self, name, weight, storage):
        return weight * self.factor


PROMPTS = st.sampled_from(["a fox", "a (fox:1.2)", "a (fox:0.5)", "", "embedding:e fox", "fox " * 80, "(fox) " * 80])
PATCHES = st.sampled_from([None, Scaling(2, "2"), Scaling(3, "3"), Scaling(4, None), Scaling(5, None)])
ENCODES = st.tuples(PROMPTS, PATCHES, st.sampled_from([None, -1, -2]), st.sampled_from(["auto", "auto", "bf16"]))


@settings(max_examples=12)
@given(
    st.lists(ENCODES | ENCODES | st.sampled_from(["swap file", "swap embedding", "restart"]), min_size=6, max_size=14)
)
def test_any_history_gives_what_an_uncached_run_gives(tiny, tmp_path_factory, history):
    folder = tmp_path_factory.mktemp("history")
    path = shutil.copy2(tiny.folder("clip") / "model.safetensors", folder)
    save_file({"e": randn(2, 64)}, folder / "e.safetensors")
    for number, event in enumerate(history):
        if event == "swap file":  # the same header, size, file id and mtime
            before = os.stat(path)
            save_file(
                {key: t * (1 + number / 9) for key, t in tiny.state("clip").items()}, folder / "new", {"format": "pt"}
            )
            Path(path).write_bytes((folder / "new").read_bytes())
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif event == "swap embedding":
            save_file({"e": randn(2, 64, seed=number + 1)}, folder / "e.safetensors")
        elif event == "restart":
            CACHE.forget()
        else:
            prompt, patches, layer, precision = event
            pipeline = triptych.combine("raw", triptych.load(path, precision=precision), embeddings=folder)
            tokens, lists = pipeline.tokenize(prompt, Controls()), {"l": patches} if patches else {}
            both = [
                pipeline.encode_tokens(tokens, Runtime(patches=lists, cached=on), Overrides({"l": layer}))
                for on in (True, False)
            ]
            assert_same_result(*both)
    shutil.rmtree(folder)


KEPT_MEMORY = """
import sys, psutil, triptych
def private():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared >> 20
pipeline = triptych.combine("sd3", *(triptych.load(path, device="cpu") for path in sys.argv[1:]))
pipeline.encode("a fox")
before = private()
results = [pipeline.encode(word * 449) for word in ("red ", "blue ")]
print(private() - before, sum(result.cond.nbytes for result in results) >> 20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it measures Linux's private memory")
def test_a_long_prompts_working_memory_is_given_back(shallow):
    script = [sys.executable, "-c", KEPT_MEMORY, shallow.path("g"), shallow.path("t5")]
    grown, results = map(int, subprocess.check_output(script).split())
    assert grown < 2 * results + 16  # the results, their cache entries, and MiB to spare


def test_an_update_of_triptych_gets_none_of_the_old_results(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    monkeypatch.setattr(disk_cache, "__file__", str(tmp_path / "engine/disk_cache.py"))
    for version, code in enumerate(("eps = 1e-6", "eps = 1e-5", "eps = 1e-6")):
        (tmp_path / "engine/linear.py").write_text(code)
        monkeypatch.setattr(disk_cache, "OWN_CODE", disk_cache._own_code())
        result = cache.Cache().fetch("a prompt", lambda version=version: (torch.tensor(version), True))
        assert result == version % 2


@pytest.mark.skipif(os.name == "nt", reason="a folder under the user's profile is private already")
@pytest.mark.parametrize("there", [None, "an old entry", "other files"])
def test_only_the_owner_can_read_the_cache(tmp_path, monkeypatch, there):
    monkeypatch.setenv("TRIPTYCH_CACHE_DIR", str(place := tmp_path / "cache"))
    if there:
        place.mkdir(mode=0o755)
        (place / (f"{0:064x}.entry" if there == "an old entry" else "notes.txt")).touch(mode=0o644)
    cache.Cache().put({"a prompt": torch.ones(1)})
    assert {entry.stat().st_mode & 0o777 for entry in place.glob("*.entry")} == {0o600}
    assert place.stat().st_mode & 0o777 == (0o755 if there == "other files" else 0o700)
