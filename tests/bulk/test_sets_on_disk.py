"""A set on disk is never wrong: edits, interruptions, damage and other jobs. And reading it back."""

import errno
import json
import os
import random
import shutil
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import triptych
from support.checks import assert_close, run_cli
from support.oracles import hash_no_weights, oracles_in
from triptych import EncodedSet, TriptychError
from triptych.bulk import job
from triptych.bulk.output import Output
from triptych.bulk.plan import Plan
from triptych.notices import gathering


class Set:
    def __init__(self, tmp_path, capsys, tiny):
        self.source, self.folder, self.capsys = tmp_path / "a.txt", tmp_path / "out", capsys
        self.arguments = ["--encoder", tiny.folder("clip")]
        self.pipeline = triptych.combine("raw", triptych.load(tiny.folder("clip")))

    def run(self, lines=None, *more):
        if lines is not None:
            self.source.write_text("\n".join(lines), encoding="utf-8")
        _, out, err = run_cli(
            self.capsys, "encode", "--prompts", self.source, "-o", self.folder, *self.arguments, *more
        )
        return out + err

    def assert_holds(self, prompts):
        entries = [json.loads(line) for line in (self.folder / "manifest.jsonl").read_text("utf-8").splitlines()]
        entries = [entry for entry in entries if "file" in entry]
        assert [entry["prompt"] for entry in entries] == list(prompts)
        for entry, expected in zip(entries, self.pipeline.encode_many(list(prompts)), strict=True):
            assert_close(load_file(self.folder / entry["file"])["cond"], expected.cond)
        assert not [path for path in self.folder.iterdir() if "triptych" in path.name]


@pytest.fixture
def work(tmp_path, capsys, tiny):
    return Set(tmp_path, capsys, tiny)


@pytest.fixture
def during(monkeypatch):
    """Call a function once, when the first row of the next run has been written."""

    def arrange(action):
        def encode(plan, rows, real=Plan.encode):
            monkeypatch.setattr(Plan, "encode", real)
            for number, outcome in enumerate(real(plan, rows)):
                yield outcome
                if number == 0:
                    action()

        monkeypatch.setattr(Plan, "encode", encode)

    return arrange


def interrupt(*_):
    raise KeyboardInterrupt


def zero_the_end(path, size=40):
    path.write_bytes(path.read_bytes()[:-size] + bytes(size))


def test_rows_that_moved_are_not_encoded_again(work):
    work.run("abcab")
    for lines, tally in (("xabcab", "1 encoded, 5 already"), ("bacbax", "0 encoded, 6"), ("cx", "0 encoded, 2")):
        assert tally in work.run(lines)
        work.assert_holds(lines)


def test_an_interrupted_run_leaves_no_manifest_that_lies(work, during, monkeypatch):
    work.run("abcd")
    opened = EncodedSet(work.folder)
    during(interrupt)
    work.run("abcdef")
    work.assert_holds("abcd")  # rows were only added, so the old manifest is still true
    during(interrupt)
    work.run("xyabcde")
    with pytest.raises(TriptychError, match="not finished"):
        EncodedSet(work.folder)
    with pytest.raises(TriptychError, match="now holds another prompt"):
        opened[0]
    with monkeypatch.context() as patch:  # and while files are set aside
        patch.setattr(Output, "write", interrupt)
        work.run("abcdexy")
    assert "1 encoded, 6 already done" in work.run("abcdexy")
    work.assert_holds("abcdexy")


def test_a_file_whose_end_is_zeros_is_encoded_again(work):
    work.run("abc")
    zero_the_end(work.folder / "00000001.safetensors")
    (work.folder / "00000002.safetensors").write_bytes(bytes(900))
    with pytest.raises(TriptychError, match="damaged"):
        EncodedSet(work.folder)[0]
    assert "2 encoded, 1 already done" in work.run()
    work.assert_holds("abc")


