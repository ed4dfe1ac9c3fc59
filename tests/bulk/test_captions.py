"""Caption sources, as people save them."""

import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from support.checks import needs_links
from triptych import TriptychError
from triptych.bulk import records
from triptych.bulk.captions import Captions
from triptych.notices import gathering

CAPTIONS = ["a café, “quoted”", "a (red) fox; 5€"]


def read_captions(*arguments, **options):
    return [row for row in Captions(*arguments, **options) if not row.skipped]


def read(tmp_path, name, content, encoding="utf-8", column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return read_captions(tmp_path / name, column)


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
        ("a.json", ["[", '  {{"text": "{0}"}},', '  "{1}", null', "]"]),
        ("a.json", ["{{", '"a.png": {{"caption": "{0}"}},', '"b": {{"tags": "{1}"}}, "c": {{"size": 1}}', "}}"]),
        ("a.json", ['{{"meta": {{}}, "text": "{0}"}}', '{{"text": "{1}"}}']),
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
        ("a.csv", "id,words,kind\n1,a sign,text\n2,a fox,photo\n", None, "line 1.*or in line 2.*--column"),
        ("a.csv", "caption\nlogo, text, blue\na fox, red, snow\n", None, "line 1.*or in line 2.*--column"),
        ("a.json", '[{"text": "a"},\n{"text" "b"}]', None, "not valid JSON after entry 1"),
        ("a.json", '[{"text": "a"}', None, "not valid JSON after entry 1"),
        ("a.json", '[\n{"text": "a"}\n] and more', None, "not valid JSON after entry 1"),
        ("a.json", '[\n{"text": "' + "a" * 10_000_000, None, "Entry 1 of a.json is past the limit"),
        ("a.parquet", b"PAR1 cut", None, "damaged Parquet"),
        ("a.csv", b"PK\3\4", None, "Save it as CSV"),
    ):
        with pytest.raises(TriptychError, match=message):
            read(tmp_path, name, content, column=column)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a fox, red\n2,a dog\n", "3 cells"),
        ("a.csv", "id,text,note\n1,an old oak, at night,\n2,a dog,\n", "4 cells"),
        ("a.csv", "id,text,note\n1,an old oak, at night,\n2,a dog,x,\n", "4 cells"),
        ("a.csv", "id,text,note\n1,oak,night,\n2,a dog,x\n", "4 cells"),
        ("a.csv", "id,text,,\n1,an old oak, at night,\n2,a dog,,\n", "4 cells"),
        ("a.csv", 'id,text\n1,"a" fox\n2,a dog\n', "quotation mark"),
        ("a.jsonl", '\n{"text": \n{"text": "a dog"}', "not valid JSON"),
        ("a.jsonl", '\n{"text": 5}\n{"text": "a dog"}', "not text"),
        ("a.txt", "\na café in Zürich\0\na dog", "not text in the file's encoding"),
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


@needs_links
def test_linked_folders_are_read_once(tmp_path):
    for name in ("set", "other disk"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    for name, target in (("set/more", "other disk"), ("other disk/back", "set"), ("set/up", "."), ("set/self", "set")):
        (tmp_path / name).symlink_to(tmp_path / target, target_is_directory=True)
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


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "一只红色的狐狸"),
        ("big5", "一隻紅色的狐狸在雪地裡奔跑"),
        ("cp932", "赤い狐が雪の中を走る"),
        ("cp949", "눈 속의 붉은 여우"),
        ("cp1251", "рыжая лиса"),
        *(("cp1252", text) for text in ("naïve art", "a piñata", "it’s a dog", "Straße")),
        ("cp1250", "żółty lis w śniegu"),
        ("cp1253", "κόκκινη αλεπού"),
        ("cp1254", "kırmızı tilki karda koşuyor"),
        *(("utf-8", text) for text in ("é", "a 🦊", "1 +AGE- ~{ab~}", "a\x1b[0m b")),
        ("utf-32", "a dog"),
    ],
)
def test_encodings(tmp_path, encoding, text):
    with gathering() as notices:
        assert [row.text for row in read(tmp_path, "a.txt", text, encoding)] == [text]
    assert ["--encoding" in notice for notice in notices] == ([] if encoding.startswith("utf") else [True])
    assert [row.text for row in read_captions(tmp_path)] == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_down_a_file(tmp_path, encoding):
    assert read(tmp_path, "a.txt", f"{'a dog ' * 100}\n" * 500 + "a café", encoding)[-1].text == "a café"


