"""Tables as pandas and Excel save them give the cells that went in, or name their fault."""

import csv
import io
import random
import zipfile

import pandas as pd
import pytest

from nibblelm import NibbleError
from nibblelm.batch.source import open_source
from nibblelm.batch.template import Template

CLEAN = 'id,text\n1,"Good, café"\n2,"Bad\nand ""dear"""\n'
ROWS = [{"id": "1", "text": "Good, café"}, {"id": "2", "text": 'Bad\nand "dear"'}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_source(path, columns=["text"]) as source:
            return [line.content for line in source.lines()]

    return read


def workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


@pytest.mark.parametrize("seed", range(40))
def test_what_pandas_saves_is_read_back(read, seed):
    rng = random.Random(seed)
    pieces = [*",;\t|\"'\n {}é你🙂\u2028\x0c", "\r\n", "word", "007"]
    names = rng.sample(["Price, EUR", "a;b;c", "x.y", "two\nlines", "id"], rng.randrange(4))
    names.insert(rng.randint(0, len(names)), "text")
    rows = [{it: "".join(rng.choices(pieces, k=5)) + "." for it in names} for _ in range(5)]
    has_index, content = rng.random() < 0.5, io.BytesIO()
    pd.DataFrame(rows).to_csv(
        content,
        index=has_index,
        sep=rng.choice(",;\t|"),
        encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    expected = [({"": str(at)} if has_index else {}) | row for at, row in enumerate(rows)]
    assert read(content.getvalue(), rng.choice(["a.csv", "A.TSV", "a.txt"])) == expected


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffsep=;\r\nid;text\r\n1;Good, café\r\n2;"Bad\nand ""dear"""',
        'sep=~\nid~text\n1~Good, café\n2~"Bad\nand ""dear"""',
        'id\ttext\r\n1\t"Good, café"\r\n2\t"Bad\nand ""dear"""\r\n'.encode("utf-16"),
        'id,text\r1,"Good, café"\r2,"Bad\nand ""dear"""\r',
        '\n,\nid,text\n\n1,"Good, café",,\n , \n2,"Bad\nand ""dear"""\n,\n\n',
        '"id", "text"\n1, "Good, café"\n2, "Bad\nand ""dear"""\n',
    ],
    ids=["semicolons", "declared", "unicode text", "old mac", "empty rows", "spaced"],
)
def test_other_ways_of_saving_give_the_same_rows(read, content):
    assert read(content) == read(CLEAN) == ROWS


@pytest.mark.parametrize("cell", ["Good, cheap", "Good,", "a\tb; c"])
def test_a_lone_column_is_not_split(read, cell):
    assert read(f"text\nFine\n{cell}\n") == [{"text": "Fine"}, {"text": cell}]


def test_repeated_names_and_short_rows_lose_no_cell(read):
    assert read("text,a,a,a_2\n1,2,3,4\n5\n") == [
        {"text": "1", "a": "2", "a_3": "3", "a_2": "4"},
        {"text": "5"},
    ]


def test_a_cell_may_be_larger_than_the_csv_module_s_default(read):
    cell = "word\n" * 100_000
    assert read(f'id,text\n1,"{cell}"') == [{"id": "1", "text": cell}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "Line 2 .*cp1252.*CSV UTF-8"),
        (CLEAN + '3,"Open\n4,Fine\n', "line 5 .*quote"),
        ('sep=,\nid,text\n1,"Open\n2,"Fine"\n', "line 3 .*quote"),
        ('text\n"Open\nFine\n', "line 2 .*quote"),
        (CLEAN + "3,Good, cheap\n", "Line 5 .*3 cells.*has 2"),
        (workbook(), "Excel workbook"),
        ("\n,,\n", "empty"),
        ("text" + ",a" * 16_384, "limit of 16,384 columns"),
    ],
    ids=range(8),
)
def test_a_fault_is_named(read, content, cause):
    with pytest.raises(NibbleError, match=cause):
        read(content)


def fill(template, row):
    return Template.parse(template).for_header(list(row)).fill(row)


def test_a_template_takes_any_name_and_a_cell_is_only_text():
    row = {"a.b": "{c[0]}", "c[0]": "{{x}}\r\n", " Full  Name": "Ada", "n: 0": 8, "gap": None}
    assert fill("{a.b}|{c[0]}|{full name}|{{{n: 0}}}|{gap}", row) == "{c[0]}|{{x}}\n|Ada|{8}|"
    assert fill("{Text}", {"text": "small", "Text": "exact"}) == "exact"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("Review", "must name a column"),
        ("{}", "must name a column"),
        ("{a} }", "lone }"),
        ("{b}", "no column 'b'. Its columns are 'a', 'text', 'Text'"),
        ("{TEXT}", "2 columns"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, cause):
    with pytest.raises(NibbleError, match=cause):
        fill(template, {"a": "", "text": "", "Text": ""})


def test_a_lone_column_keeps_separators_at_the_end_of_a_cell(read):
    cells = ["first\tpart", "see you ;", ";"]
    assert read("\n".join(["text", *cells])) == [{"text": it} for it in cells]


def test_blank_lines_within_a_lone_column_count_as_empty_rows(tmp_path):
    (path := tmp_path / "rows.csv").write_text('text\ngood\n\n""\nbad\n\n')
    with open_source(path, columns=["text"]) as source:
        assert source.table.count_empty_rows() == 2


def test_a_table_may_hold_json(read):
    assert read('text\n{ "prompt": 1 }\n') == [{"text": '{ "prompt": 1 }'}]
