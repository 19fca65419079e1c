"""How a reply's end bears on its case, with models that follow a script."""

import random

import numpy as np
import pytest

import nibblelm
from nibblelm.runtime.model import Model, responder_of
from nibblelm.verify.case_changes import compare_cases
from nibblelm.verify.cases import Case, score_cases
from tests.runtime.fakes import FakeProgram
from tests.tiny import WORDS

CHAT = Case("Paris", messages=[{"role": "user", "content": "The capital of France?"}])
RAW = Case("Paris", prompt="The capital of France is")
WORDY = " ".join(random.Random(0).choices(WORDS.split(), k=300))
LOOP = " Hello, Lily!" * 1000
TABLE = "".join(f"\nthe little dog and cat {number}" for number in range(100, 160))


@pytest.fixture(scope="module")
def saying(tiny_artifact):
    """A model that replies so to this case and then stops, and its program."""
    real = nibblelm.load(tiny_artifact, threads=1)

    def make(case, reply, context=2048):
        script = [*real.prompt_ids(case.messages or case.prompt), *real.tokenize(reply), 2]
        program = FakeProgram(32, 256, lambda seen: np.arange(384) == script[len(seen)])
        return Model(real.manifest, program, responder_of(real).tokenizer, 1, context), program

    return make


@pytest.mark.parametrize(
    ("case", "reply", "limit", "miss"),
    [
        (CHAT, "Paris.", None, None),
        (CHAT, "Lyon.", None, "answer"),
        (CHAT, f"{WORDY} Paris.", None, None),
        (CHAT, f"<think>{WORDY}</think>Paris.", None, None),
        (CHAT, f"<think>{WORDY}</think>Lyon.", None, "answer"),
        (CHAT, f"Paris. {TABLE}", None, None),
        (CHAT, f"Paris. {WORDY}", 50, "cut"),
        (CHAT, f"Paris. {LOOP}", 200, "loop"),
        (RAW, f" Paris. {WORDY}", None, None),
        (RAW, f" Paris. {LOOP}", None, "loop"),
        (Case("0" * 8, prompt="Zeros:", match="exact"), "0" * 20, 8, None),
        (Case("Paris", messages=CHAT.messages, stop="."), f"Paris. {LOOP}", None, None),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else None,
)
def test_why_a_case_misses(saying, case, reply, limit, miss):
    model, _ = saying(case, reply)
    [result] = score_cases(model, [case], max_new_tokens=limit).results
    assert (result.miss, result.matched) == (miss, miss is None)


@pytest.mark.parametrize("start", ["Paris.", "<think>", f"Paris. {WORDY}"], ids=len)
def test_a_loop_is_ended_long_before_the_limit(saying, start):
    model, program = saying(CHAT, start + LOOP)
    [result] = score_cases(model, [CHAT]).results
    assert (result.miss, result.finish_reason) == ("loop", "length")
    assert len(program.steps) < len(model.tokenize(start)) + 300


@pytest.mark.parametrize(
    ("old", "new", "changed", "began", "ceased"),
    [
        ("Paris.", "Paris.", 0, [], []),
        ("Paris.", "Paris!", 1, [], []),
        ("Lyon.", "Paris.", 1, [0], []),
        ("Paris.", "Lyon.", 1, [], [0]),
    ],
)
def test_changes(saying, old, new, changed, began, ceased):
    score = score_cases(saying(CHAT, new)[0], [CHAT])
    changes = compare_cases(saying(CHAT, old)[0], [CHAT], score)
    assert [(it.old.text, it.new.text) for it in changes.changed] == [(old, new)] * changed
    assert (changes.began_to_match, changes.ceased_to_match) == (began, ceased)
    assert changes.reference_matched == (old == "Paris.")


def test_a_case_that_only_the_reference_cannot_hold_began_to_match(saying):
    score = score_cases(saying(CHAT, "Paris.")[0], [CHAT])
    changes = compare_cases(saying(CHAT, "Paris.", context=8)[0], [CHAT], score)
    assert (changes.began_to_match, changes.changed[0].old.miss) == ([0], "refused")
