"""What an operator needs: the log, the metrics, a system prompt and the file's hash."""

import hashlib
import json
import logging
import re
import shutil
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import nibblelm
from benchmarks.server import CHAT, RESPONSES, TEXT, serving
from nibblelm.cli.server_log import Log

SECRET = "swordfish"
HELLO = [{"role": "user", "content": SECRET}]
ASKED = {"messages": HELLO, "max_tokens": 3, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def logged(tiny_artifact, tmp_path_factory):
    """Each test reads the lines that it causes. Its file is replaced once it has started."""
    folder = tmp_path_factory.mktemp("service")
    served = shutil.copy(tiny_artifact, folder / "model.pte")
    (folder / "system.txt").write_bytes(b"\xef\xbb\xbfBe brief.\r\n")
    flags = ["--threads=1", "--log-level=debug", "--system-file", folder / "system.txt"]
    with serving(served, *flags) as server:
        (folder / "new.pte").write_bytes(b"another")
        (folder / "new.pte").replace(served)
        yield server


def call(server, *request, **named):
    """The answer's body, and its line of the log from the level on."""
    body = server.call(*request, **named)[1]
    return body, server.process.stderr.readline().rstrip("\n").partition(" ")[2]


def metrics(server):
    families = text_string_to_metric_families(call(server, "/metrics")[0].decode())
    samples = (sample for family in families for sample in family.samples)
    return {(it.name, *it.labels.values()): it.value for it in samples}


def test_a_request_gets_one_line_with_its_counts(logged):
    body, line = call(logged, CHAT, ASKED | {"user": "first"})
    read = json.loads(body)["usage"]["prompt_tokens"]
    assert re.sub(r"=\d+\.\d+", "=T", line) == (
        f"INFO 127.0.0.1 POST {CHAT} 200 seconds=T first_token_seconds=T "
        f"prompt_tokens={read} cached_tokens=0 completion_tokens=3"
    )
    assert call(logged, "/health")[1].startswith("DEBUG 127.0.0.1 GET /health 200")


@pytest.mark.parametrize(
    ("request_", "ending"),
    [
        ((CHAT, ASKED | {SECRET: 1}), f"POST {CHAT} 400 error=unsupported_parameter"),
        ((CHAT, ASKED | {"messages": [{"role": SECRET}]}), f"POST {CHAT} 400 field=messages"),
        ((CHAT, ASKED | {"logit_bias": {SECRET: 1}}), f"POST {CHAT} 400 field=logit_bias"),
        ((TEXT, SECRET.encode()), f"POST {TEXT} 400 error=invalid_json"),
        ((f"/{SECRET}%1B%5B2J%0A?q={SECRET}",), "GET /{name} 404"),
        ((f"/a/{SECRET}", None, {"X-Forwarded-For": SECRET}), "GET other 404"),
        (
            (f"/v1/models/{SECRET}",),
            "GET /v1/models/{name:path} 404 error=model_not_found field=model",
        ),
        (("/health", None, {"Host": SECRET}), "GET /health 403 error=host_not_allowed"),
        (("/health", None, {"Origin": SECRET}), "GET /health 403 error=origin_not_allowed"),
        (("/health", None, {}, SECRET), "OTHER /health 405"),
    ],
)
def test_a_refusal_is_logged_in_the_servers_own_words(logged, request_, ending):
    line = call(logged, *request_)[1]
    assert re.sub(r" seconds=\S+", "", line) == f"WARNING 127.0.0.1 {ending}"
    assert SECRET not in str(metrics(logged))


def test_a_client_that_leaves_is_logged_as_such(logged):
    endless = ASKED | {"max_tokens": None, "n": 128, "stream": True}
    with closing(logged.send(CHAT, endless)) as sent:
        assert sent.getresponse().status == 200
    assert f"POST {CHAT} 499 " in logged.process.stderr.readline()


def test_an_offer_of_http2_is_declined_without_a_warning(logged):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    data = json.dumps(ASKED).encode()
    for body in (data, iter([data[:9], data[9:]])):
        assert f"POST {CHAT} 200 " in call(logged, CHAT, body, offer)[1]


def test_the_metrics_add_up_what_answers_report(logged):
    before = metrics(logged)
    chat = json.loads(call(logged, CHAT, ASKED | {"n": 2})[0])["usage"]
    call(logged, RESPONSES, {"input": HELLO, "max_tokens": 2, "ignore_eos": True, "stream": True})
    call(logged, CHAT, {})
    added = {name: value - before.get(name, 0) for name, value in metrics(logged).items()}
    assert added["nibblelm_prompt_tokens_total",] == 2 * chat["prompt_tokens"]
    assert added["nibblelm_completion_tokens_total",] == 8
    assert added["nibblelm_request_seconds_count",] == 2
    assert added["nibblelm_first_token_seconds_count",] == 2
    for route, status in [(CHAT, "200"), (RESPONSES, "200"), (CHAT, "400")]:
        assert added["nibblelm_requests_total", route, status] == 1


def test_the_card_has_the_hash_of_the_file_that_is_served(logged, tiny_artifact):
    (card,) = json.loads(call(logged, "/v1/models")[0])["data"]
    assert card["sha256"] == hashlib.sha256(tiny_artifact.read_bytes()).hexdigest()


def test_the_system_prompt_is_for_chats_that_bring_none(logged, tiny_artifact):
    model = nibblelm.load(tiny_artifact, threads=1)
    own = [{"role": "system", "content": "Be wordy, please."}, *HELLO]
    for sent, seen in [(HELLO, [{"role": "system", "content": "Be brief."}, *HELLO]), (own, own)]:
        answer = json.loads(call(logged, CHAT, ASKED | {"messages": sent})[0])
        assert answer["usage"]["prompt_tokens"] == len(model.prompt_ids(seen))
    raw = json.loads(call(logged, TEXT, {"prompt": [1, 2, 3]})[0])
    assert raw["usage"]["prompt_tokens"] == 3


@pytest.mark.slow
def test_a_log_that_nothing_reads_does_not_stop_the_server(tiny_artifact):
    with serving(tiny_artifact, "--threads=1", "--log-level=warning") as server:
        for _ in range(1000):  # a pipe holds 64 kB
            assert server.call("/v1/models/other")[0] == 404
        assert server.call(CHAT, ASKED)[0] == 200
        server.process.terminate()
        log = server.process.stderr.read()
    assert 0 < log.count(" 404 ") < 1000 and CHAT not in log


def test_a_traceback_has_neither_its_message_nor_escapes(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with pytest.raises(KeyError) as failure:
        {}[SECRET]
    raised = (failure.type, failure.value, failure.tb)
    Log().handle(logging.makeLogRecord({"msg": "\x1b]0;title\x07", "exc_info": raised}))
    log = capsys.readouterr().err
    assert "\\x1b]0;title\\x07\n" in log and log.endswith("KeyError\n")
    assert __file__ in log and SECRET not in log
