"""Files that Triptych has just used, files that another program has open, and two processes on one cache."""

import gc
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import triptych
from support.checks import assert_close, padded_batch, run_cli
from support.ggufs import write_vector
from support.open_files import assert_released, held_open
from support.shallow import randn
from support.tiny import reference
from support.tiny_vocabularies import spiece
from triptych import EncodedSet, TriptychError, atomic
from triptych.engine import disk_cache
from triptych.engine.cache import CACHE

IDS, _ = padded_batch()
WRITERS = {
    "safetensors": lambda tiny, folder: shutil.copy(tiny.folder("t5") / "model.safetensors", folder),
    "shards": lambda tiny, folder: triptych.load(tiny.folder("t5")).save(folder / "a.safetensors", "fp32", 3_000_000),
    "gguf": lambda tiny, folder: triptych.load(tiny.folder("t5")).save(folder / "a.gguf", "q8_0"),
    "msgpack": lambda tiny, folder: triptych.load(tiny.folder("t5")).save(folder / "a.msgpack"),
    "pickle": lambda tiny, folder: torch.save(tiny.state("t5"), folder / "a.pt"),
    "old pickle": lambda tiny, folder: torch.save(
        tiny.state("t5"), folder / "a.pt", _use_new_zipfile_serialization=False
    ),
}


@pytest.fixture(autouse=True)
def no_collection_or_waiting(monkeypatch):
    """A file must be closed by the code that opened it, and not whenever garbage is next collected."""
    monkeypatch.setattr(atomic, "_SMALL_FILE_WAIT", 0)
    monkeypatch.setattr(atomic, "_LARGE_FILE_WAIT", 0)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("container", WRITERS)
def test_a_loaded_model_can_be_removed_after_an_encode(tiny, tmp_path, container):
    WRITERS[container](tiny, tmp_path)
    (tmp_path / "spiece.model").write_bytes(spiece())
    pipeline = triptych.combine("raw", triptych.load(tmp_path))
    result = pipeline.encode("a fox")
    before = result.cond.clone()
    assert_released(tmp_path)
    assert torch.equal(result.cond, before)


@pytest.mark.parametrize("container", WRITERS)
def test_a_cut_off_file_can_be_downloaded_again_while_its_error_is_kept(tiny, tmp_path, container):
    """ComfyUI and notebooks keep the last error, and with it every variable of the calls that raised it."""
    WRITERS[container](tiny, tmp_path)
    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-5000])
    with pytest.raises(TriptychError) as kept:
        triptych.load(tmp_path).hidden_states(IDS)
    assert_released(tmp_path)
    assert largest.name in str(kept.value)


def test_a_pickle_of_another_model_can_be_removed_while_its_error_is_kept(tmp_path):
    torch.save({"first_stage.conv.weight": randn(8, 8)}, tmp_path / "a.pt")
    with pytest.raises(TriptychError, match="a.pt") as kept:
        triptych.load(tmp_path / "a.pt")
    assert_released(tmp_path)
    del kept


def test_loras_sliders_and_embeddings_can_be_removed_while_they_are_in_use(tiny, tmp_path):
    stem = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"
    save_file({f"{stem}.lora_up.weight": randn(64, 4), f"{stem}.lora_down.weight": randn(4, 64)}, tmp_path / "lora.sft")
    save_file({"emb_params": randn(2, 64)}, tmp_path / "one.safetensors")
    torch.save({"string_to_param": {"*": randn(2, 64)}}, tmp_path / "two.pt")
    slider = write_vector(tmp_path / "slider.gguf", {1: randn(64)})
    encoder = triptych.load(tiny.folder("clip")).lora(tmp_path / "lora.sft").steer(slider)
    assert not triptych.combine("raw", encoder, embeddings=tmp_path).encode("embedding:one embedding:two").notices
    before = encoder.hidden_states(IDS)
    assert_released(tmp_path)
    assert torch.equal(encoder.hidden_states(IDS), before)


def test_a_model_can_be_replaced_by_a_conversion_while_it_is_loaded(tiny, tmp_path):
    (path,) = triptych.load(tiny.folder("llama")).save(tmp_path / "a.gguf", "fp32")
    old = triptych.load(path)
    old.hidden_states(IDS)
    triptych.load(tiny.folder("qwen3")).save(path, "fp32", overwrite=True)
    with pytest.raises(TriptychError, match="changed on disk"):
        old.hidden_states(IDS)
    assert_close(triptych.load(path).hidden_states(IDS), reference(tiny.model("qwen3"), IDS))


