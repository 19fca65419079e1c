"""A server that can be killed, and a tab with the chat page in it."""

import json
import socket
import subprocess
import sys
import time

from playwright.sync_api import expect

KEY = "open-sesame"
LAN_NAME = "device.test"  # the browser takes it for 127.0.0.1, but not for a secure origin
COMPLETIONS = "**/v1/chat/completions"
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}

# Playwright can only fulfil a request all at once.
DICTATION = """() => {
  const fetch = window.fetch;
  window.say = null;
  window.fetch = async (path, { method, signal, ...options }) => {
    if (method !== "POST") return fetch(path, { signal, ...options });
    window.fetch = fetch;
    return new Response(new ReadableStream({ start(stream) {
      window.say = (text) => stream.enqueue(new TextEncoder().encode(text));
      signal.onabort = () => stream.error(signal.reason);
    } }));
  };
}"""
DONE = "data: [DONE]\n\n"


class Server:
    def __init__(self, artifact, context):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._command = [
            *(sys.executable, "-m", "nibblelm", "server", artifact, "--port", str(self.port)),
            *("--api-key", KEY, "--allow-host", LAN_NAME, "--threads", "1"),
            *("--context", str(context), "--temperature", "0"),
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)
        while not self._is_listening():
            assert self._process.poll() is None
            time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


class Tab:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message")
        self.alert = page.get_by_role("alert")
        self.turns = page.locator("article")
        self.answer = page.locator(".answer").last
        self.rate = page.locator(".rate").last
        self.sent = []  # the body of each request for a reply
        page.on("request", lambda it: it.method == "POST" and self.sent.append(it.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def give_key(self, key=KEY):
        expect(self.page.get_by_label("API key", exact=True)).to_be_focused()
        self.page.keyboard.insert_text(key)
        self.page.keyboard.press("Enter")

    def reload(self):
        self.page.reload()
        self.give_key()

    def send(self, text):
        self.message.fill(text)
        self.message.press("Control+Enter")

    def wait_for_reply(self):
        self.page.wait_for_function("() => !document.getElementById('send').hidden")

    def ask(self, text, *deltas, end=DONE):
        """Returns the messages that were sent. `deltas` take the place of the model's reply."""
        if deltas:
            body = "".join(map(event, deltas)) + end
            self.page.route(COMPLETIONS, lambda route: route.fulfill(body=body), times=1)
        self.send(text)
        self.wait_for_reply()
        return self.sent[-1]["messages"]

    def change_requests(self, **fields):
        def change(route):
            route.continue_(post_data=route.request.post_data_json | fields)

        self.page.route(COMPLETIONS, change)

    def forbid_ending(self):
        self.change_requests(logit_bias={"2": -100})

    def begin_dictation(self):
        """Sends a message whose reply the test writes, with `dictate`."""
        self.page.evaluate(DICTATION)
        self.send("Go on")
        self.page.wait_for_function("() => window.say")

    def dictate(self, text, mark):
        """Adds to the reply, and waits until the word `mark`, which it holds, is shown."""
        self.page.evaluate("event => say(event)", event(text))
        expect(self.answer).to_contain_text(mark)


def event(delta):
    delta = {"content": delta} if isinstance(delta, str) else delta
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"


def said(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": it} for at, it in enumerate(contents)]