@pytest.mark.parametrize(
    "content",
    [
        "a café, 狐狸\n".encode() * 3 + b"a caf\xe9 at noon",
        "it’s a dog in the park\n".encode() * 5 + "it’s a cat".encode("cp1252"),
        "un café très agréable à côté de la fenêtre\n".encode("cp1252") * 9 + "un été".encode(),
        "рыжая лиса\n".encode() * 9 + "лиса".encode("cp1251"),
        "çà et là ".encode() + b"\xff\na dog",
        "a café in Zürich, naïve".encode("mac_roman"),
        "สุนัขจิ้งจอกแดง".encode("cp874"),
        "©2020 ½ price £5".encode("cp1252"),
    ],
)
def test_text_that_cannot_be_read_rightly_asks_for_its_encoding(tmp_path, content):
    with pytest.raises(TriptychError, match="a.txt is not clearly in one encoding.*--encoding"):
        read(tmp_path, "a.txt", content)
    (tmp_path / "b.txt").write_text("a dog")
    bad, good = read_captions(tmp_path)
    assert "--encoding" in bad.error and good.text == "a dog"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "lines",
    [
        ["file_name\tcaption", "a.png\t{0}", "b.png\t{1}"],
        ["My set\t", "", "Prompt\tImage", "{0}\ta.png", "{1}\tb.png"],
        ["image,text", 'a.png,"{0}"', "b.png,{1}"],
        ["image;text", "a.png;{0}", 'b.png;"{1}"'],
        ["image|text", "a.png|{0}", "b.png|{1}"],
    ],
)
def test_a_table_that_was_saved_as_txt(tmp_path, lines, encoding):
    rows = read(tmp_path, "a.txt", "\r\n".join(lines).format(*CAPTIONS), encoding)
    assert [(row.image, row.text) for row in rows] == list(zip(("a.png", "b.png"), CAPTIONS, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "picture\tdescription\n1\ta fox\n2\ta dog\n",
        "a.png\ta fox\nb.png\ta dog\n",
        "a.png,a fox, red\nb.png,a dog\n",
        "a.png|a fox\n",
        "Caption\na fox\na dog\n",
        "file_name, text\n1, a fox\n",
    ],
)
def test_a_txt_that_may_be_a_table_asks(tmp_path, content):
    with pytest.raises(TriptychError, match="looks like a table.*--column"):
        read(tmp_path, "a.txt", content)


@pytest.mark.parametrize(
    "content",
    [
        "logo, text, blue\na fox, red, snow\n",
        "logo,text,blue\nfox,red,snow\ndog,brown,park\n",
        "1girl,solo\nsign,text\nfox,red\ndog,brown\n",
        "a fox\ntext\na dog\n",
        "\ta fox\t\na\tdog\nan owl\n",
        "a screenshot of fox.png, small\na dog\nan owl\n",
    ],
)
def test_lines_that_are_no_table(tmp_path, content):
    assert [row.text for row in read(tmp_path, "a.txt", content)] == [line.strip() for line in content.splitlines()]


def test_a_named_encoding(tmp_path):
    (source := tmp_path / "a.txt").write_text("żółty lis w śniegu", encoding="cp1250")
    assert read_captions(source, encoding="cp1250")[0].text == "żółty lis w śniegu"
    for encoding, message in (("polish", "Unknown --encoding"), ("utf-16", "is not in utf-16")):
        with pytest.raises(TriptychError, match=message):
            read_captions(source, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('n\ttext\n1\t"Stop" on a sign\n2\t"Starry Night"\n', ['"Stop" on a sign', '"Starry Night"']),
        ('n\ttext\n1\t"a fox\n2\ta dog\n3\ta ruler of 12"\n', ['"a fox', "a dog", 'a ruler of 12"']),
        ('text\n"Stop" on a sign\n"open\n', ['"Stop" on a sign', '"open']),
        # As spreadsheets, and programs that quote everything, write them:
        ('n\ttext\n1\t"""Stop"" sign"\n2\t"a\nb"\n3\t"red, blue"\n', ['"Stop" sign', "a\nb", "red, blue"]),
        ('"n"\t"text"\n"1"\t"a fox"\n', ["a fox"]),
    ],
)
def test_quotes_in_tsv(tmp_path, content, expected):
    assert [row.text for row in read(tmp_path, "a.tsv", content)] == expected


def test_tables_that_only_look_doubtful(tmp_path):
    for content in ("id,text,note\n1,a fox,x,\n2,a dog,y,\n", "id,text,note\n1,a fox,,,\n2,a dog,y\n"):
        assert [row.text for row in read(tmp_path, "a.csv", content)] == ["a fox", "a dog"]
    rows = read(tmp_path, "a.csv", "caption\nlogo, text, blue\na fox\n", column="caption")
    assert [row.text for row in rows] == ["logo, text, blue", "a fox"]


