"""Caption sources, as people save them."""

import os

import pytest

from support.checks import link
from triptych import TriptychError
from triptych.bulk.captions import read_captions

CAPTIONS = ["a café, “quoted”", "a (red) fox; 5€"]


def read(tmp_path, name, content, encoding="utf-8", column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return list(read_captions(tmp_path / name, column))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["{0}", "", "  ", "{1}", ""]),
        ("a.csv", ["id,caption", '1,"{0}"', ",", "", "2,{1}"]),
        ("a.CSV", ["My captions;;", "", "File; PROMPT ;Note", "a.png;{0};", ";;", 'b.png;"{1}";x']),
        ("a.csv", ["Caption", "file,text", 'a,"{0}"', "b,{1}"]),
        ("a.csv", ["sep=;", "Text;n", "{0};1", '"{1}";2']),
        ("a.csv", ["Export of May", "text", "{0}", "{1}"]),
        ("a.tsv", ["n\ttext", "1\t{0}", "2\t{1}"]),
        ("a.jsonl", ['{{"id": 1, "Text": "{0}"}}', "", '{{"text": null}}', '{{"TEXT": "{1}"}}']),
    ],
)
def test_files_as_people_save_them(tmp_path, name, lines, end, encoding):
    rows = read(tmp_path, name, end.join(lines).format(*CAPTIONS), encoding)
    assert [(row.text, row.error) for row in rows] == [(caption, None) for caption in CAPTIONS]


def test_columns(tmp_path):
    table = 'id,prompt,caption,Alt\n1,a,b,"c\nd"\n2,e,f,g\n'
    rows = read(tmp_path, "a.csv", table, column="alt")
    assert [(row.where, row.text) for row in rows] == [("line 2", "c\nd"), ("line 4", "g")]
    for name, content, column, message in (
        ("a.csv", table, None, 'several columns.*"id", "prompt", "caption", "Alt"'),
        ("a.csv", table, "tags", 'no column named "tags".*"id"'),
        ("a.csv", "Title\nfile;words\na;b\n", None, 'no column.*"file", "words"'),
        ("a.jsonl", '{"file": "a", "words": "b"}', None, 'no column.*"file", "words"'),
        ("a.csv", b"PK\3\4", None, "Save it as CSV"),
    ):
        with pytest.raises(TriptychError, match=message):
            read(tmp_path, name, content, column=column)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a fox, red\n2,a dog\n", "3 cells"),
        ("a.csv", 'id,text\n1,"a" fox\n2,a dog\n', "quotation mark"),
        ("a.jsonl", '\n{"text": \n{"text": "a dog"}', "not valid JSON"),
        ("a.jsonl", '\n{"text": 5}\n{"text": "a dog"}', "not text"),
        ("a.txt", "\nçà et là ".encode() + b"\xff\na dog", "not text in the file's encoding"),
    ],
)
def test_a_bad_row_has_its_line_and_stops_nothing(tmp_path, name, content, message):
    bad, good = read(tmp_path, name, content)
    assert bad.where == "line 2" and message in bad.error and good.text == "a dog"


def test_a_trainers_folder(tmp_path):
    (tmp_path / "10_fox").mkdir()
    (tmp_path / "10_fox/a.b.txt").write_bytes("a café\r\nat noon\r\n".encode("cp1252"))
    (tmp_path / "c.TXT").write_text("a dog", encoding="utf-16")
    for name in ("empty.txt", "c.png"):
        (tmp_path / name).touch()
    assert [(row.name, row.text) for row in read_captions(tmp_path)] == [
        ("c", "a dog"),
        ("10_fox/a.b", "a café\nat noon"),
    ]


def test_linked_folders_are_read_once(tmp_path):
    for name in ("set", "other disk"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    for name, target in (("set/more", "other disk"), ("other disk/back", "set"), ("set/up", "."), ("set/self", "set")):
        link(tmp_path / name, tmp_path / target)
    assert [(row.name, row.text) for row in read_captions(tmp_path / "set")] == [("a", "set"), ("more/a", "other disk")]


def test_a_folder_that_cannot_be_read_is_a_bad_row(tmp_path, monkeypatch):
    (tmp_path / "closed").mkdir()
    (tmp_path / "a.txt").write_text("a dog")

    def scandir(path, real=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    good, bad = read_captions(tmp_path)
    assert good.text == "a dog" and bad.where == "closed/" and "Permission denied" in bad.error
