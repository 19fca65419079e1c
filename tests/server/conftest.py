"""Real server processes, shared between tests, and the official client."""

from pathlib import Path

import pytest

import nibblelm
from benchmarks.server import serving


@pytest.fixture(scope="session")
def tools_template():
    return Path(__file__).with_name("tools.jinja")


@pytest.fixture(scope="session")
def tiny_server(tiny_artifact, tools_template):
    with serving(tiny_artifact, "--threads", 1, "--chat-template", tools_template) as server:
        yield server


@pytest.fixture(scope="session")
def twin(tiny_artifact, tools_template):
    """What `tiny_server` serves, through the Python API."""
    return nibblelm.load(tiny_artifact, threads=1, chat_template=tools_template.read_text())


@pytest.fixture(scope="session")
def connect():
    from openai import OpenAI

    def connect(server, api_key="unused"):
        return OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=api_key, max_retries=0)

    return connect


@pytest.fixture(scope="session")
def client(connect, tiny_server):
    with connect(tiny_server) as client:
        yield client


@pytest.fixture
def chat(client):
    def chat(content="Hello", **fields):
        defaults = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "seed": 1}
        return client.chat.completions.create(model="any", **defaults | fields)

    return chat
