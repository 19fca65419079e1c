"""Scripted models, whose replies have each flaw in turn."""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest

from nibblelm.artifact.acceptance import Soundness
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.model import Model
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.turns import turns_of
from nibblelm.verify.soundness import judge_conversation
from tests.runtime.fakes import FakeProgram

END = "<|im_end|>"


def rambling(words):
    return " ".join(f"{number * 7919:x}" for number in range(words))


@pytest.fixture(scope="module")
def judge(tiny_artifact):
    artifact = Artifact.open(tiny_artifact)
    tokenizer = open_tokenizer("huggingface", artifact.read("tokenizer"))
    header = len(tokenizer.encode("assistant\n"))

    def judge(first, second=None, float_model="sound", context=2048, near_tie=None, template=None):
        """The model says `first` in a first turn, and starts it again if it does not end."""
        scripts = [tokenizer.encode(text) for text in (first, second or first)]

        def logits(tokens):
            turns = [at for at, token in enumerate(tokens) if token == 1][:4]
            is_second = len(turns) == 4 and tokens[turns[2] - 2] == 2
            written = len(tokens) - turns[3 if is_second else 1] - 1 - header
            row = np.full(384, -50, np.float32)
            if near_tie is not None and written == 0:  # only a greedy reply starts the script
                row[near_tie] = -0.01
            if (
                near_tie is not None
                and near_tie.start <= tokens[-1] < near_tie.stop
                and written == 1
            ):
                row[2] = 50
            row[next(islice(cycle(scripts[is_second]), written, None))] = 0
            return row

        program = FakeProgram(page_tokens=32, max_step_tokens=256, logits=logits)
        text = artifact.manifest.text
        text = replace(text, chat_template=template or text.chat_template)
        manifest = replace(artifact.manifest, text=text)
        model = Model(manifest, program, tokenizer, 1, context)
        turns = turns_of(text, tokenizer)
        return judge_conversation(model, turns, Soundness([], {}, None, float_model))

    return judge


@pytest.mark.parametrize(
    "reply",
    [
        f"Paris.{END}",
        f"{rambling(40)}{END}",
        f"<think>{rambling(100)}</think>Paris.{END}",
        f"Use <b>bold</b> and [links].{END}",
    ],
    ids=["short", "wordy", "reasoning", "markup"],
)
def test_a_sound_reply_passes(judge, reply):
    assert judge(reply).passed


def test_a_thought_or_a_short_context_may_leave_no_room_to_end(judge):
    assert judge(f"<think>{rambling(400)}", context=500).passed
    verdict = judge(rambling(400), context=120)
    assert verdict.passed and "a context of 120" in verdict.finding


@pytest.mark.parametrize(
    ("reply", "passes"), [("", False), ("{{ raise_exception('One turn only') }}", True)]
)
def test_a_template_may_refuse_a_second_turn_but_not_drop_a_reply(judge, reply, passes):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>user\n{{ m.content }}"
        f"{END}\n{{% else %}}{reply}{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert judge(f"Paris.{END}", template=template).passed == passes


@pytest.mark.parametrize(
    ("reply", "flaw"),
    [
        ("Paris. Enjoy! ", "loops"),
        ("<think>Hmm, wait. ", "loops"),
        (rambling(400), "does not end"),
        (f" \n{END}", "is empty"),
        (f"Paris.\n<|im_start|>user\nThanks{END}", "shows the turn marker <|im_start|>"),
        (f"Paris. [INST] Thanks{END}", "shows the turn marker [INST]"),
        (f"Paris.<|eot_id|>{END}", "shows the turn marker <|eot_id|>"),
    ],
    ids=range(7),
)
def test_each_flaw_is_named(judge, reply, flaw):
    verdict = judge(reply)
    assert not verdict.passed and f"France?' {flaw}" in verdict.finding


def test_a_flaw_in_the_second_turn_counts(judge):
    assert "Spain?' loops" in judge(f"Paris.{END}", "Madrid, ").finding


def test_one_unlucky_greedy_reply_is_forgiven(judge):
    assert judge("~~~ ", near_tie=slice(36, 90)).passed


@pytest.mark.parametrize(
    ("float_model", "blame", "remedy"),
    [("sound", "export", "more bits"), ("flawed", "checkpoint", "Fix the checkpoint")],
)
def test_the_float_model_decides_who_is_to_blame(judge, float_model, blame, remedy):
    verdict = judge("Enjoy! ", float_model=float_model)
    assert (verdict.blame, remedy in verdict.remedy) == (blame, True)
