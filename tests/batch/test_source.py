import gzip
import json

import pytest

from nibblelm import NibbleError
from nibblelm.batch import source
from nibblelm.batch.source import open_source

ROWS = [{"id": 1, "prompt": "One, two,"}, {"id": 2, "prompt": "Red"}]
ROW = json.dumps(ROWS[0])


def read(folder, content, name="rows", format=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_source(folder / name, format) as opened:
        return opened.format, [line.content for line in opened.lines()]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows", json.dumps(ROWS), "JSON array"),
        ("rows.json", json.dumps(ROWS, indent=2), "JSON array"),
        ("rows.jsonl", f"[\n{ROW}\n]", "JSON array"),
        ("rows", f"[{ROW},\n{ROW}]", "JSON array"),
        ("rows", '["One",\n "Two"]', "JSON array"),
        ("rows", json.dumps(ROWS[0], indent=2) * 2, "several lines"),
        ("rows", '{"id": 1,\n "prompt": "Red"}', "several lines"),
        ("rows.jsonl", "id,prompt\n1,One", "CSV"),
    ],
)
def test_other_layouts_are_named_unless_their_lines_are_prompts(tmp_path, name, content, cause):
    with pytest.raises(NibbleError, match=f"looks like [^.]*{cause}"):
        read(tmp_path, content, name)
    assert read(tmp_path, content, name, "text")[0] == "text"


@pytest.mark.parametrize(
    "first",
    ["[INST] Hi [/INST]", "[1, 2] sorted is", '["a"] is a', "{name} is", "One, two,", "prompt: Hi"],
)
def test_prompts_that_resemble_a_layout_are_prompts(tmp_path, first):
    assert read(tmp_path, f"{first}\ntext\n") == ("text", [first, "text"])


@pytest.mark.parametrize("first", ["# my prompts", "[1, 2]", "{}"])
def test_a_bad_first_row_does_not_hide_json_lines(tmp_path, first):
    assert read(tmp_path, f"{first}\n{ROW}") == ("jsonl", [first, ROW])


@pytest.mark.parametrize(
    "content",
    [
        *("你好\nHello".encode(f"utf-{form}") for form in ("16-le", "16-be", "32", "32-be")),
        b"One\n" + "Two\n".encode("utf-16-le"),
        gzip.compress(ROW.encode(), mtime=1),
    ],
)
def test_what_is_not_text_is_refused_in_any_format(tmp_path, content):
    with pytest.raises(NibbleError, match="not UTF-8 text"):
        read(tmp_path, content, format="text")


def test_utf16_that_says_so_is_read_unless_it_is_damaged(tmp_path):
    content = "你好\r\nHello 🙂".encode("utf-16")
    assert read(tmp_path, content) == ("text", ["你好", "Hello 🙂"])
    with pytest.raises(NibbleError, match="UTF-16, but is damaged"):
        read(tmp_path, content[:-2])


@pytest.mark.parametrize(
    ("name", "content"),
    [("ROWS.CSV", "a,b\n1,One"), ("rows", "prompt\nOne"), ("rows", '\ufeff"ID";"Prompt"\r\n1;One')],
)
def test_a_table_is_known_by_its_name_or_its_header(tmp_path, name, content):
    format, [cells] = read(tmp_path, content, name)
    assert format == "csv" and "One" in cells.values()
    assert read(tmp_path, content, name, "text")[0] == "text"


def test_rows_are_those_of_the_version_that_was_opened(tmp_path):
    path = tmp_path / "rows"
    path.write_text("old\n")
    with open_source(path) as opened:
        path.write_text("new\n")
        assert [line.content for line in opened.lines()] == ["old"]


def test_a_change_during_the_copy_is_named(tmp_path, monkeypatch):
    sha256 = source.hashlib.sha256

    def change_and_hash():
        (tmp_path / "rows").write_text("a longer one\n")
        return sha256()

    monkeypatch.setattr(source.hashlib, "sha256", change_and_hash)
    with pytest.raises(NibbleError, match="changed while"):
        read(tmp_path, "old\n")