@pytest.mark.parametrize("kind", ["conversion", "shards", "result", "slider"])
def test_a_file_that_another_program_has_open_stays_whole(tiny, tmp_path, capsys, kind):
    model, path = tiny.folder("clip"), tmp_path / ("a.gguf" if kind == "slider" else "a.safetensors")
    arguments = {
        "conversion": ["convert", model, path],
        "shards": ["convert", model, path, "--shard-size", "1MB"],
        "result": ["encode", "a fox", "--encoder", model, "-o", path],
        "slider": ["slider", "--toward", "night", "--away", "noon", "--encoder", model, "-o", path],
    }[kind]
    assert run_cli(capsys, *arguments)[0] == 0
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    arguments += [
        "--overwrite",
        *(["--toward", "dusk", "--away", "dawn"] if kind == "slider" else []),
    ]  # an equal slider is not written
    with held_open(max(tmp_path.glob("a*"))):
        status, _, err = run_cli(capsys, *arguments)
    assert status == 1 and f"{path} could not be written" in err and "another program has it open" in err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert run_cli(capsys, *arguments)[0] == 0


@pytest.mark.parametrize("opened", ["00000002.safetensors", "manifest.jsonl"])
def test_a_set_that_a_trainer_has_open_is_finished_by_the_next_run(tiny, tmp_path, capsys, opened):
    def run(*lines):
        (tmp_path / "a.txt").write_text("\n".join(lines))
        return run_cli(capsys, "encode", "--prompts", tmp_path / "a.txt", "--encoder", tiny.folder("clip"), "-o", out)

    out, edited = tmp_path / "out", ["a fox", "a wolf", "a dog"]
    run("a fox", "a dog")
    with held_open(out / opened):
        status, _, err = run(*edited)
    assert status == 1 and opened in err and "another program has it open" in err
    assert run(*edited)[0] == 0
    rows, pipeline = EncodedSet(out), triptych.combine("raw", triptych.load(tiny.folder("clip")))
    assert [row["prompt"] for row in rows] == edited
    for row in rows:
        assert_close(row["cond"], pipeline.encode(row["prompt"]).cond[0])
    assert_released(tmp_path)


def test_an_entry_that_another_process_is_reading_stops_nothing(tiny, cache_folder, capsys):
    pipeline = triptych.combine("raw", triptych.load(tiny.folder("clip")))
    expected = pipeline.encode("a fox")
    (entry,) = cache_folder.glob("*.entry")
    pipeline.encode("a dog")
    entry.write_bytes(b"damaged, so that it is written again")
    CACHE.forget()
    with held_open(entry):
        again = pipeline.encode("a fox")
        status, _, err = run_cli(capsys, "cache", "clear")
    assert torch.equal(again.cond, expected.cond) and not again.notices
    assert status == 1 and "1 entries could not be removed" in err and list(cache_folder.iterdir()) == [entry]
    assert run_cli(capsys, "cache", "clear")[0] == 0 and not list(cache_folder.iterdir())


# With no torch and no model, the two spend all their time in each other's way.
SHARING = """
import sys
from triptych.engine import disk_cache
from triptych.notices import gathering
cache, place, hits = disk_cache.DiskCache(), disk_cache.folder(), 0
print(flush=True)
sys.stdin.readline()
with gathering() as notices:
    for turn in range(300):
        key, earlier = str(turn % 30), str((turn - 2) % 30)
        cache.write(place, {key: key.encode().ljust(60_000)})
        found = cache.read(place, earlier)
        assert found in (None, earlier.encode().ljust(60_000))
        hits += found is not None
assert hits and not notices, (hits, notices)
"""


def test_two_processes_write_read_and_evict_the_same_entries(cache_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("TRIPTYCH_CACHE_DISK_MB", "1")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": tmp_path}
    processes = [subprocess.Popen([sys.executable, "-c", SHARING], **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # both are ready, so they start together
        process.stdin.close()
    for process in processes:
        with process:
            assert (process.stdout.read(), process.wait()) == (b"", 0)
    assert not list(cache_folder.glob(f"*{atomic.UNFINISHED}"))
    assert sum(size for _, size, _ in disk_cache.disk_files(cache_folder)) < 30 * 60_000