def test_sources_that_name_their_images(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK", 7)  # every value is cut somewhere
    pairs = [("a.png", "a fox, red"), ("more/b.jpg", "狐")]
    listed = [{"file_name": image, "size": 12345, "text": text} for image, text in pairs]
    files = {
        "one/metadata.jsonl": "\n".join(map(json.dumps, listed)),
        "one/README.txt": "About this set",
        "two/train/metadata.csv": 'file_name,text\na.png,"a fox, red"\nmore/b.jpg,狐',
        "array.json": json.dumps(listed, indent=2),
        "kohya.json": json.dumps({"a.png": {"caption": "a fox", "tags": "red"}, "more/b.jpg": {"caption": "狐"}}),
        "plain.json": json.dumps(dict(pairs)),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(listed), tmp_path / "a.parquet")
    hub = [{"image": {"bytes": b"\x89PNG", "path": image}, "caption": text} for image, text in pairs]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(hub), tmp_path / "hub.parquet")
    for source in ("one", "two/train", "array.json", "kohya.json", "plain.json", "a.parquet", "hub.parquet"):
        assert [(row.image, row.text) for row in read_captions(tmp_path / source)] == pairs, source
    assert [row.image for row in read_captions(tmp_path / "two")] == ["train/a.png", "train/more/b.jpg"]
    assert [row.text for row in read_captions(tmp_path / "kohya.json", "caption")] == ["a fox", "狐"]


def test_what_a_folder_leaves_out_is_named(tmp_path):
    files = {"a.png": "", "a.caption": "a fox", "b.jpg": "", "c.png": "", "c.txt": " ", "metadata.csv": "text\nother"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    rows = list(Captions(tmp_path))
    assert [(row.image, row.text) for row in rows if not row.skipped] == [("a.png", "a fox")]
    assert [row.where for row in rows if row.skipped] == ["c.txt", "b.jpg", "metadata.csv"]
    assert [row.text for row in read_captions(tmp_path, "text")] == ["other"]
    assert not read_captions(tmp_path, extension="txt")


def test_a_file_that_is_saved_while_it_is_read_is_refused(tmp_path):
    (source := tmp_path / "a.txt").write_text("a fox\n" * 5000)
    rows = iter(Captions(source))
    next(rows)
    source.write_text("a red dog\n" * 5000)
    with pytest.raises(TriptychError, match="saved while it was being read"):
        list(rows)


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ("a.png a.txt README.txt", ["README.txt"]),
        ("a.png a.txt notes.txt classes.TXT gone.caption", ["classes.TXT", "gone.caption", "notes.txt"]),
        ("10_fox/a.png 10_fox/a.txt sources.txt sources.md", ["sources.txt"]),
        ("a.txt Readme.txt docs/LICENSE.txt README_zh.txt", ["README_zh.txt", "Readme.txt", "docs/LICENSE.txt"]),
        ("a.png a.txt b.heic b.txt c.png c.png.txt license.jpg license.txt", []),
    ],
)
def test_text_files_that_are_no_captions_are_left_out(tmp_path, files, left_out):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("some words", "utf-8")
    rows, texts = (
        list(Captions(tmp_path)),
        {name for name in files.split() if name.lower().endswith(("txt", "caption"))},
    )
    assert sorted(row.where for row in rows if "left out" in (row.skipped or "")) == left_out
    assert {row.where for row in rows if not row.skipped} == texts - set(left_out)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", "```csv\nfile,caption\na.png,a fox\n```\n", 1),
        ("a.csv", "Here is your table:\r\n\r\n```\r\ncaption,file\r\na fox,a.png\r\n```\r\nEnjoy!", 3),
        ("a.tsv", "\ufeff~~~\nn\ttext\n1\ta fox\n~~~", 1),
        ("a.txt", "Ten prompts:\n```text\na fox\n```", 2),
        ("a.json", '```json\n["a fox"]\n```', 1),
        ("a.jsonl", '```jsonl\n{"text": "a fox"}\n```', 1),
    ],
)
def test_a_markdown_fence_is_named(tmp_path, name, content, line):
    with pytest.raises(TriptychError, match=f"fence of a Markdown code block.*line {line}. Remove"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [("a.csv", "n,text\n", "1,a fox"), ("a.txt", "", "a fox"), ("a.jsonl", "", '{"text": "a fox"}')],
)
def test_a_fence_far_down_is_a_bad_row(tmp_path, name, start, line):
    *good, last = read(tmp_path, name, start + f"{line}\n" * 1000 + "```\n")
    assert {(row.text, row.error) for row in good} == {("a fox", None)} and "Markdown" in last.error


def test_markdown_that_can_be_read(tmp_path):
    table = "| file | caption |\n|:---|---|\n| a.png | a fox |\n"
    assert [(row.image, row.text, row.error) for row in read(tmp_path, "a.md", table)] == [("a.png", "a fox", None)]
    (row,) = read(tmp_path, "a.csv", 'n,text\n1,"```json\n{}\n```\n"\n')
    assert row.text == "```json\n{}\n```" and "Markdown" in row.notice
