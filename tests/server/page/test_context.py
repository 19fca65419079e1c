"""The chat page when the context is full. The model's tokenizer gives the true sizes."""

import re

import pytest
from playwright.sync_api import expect

import nibblelm
from tests.server.page.driving import Server, said

pytestmark = pytest.mark.real_model

CONTEXT = 384
SYSTEM = "Answer in one short sentence."


@pytest.fixture(scope="module")
def server(smol_artifact):
    with Server(smol_artifact, CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def model(smol_artifact):
    return nibblelm.load(smol_artifact, threads=1, context=CONTEXT)


def test_old_turns_are_dropped_as_in_the_terminal(visit, model):
    tab = visit()
    tab.change_requests(max_tokens=4)
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill(SYSTEM)
    sizes, dropped = [], []
    for turn in range(8):
        messages = tab.ask(f"Fact {turn}. " + "The small grey mouse ran across the kitchen. " * 4)
        sizes.append(len(model.prompt_ids(messages)))
        dropped.append(turn - (len(messages) - 2) // 2)
        assert messages[0]["content"] == SYSTEM
        assert messages[1]["content"].startswith(f"Fact {dropped[-1]}.")
    each, misjudged = sizes[1] - sizes[0], 16  # the page can only guess at the newest message
    for turn in range(1, 8):
        if dropped[turn] > dropped[turn - 1]:
            assert sizes[turn - 1] + each > CONTEXT * 3 // 4 - misjudged
            assert CONTEXT // 2 - each - misjudged < sizes[turn] <= CONTEXT // 2
    assert max(sizes) <= CONTEXT * 3 // 4
    assert len(tab.sent) == 8
    assert len(set(dropped)) == 3

    tab.reload()
    expect(tab.turns).to_have_count(8)
    expect(tab.page.locator(".dropped-mark:visible")).to_have_count(dropped[-1])
    expect(tab.page.get_by_text("The context is full: dropped the oldest")).to_have_count(2)


@pytest.mark.parametrize(
    "room", [pytest.param(-5, marks=pytest.mark.slow), 3], ids=["refused", "cut off"]
)
def test_a_message_with_more_tokens_than_it_seems_still_gets_its_room(visit, model, room):
    tab = visit()
    tab.change_requests(max_tokens=8, logit_bias={"2": -100})
    first = tab.ask("mouse " * 140)
    taken = len(model.prompt_ids(said(first[0]["content"], tab.answer.text_content(), "")))
    digits = "7" * (CONTEXT - taken - room)  # a token each
    assert tab.ask(digits) == said(digits)
    assert len(tab.sent) == 3
    expect(tab.rate).to_have_text(re.compile("^8 tokens.*length limit"))
    expect(tab.turns.last).to_contain_text("dropped the oldest 1 turn.")


def test_what_cannot_fit_is_told_and_the_chat_goes_on(visit):
    tab = visit()
    tab.ask("Hi", "Hello")
    tab.ask("mouse " * 400)
    expect(tab.alert).to_contain_text(re.compile(f"does not fit, even.*{CONTEXT}"))
    expect(tab.message).to_have_value("mouse " * 400)
    expect(tab.button("Retry")).to_be_hidden()
    assert tab.ask("Again", "Yes") == said("Hi", "Hello", "Again")

    tab.forbid_ending()
    tab.ask("mouse " * (CONTEXT - 40))
    expect(tab.rate).to_contain_text("cut off at the end of the context")
    assert tab.ask("Next", "Yes") == said("Next")
