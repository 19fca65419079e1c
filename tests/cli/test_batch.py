import json
import os
import random
import signal
import subprocess
import sys
import time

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
    path.write_bytes(content.encode("utf-16"))
    cli("batch", tiny_artifact, path).assert_refused(path, "UTF-8")


def test_a_line_or_a_batch_past_its_limit_is_refused_at_once(batch, monkeypatch):
    batch(PROMPTS, "--batch-size", 1025).assert_refused("at most 1,024")
    monkeypatch.setattr("nibblelm.batch.source.MAX_LINE_CHARACTERS", 20)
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
    for argv, expected in (("--limit 2", 2), ("--resume", 4), ("--limit 1", 1), ("--limit 0", 0)):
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
    batch([], "--output", tmp_path / "in.jsonl").assert_refused("overwrite", status=2)
    cli("batch", tiny_artifact).assert_refused("FILE", status=2)
    cli("batch", tiny_artifact, tmp_path / "absent.jsonl").assert_refused("absent.jsonl")
