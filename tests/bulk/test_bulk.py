"""Caption sets: batches, resuming, and Ray."""

import json
import os
import pickle
import shutil
import subprocess
import time
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import triptych
from support.checks import assert_close, assert_same_result, command, run_cli
from support.oracles import oracles_in
from triptych.bulk import job, ray_runner
from triptych.bulk.output import Output
from triptych.bulk.plan import Outcome, Plan
from triptych.bulk.ray_runner import Worker
from triptych.conditioning.prompts import Controls

PROMPTS = ["a (red) fox", "", "a dog " * 50, "狐", "a (red) fox", "snow"]


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text("utf-8").splitlines()]


def assert_whole(folder, source, encoder):
    prompts, entries = source.read_text().splitlines(), manifest(folder)
    assert [entry["prompt"] for entry in entries] == prompts
    assert {file.name for file in folder.iterdir()} == {
        "manifest.jsonl",
        "settings.json",
        *(e["file"] for e in entries),
    }
    for entry, out in zip(entries, triptych.combine("raw", triptych.load(encoder)).encode_many(prompts), strict=True):
        assert_close(load_file(folder / entry["file"])["cond"], out.cond)


@pytest.mark.parametrize(
    ("target", "names", "syntax"),
    [
        ("sd3", ["l", "g", "t5"], "comfy"),
        ("flux", ["l", "t5"], "plain"),
        ("wan", ["umt5"], "plain"),
        ("ltxv", ["t5"], "comfy"),
    ],
)
def test_batched_equals_one_by_one(store, passes, cache_folder, target, names, syntax):
    pipeline = triptych.combine(target, *map(oracles_in(store).load, names))
    results = list(pipeline.encode_many(PROMPTS[:5], syntax))
    assert len(passes) == len(names) and not list(cache_folder.iterdir())
    for prompt, result in zip(PROMPTS, results, strict=False):
        assert_same_result(result, single := pipeline.encode(prompt, syntax))
        assert result.notices == single.notices


def test_an_endless_source_is_read_a_batch_at_a_time(tiny):
    taken = []
    endless = (taken.append(n) or f"fox {n}" for n in range(10**9))
    next(triptych.combine("raw", triptych.load(tiny.folder("clip"))).encode_many(endless))
    assert 1 < len(taken) < 1000


def test_a_set_with_bad_rows(sd3, shallow, tmp_path, capsys, monkeypatch, cache_folder):
    monkeypatch.setattr(job, "WINDOW", 4)
    source, folder = tmp_path / "a.txt", tmp_path / "out"
    source.write_text("\n".join([*PROMPTS, "1 " * 9000, "last"]), encoding="utf-8")
    encoders = [word for name in ("t5", "l", "g") for word in ("--encoder", shallow.path(name))]
    status, out, err = run_cli(capsys, "encode", "--prompts", source, "-o", folder, "--target", "sd3", *encoders)
    assert status == 1 and "6 encoded, 0 already done, 1 bad, 1 with notices" in out and "a.txt, line 7: " in err
    assert not list(cache_folder.iterdir())
    entries = manifest(folder)
    assert [entry["source"][5:] for entry in entries] == list("1345678") and "limit" in entries[5]["error"]
    for entry in entries[:5]:
        expected, stored = sd3.encode(entry["prompt"], "plain"), load_file(folder / entry["file"])
        assert stored.keys() == {"cond", "pooled"} and entry["notices"] == expected.notices
        assert_close(stored["cond"], expected.cond)
        assert_close(stored["pooled"], expected.pooled)


