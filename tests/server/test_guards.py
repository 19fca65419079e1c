import json
import socket
from contextlib import closing

import openai
import pytest

from benchmarks.server import CHAT, serving
from nibblelm.cli import build_parser, main

KEY = {"Authorization": "Bearer sesame"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(tiny_artifact):
    flags = "--threads 1 --api-key sesame --max-queue 1 --max-body-size 1"
    sites = "--allow-origin HTTPS://friend.test:443/ --allow-host Proxy.test"
    with serving(tiny_artifact, *flags.split(), *sites.split()) as server:
        yield server


def test_it_listens_on_loopback_by_default():
    assert build_parser().parse_args(["serve", "m.pte"]).host == "127.0.0.1"


def test_the_key_guards_the_api_but_not_health_or_the_page(guarded, connect):
    with connect(guarded, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()
    for headers in ({}, {"Authorization": "sesame"}, {"Authorization": "Bearer s\xe9same"}):
        assert guarded.call(CHAT, HELLO, headers)[0] == 401
    assert guarded.call("/v1/models/any")[0] == guarded.call("/metrics")[0] == 401
    assert guarded.call("/v1/responses", {"input": "Hi"})[0] == 401
    assert guarded.call(CHAT, HELLO, KEY)[0] == guarded.call("/health")[0] == 200
    with closing(guarded.send("/")) as connection:
        page = connection.getresponse()
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


@pytest.mark.parametrize("path", ["/../app.py", "/..%2Fapp.py", "/%2e%2e", "/%00", "/docs"])
def test_only_the_pages_files_are_served(guarded, path):
    assert guarded.call(path)[0] == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.test", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Origin": "http://localhost:2", "Host": "localhost:2"}, 200),
        ({"Origin": "http://rebound.test:2", "Host": "rebound.test:2"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "[::1]:2"}, 200),
    ],
    ids=str,
)
def test_another_sites_page_cannot_call(tiny_server, headers, status):
    assert tiny_server.call(CHAT, HELLO, headers)[0] == status


def test_an_allowed_site_can(guarded):
    origin = {"Origin": "https://friend.test"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for method, headers, status in [
        ("OPTIONS", asking, 200),
        ("POST", KEY, 200),
        ("POST", {}, 401),
    ]:
        with closing(guarded.send(CHAT, HELLO, origin | headers, method)) as connection:
            response = connection.getresponse()
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == origin["Origin"]
    assert guarded.call(CHAT, HELLO, KEY | {"Origin": "https://other.test"})[0] == 403
    assert guarded.call(CHAT, HELLO, KEY | {"Host": "proxy.test"})[0] == 200


def test_a_large_body_is_refused_before_it_has_all_come(guarded):
    chunk = b"%x\r\n%s\r\n" % (1_000_001, b" " * 1_000_001)
    for body, size in [
        (b"", {"Content-Length": "1000001"}),
        (chunk, {"Transfer-Encoding": "chunked"}),
    ]:
        status, answer = guarded.call(CHAT, body, KEY | size)
        assert (status, json.loads(answer)["error"]["code"]) == (413, "body_too_large")


def test_a_full_queue_is_a_429(guarded, connect):
    endless = HELLO | {"max_tokens": None, "ignore_eos": True, "n": 128, "stream": True}
    with closing(guarded.send(CHAT, endless, KEY)) as first, connect(guarded, "sesame") as client:
        assert first.getresponse().status == 200
        with pytest.raises(openai.RateLimitError) as refusal:
            client.chat.completions.create(model="any", **HELLO)
        assert refusal.value.response.headers["Retry-After"] == "1"
    guarded.wait_for_sequences(0)
    assert guarded.call(CHAT, HELLO, KEY)[0] == 200


@pytest.mark.parametrize(
    "flag", ["--api-key=", "--port=65536", "--allow-origin=a.test", "--allow-host=a.test:1"]
)
def test_wrong_usage(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["server", "m.pte", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("given_by", ["flag", "variable"])
def test_a_key_conflicts_with_no_key(given_by, monkeypatch, capsys):
    flags = ["--api-key=sesame"] if given_by == "flag" else []
    monkeypatch.setenv("NIBBLELM_API_KEY", "sesame")
    with pytest.raises(SystemExit, match="2"):
        main(["server", "m.pte", "--no-api-key", *flags])
    assert "--no-api-key" in capsys.readouterr().err.splitlines()[-1]


def test_off_loopback_a_key_is_made_and_printed(tiny_artifact, monkeypatch, capsys):
    keys = []
    monkeypatch.delenv("NIBBLELM_API_KEY", raising=False)
    monkeypatch.setattr("nibblelm.cli.server_log.start_logging", lambda level: None)
    monkeypatch.setattr("nibblelm.server.serve.is_local", lambda listener: False)
    monkeypatch.setattr(
        "nibblelm.server.serve.serve",
        lambda _, __, settings, on_ready: keys.append(settings.api_key),
    )
    for flags in ([], [], ["--no-api-key"], ["--api-key=sesame"]):
        assert main(["server", str(tiny_artifact), "--port=0", "--threads=1", *flags]) == 0
    printed = [line.split()[-1] for line in capsys.readouterr().err.splitlines()]
    assert keys == [*printed, None, "sesame"]
    assert keys[0] != keys[1] and len(keys[0]) > 40


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["server", "m.pte", "--port", str(port)]) == 1
    assert f"port {port}" in capsys.readouterr().err


def test_a_bad_template_or_constraint_stops_the_start(tiny_artifact, tmp_path, capsys):
    (tmp_path / "bad.jinja").write_text("{% if")
    for flag, cause in [(f"--chat-template={tmp_path}/bad.jinja", "Jinja"), ("--regex=(", "regex")]:
        assert main(["server", str(tiny_artifact), "--port=0", "--threads=1", flag]) == 1
        assert cause in capsys.readouterr().err
