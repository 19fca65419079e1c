import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nibblelm

SHORT = ("--max-new-tokens", 8)
PROMPTS = ["Once upon a time", "café naïve", "The capital of France", "Hello, my name"]
HELLO = [{"role": "user", "content": "Hello"}]


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def parse(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def said(text):
    return [(row["index"], row["id"], row.get("text"), row.get("error")) for row in parse(text)]


def texts(outcome):
    assert outcome.status == 0, outcome.err
    return [row["text"] for row in parse(outcome.out)]


@pytest.fixture(scope="module")
def solo(tiny_artifact):
    model = nibblelm.load(tiny_artifact)

    def solo(prompt, **options):
        model.clear_cache()
        return model.generate(prompt, **{"max_new_tokens": 8, "temperature": 0} | options).text

    return solo


@pytest.fixture
def batch(cli, tiny_artifact, tmp_path):
    def batch(rows, *argv, artifact=tiny_artifact):
        return cli("batch", artifact, write_rows(tmp_path / "in.jsonl", rows), *SHORT, *argv)

    return batch


def test_rows_equal_their_solo_runs(batch, solo):
    own = {"max_new_tokens": 30, "temperature": 1, "seed": 3}
    outcome = batch([{"id": "a", "prompt": "Once", **own}, {"messages": HELLO}, {"prompt": [5, 6]}])
    assert texts(outcome) == [solo("Once", **own), solo(HELLO), solo([5, 6])]
    first, second, _ = parse(outcome.out)
    assert (first["index"], first["id"], second["index"], second["id"]) == (0, "a", 1, None)
    assert {"reasoning", "finish_reason", "prompt_tokens", "cached_tokens"} < first.keys()
    assert "token_ids" not in first


def test_a_bad_row_has_its_error_in_place_and_the_rest_go_on(batch, solo):
    bad = [
        ('{"prompt": "cut', "invalid_json"),
        ("[1, 2]", "invalid_json"),
        ('{"prompt": "\\ud800"}', "invalid_json"),
        ('{"prompt": ' + "[" * 100_000, "invalid_json"),
        ({"Prompt": "x"}, "invalid_row"),
        ({"prompt": "x", "messages": HELLO}, "invalid_row"),
        ({"prompt": ""}, "invalid_row"),
        ({"prompt": 7}, "invalid_row"),
        ({"messages": "Hello"}, "invalid_row"),
        ({"messages": [{"role": "user"}]}, "invalid_row"),
        ({"prompt": "x", "max_tokens": 3}, "invalid_option"),
        ({"prompt": "x", "temperature": "hot"}, "invalid_option"),
        ({"id": 9, "prompt": "x " * 200}, "prompt_too_long"),
    ]
    rows = [row for line, _ in bad for row in (line, {"prompt": "Once"})]
    status, out, err = batch(rows, "--context", 64, "--batch-size", 3)
    results = parse(out)
    assert [row["index"] for row in results] == list(range(len(rows)))
    assert [row["error"]["code"] for row in results[::2]] == [code for _, code in bad]
    assert [row["text"] for row in results[1::2]] == [solo("Once")] * len(bad)
    assert results[-2]["id"] == 9
    assert results[-2]["error"]["message"].startswith("Line 25: ")
    assert status == 1 and "13 of 26 rows failed" in err


def test_sampled_rows_depend_on_neither_order_nor_batching(batch):
    rows = [{"id": n, "prompt": "Once"} for n in range(6)] + [{"prompt": p} for p in PROMPTS]
    expected = texts(batch(rows, "--temperature", 1))
    assert len(set(expected)) == len(rows)
    order = random.Random(0).sample(range(len(rows)), len(rows))
    shuffled = batch([rows[n] for n in order], "--temperature", 1, "--batch-size", 3)
    assert texts(shuffled) == [expected[n] for n in order]
    assert texts(batch(rows, "--temperature", 1, "--seed", 1)) != expected


def test_a_system_prompt_goes_to_the_rows_without_one(batch, solo):
    ours, theirs = ([{"role": "system", "content": text}, *HELLO] for text in ("Sing", "Run"))
    rows = [{"prompt": "Hello"}, {"messages": HELLO}, {"messages": theirs}]
    assert texts(batch(rows, "--system", "Sing")) == [solo(ours), solo(ours), solo(theirs)]
    assert texts(batch(rows[:1], "--chat")) == [solo(HELLO)]


def test_messages_are_answered_as_chat_answers_them(batch, cli, tiny_artifact):
    for sampling in (("--temperature", 0), ("--temperature", 1, "--seed", 4)):
        chat = cli("chat", tiny_artifact, "--prompt", "Hello", "--json", *SHORT, *sampling)
        assert texts(batch([{"messages": HELLO, "seed": 4}], *sampling)) == texts(chat)


def test_a_rows_constraint_replaces_the_shared_one(batch):
    rows = [{"prompt": "Once"}, {"prompt": "Once", "json_schema": {"const": 12}}]
    assert texts(batch(rows, "--regex", "cat")) == ["cat", "12"]


@pytest.mark.parametrize("name", ["in.txt", "IN.JSONL", "rows.txt"])
def test_files_as_people_save_them(cli, tiny_artifact, solo, tmp_path, name):
    rows = [json.dumps({"prompt": p, "messages": None}) for p in PROMPTS]
    lines = PROMPTS if name == "in.txt" else rows
    (tmp_path / name).write_bytes(("\r\n" + "\r\n \r\n".join(lines)).encode("utf-8-sig"))
    outcome = cli("batch", tiny_artifact, *SHORT, tmp_path / name)
    assert texts(outcome) == [solo(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("form", ["{}\n", '{{"prompt": "{}"}}\n'])
def test_other_encodings_are_named(cli, tiny_artifact, tmp_path, form):
    path, content = tmp_path / "in", "".join(map(form.format, PROMPTS))
    path.write_bytes(content.encode("cp1252"))
    results = parse(cli("batch", tiny_artifact, path, *SHORT).out)
    assert ["error" in row for row in results] == [False, True, False, False]
    assert "UTF-8" in results[1]["error"]["message"]
    path.write_bytes(content.encode("utf-16-le"))
    cli("batch", tiny_artifact, path).assert_refused(path, "UTF-8")


def test_a_line_or_a_batch_past_its_limit_is_refused_at_once(batch, monkeypatch):
    batch(PROMPTS, "--batch-size", 1025).assert_refused("at most 1,024")
    monkeypatch.setattr("nibblelm.batch.lines.MAX_LINE_CHARACTERS", 20)
    batch([{"prompt": "a" * 6}, "", {"prompt": "a" * 7}]).assert_refused("Line 3", "limit of 20")


def test_rows_may_come_through_a_pipe(cli, tiny_artifact, solo, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, b"Once\n")
    os.close(writer)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert texts(cli("batch", "--pte-path", tiny_artifact, "-", *SHORT)) == [solo("Once")]


def test_resume_from_any_byte(batch, tmp_path):
    rows, output = ["oops", *({"prompt": p} for p in PROMPTS)], tmp_path / "out.jsonl"
    batch(rows, "--output", output, "--resume")
    whole = output.read_bytes()
    first_end = whole.index(b"\n")
    for size in (0, 1, first_end, first_end + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        status, _, err = batch(rows, "--output", output, "--resume", "--batch-size", 2)
        assert said(output.read_text("utf-8")) == said(whole.decode())
        assert status == 1 and "1 of 5 rows failed" in err


def test_a_limited_run_can_be_continued_or_replaced(batch, tmp_path):
    rows, output = [{"prompt": p} for p in PROMPTS], tmp_path / "out.jsonl"
    whole = said(batch(rows).out)
    runs = [("--limit 2", 2), ("--limit 3 --resume", 3), ("", 4), ("--limit 1", 4)]
    for argv, expected in (*runs, ("--limit 1 --overwrite", 1), ("--limit 0 --overwrite", 0)):
        assert batch(rows, "--output", output, *argv.split()).status == 0
        assert said(output.read_text("utf-8")) == whole[:expected]


@pytest.mark.real_model
def test_resume_refuses_what_has_changed(batch, tiny_float_artifact, tmp_path):
    rows, output = [{"prompt": p} for p in PROMPTS], tmp_path / "out.jsonl"
    batch(rows, "--output", output, "--limit", 2)
    begun, resume = output.read_bytes(), ("--output", output, "--resume")
    batch(rows, *resume, artifact=tiny_float_artifact).assert_refused("artifact")
    batch(rows[::-1], *resume).assert_refused("input")
    for name, value in {"temperature": 1, "seed": 1, "system": "Sing", "context": 99}.items():
        batch(rows, *resume, f"--{name}", value).assert_refused(name)
    assert output.read_bytes() == begun
    output.write_bytes(begun * 2)
    batch(rows, *resume).assert_refused("line 3")
    for error in (b'"oops"', b"null", b"{}", b"[" * 100_000):
        output.write_bytes(begun.replace(b"{", b'{"error": %s, ' % error, 1))
        batch(rows, *resume).assert_refused("line 1")
    output.write_bytes(b"\xef\xbb\xbf" + begun.replace(b"\n", b"\r\n"))  # as an editor saves it
    assert batch(rows, *resume).status == 0
    (tmp_path / "out.jsonl.resume").unlink()
    batch(rows, *resume).assert_refused("out.jsonl.resume")


def test_a_finished_run_is_left_as_it_is_and_still_reports_its_cut_rows(batch, tmp_path):
    rows, output = [{"prompt": "Once"}, {"prompt": "Once", "regex": "a"}], tmp_path / "out.jsonl"
    assert "1 of 2 rows were cut" in batch(rows, "--output", output).err
    before = output.read_bytes(), output.stat().st_mtime_ns
    status, _, err = batch(rows, "--output", output)
    assert status == 0 and "Nothing to do" in err and "1 of 2 rows were cut" in err
    batch(rows, "--output", output, "--seed", 1).assert_refused("seed", "--overwrite")
    assert (output.read_bytes(), output.stat().st_mtime_ns) == before


def test_a_file_that_holds_no_results_is_refused(batch, tmp_path):
    rows, output = [{"prompt": "Once"}], tmp_path / "out.jsonl"
    for _ in ("without a record", "beside one"):
        output.write_text("my notes")
        batch(rows, "--output", output).assert_refused("--overwrite")
        assert output.read_text() == "my notes"
        assert batch(rows, "--output", output, "--overwrite").status == 0


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (("--regex", "(yes|no"), "regex"),
        (("--json-schema", '{"type": "text"}'), "json_schema"),
        (("--chat-template", "broken.jinja"), "Jinja"),
        (("--chat", "--chat-template", "refusing.jinja"), "never"),
        (("--template-arg", "a=1"), "need messages"),
        (("--system", "x " * 200, "--context", 64), "too long"),
        (("--context", 2), "too long"),
    ],
)
def test_a_mistyped_flag_touches_no_output(batch, tmp_path, monkeypatch, argv, cause):
    monkeypatch.chdir(tmp_path)
    Path("broken.jinja").write_text("{% if %}")
    Path("refusing.jinja").write_text("{{ raise_exception('never') }}")
    Path("old").write_text("earlier")
    for output in ("old", "new/out"):
        rows = [{"prompt": PROMPTS[0]}]
        batch(rows, "--output", output, "--overwrite", *argv).assert_refused(cause)
    assert Path("old").read_text() == "earlier"
    assert not Path("old.resume").exists() and not Path("new").exists()


def test_the_record_replaces_no_other_file(batch, cli, tiny_artifact, tmp_path):
    rows, output, record = [{"prompt": "Once"}], tmp_path / "cv", tmp_path / "cv.resume"
    record.write_text('{"name": "Ada"}')
    batch(rows, "--output", output, "--overwrite").assert_refused(record)
    cli("batch", tiny_artifact, record, "--output", output).assert_refused(record, status=2)
    assert record.read_text() == '{"name": "Ada"}' and not output.exists()


def test_an_output_keeps_its_mode_and_links_and_gets_its_folder(batch, tmp_path):
    rows, output, link = [{"prompt": "Once"}], tmp_path / "a/b/out", tmp_path / "link"
    assert batch(rows, "--output", output).status == 0
    output.chmod(0o600)
    link.symlink_to(output)
    assert batch(rows * 2, "--output", link, "--overwrite").status == 0
    assert link.is_symlink() and len(parse(output.read_text("utf-8"))) == 2
    assert [path.stat().st_mode & 0o777 for path in output.parent.iterdir()] == [0o600] * 2


def test_a_stored_run_is_continued(cli, tmp_path):
    """Users have such records, so neither their fields nor their checksums may drift."""
    artifact = Path(__file__).parents[1] / "fixtures/format1/xnnpack.pte"
    rows, output = write_rows(tmp_path / "in.txt", ["a", "b"]), tmp_path / "out"
    record = {
        "artifact": "b060c870cddd5e128bd804ca53da1e76bcb472303ec16353030df5c3ccdade5b",
        "input": hashlib.sha256(b"a\nb\n").hexdigest(),
        **{"context": 160, "kv_cache": "fp32", "chat_template": None},
        **{"max_new_tokens": 8, "temperature": 0},
        **{"format": "text", "seed": 0, "system": None, "chat": False},
    }
    write_rows(tmp_path / "out.resume", [record])
    write_rows(output, [{"index": 0, "id": None, "text": "kept"}])
    assert cli("batch", artifact, rows, *SHORT, "--output", output).status == 0
    first, second = parse(output.read_text("utf-8"))
    assert (first["text"], second["index"]) == ("kept", 1)


def test_a_constrained_row_that_is_cut_is_an_error(batch):
    cut = [
        {"regex": "[0-9]{400}"},
        {"regex": "[0-9]*", "max_new_tokens": 0},
        {"regex": "a,b", "stop": ","},
        {"json_schema": {"const": [1, 2]}, "stop": ","},
    ]
    whole = [
        {"regex": "a", "max_new_tokens": 1},
        {"regex": "a(,b)?;?|a,", "stop": [",", ";"]},
        {"regex": "ab", "stop": ","},
    ]
    status, out, err = batch([{"prompt": "Once", **row} for row in cut + whole])
    results = parse(out)
    assert [row["error"]["code"] for row in results[:4]] == ["cut_short"] * 4
    assert [row.get("text") for row in results] == [None] * 4 + ["a", "a", "ab"]
    assert status == 1 and "4 of 7 rows failed" in err


def test_an_id_written_as_a_float_gives_the_same_seed(batch):
    rows = [{"id": name, "prompt": "Once"} for name in (8, 8.0, 8.5)]
    whole, as_float, other = texts(batch(rows, "--temperature", 1))
    assert whole == as_float != other


def test_results_hold_no_character_that_a_terminal_obeys(batch):
    name = "\x1b[2J\x9b2J\x7f é"
    out = batch([{"id": name, "prompt": "Once", "regex": "a"}]).out
    assert out.rstrip().isprintable() and "é" in out
    assert parse(out)[0]["id"] == name


def test_a_killed_run_resumes_with_no_row_lost_or_doubled(batch, tiny_artifact, tmp_path):
    rows = [{"id": n, "prompt": f"{n} birds"} for n in range(300)]
    expected, output = said(batch(rows, "--temperature", 1).out), tmp_path / "out.jsonl"
    shared = ("--temperature", 1, "--output", output)
    argv = ("batch", tiny_artifact, tmp_path / "in.jsonl", *SHORT, *shared, "--batch-size", 1)
    with subprocess.Popen([sys.executable, "-m", "nibblelm", *map(str, argv)]) as process:
        try:
            while not (output.exists() and output.stat().st_size):
                assert process.poll() is None
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            batch(rows, *shared, "--resume").assert_refused("still writing")
        finally:
            process.kill()
    assert output.read_bytes().count(b"\n") < len(rows)
    assert batch(rows, *shared, "--resume").status == 0
    assert said(output.read_text("utf-8")) == expected


def test_wrong_usage(batch, cli, tiny_artifact, tmp_path):
    batch([], "--resume").assert_refused("--output", status=2)
    batch([], "--overwrite").assert_refused("--output", status=2)
    batch([], "--resume", "--overwrite").assert_refused("not allowed", status=2)
    cli("batch", tiny_artifact).assert_refused("FILE", status=2)
    cli("batch", tiny_artifact, tmp_path / "absent.jsonl").assert_refused("absent.jsonl")