def test_resuming_keeps_only_what_is_right(tiny, tmp_path, capsys):
    source, folder = tmp_path / "a.txt", tmp_path / "out"
    source.write_text("a\nb\nc\n")

    def run(encoder, *more, prompts=source, into=folder):
        return run_cli(capsys, "encode", "--prompts", prompts, "-o", into, "--encoder", encoder, *more)

    assert run(tiny.folder("clip"))[0] == 0
    source.write_text("a\nedited\nc\nnew\n")
    (folder / "00000003.safetensors").write_bytes((folder / "00000003.safetensors").read_bytes()[:-8])
    assert "3 encoded, 1 already done" in run(moved := shutil.copytree(tiny.folder("clip"), tmp_path / "moved"))[1]
    assert_whole(folder, source, moved)
    assert "syntax" in run(moved, "--syntax", "comfy")[2]
    assert "source" in run(moved, prompts=shutil.copy(source, tmp_path / "b.txt"))[2]
    assert "did not write" in run(moved, into=moved)[2]
    with open(moved / "model.safetensors", "r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1")
    assert "clip_l weights" in run(moved)[2]
    assert_whole(folder, source, tiny.folder("clip"))


def test_a_changed_embedding_is_not_mixed_into_a_set(tiny, tmp_path, capsys):
    (source := tmp_path / "a.txt").write_text("a fox\na embedding:style dog\n")
    arguments = ["encode", "--prompts", source, "-o", tmp_path / "out", "--encoder", tiny.folder("clip")]
    arguments += ["--syntax", "comfy", "--embeddings", tmp_path]
    pipeline = triptych.combine("raw", triptych.load(tiny.folder("clip")), embeddings=tmp_path)
    assert "2 encoded" in run_cli(capsys, *arguments)[1]  # with the embedding missing
    for value, tally in ((1.0, "1 encoded, 1 already"), (1.0, "0 encoded, 2 already"), (2.0, "1 encoded, 1 already")):
        save_file({"clip_l": torch.linspace(-1, value, 64)}, tmp_path / "style.safetensors")
        assert tally in run_cli(capsys, *arguments)[1]
        stored = load_file(tmp_path / "out/00000002.safetensors")["cond"].clone()
        assert_close(stored, pipeline.encode("a embedding:style dog").cond)


def test_a_worker_with_other_embeddings_stops_the_job(tiny, tmp_path):
    save_file({"clip_l": torch.ones(64)}, tmp_path / "style.safetensors")
    here, there = (
        Plan("raw", [{"source": tiny.folder("clip")}], {"embeddings": folders}, Controls())
        for folders in (tmp_path, ())
    )
    batch = {"index": [0], "row": [json.dumps(["embedding:style", here.stamp("embedding:style")])]}
    notes = [Worker(plan, here.settings)(batch)["notes"][0].as_py() for plan in (here, there)]
    assert [json.loads(note)[2] for note in notes] == [None, "Its files differ from this machine's (embeddings)."]


def many_captions(tiny, tmp_path, count):
    source, folder = tmp_path / "a.txt", tmp_path / "out"
    source.write_text("".join(f"{n} {'fox ' * (n % 20)}dog\n" for n in range(count)))
    return ["encode", "--prompts", source, "-o", folder, "--encoder", tiny.folder("clip")], source, folder


