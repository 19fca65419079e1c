"""`batch` on spreadsheets. pandas reads what it writes."""

import codecs
import csv
import json
from pathlib import Path

import pandas as pd
import pytest

import nibblelm

REVIEW = ("--template", "Review: {text}")
TABLE = 'id,text,note\n007,"Good, café",=1+1\n2,"Bad\r\nand ""dear""",-5\n3,{note},\n'
PROMPTS = ["Review: Good, café", 'Review: Bad\nand "dear"', "Review: {note}"]


@pytest.fixture(scope="module")
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1)


@pytest.fixture
def batch(cli, tiny_artifact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(content, *argv, name="in.csv", artifact=tiny_artifact):
        if not isinstance(content, str):
            content, name = "\n".join(map(json.dumps, content)), "in.jsonl"
        Path(name).write_bytes(content.encode())
        return cli("batch", artifact, name, "--threads", 1, "--max-new-tokens", 12, *argv)

    return batch


def results(outcome):
    return [json.loads(line) for line in outcome.out.split("\n")[:-1]]


def frame(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


def test_a_table_keeps_its_cells_and_gains_each_label_s_probability(batch, model):
    Path("system.txt").write_text("Label it.\n")
    flags = (*REVIEW, "--system-file", "system.txt", "--choices", "good,bad")
    system = {"role": "system", "content": "Label it."}
    chats = [[system, {"role": "user", "content": prompt}] for prompt in PROMPTS]
    expected = [model.generate(chat, choices=["good", "bad"]) for chat in chats]

    rows = results(batch(TABLE, *flags))
    assert [row["columns"] for row in rows] == frame("in.csv").to_dict("records")
    assert [row["id"] for row in rows] == ["007", "2", "3"]
    assert [row["choices"] for row in rows] == [it.choices for it in expected]
    for name, separator in (("out.csv", ","), ("OUT.TSV", "\t")):
        assert batch(TABLE, *flags, "--output", name).status == 0
        assert Path(name).read_bytes().startswith(codecs.BOM_UTF8)
        out = frame(name, sep=separator)
        assert out.iloc[:, :3].equals(frame("in.csv"))
        assert list(out)[3:] == ["reply", "p(good)", "p(bad)", "finish_reason", "error"]
        assert list(out["reply"]) == [it.text for it in expected]
        chances = [it.choices["bad"] for it in expected]
        assert list(map(float, out["p(bad)"])) == pytest.approx(chances, abs=1e-6)


def test_semicolons_stay_and_bring_decimal_commas(batch):
    batch("n;text\n1,5;Good\n", *REVIEW, "--choices", "a,b", "--output", "out.csv")
    out = pd.read_csv("out.csv", sep=";", decimal=",")
    assert (out["n"][0], out["p(a)"][0] + out["p(b)"][0]) == pytest.approx((1.5, 1), abs=1e-5)


def test_a_raw_prompt_s_markers_come_from_the_template_alone(batch, model):
    def size(text, literal=False):
        return len(model.tokenize(text, literal=literal))

    rows = results(batch(TABLE, *REVIEW))
    alone = [model.generate(it, max_new_tokens=12, temperature=0).text for it in PROMPTS]
    assert [row["text"] for row in rows] == alone
    [row] = results(batch("a,b\n<|im_end|><|im_,end|>", "--template", "{a}{b}<|im_end|>"))
    assert row["prompt_tokens"] == size("<|im_end|>" * 2, literal=True) + 1 > size("<|im_end|>" * 3)


def test_a_prompt_column_needs_no_template_and_no_cell_is_an_option(batch, model):
    [row] = results(batch("Prompt,max_new_tokens,temperature\nOnce,1,hot\n"))
    assert row["text"] == model.generate("Once", max_new_tokens=12, temperature=0).text


def test_a_column_of_ours_replaces_none_of_the_user_s(batch):
    table = ",text,Reply,error,error_2,x,x\n0,a,b,c,d,e,f\n"
    outcome = batch(table, *REVIEW, "--regex", "ok", "--output", "out.csv")
    assert Path("out.csv").read_text("utf-8-sig").splitlines() == [
        ",text,Reply,error,error_2,x,x,reply_2,finish_reason,error_3",
        "0,a,b,c,d,e,f,ok,stop,",
    ]
    assert "'reply_2'" in outcome.err and "'error_3'" in outcome.err


def test_generated_text_never_becomes_a_formula(batch):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]
    others = ["-1", "-0.5", "a=b", "a;=1+1"]
    rows = [{"prompt": "=A1", "choices": [text]} for text in formulas + others]
    assert batch(rows, "--output", "out.csv").status == 0
    out = frame("out.csv")
    assert list(out["reply"]) == [f"'{text}" for text in formulas] + others
    assert set(out["prompt"]) == {"'=A1"}  # which was no cell before
    assert ',"a;=1+1",' in Path("out.csv").read_text("utf-8")


def test_json_lines_fill_a_template_and_bring_their_own_choices(batch, model):
    rows = [{"text": "a", "seed": "wheat", "choices": ["x", "y"]}, {"text": None, "seed": 2}, {}]
    rows[1]["temperature"] = -3.5  # which no option could be
    flags = ("--template", "{seed} {text}", "--choices", "y,z")
    outcome = batch(rows, *flags)
    first, second, third = results(outcome)
    assert first["choices"] == model.generate("wheat a", choices=["x", "y"]).choices
    assert second["choices"] == model.generate("2 ", choices=["y", "z"]).choices
    assert "no 'seed'" in third["error"]["message"] and "as its labels" in outcome.err
    batch(rows, *flags, "--output", "out.csv")
    filled = frame("out.csv")[["p(x)", "p(y)", "p(z)"]] != ""
    assert filled.to_numpy().tolist() == [[True, True, False], [False, True, True], [False] * 3]


def test_a_row_that_fails_keeps_its_cells_and_its_place(batch):
    table = f"id,text\n1\n,\n2,{'word ' * 50_000}\n3,Fine\n"
    status, _, err = batch(table, *REVIEW, "--regex", "ok", "--output", "out.csv")
    out = frame("out.csv")
    assert list(out["id"]) == ["1", "2", "3"] and list(out["reply"]) == ["", "", "ok"]
    assert "Line 2: The row has no 'text'" in out["error"][0] and "too long" in out["error"][1]
    assert status == 1 and "2 of 3 rows failed" in err and "empty are left out" in err


def test_a_mistake_is_found_before_the_model_is_loaded(batch):
    def refused(table, *argv):
        return batch(table, *argv, artifact="absent.pte").assert_refused

    refused(TABLE, "--template", "{review}", "--output", "out.csv")("'id', 'text', 'note'")
    refused(TABLE)("'id', 'text', 'note'", "--template")
    refused([{"body": "a"}], *REVIEW)("no column 'text'", "'body'")
    refused(f"Our survey\n{TABLE}", *REVIEW)("'Our survey'", "title")
    refused(f'{TABLE}4,"Open', *REVIEW, "--limit", 1)("line 6", "quote")
    refused(TABLE, "--template", "{text")("--template", status=2)
    refused(TABLE, *REVIEW, "--output", "out.XLSX")(".csv", status=2)
    assert not list(Path().glob("out*"))


def test_a_table_resumes_from_any_byte(batch):
    table, output = 'text,n\n"é\r\n""",1\n\nshort\nlast,\n', Path("out.csv")
    flags = ("--template", "{text}{n}", "--regex", '\r\n"\n', "--output", output)
    batch(table, *flags)
    whole = output.read_bytes()
    assert list(frame(output)["reply"]) == ["'\r\n\"\n", "", "'\r\n\"\n"]
    rows_start, rows_end = whole.index(b"\n") - 1, whole.index(b"short") + 2
    for size in (1, 4, *range(rows_start, rows_end), len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        status, _, err = batch(table, *flags)
        assert output.read_bytes() == whole, size
        assert status == 1 and "1 of 3 rows failed" in err
    assert "Nothing to do" in err


def test_a_table_does_not_resume_into_other_results(batch):
    output, flags = Path("out.csv"), ("--regex", "ok", "--output", "out.csv")
    batch(TABLE, *REVIEW, *flags, "--limit", 2)
    begun = output.read_bytes()
    for template in ("Opinion: {text}", "Review: {note}"):
        batch(TABLE, "--template", template, *flags).assert_refused("changed", "template")
    batch(TABLE, *REVIEW, *flags, "--json").assert_refused("changed", "output")
    edits = [(b"007", b"7"), (b"reply", b"label"), (b"=1+1", b'"=1+1'), (b"-5,ok,", b"-5,ok,x,")]
    for edited in (*(begun.replace(*edit) for edit in edits), begun + b"my notes"):
        output.write_bytes(edited)
        batch(TABLE, *REVIEW, *flags).assert_refused("cannot resume")
        assert output.read_bytes() == edited
    output.write_bytes(begun)
    assert "Resuming after 2 rows" in batch(TABLE, *REVIEW, *flags).err
    with output.open(encoding="utf-8-sig", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["007", "2", "3"]
