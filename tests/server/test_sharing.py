"""Many clients and one engine: they join, leave and fail without harming each other."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import nibblelm
from benchmarks.server import CHAT, DEMANDING_CLIENTS, TEXT, TOPICS, question, serving, soak
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.model import responder_of
from nibblelm.server.driver import Driver
from nibblelm.server.errors import ApiError
from nibblelm.text.tokenizer import open_tokenizer
from tests.runtime.fakes import FakeProgram

ENDLESS = {"messages": question("bees"), "ignore_eos": True, "n": 128}


def streamed(client, topic, **fields):
    chunks = client.chat.completions.create(
        model="any", messages=question(topic), stream=True, seed=3, **fields
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_concurrent_replies_equal_their_solo_runs(client, twin):
    with ThreadPoolExecutor(len(TOPICS)) as pool:
        texts = list(pool.map(lambda topic: streamed(client, topic, max_tokens=60), TOPICS))
    assert texts == [twin.generate(question(it), max_new_tokens=60, seed=3).text for it in TOPICS]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequences(tiny_server, stream):
    # Left to run, these would take far longer than the wait allows.
    clients = [tiny_server.send(CHAT, ENDLESS | {"stream": stream}) for _ in range(4)]
    tiny_server.wait_for_sequences(4 * 128)
    for connection in clients:
        connection.close()
    tiny_server.wait_for_sequences(0)


@pytest.mark.real_model
def test_sigterm_lets_a_running_reply_finish(tiny_artifact):
    body = ENDLESS | {"n": 2, "max_tokens": 1500}
    with serving(tiny_artifact, "--threads", 1) as server, closing(server.send(CHAT, body)) as sent:
        server.wait_for_sequences(2)
        server.process.terminate()
        assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 3000
        server.process.wait(60)


@pytest.mark.real_model
def test_a_second_interrupt_cuts_replies_off_without_a_traceback(tiny_artifact):
    with (
        serving(tiny_artifact, "--threads", 1) as server,
        closing(server.send(CHAT, ENDLESS)) as it,
    ):
        server.wait_for_sequences(128)
        for _ in range(2):
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.3)  # or the two could merge
        with pytest.raises(ConnectionError):
            it.getresponse()
        server.process.wait(60)


@pytest.fixture
def faked(tiny_artifact):
    """Makes a model whose cache holds one long sequence, and its program."""
    artifact = Artifact.open(tiny_artifact)
    tokenizer = open_tokenizer(artifact.manifest.text.tokenizer, artifact.read("tokenizer"))

    def make(logits=lambda tokens: np.arange(384)):
        program = FakeProgram(logits=logits)
        return nibblelm.Model(artifact.manifest, program, tokenizer, 1, context=64), program

    return make


async def finish(job):
    return [update async for updates in job for update in updates][-1].completion


@pytest.mark.parametrize("leaves_after", [1, 7], ids=["prefill", "decode"])
def test_no_step_runs_for_a_client_that_has_left(faked, leaves_after):
    model, program = faked()
    reached, left = threading.Event(), threading.Event()

    def pause(spans):
        if len(program.steps) == leaves_after:
            reached.set()
            left.wait(60)

    async def scenario(driver):
        running, queued = (responder_of(model).make_reply([token] * 40, {}) for token in (5, 6))
        with driver.running([running, queued]) as job:
            await asyncio.to_thread(reached.wait, 60)
        left.set()
        await finish(job)

    with responder_of(model).engine.watch(pause), Driver(model) as driver:
        asyncio.run(scenario(driver))
    assert (len(program.steps), driver.sequences) == (leaves_after, 0)


@pytest.mark.parametrize("fault", [lambda: np.full(384, np.nan), lambda: 1 / 0], ids=["nan", "bug"])
def test_the_driver_outlives_a_failure(faked, fault):
    model, _ = faked(lambda tokens: fault() if tokens[0] == 13 else np.arange(384))

    async def answer(driver, token):
        with driver.running(
            [responder_of(model).make_reply([token], {"max_new_tokens": 3})]
        ) as job:
            return await finish(job)

    with Driver(model) as driver:
        with pytest.raises(ApiError) as failure:
            asyncio.run(answer(driver, 13))
        assert failure.value.status == 500
        assert len(asyncio.run(answer(driver, 5)).token_ids) == 3


@pytest.mark.parametrize(
    ("field", "value"),
    [("user", "ada"), ("prompt_cache_key", "k"), ("cache_salt", "s"), ("safety_identifier", "i")],
)
def test_prefixes_are_reused_in_whole_pages_and_within_a_scope(tiny_server, field, value):
    def cached(prompt, **scope):
        answer = tiny_server.call(TEXT, {"prompt": prompt, "max_tokens": 1, **scope})[1]
        return json.loads(answer)["usage"]["prompt_tokens_details"]["cached_tokens"]

    secret = [len(field), *range(100, 170)]
    cached(secret, **{field: value})
    guesses = [[*secret[:known], 9, 9] for known in (31, 32, 63, 70)]
    assert [cached(guess, **{field: value}) for guess in guesses] == [0, 32, 32, 64]
    assert (cached(secret, **{field: value * 2}), cached(secret)) == (0, 0)


def test_a_request_is_answered_beside_one_that_fills_the_cache(tiny_server):
    with closing(tiny_server.send(CHAT, ENDLESS)):
        tiny_server.wait_for_sequences(128)
        assert tiny_server.call(TEXT, {"prompt": [5] * 500, "max_tokens": 2})[0] == 200
        assert tiny_server.health()["sequences"] == 128
    tiny_server.wait_for_sequences(0)


def test_a_job_that_is_not_read_is_ended(faked, monkeypatch):
    monkeypatch.setattr("nibblelm.server.driver.MAX_UNREAD_UPDATES", 5)
    model, program = faked()

    async def neglect(driver):
        reply = responder_of(model).make_reply([5], {"ignore_eos": True})
        with driver.running([reply]) as job:
            while job.unfinished:
                await asyncio.sleep(0.01)
            await finish(job)

    with Driver(model) as driver, pytest.raises(ApiError, match="5 tokens behind"):
        asyncio.run(neglect(driver))
    assert len(program.steps) == 7


@pytest.mark.real_model
def test_the_real_model(smol_artifact, connect):
    model = nibblelm.load(smol_artifact, threads=1)
    options = {**model.manifest.text.sampling, "max_new_tokens": 16, "seed": 3}
    with serving(smol_artifact, "--threads", 1) as server, connect(server) as client:
        with ThreadPoolExecutor(len(TOPICS)) as pool:
            texts = list(pool.map(lambda topic: streamed(client, topic, max_tokens=16), TOPICS))
        assert texts == [model.generate(question(topic), **options).text for topic in TOPICS]

        asked = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
        answer = client.chat.completions.create(model="any", messages=asked, temperature=0)
        assert "Paris" in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"
        again = client.chat.completions.create(model="any", messages=asked, max_tokens=1)
        assert again.usage.prompt_tokens_details.cached_tokens == 32
        tool = {"type": "function", "function": {"name": "f"}}  # its template has no tools
        called = client.chat.completions.create(
            model="any", messages=asked, tools=[tool], tool_choice=tool
        )
        assert [it.function.name for it in called.choices[0].message.tool_calls] == ["f"]


@pytest.mark.slow
def test_two_thousand_mixed_requests(tiny_artifact):
    with serving(tiny_artifact, "--threads", 1) as server:
        outcomes, megabytes = soak(server, 2000)
        server.wait_for_sequences(0)
    assert outcomes == {"sound: 200": 1600, "malformed: 400": 200, "abandoned": 200}
    assert megabytes[-1] - megabytes[1] < 5, megabytes


@pytest.mark.slow
def test_mixed_requests_beside_demanding_clients(tiny_artifact):
    with serving(tiny_artifact, "--threads", 1) as server:
        outcomes, _ = soak(server, 200, DEMANDING_CLIENTS)
        server.wait_for_sequences(0)
    assert outcomes.pop("costly_schema: 400", 0) + outcomes.pop("costly_schema: 200", 0) == 4
    demanding = ["large_logprobs: 400 then 200", "oversized_prompt: 400", "long_prefill: 200"]
    stalled = ["stalled_sender", "stalled_reader", "unfinished_uploads"]
    expected = dict.fromkeys([*demanding, *(f"{name}: dropped" for name in stalled)], 4)
    assert outcomes == expected | {"sound: 200": 160, "malformed: 400": 20, "abandoned": 20}
