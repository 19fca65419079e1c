import json
import random

import pytest

import nibblelm
from tests.tiny import WORDS

CHAT = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(random.Random(0).choices(WORDS.split(), k=600)), encoding="utf-8")
    return path


@pytest.fixture
def cases(tiny_artifact, tmp_path):
    """Two cases that expect what the model says, and one that does not, as Notepad saves them."""
    model = nibblelm.load(tiny_artifact)
    raw = model.generate("Once upon", temperature=0, max_new_tokens=64).text
    chat = model.generate(CHAT, temperature=0, max_new_tokens=9).text
    rows = [
        {"prompt": "Once upon", "expected": raw, "match": "exact"},
        {"messages": CHAT, "expected": ["no", chat], "match": "exact", "max_new_tokens": 9},
        {"prompt": "Once upon", "expected": "xylophone", "id": "odd one"},
    ]
    path = tmp_path / "cases.jsonl"
    path.write_text("\n\n".join(map(json.dumps, rows)), encoding="utf-8-sig", newline="\r\n")
    return path


def test_max_kl_is_a_gate(cli, tiny_artifact, tiny_checkpoint, text):
    command = ("eval", tiny_artifact, "--text", text, "--reference", tiny_checkpoint)
    report = json.loads(cli(*command, "--json").out)
    kl = report["text"]["reference"]["kl"]
    assert (report["passed"], report["cases"], report["text"]["chunk_size"]) == (True, None, 512)
    status, out, _ = cli(*command, "--max-kl", kl * 1.01)
    assert status == 0
    assert f"{kl:.4f}" in out
    status, out, err = cli(*command, "--max-kl", kl * 0.99, "--json")
    assert (status, json.loads(out)["passed"]) == (1, False)
    assert "above --max-kl" in err


def test_min_match_is_a_gate(cli, tiny_artifact, cases):
    status, out, _ = cli("eval", tiny_artifact, "--cases", cases, "--min-match", 0.6, "--json")
    results = json.loads(out)["cases"]["results"]
    assert (status, [result["matched"] for result in results]) == (0, [True, True, False])
    status, out, err = cli("eval", tiny_artifact, "--cases", cases, "--min-match", 0.7)
    assert status == 1
    assert "Case odd one" in out
    assert "2 of 3 cases match" in err


def test_a_text_scores_the_same_with_a_bom_and_crlf(cli, tiny_artifact, text):
    command = ("eval", tiny_artifact, "--text", text, "--chunks", 2, "--chunk-size", 40)
    clean = cli(*command).out
    text.write_text(text.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert "38 tokens" in clean
    assert cli(*command).out == clean


def test_only_the_reference_needs_torch(cli_process, tiny_artifact, text, cases):
    command, without = ("eval", tiny_artifact, "--text", text), ("torch", "lm_eval")
    status, out, _ = cli_process(*command, "--cases", cases, without=without)
    assert status == 0
    assert "Perplexity" in out
    cli_process(*command, "--reference", "m", without=without).assert_refused("[export]")
    cli_process(*command, "--tasks", "wikitext", without=without).assert_refused("[tasks]")


def test_input_that_does_not_fit_is_refused(cli, tiny_artifact, text, cases):
    command = ("eval", tiny_artifact, "--text", text)
    cli(*command, "--chunk-size", 5000).assert_refused("--chunk-size", "2,048")
    text.write_text("Too short.")
    cli(*command).assert_refused("fewer than one chunk")
    cli("eval", tiny_artifact, "--cases", cases, "--context", 8).assert_refused("Case 2", "long")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--text, --cases or --tasks"),
        ("--text t --max-kl 0.1", "--max-kl needs --reference"),
        ("--text t --min-match 0", "--min-match needs --cases"),
        ("--cases c --reference m", "--reference needs --text"),
        ("--cases c --min-match 90", "from 0 to 1"),
        ("--text t --reference m --max-kl nan", "--max-kl"),
    ],
)
def test_a_gate_that_could_not_fail_is_wrong_usage(cli, flags, cause):
    cli("eval", "m.pte", *flags.split()).assert_refused(cause, status=2)
