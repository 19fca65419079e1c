"""Clients that stall, on a server in this process whose patience is short."""

import json
import select
import threading
import time
from contextlib import ExitStack, closing

import pytest

import nibblelm
from benchmarks.server import CHAT, RESPONSES, Server, fate_of, head, question
from nibblelm.runtime.model import responder_of
from nibblelm.server import connections, serve
from nibblelm.server.settings import Settings

HELLO = {"messages": question("bees"), "max_tokens": 1}
WORDY = HELLO | {
    "n": 16,
    "max_tokens": 32,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
}


def whole(body):
    data = json.dumps(body).encode()
    return head(len(data)) + data


@pytest.fixture(scope="module")
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1)


@pytest.fixture
def start(model, monkeypatch):
    """Gives the server, and a function that acts as SIGTERM and says whether it ended."""
    handlers, ready = {}, threading.Event()
    monkeypatch.setattr(serve.signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(connections, "_TICK_SECONDS", 0.05)

    def start(patience=0.5, **settings):
        monkeypatch.setattr(connections, "PATIENCE_SECONDS", patience)
        listener = stack.enter_context(serve.listen("127.0.0.1", 0))
        server = Server(None, listener.getsockname()[1])
        arguments = model, listener, Settings(**settings), ready.set
        thread = threading.Thread(target=serve.serve, args=arguments)
        thread.start()
        ready.wait(30)

        def stop():
            handlers[serve.signal.SIGTERM](serve.signal.SIGTERM, None)
            thread.join(30)
            return not thread.is_alive()

        stack.callback(stop)
        return server, stop

    with ExitStack() as stack:
        yield start


@pytest.mark.real_model
@pytest.mark.parametrize("sent", [b"", head(99)[:30], head(99) + b"{"], ids=["no", "head", "body"])
def test_a_silent_client_is_dropped(start, sent):
    with start()[0].stall(sent) as client:
        assert client.recv(1) == b""


@pytest.mark.real_model
@pytest.mark.parametrize(
    "sent",
    [head(9999), whole(WORDY), whole(WORDY | {"stream": True})],
    ids=["sender", "reader", "stream"],
)
def test_dripping_bytes_does_not_keep_a_stalled_client(start, sent):
    server, _ = start()
    assert fate_of(server.stall(sent)) == "dropped"
    server.wait_for_sequences(0)


def test_a_slow_but_steady_sender_is_kept(start):
    data = whole(HELLO | {"metadata": "a" * 200_000})
    with start()[0].stall(b"") as client:
        for at in range(0, len(data), 10_000):
            client.sendall(data[at : at + 10_000])
            time.sleep(0.05)
        assert client.recv(12) == b"HTTP/1.1 200"


def test_waiting_for_the_model_is_no_stall(start, model):
    with responder_of(model).engine.watch(lambda spans: time.sleep(1)):
        assert start()[0].call(CHAT, HELLO)[0] == 200


def test_stalled_clients_do_not_keep_the_server_from_stopping(start):
    server, stop = start(patience=1)
    with server.stall(head(99)), server.stall(whole(WORDY | {"stream": True})) as reader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        assert stop()


def test_unfinished_uploads_keep_out_only_other_large_ones(start):
    server, _ = start(patience=60, max_queue=1, max_body_bytes=100_000)
    large = HELLO | {"metadata": "a" * 70_000}
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(server.stall(head(100_000)))
        assert server.call(CHAT, HELLO)[0] == 200
        status, answer = server.call(CHAT, large)
        assert (status, json.loads(answer)["error"]["code"]) == (429, "uploads_full")
    server.wait_for_sequences(0)
    assert server.call(CHAT, large)[0] == 200


def test_the_longest_idle_connection_makes_room_for_a_new_one(start, monkeypatch):
    monkeypatch.setattr(serve, "_SPARE_CONNECTIONS", 3)
    server, _ = start(patience=60, max_queue=1)
    with ExitStack() as stack:
        idle = [stack.enter_context(server.stall(b"")) for _ in range(4)]
        assert server.call(CHAT, HELLO)[0] == 200
        assert select.select(idle, [], [], 30)[0] == idle[:1]


def test_health_follows_the_model(start, model, monkeypatch):
    def changed(step):
        raise nibblelm.NibbleError("The file changed on disk.")

    server, _ = start()
    with monkeypatch.context() as patch:
        patch.setattr(responder_of(model).engine.parts.program, "step", changed)
        status, answer = server.call(CHAT, HELLO)
        assert (status, json.loads(answer)["error"]["message"]) == (
            500,
            "The file changed on disk.",
        )
        with closing(server.send(CHAT, HELLO | {"stream": True})) as sent:
            assert b"changed on disk" in sent.getresponse().read()
        events = server.call(RESPONSES, {"input": "Hi", "stream": True})[1]
        last = json.loads(events.rpartition(b"data: ")[2])
        assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
        assert server.call("/health")[0] == 503
        assert b"nibblelm_failing 1.0" in server.call("/metrics")[1]
    assert server.health()["status"] == "ok"
