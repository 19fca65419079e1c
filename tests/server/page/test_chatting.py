"""Conversations on the chat page: their turns, failures and reloads."""

import re

import pytest
from playwright.sync_api import expect

import nibblelm
from tests.server.page.driving import COMPLETIONS, KEY, said

pytestmark = pytest.mark.real_model

LONG = "Write a very long story about a mouse, in ten chapters."
SYSTEM = "Answer in one short sentence."


def test_a_conversation_by_keyboard_equals_the_library_s(visit, smol_artifact):
    tab = visit()
    keys = tab.page.keyboard
    expect(tab.message).to_be_focused()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter", "Tab", "Tab"):
        keys.press(key)
    keys.insert_text(SYSTEM)
    for key in ("Tab", "0", "Tab", "Tab"):
        keys.press(key)

    model = nibblelm.load(smol_artifact, threads=1)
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
    tab.message.clear()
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
    tab.begin_dictation()
    tab.button("New chat").click()  # with no reply yet, there is nothing new to set aside
    expect(tab.message).to_have_value("Go on")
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
        pytest.param(BLOCK, "storage is full or blocked", marks=pytest.mark.slow),
        (FILL, "storage is full or blocked"),
        pytest.param(STORE('{"turns": ['), "chat was damaged", marks=pytest.mark.slow),
        (STORE(BAD_TURN), "chat was damaged"),
    ],
    ids=["blocked", "full", "not JSON", "not a chat"],
)
def test_trouble_with_storage_is_told_and_stops_nothing(visit, prepare, notice):
    tab = visit(prepare=prepare)
    expect(tab.page.get_by_text(notice)).to_be_visible()
    tab.ask("Hi", "Hello")
    expect(tab.answer).to_have_text("Hello")
