"""lm-eval on local tasks, against the same figures worked out with transformers."""

import json
import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import WORDS

pytestmark = pytest.mark.real_model  # not for a model: lm-eval takes many seconds to import

CONTEXT = 300


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


def write_task(folder, name, documents, metrics, **config):
    data = folder / f"{name}.jsonl"
    data.write_text("\n".join(map(json.dumps, documents)))
    config |= {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    return folder / f"{name}.yaml"


@torch.no_grad()
def test_every_kind_of_task_matches_transformers(
    cli_process, tiny_checkpoint, tiny_float_artifact, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint)
    choose = random.Random(0).choices

    def words(count):
        return " ".join(choose(WORDS.split(), k=count))

    def log_probability(ids, last):
        rows = model(torch.tensor([ids[:-1]])).logits[0, -last:].log_softmax(-1)
        return rows[range(last), ids[-last:]].sum().item()

    def question():
        prompt, choices = words(6), [words(2) for _ in range(4)]
        length = len(tokenizer.encode(prompt))
        whole = [tokenizer.encode(f"{prompt} {choice}") for choice in choices]
        scores = [log_probability(ids, len(ids) - length) for ids in whole]
        return {"prompt": prompt, "choices": choices, "best": scores.index(max(scores))}

    def story():
        ids = tokenizer(prompt := words(6), return_tensors="pt").input_ids
        reply = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
        return {"prompt": prompt, "reply": tokenizer.decode(reply, skip_special_tokens=True)}

    questions = [question() for _ in range(6)]
    questions[0]["best"] = (questions[0]["best"] + 1) % 4
    stories = [story() for _ in range(3)] + [{"prompt": "Once", "reply": "xylophone"}]
    document = words(300)
    ids = [2, *tokenizer.encode(document)]
    assert CONTEXT < len(ids) - 1 <= 2 * CONTEXT  # two windows, the second with a full context
    total = log_probability(ids[: CONTEXT + 1], CONTEXT)
    total += log_probability(ids[-CONTEXT - 1 :], len(ids) - 1 - CONTEXT)

    tasks = [
        write_task(
            tmp_path,
            "pick",
            questions,
            ["acc"],
            output_type="multiple_choice",
            doc_to_text="prompt",
            doc_to_choice="choices",
            doc_to_target="best",
        ),
        write_task(
            tmp_path,
            "write",
            stories,
            ["exact_match"],
            output_type="generate_until",
            doc_to_text="prompt",
            doc_to_target="reply",
            generation_kwargs={"until": ["THE END"], "max_gen_toks": 4},
        ),
        write_task(
            tmp_path,
            "read",
            [{"text": document}],
            ["bits_per_byte"],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
    ]
    command = ["eval", "stories15M", "--pte-path", tiny_float_artifact, "--tasks", *tasks]
    command += ["--limit", 5, "--max-seq-length", CONTEXT, "--json"]
    status, out, err = cli_process(*command)
    assert status == 0, err
    scores = {(row["task"], row["metric"]): row["value"] for row in json.loads(out)["tasks"]}
    assert scores == {
        ("pick", "acc"): pytest.approx(4 / 5),
        ("write", "exact_match"): pytest.approx(3 / 4),
        ("read", "bits_per_byte"): pytest.approx(
            -total / math.log(2) / len(document.encode()), rel=1e-4
        ),
    }


def test_a_task_that_cannot_load_is_one_message(cli_process, tiny_artifact, tmp_path):
    task = write_task(tmp_path, "lost", [], ["acc"])
    (tmp_path / "lost.jsonl").unlink()
    cli_process("eval", tiny_artifact, "--tasks", task).assert_refused("lm-eval", "lost.jsonl")
