"""The chat page in headless Chromium, against a server process with the real model."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect, sync_playwright

import nibblelm

pytestmark = pytest.mark.real_model

KEY = "open-sesame"
COMPLETIONS = "**/v1/chat/completions"
LONG = "Write a very long story about a mouse, in ten chapters."
MARKUP = '<img src="x" onerror="alert(1)"><b>&amp;</b></p><script>alert(2)</script>'
PATIENCE = 60_000  # milliseconds
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def url(smol_artifact):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    flags = ["--port", str(address[1]), "--api-key", KEY, "--threads", "1", "--context", "1024"]
    command = [sys.executable, "-m", "nibblelm", "server", smol_artifact, *flags]
    with subprocess.Popen(command) as server:
        try:
            while not is_listening(address):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{address[1]}/"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        # With none on the PATH it is Playwright's own, which `make browser` installs.
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[*NO_NETWORK, "--disable-gpu", "--disable-quic", "--no-first-run"],
        )


@pytest.fixture
def visit(browser, url):
    """Opens the page. No test may see a script fail, the policy object, or another origin asked."""
    requests, faults = [], []

    def visit(key=KEY, **device):
        page = browser.new_page(**device)
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(url)
        give_key(page, key)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not faults
    assert all(request.startswith(url) for request in requests)


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def give_key(page, key):
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def send(page, text):
    """Returns the body of the request that the page makes."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(COMPLETIONS) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def last_answer(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".answer").last.text_content()


def reply_with(page, *deltas, end="data: [DONE]\n\n"):
    """For the replies that no model can be relied on to give."""
    events = (json.dumps({"choices": [{"delta": delta}]}) for delta in deltas)
    body = "".join(f"data: {event}\n\n" for event in events) + end
    page.route(COMPLETIONS, lambda route: route.fulfill(body=body), times=1)


def test_a_conversation_by_keyboard_equals_the_library_s(visit, smol_artifact):
    page = visit()
    keys = page.keyboard
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter", "Tab", "Tab"):
        keys.press(key)
    keys.insert_text("Answer in one short sentence.")
    for key in ("Tab", "0", "Tab", "Tab"):
        keys.press(key)

    model = nibblelm.load(smol_artifact, threads=1)
    messages = [{"role": "system", "content": "Answer in one short sentence."}]
    for country in ("France", "Italy"):
        keys.insert_text("What is the capital of")
        keys.press("Shift+Enter")
        keys.insert_text(f"{country}?")
        with page.expect_request(COMPLETIONS) as sent:
            keys.press("Enter")
        messages.append({"role": "user", "content": f"What is the capital of\n{country}?"})
        body = sent.value.post_data_json
        assert (body["messages"], body["temperature"]) == (messages, 0)
        done = model.generate(messages, temperature=0)
        assert last_answer(page) == done.text
        rate = page.locator(".rate").last.text_content()
        assert re.fullmatch(rf"{len(done.token_ids)} tokens( · \d+\.\d tokens/s)?", rate)
        messages.append({"role": "assistant", "content": done.text})


def test_a_reply_streams_until_it_is_stopped_and_is_kept(visit):
    def forbid_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"logit_bias": {"2": -100}})

    page = visit()
    page.route(COMPLETIONS, forbid_ending)
    send(page, LONG)
    expect(page.locator(".rate")).to_contain_text("tokens/s")
    with page.expect_event("requestfailed"):  # the connection is dropped, so the server stops too
        page.keyboard.press("Escape")
    partial = last_answer(page)
    expect(page.locator(".rate")).to_have_text(
        re.compile(r"^\d+ tokens · [\d.]+ tokens/s · stopped$")
    )
    assert send(page, LONG)["messages"][1] == {"role": "assistant", "content": partial}

    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert len(send(page, LONG)["messages"]) == 1
    expect(page.locator(".rate")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".rate")).to_contain_text("stopped")


def test_markup_stays_text_and_fits_a_phone(visit):
    page = visit(viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True)
    text = MARKUP + "w" * 200
    reply_with(page, {"reasoning_content": text}, {"content": text[:9]}, {"content": text[9:]})
    assert "temperature" not in send(page, text)
    assert last_answer(page) == text
    assert page.locator(".question, .reasoning").all_text_contents() == [text, text]
    assert page.locator("article p *").count() == 0

    page.get_by_role("button", name="Settings").tap()
    for control in page.locator("button:visible, textarea:visible, input:visible").all():
        expect(control).to_be_in_viewport(ratio=1)
    for box in ("html", "main"):
        assert page.locator(box).evaluate("box => box.scrollWidth") == 320


def test_errors_are_told_in_words_and_lose_no_message(visit):
    page = visit(key="wrong")
    expect(page.get_by_role("dialog")).to_contain_text("That key was refused")
    give_key(page, KEY)
    alert, message = page.get_by_role("alert"), page.get_by_label("Message")

    send(page, "mouse " * 1100)
    expect(alert).to_contain_text(re.compile("1,?024"))
    expect(message).to_have_value("mouse " * 1100)
    expect(page.locator("article")).to_have_count(0)

    page.route(COMPLETIONS, lambda route: route.abort(), times=1)
    send(page, "Hello")
    expect(alert).to_contain_text("cannot be reached")

    reply_with(page, {"content": "Half"}, end="")
    assert len(send(page, "Hello")["messages"]) == 1
    expect(alert).to_contain_text("connection was lost")
    assert last_answer(page) == "Half"