def test_a_source_that_is_saved_during_the_run(work, during, monkeypatch):
    monkeypatch.setattr(job, "WINDOW", 2)
    during(lambda: work.source.write_text("another text\n" * 3000))
    work.run(["a", "b", " " * 20_000 + "c", "d"])  # longer than a read buffer
    work.assert_holds("abcd")


def test_a_second_job_is_kept_out(work, during):
    said, others = [], work.folder / "0123456789abcdef.triptych-part"
    during(lambda: (others.write_text("in use"), said.append(work.run())))
    assert "3 encoded" in work.run("abc") and "Another job is writing" in said[0]
    work.run()
    assert others.exists()
    os.utime(others, (0, time.time() - 2 * 24 * 3600))
    work.run()
    work.assert_holds("abc")


def test_a_file_of_the_users_is_never_replaced(work):
    work.run("a")
    save_file({"mine": torch.ones(1)}, mine := work.folder / "00000002.safetensors")
    assert "1 encoded, 1 already done, 1 bad" in work.run("abc") and list(load_file(mine)) == ["mine"]


def test_a_long_name_or_a_closed_folder_stops_nothing(work, tmp_path, monkeypatch):
    work.source = tmp_path / "captions"
    (work.source / "closed").mkdir(parents=True)
    for name in ("a", "n" * 250, "closed/b"):
        try:
            (work.source / f"{name}.txt").write_text(name[0])
        except OSError:
            pytest.skip("this system has no room for a name of 254 characters here")

    def replace(source, destination, real=os.replace):
        if destination.parent.name == "closed":
            raise PermissionError(errno.EACCES, "Permission denied")
        real(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    said = work.run()
    assert "1 encoded, 0 already done, 2 bad" in said and "Permission denied" in said
    work.assert_holds("a")
    for folder in (tmp_path / "closed", tmp_path / ("n" * 300), work.source / "a.txt"):
        work.folder = folder
        assert "could not be written" in work.run()
    work.source = tmp_path / ("n" * 300)
    assert "could not be read" in work.run()


def test_empty_and_skipped_captions_are_counted(work, tmp_path):
    work.source = tmp_path / "a.csv"
    said = work.run(["My set", "file_name,text", "a.png,a", "b.png,", "file_name,text", "c.png,c"])
    assert "2 encoded, 0 already done, 0 bad, 0 with notices, 1 empty, 2 skipped" in said
    assert "line 4: The caption is empty" in said and "line 5: It repeats the header" in said
    assert [row["file_name"] for row in EncodedSet(work.folder)] == ["a.png", "c.png"]


def as_format_1(folder, **changes):
    """As the first release wrote it."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            metadata = {name: file.metadata()[name] for name in ("prompt_sha256", "notices")}
        save_file(tensors, path, metadata)
    settings = json.loads((folder / "settings.json").read_text())
    del settings["source_path"], settings["source_sha256"]
    (folder / "settings.json").write_text(json.dumps({**settings, "format": 1, **changes}))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("target", "key", "zeros"), [("sd3", "l", 1280 * 4 + 40), ("wan", "umt5", 510 * 4096 * 4 + 40)]
)
def test_format_1_rows_that_rightly_end_in_zeros(work, store, monkeypatch, target, key, zeros):
    hash_no_weights(monkeypatch)
    work.arguments = ["--target", target, *oracles_in(store).arguments(key)]
    work.run(["fox", "dog"])
    as_format_1(work.folder)
    assert [row["prompt"] for row in EncodedSet(work.folder)] == ["fox", "dog"]
    zero_the_end(work.folder / "00000001.safetensors", zeros)
    assert "1 encoded, 1 already done" in work.run()


def test_format_1_rows_move_too_but_belong_to_their_settings(work):
    work.run("ab")
    as_format_1(work.folder)
    assert "1 encoded, 2 already done" in work.run("xab")
    work.assert_holds("xab")
    assert "0 encoded" in work.run()
    assert "3 encoded" in work.run(None, "--layer", 1, "--overwrite")


@pytest.mark.parametrize("changes", [{}, {"format": 2, "rows of format 1": True}], ids=["as written", "resumed by 1.0"])
@pytest.mark.parametrize("written", [0, 2, 3], ids=["at once", "among the rows", "before the settings"])
def test_a_migration_that_is_killed_leaves_the_set_whole(work, monkeypatch, written, changes):
    work.run("abc")
    current = contents(work.folder)
    as_format_1(work.folder, **changes)
    before = contents(work.folder)
    expected = [row["cond"] for row in EncodedSet(work.folder)]
    assert contents(work.folder) == before  # reading changes nothing
    allowed = iter([os.replace] * written)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: next(allowed, interrupt)(*paths))
        work.run()
    assert sum(content != before[name] for name, content in contents(work.folder).items()) == written
    assert all(row["cond"].equal(cond) for row, cond in zip(EncodedSet(work.folder), expected, strict=True))
    assert "0 encoded, 3 already done" in work.run()
    assert contents(work.folder).keys() == current.keys()
    assert contents(work.folder)["settings.json"] == current["settings.json"]
    zero_the_end(work.folder / "00000002.safetensors", 40)
    with pytest.raises(TriptychError, match="damaged"):  # it now has a checksum
        EncodedSet(work.folder)[1]


@pytest.mark.parametrize("changes", [{}, {"format": 2, "rows of format 1": True}], ids=["as written", "resumed by 1.0"])
def test_format_1_rows_with_a1111_weighting_are_encoded_again(work, changes):
    work.arguments += ["--syntax", "comfy", "--weighting", "a1111"]
    work.run(["a (red:1.4) fox", "a (dog:0.5)"])
    right = contents(work.folder)
    as_format_1(work.folder, **changes)
    with gathering() as notices:
        assert len(EncodedSet(work.folder)) == 2
    assert "a1111 weighting was corrected" in notices[0]
    assert "2 encoded, 0 already done" in work.run() and contents(work.folder) == right
    assert "0 encoded" in work.run()


def rewrite_metadata(path, **changes):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"] |= changes
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


@pytest.mark.parametrize(
    "changes",
    [
        *({"notices": value} for value in ("[", "5", "[5]", '"a"', "[" * 9999, None, [])),
        {"prompt_sha256": {}},
        {"crc32": 5},
    ],
    ids=lambda changes: str(changes)[:24],
)
def test_a_row_with_damaged_metadata_is_encoded_again(work, changes):
    work.run("ab")
    rewrite_metadata(work.folder / "00000001.safetensors", **changes)
    assert "1 encoded, 1 already done" in work.run()
    work.assert_holds("ab")
    assert "0 encoded" in work.run()


def test_any_byte_of_a_rows_header_may_be_damaged(work):
    prompts, chance = [f"{n}" for n in range(150)], random.Random(0)
    work.run(prompts)
    for path in sorted(work.folder.glob("*.safetensors")):
        content = bytearray(path.read_bytes())
        content[chance.randrange(8 + int.from_bytes(content[:8], "little"))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
    assert ", 0 bad" in work.run()
    work.assert_holds(prompts)
    assert [row["prompt"] for row in EncodedSet(work.folder)] == prompts


def place(work, path):
    path.parent.mkdir(exist_ok=True)
    work.source = path


@pytest.mark.parametrize("release", ["now", "first"])
@pytest.mark.parametrize("first_is_kept", [True, False])
def test_another_source_of_the_same_name_is_refused(work, tmp_path, first_is_kept, release):
    place(work, first := tmp_path / "train/captions.csv")
    work.run(["text", "a", "b", "c"])
    if release == "first":
        as_format_1(work.folder)
    if not first_is_kept:
        first.unlink()
    before = contents(work.folder)
    place(work, tmp_path / "val/captions.csv")
    assert "holds the set of another source" in work.run(["text", "x", "b"]) and contents(work.folder) == before
    assert "1 encoded, 1 already done" in work.run(None, "--overwrite")
    work.assert_holds("xb")


def test_a_source_that_was_moved_still_resumes(work, tmp_path):
    work.run("abcd")
    for name, lines, tally in (("b.txt", "abcd", "0 encoded"), ("else/b.txt", "abcde", "1 encoded")):
        work.source.unlink()
        place(work, tmp_path / name)
        assert tally in work.run(lines)
    work.folder = shutil.move(work.folder, tmp_path / "else")
    assert "0 encoded" in work.run()
    assert "4 encoded" in work.run("wxyz")  # where it lies, it may change in any way


def test_a_data_loader_batches_it(work):
    prompts = ["a fox", "a red dog at night", "1 " * 9000]
    assert "2 encoded" in work.run(prompts, "--pad-to", 6, "--dtype", "bf16")
    (batch,) = DataLoader(EncodedSet(work.folder), batch_size=2)
    assert batch["prompt"] == prompts[:2] and batch["cond"].shape == (2, 6, 64) and batch["pooled"].shape == (2, 64)
    assert batch["cond"].dtype == torch.bfloat16 and batch["attention_mask"].dtype == torch.int64

    work.run(None, "--overwrite")
    (batch,) = DataLoader(EncodedSet(work.folder), batch_size=2, collate_fn=EncodedSet.collate)
    assert batch["attention_mask"].tolist() == [[1] * 4 + [0] * 3, [1] * 7] and not batch["cond"][0, 4:].any()
    assert_close(batch["cond"][:1, :4], work.pipeline.encode("a fox").cond)
    with pytest.raises(TriptychError, match="no set in Triptych's format"):
        EncodedSet(work.folder.parent)


def fill_the_disk():
    raise TriptychError("No space is left.")


@pytest.mark.parametrize("stop", [interrupt, fill_the_disk])
def test_a_run_that_is_stopped_says_how_to_go_on(work, during, stop):
    during(stop)
    said = work.run("abc")
    assert "Run the same command again" in said and "Traceback" not in said
    assert "2 encoded, 1 already done" in work.run()
    work.assert_holds("abc")


def test_the_manifest_and_the_settings_are_readable(work):
    captions = ["Café", "雪の中の狐 🦊", "a\u2028b\x85c"]
    work.source = work.source.with_name("légendes.jsonl")
    assert "3 encoded, 0 already done, 1 bad" in work.run([*map(json.dumps, captions), '"\\ud800"'])
    text = (work.folder / "manifest.jsonl").read_text("utf-8")
    assert (
        "Café" in text and "雪の中の狐 🦊" in text and "légendes" in (work.folder / "settings.json").read_text("utf-8")
    )
    assert [json.loads(line)["prompt"] for line in text.splitlines()] == [*captions, "\ud800"]
    assert [row["prompt"] for row in EncodedSet(work.folder)] == captions
    assert "0 encoded, 3 already done" in work.run()


def test_a_set_says_once_that_its_weights_are_text(work):
    said = work.run(["a dog", "a (red:1.5) fox", "a big old (grey) wolf"])
    assert said.count("default syntax") == 1 and "a.txt, line 2: " in said
    assert "default syntax" not in work.run(["a (red:1.5) cat"], "--syntax", "plain") + work.run(["a dog", "a cat"])


def test_a_readme_is_named_and_not_encoded(work, tmp_path, tiny):
    work.source = tmp_path / "set"
    work.source.mkdir()
    for name in ("a.png", "a.txt", "README.txt"):
        (work.source / name).write_text("a fox", "utf-8")
    assert "Notice: set, README.txt: It is left out" in work.run()
    work.assert_holds(["a fox"])
    said = run_cli(work.capsys, "compare", tiny.folder("clip"), tiny.folder("clip"), "--prompts", work.source)
    assert "1 prompt" in said[1] and "left out: README.txt" in said[2]
