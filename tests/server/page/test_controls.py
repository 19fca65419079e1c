"""The chat page under a mouse, a finger and an input method."""

import pytest
from playwright.sync_api import expect

from tests.server.page.driving import COMPLETIONS, LAN_NAME, PHONE, said

pytestmark = pytest.mark.real_model

MARKUP = '<img src="x" onerror="alert(1)"><b>&amp;</b></p><script>alert(2)</script>'
CODE = "all:\n\techo '<b>*hi*</b>'"
PAGEFUL = "A line.\n\n" * 40


def test_a_double_click_is_one_action(visit):
    tab = visit()
    tab.page.route(COMPLETIONS, lambda route: None)  # no reply comes, so Stop gives the text back
    tab.message.fill("Hi")
    box = tab.button("Send").bounding_box()
    spot = box["x"] + 9, box["y"] + 9

    def two_taps():
        """As a browser reports them that does not count clicks."""
        for _ in range(2):
            tab.page.mouse.click(*spot)

    def slow_double_click():
        tab.page.mouse.click(*spot)
        expect(tab.page.locator("#send")).to_be_enabled()
        tab.page.mouse.down(click_count=2)
        tab.page.mouse.up(click_count=2)

    for click_twice in (two_taps, slow_double_click):
        for then_shown, text in (("Stop", ""), ("Send", "Hi")):
            click_twice()
            expect(tab.button(then_shown)).to_be_enabled()
            expect(tab.message).to_have_value(text)
    assert len(tab.sent) == 2


def test_a_small_scroll_up_stays_and_the_end_follows_again(visit):
    tab = visit()
    main = tab.page.locator("main")
    below = "box => box.scrollHeight - box.clientHeight - box.scrollTop"
    tab.begin_dictation()
    tab.dictate(PAGEFUL + "one", mark="one")
    assert main.evaluate(below) <= 1

    main.hover()
    top = main.evaluate("box => box.scrollTop") - 5
    tab.page.mouse.wheel(0, -5)
    tab.page.wait_for_function("top => scroller.scrollTop == top", arg=top)
    tab.dictate(" two", mark="two")
    tab.dictate(PAGEFUL + "three", mark="three")
    assert main.evaluate("box => box.scrollTop") == top

    tab.page.mouse.wheel(0, 9999)
    tab.page.wait_for_function(f"() => ({below})(scroller) <= 1")
    tab.dictate(PAGEFUL + "four", mark="four")
    assert main.evaluate(below) <= 1


@pytest.mark.slow
def test_a_selection_survives_a_growing_reply(visit):
    tab = visit()
    tab.begin_dictation()
    tab.dictate("Cheese is **go", mark="**go")
    tab.answer.dblclick(position={"x": 9, "y": 9})
    tab.dictate("od** food.\n\n- Brie", mark="Brie")
    assert tab.page.evaluate("getSelection().toString()").strip() == "Cheese"
    expect(tab.answer.locator("strong")).to_have_text("good")


@pytest.mark.parametrize("host", [pytest.param("127.0.0.1", marks=pytest.mark.slow), LAN_NAME])
def test_code_and_replies_are_copied(visit, host):
    tab = visit(host=host)
    assert tab.page.evaluate("'clipboard' in navigator") == (host != LAN_NAME)
    reply = f"On {host}:\n```make\n{CODE}\n```"
    tab.ask("Hi", reply)
    for name, text in (("Copy code", CODE), ("Copy reply", reply)):
        tab.button(name).click()
        expect(tab.button(name)).to_have_text("Copied")
        expect(tab.button(name)).to_be_focused()
        tab.message.clear()
        tab.message.press("ControlOrMeta+V")
        expect(tab.message).to_have_value(text)


def test_enter_that_confirms_a_composition_sends_nothing(visit):
    tab = visit()
    expect(tab.message).to_be_focused()
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send(
        "Input.imeSetComposition", {"text": "ねこ", "selectionStart": 2, "selectionEnd": 2}
    )
    enter = {"type": "rawKeyDown", "key": "Enter"}
    devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 13})
    devtools.send("Input.insertText", {"text": "猫"})
    devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})  # as in Safari
    expect(tab.message).to_have_value("猫")
    expect(tab.turns).to_have_count(0)


def test_on_a_phone_enter_starts_a_line_and_everything_fits(visit):
    tab = visit(**PHONE)
    text = MARKUP + "w" * 200
    wide = f"```\n{text}\n```\n|{'column|' * 20}\n|{'-|' * 20}\n\n{'- ' * 8}deep `{text}`"
    tab.ask("Hi", wide)
    tab.ask(text, {"reasoning_content": text}, text[:9], text[9:])
    assert "temperature" not in tab.sent[-1]
    parts = tab.turns.last.locator(".question, .reasoning, .answer")
    assert parts.all_text_contents() == [text] * 3
    expect(tab.page.locator("article :is(img, b, script)")).to_have_count(0)

    tab.button("Settings").tap()
    for control in tab.page.locator(":is(button, textarea, input):not(.copy):visible").all():
        expect(control).to_be_in_viewport(ratio=1)
    for box in ("html", "main"):
        assert tab.page.locator(box).evaluate("box => box.scrollWidth") == 320

    tab.button("New chat").tap()
    tab.change_requests(max_tokens=1)
    tab.message.press_sequentially("a\nb")
    tab.button("Send").tap()
    expect(tab.rate).to_contain_text("1 token")
    assert tab.sent[-1]["messages"] == said("a\nb")
