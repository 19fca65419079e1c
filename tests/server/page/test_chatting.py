"""Conversations on the chat page: their turns, a full context, failures and reloads."""

import re

import pytest
from playwright.sync_api import expect

import nibblelm
from tests.server.page.driving import COMPLETIONS, CONTEXT, KEY, said

pytestmark = pytest.mark.real_model

LONG = "Write a very long story about a mouse, in ten chapters."
SYSTEM = "Answer in one short sentence."


@pytest.fixture(scope="module")
def model(smol_artifact):
    return nibblelm.load(smol_artifact, threads=1, context=CONTEXT)


def test_a_conversation_by_keyboard_equals_the_library_s(visit, model):
    tab = visit()
    keys = tab.page.keyboard
    expect(tab.message).to_be_focused()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter", "Tab", "Tab"):
        keys.press(key)
    keys.insert_text(SYSTEM)
    for key in ("Tab", "0", "Tab", "Tab"):
        keys.press(key)

    messages = [{"role": "system", "content": SYSTEM}]
    for country in ("France", "Italy"):
        keys.insert_text("What is the capital of")
        keys.press("Shift+Enter")
        keys.insert_text(f"{country}?")
        keys.press("Enter")
        tab.wait_for_reply()
        messages += said(f"What is the capital of\n{country}?")
        assert (tab.sent[-1]["messages"], tab.sent[-1]["temperature"]) == (messages, 0)
        done = model.generate(messages, temperature=0)
        assert tab.answer.text_content() == done.text
        rate = tab.rate.text_content()
        assert re.fullmatch(rf"{len(done.token_ids)} tokens( · \d+\.\d tokens/s)?", rate)
        messages.append({"role": "assistant", "content": done.text})


def test_a_reply_streams_until_it_is_stopped_and_is_kept(visit):
    tab = visit()
    tab.forbid_ending()
    tab.send(LONG)
    expect(tab.rate).to_contain_text("tokens/s")
    expect(tab.turns).to_have_attribute("aria-busy", "true")
    with tab.page.expect_event("requestfailed"):  # the connection is dropped, so the server stops
        tab.page.keyboard.press("Escape")
    expect(tab.rate).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s · stopped$"))
    expect(tab.turns).to_have_attribute("aria-busy", "false")
    expect(tab.alert).to_be_hidden()
    assert tab.ask("Go on", "No")[1]["content"].split()[0] in tab.turns.first.text_content()