def test_a_killed_run_loses_and_repeats_nothing(tiny, tmp_path, capsys):
    arguments, source, folder = many_captions(tiny, tmp_path, 500)
    with subprocess.Popen(
        command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=tmp_path
    ) as process:
        while len(list(folder.glob("*.safetensors"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        assert process.poll() is None, process.stdout.read()
        process.kill()
    done = {file: file.stat().st_mtime_ns for file in folder.glob("*.safetensors")}
    assert len(done) < 500 and f"{500 - len(done)} encoded, {len(done)} already done" in run_cli(capsys, *arguments)[1]
    assert done == {file: file.stat().st_mtime_ns for file in done}
    assert_whole(folder, source, tiny.folder("clip"))


@pytest.fixture(scope="module")
def one_ray():
    """The jobs share the Ray that the first one starts. It counts a GPU, so that they ask for one."""
    if os.name == "nt" and "WINEPREFIX" in os.environ:
        pytest.skip("Wine refuses the signal by which Ray stops its processes")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            patch.setenv(name, "0")  # Ray reads them when it is imported
        import ray

        init, shutdown = ray.init, ray.shutdown
        patch.setattr(ray, "init", lambda *more, **named: ray.is_initialized() or init(*more, **named, num_gpus=1))
        patch.setattr(ray, "shutdown", lambda: None)
        yield ray
    shutdown()


@pytest.mark.skipif(os.name == "nt", reason="on Windows, a worker cannot be found by its command line")
def test_ray_gives_the_local_result_when_a_worker_is_killed(one_ray, tiny, tmp_path, capsys, monkeypatch):
    arguments, source, folder = many_captions(tiny, tmp_path, 500)
    killed, listening, commands = [], [], []

    def write(*arguments, real=Output.write):
        monkeypatch.setattr(Output, "write", real)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                line = " ".join(child.cmdline())
                commands.append(line)
                if "ray::" in line or f"ray{os.sep}" in line:
                    listening.extend(one.laddr.ip for one in child.net_connections() if one.status == "LISTEN")
                if "MapWorker" in line:
                    killed.append(child)
                    child.kill()
        real(*arguments)

    monkeypatch.setattr(Output, "write", write)
    status, out, err = run_cli(capsys, *arguments, "--ray", "local")
    assert status == 0 and "500 encoded" in out and killed, err
    assert listening and {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    assert not any("UsageStatsHead" in line for line in commands)  # it would ask the clouds' metadata servers
    assert_whole(folder, source, tiny.folder("clip"))


def test_the_device_is_the_workers_concern(one_ray, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(one_ray, "cluster_resources", lambda: {"CPU": 1})
    err = run_cli(capsys, *many_captions(tiny, tmp_path, 1)[0], "--ray", "local", "--device", "cuda:7")[2]
    assert "The Ray cluster has no GPU" in err


@pytest.fixture
def workers(request, monkeypatch):
    """Ray's worker in this process, with a pickled plan, since Ray takes many seconds to start one for each job.
    With TRIPTYCH_TEST_RAY=1 it is Ray itself."""
    if os.environ.get("TRIPTYCH_TEST_RAY"):
        request.getfixturevalue("one_ray")
        return

    def encode(plan, here, rows):
        batch = {"index": range(len(rows)), "row": [json.dumps([row.text, here.stamp(row.text)]) for row in rows]}
        for result in Worker(pickle.loads(pickle.dumps(plan)), here.settings)(batch).to_pylist():
            notices, error, fatal = json.loads(result["notes"])
            yield Outcome(rows[result["index"]], result["data"], notices, error or fatal)

    monkeypatch.setattr(
        ray_runner, "on_ray", lambda address, plan, here, count: nullcontext(partial(encode, plan, here))
    )


@pytest.mark.parametrize(
    ("format", "target", "keys"), [("sd-scripts", "flux", ["l", "t5"]), ("musubi", "z_image", ["qwen3"])]
)
def test_a_ray_worker_writes_the_trainers_files_as_a_local_run_does(
    workers, store, tmp_path, capsys, format, target, keys
):
    (source := tmp_path / "a.csv").write_text("file_name,text\na.png,a fox\nb.png,a dog\n")
    arguments = ["encode", "--prompts", source, "--format", format, "--target", target, "--dtype", "fp32"]
    written = []
    for folder, more in ((tmp_path / "local", []), (tmp_path / "ray", ["--ray", "local"])):
        assert "2 encoded" in run_cli(capsys, *arguments, *oracles_in(store).arguments(*keys), "-o", folder, *more)[1]
        written.append({path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()})
    local, remote = written
    assert local.keys() == remote.keys() and len(local) == 4
    for name in local:
        if name.suffix in (".json", ".jsonl"):
            assert local[name].read_bytes() == remote[name].read_bytes()
            continue
        here, there = (dict(np.load(p)) if p.suffix == ".npz" else load_file(p) for p in (local[name], remote[name]))
        assert {key: value.dtype for key, value in here.items()} == {key: value.dtype for key, value in there.items()}
        for key in here:  # another number of threads may round otherwise
            assert_close(torch.as_tensor(there[key]), torch.as_tensor(here[key]), 1e-5)
