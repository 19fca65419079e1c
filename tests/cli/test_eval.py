import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nibblelm
from tests.tiny import WORDS

CHAT = [{"role": "user", "content": "Why?"}]
RELEASED = Path(__file__).parents[1] / "fixtures" / "format1"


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
    chat, stop = chat[:3], chat[3:]
    rows = [
        {"prompt": "Once upon", "expected": raw, "match": "exact"},
        {"messages": CHAT, "expected": ["no", chat], "match": "exact", "stop": stop},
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


def test_only_a_float_reference_needs_torch(cli_process, tiny_artifact, text, cases):
    command, without = ("eval", tiny_artifact, "--text", text), ("torch", "lm_eval")
    status, out, _ = cli_process(
        *command, "--cases", cases, "--reference", tiny_artifact, without=without
    )
    assert status == 0
    assert "Reference perplexity" in out
    assert "0 of 3 answers" in out
    assert "float" not in out.lower()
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
        ("--tasks t --reference m", "--reference needs --text or --cases"),
        ("--cases c --reference m --max-kl 0", "--max-kl needs --text"),
        ("--text t --layers", "--layers needs --reference"),
        ("--cases c --reference m --layers", "--layers needs --text"),
        ("--text t --reference old.pte --layers", "float MODEL"),
        ("--cases c --min-match 90", "from 0 to 1"),
        ("--text t --reference m --max-kl nan", "--max-kl"),
    ],
)
def test_a_gate_that_could_not_fail_is_wrong_usage(cli, flags, cause):
    cli("eval", "m.pte", *flags.split()).assert_refused(cause, status=2)


def test_a_chat_reply_that_is_cut_misses(cli, tiny_artifact, tmp_path):
    reply = nibblelm.load(tiny_artifact).generate(CHAT, temperature=0, max_new_tokens=4).text
    (path := tmp_path / "cases.jsonl").write_text(json.dumps({"messages": CHAT, "expected": reply}))
    flags = ("--cases", path, "--max-new-tokens", 4, "--min-match", 1)
    status, out, _ = cli("eval", tiny_artifact, *flags)
    assert status == 1
    assert "before it ended its turn" in out


def test_a_float_file_as_the_reference_stands_for_its_model(
    cli, tiny_artifact, tiny_float_artifact, tiny_checkpoint, text, cases
):
    command = ("eval", tiny_artifact, "--text", text, "--chunks", 1, "--cases", cases)
    command += ("--max-new-tokens", 64, "--reference")
    file, model = (
        json.loads(cli(*command, it, "--json").out) for it in (tiny_float_artifact, tiny_checkpoint)
    )
    assert file["text"]["reference"] == pytest.approx(model["text"]["reference"], rel=0.02)
    assert file["changes"]["ceased_to_match"] == model["changes"]["ceased_to_match"] == []
    assert 0 in file["changes"]["began_to_match"] and 0 in model["changes"]["began_to_match"]
    status, out, err = cli(*command, tiny_float_artifact, "--max-kl", 0.001)
    assert (status, "above --max-kl" in err) == (1, True)
    assert "began to match" in out
    assert repr(file["changes"]["changed"][0]["new"]["text"]) in out


@pytest.mark.real_model
def test_releases_may_differ_in_context_and_on_cases_in_vocabulary(
    cli, export, tiny_artifact, tiny_checkpoint, text, cases
):
    short = export(tiny_checkpoint, max_seq_length=100)
    report = cli("eval", tiny_artifact, "--reference", short, "--text", text, "--json").out
    score = json.loads(report)["text"]
    assert (score["chunk_size"], score["reference"]["kl"]) == (100, 0)
    command = ("eval", tiny_artifact, "--reference", RELEASED / "xnnpack.pte")
    cli(*command, "--text", text).assert_refused("another vocabulary", "--cases")
    assert "Changed" in cli(*command, "--cases", cases, "--max-new-tokens", 16).out


def test_a_file_as_the_reference_follows_the_rules_for_a_target(cli, tiny_artifact, text):
    command = ("eval", tiny_artifact, "--text", text, "--reference")
    cli(*command, "hf:owner/repo/old.pt2").assert_refused("native code")
    cli(*command, "missing.pte").assert_refused("missing.pte does not exist")
    cli(*command, tiny_artifact, "--lora", text.parent).assert_refused("--lora", status=2)


def test_layers_are_ranked(cli, tiny_artifact, tiny_checkpoint, text):
    flags = ("--text", text, "--chunk-size", 64, "--reference", tiny_checkpoint, "--layers")
    matrices = json.loads(cli("eval", tiny_artifact, *flags, "--json").out)["layers"]["matrices"]
    costs = [matrix["estimated_kl"] for matrix in matrices]
    assert len(costs) == 9 and costs == sorted(costs, reverse=True)
    rows = cli("eval", tiny_artifact, *flags).out.partition("Estimated KL")[2].splitlines()[1:]
    assert [row.split()[0] for row in rows] == [matrix["name"] for matrix in matrices]
    cli("eval", RELEASED / "xnnpack.pte", *flags).assert_refused("xnnpack back end")


@pytest.mark.real_model
def test_the_reference_must_be_the_files_fine_tune(
    cli, export, tiny_checkpoint, tiny_artifact, text, tmp_path
):
    module = "model.layers.0.mlp.down_proj"
    generator = torch.Generator().manual_seed(0)
    a, b = (0.1 * torch.randn(shape, generator=generator) for shape in ((2, 160), (64, 2)))
    (adapter := tmp_path / "pirate").mkdir()
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    copy, merged = (shutil.copytree(tiny_checkpoint, tmp_path / it) for it in ("copy", "merged"))
    tensors = load_file(copy / "model.safetensors")
    tensors[f"{module}.weight"] += b @ a
    save_file({name: it.bfloat16() for name, it in tensors.items()}, merged / "model.safetensors")
    tuned = export(tiny_checkpoint, lora=adapter)

    def compare(file, *reference):
        return cli("eval", file, "--text", text, "--chunk-size", 16, "--reference", *reference)

    for base in (tiny_checkpoint, copy):
        compare(tuned, base).assert_refused("pirate", "--lora")
        compare(tiny_artifact, base, "--lora", adapter).assert_refused("pirate", "without")
    compare(tuned, merged, "--lora", adapter).assert_refused("pirate")  # it is then added twice
    renamed = shutil.copytree(adapter, tmp_path / "renamed")
    assert compare(tuned, tiny_checkpoint, "--lora", renamed).status == 0
    assert compare(tuned, merged).status == 0
    status, _, err = compare(tuned, tiny_artifact)
    assert (status, "TARGET has pirate" in err) == (0, True)