def test_old_turns_are_dropped_as_in_the_terminal(visit, model):
    tab = visit()
    tab.change_requests(max_tokens=4)
    tab.page.locator("#system").evaluate("(field, text) => field.value = text", SYSTEM)
    sizes, dropped = [], []
    for turn in range(10):
        messages = tab.ask(f"Fact {turn}. " + "The small grey mouse ran across the kitchen. " * 4)
        sizes.append(len(model.prompt_ids(messages)))
        dropped.append(turn - (len(messages) - 2) // 2)
        assert messages[0]["content"] == SYSTEM
        assert messages[1]["content"].startswith(f"Fact {dropped[-1]}.")
    each, misjudged = sizes[1] - sizes[0], 16  # the page can only guess at the newest message
    for turn in range(1, 10):
        if dropped[turn] > dropped[turn - 1]:
            assert sizes[turn - 1] + each > CONTEXT * 3 // 4 - misjudged
            assert CONTEXT // 2 - each - misjudged < sizes[turn] <= CONTEXT // 2
    assert max(sizes) <= CONTEXT * 3 // 4
    assert len(tab.sent) == 10
    assert len(set(dropped)) == 3

    tab.reload()
    expect(tab.turns).to_have_count(10)
    expect(tab.page.locator(".dropped-mark:visible")).to_have_count(dropped[-1])
    expect(tab.page.get_by_text("The context is full: dropped the oldest")).to_have_count(2)


@pytest.mark.parametrize("room", [-5, 3], ids=["refused", "cut off"])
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
    expect(tab.alert).to_contain_text(re.compile(f"does not fit, even alone.*{CONTEXT}"))
    expect(tab.message).to_have_value("mouse " * 400)
    expect(tab.button("Retry")).to_be_hidden()
    assert tab.ask("Again", "Yes") == said("Hi", "Hello", "Again")

    tab.forbid_ending()
    tab.ask("mouse " * (CONTEXT - 40))
    expect(tab.rate).to_contain_text("cut off at the end of the context")
    assert tab.ask("Next", "Yes") == said("Next")


def test_a_reply_is_retried_after_the_server_is_killed_and_restarted(visit, server):
    tab = visit()
    tab.ask("Hi", "Hello")
    tab.forbid_ending()
    tab.send(LONG)
    expect(tab.rate).to_contain_text("tokens/s")
    server.kill()
    try:
        expect(tab.alert).to_contain_text("connection was lost")
        expect(tab.rate).to_contain_text("connection lost")
        partial = tab.answer.text_content()
        tab.button("Retry").click()
        expect(tab.alert).to_contain_text("cannot be reached")
        expect(tab.answer).to_have_text(partial)
    finally:
        server.start()
    tab.change_requests(max_tokens=3)
    tab.button("Retry").click()
    expect(tab.rate).to_contain_text("length limit")
    assert tab.sent[-1]["messages"] == said("Hi", "Hello", LONG)
    expect(tab.turns).to_have_count(2)
    expect(tab.alert).to_be_hidden()


def test_errors_are_told_in_words_and_lose_no_message(visit):
    tab = visit(key="wrong")
    expect(tab.page.get_by_role("dialog")).to_contain_text("That key was refused")
    tab.give_key()

    tab.page.route(COMPLETIONS, lambda route: route.abort(), times=1)
    tab.ask("Hello")
    expect(tab.alert).to_contain_text("cannot be reached")
    expect(tab.message).to_have_value("Hello")
    expect(tab.turns).to_have_count(0)
    tab.change_requests(max_tokens=1)
    tab.button("Retry").click()
    expect(tab.rate).to_contain_text("1 token")
    expect(tab.message).to_have_value("")

    tab.ask("More", "Half", end='data: {"error": {"message": "Out of memory."}}\n\n')
    expect(tab.alert).to_have_text("Out of memory.")
    expect(tab.answer).to_have_text("Half")
    expect(tab.button("Retry")).to_be_visible()


def test_a_reload_keeps_all_but_the_key_even_during_a_reply(visit):
    tab = visit()
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill(SYSTEM)
    tab.page.get_by_label("Temperature").fill("0.5")
    tab.ask("Hi", {"reasoning_content": "Hmm"}, "Hello")
    tab.forbid_ending()
    tab.send(LONG)
    expect(tab.rate).to_contain_text("tokens/s")
    start = tab.answer.text_content()[:5]
    tab.message.fill("A draft")
    tab.reload()

    expect(tab.message).to_have_value("A draft")
    expect(tab.answer).to_contain_text(start)
    expect(tab.page.locator(".reasoning").first).to_have_text("Hmm")
    tab.change_requests(max_tokens=1)
    tab.button("Retry").click()
    expect(tab.rate).to_contain_text("length limit")
    system = {"role": "system", "content": SYSTEM}
    assert tab.sent[-1]["messages"] == [system, *said("Hi", "Hello", LONG)]
    assert tab.sent[-1]["temperature"] == 0.5

    assert KEY not in tab.page.evaluate("JSON.stringify(sessionStorage)")
    assert tab.page.context.storage_state() == {"cookies": [], "origins": []}
    assert visit(beside=tab).ask("Other", "Tab") == said("Other")
    tab.reload()
    expect(tab.page.locator(".question")).to_have_text(["Hi", LONG])


def test_new_chat_can_be_undone_until_the_next_reply(visit):
    tab = visit()
    tab.ask("Hi", "Hello")
    tab.begin_dictation()
    tab.dictate("Half", mark="Half")
    tab.button("New chat").dblclick()
    expect(tab.turns).to_have_count(0)
    tab.reload()
    tab.button("Undo").click()
    assert tab.ask("More", "Yes") == said("Hi", "Hello", "Go on", "Half", "More")

    tab.button("New chat").click()
    assert tab.ask("Anew", "Yes") == said("Anew")
    assert "Hello" not in tab.page.evaluate("JSON.stringify(sessionStorage)")


BLOCK = """Object.defineProperty(window, "sessionStorage", {
  get() { throw new DOMException("Denied", "SecurityError"); } })"""
FILL = """for (let size = 2 ** 23; size >= 1; size /= 2) {
  try { sessionStorage.setItem(size, "x".repeat(size)); } catch {} }"""
STORE = "sessionStorage.setItem('nibblelm.chat.1', {!r})".format
BAD_TURN = '{"turns": [{}], "cleared": [], "system": "", "temperature": "", "draft": ""}'


@pytest.mark.parametrize(
    ("prepare", "notice"),
    [
        (BLOCK, "storage is full or blocked"),
        (FILL, "storage is full or blocked"),
        (STORE('{"turns": ['), "chat was damaged"),
        (STORE(BAD_TURN), "chat was damaged"),
    ],
    ids=["blocked", "full", "not JSON", "not a chat"],
)
def test_trouble_with_storage_is_told_and_stops_nothing(visit, prepare, notice):
    tab = visit(prepare=prepare)
    expect(tab.page.get_by_text(notice)).to_be_visible()
    tab.ask("Hi", "Hello")
    expect(tab.answer).to_have_text("Hello")
